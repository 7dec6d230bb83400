"""Class folders and CSV files."""

import unicodedata

import numpy as np
import pytest
import torch
from data.public import NO_LABEL, Model, evaluated, read_data
from PIL import Image
from small_models import SHARED, needs_shared

from unperturb import UnperturbError, load_classifier, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def save(top, *names):
    """The n-th picture has the grey level n."""
    for level, name in enumerate(names):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (3, 2), (level,) * 3).save(top / name, "PNG")


def read(spec, names=("cat", "dog")):
    return read_data(spec, names, classes=1000)


def levels(source):
    return [round(255 * float(image[0, 0, 0])) for image in source.images]


def test_class_folders_pass_over_strays(tmp_path):
    save(tmp_path, "dog/b.PNG", "cat/deep/a.png", ".cache/c.png", "cat/._a.png", "__MACOSX/cat/._a.png")
    for stray in ("cat/Thumbs.db", "notes.csv", "features.parquet"):
        (tmp_path / stray).write_text("x")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    source = read(tmp_path)
    assert (source.ids, source.labels, levels(source)) == (["cat/deep/a.png", "dog/b.PNG"], ["cat", "dog"], [1, 0])


def test_loose_pictures_beside_classes_are_unlabelled(tmp_path):
    save(tmp_path, "cat/a.png", "b.png")
    source = read(tmp_path)
    assert (source.ids, source.labels) == (["b.png", "cat/a.png"], [NO_LABEL, "cat"])


def test_raw_files_are_named_as_skipped(tmp_path):
    save(tmp_path, "cat/a.png", "cat/a.ORF", "dog/b.nef")
    with pytest.warns(UserWarning, match="skipped: 'cat/a.ORF', 'dog/b.nef'"):
        assert read(tmp_path).ids == ["cat/a.png"]
    with pytest.raises(UnperturbError, match="raw camera files"):
        read(tmp_path / "dog")


def test_a_flat_folder_is_unlabelled(tmp_path):
    save(tmp_path / "set#1", "a.png", "b.png")
    source = read(tmp_path / "set#1")
    assert (source.ids, source.labels) == (["a.png", "b.png"], None)
    with pytest.raises(UnperturbError, match="leave out #train"):
        read(f"{tmp_path}/set#1#train")


def test_splits(tmp_path):
    save(tmp_path, "train/cat/a.png", "val/cat/b.png")
    assert read(tmp_path).ids == read(f"{tmp_path}#validation").ids == ["cat/b.png"]
    assert read(f"{tmp_path}#train").ids == ["cat/a.png"]
    with pytest.raises(UnperturbError, match="no split 'test', only 'train', 'val'"):
        read(f"{tmp_path}#test")
    save(tmp_path, "Test/cat/c.png")
    assert read(tmp_path).ids == read(tmp_path / "Test").ids == ["cat/c.png"]


def test_longer_names_are_splits_only_if_each_has_another_role(tmp_path):
    save(tmp_path, "a/seg_train/cat/a.png", "a/seg_test/cat/b.png", "b/steam_train/a.png", "b/toy_train/b.png")
    assert read(tmp_path / "a").ids == ["cat/b.png"]
    assert read(tmp_path / "b", ["toy_train", "steam_train"]).labels == ["steam_train", "toy_train"]


def test_training_takes_the_training_split(tmp_path):
    save(tmp_path, *(f"data/seg_train/{name}/{n}.png" for name in "ab" for n in range(10)), "data/seg_test/c/0.png")
    train(
        "classifier", tmp_path / "data", out=tmp_path / "model", architecture="resnet-8", size=8, images=4, batch=4
    )
    assert list(load_classifier(tmp_path / "model").labels) == ["a", "b"]


def test_train_is_a_class_beside_other_classes_and_a_split_alone(tmp_path):
    save(tmp_path, "vehicles/train/a.png", "vehicles/bus/b.png", "alone/train/cat/c.png")
    assert read(tmp_path / "vehicles", ["train", "bus"]).labels == ["bus", "train"]
    with pytest.warns(UserWarning, match="training split"):
        assert read(tmp_path / "alone").labels == ["cat"]


def test_pixels_are_exact_and_upright(tmp_path):
    ramp = np.arange(256, dtype=np.uint8).reshape(8, 32)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(ramp).save(tmp_path / "a.png", exif=exif)
    Image.fromarray(ramp.astype(np.uint16) * 257).save(tmp_path / "b.png")
    turned, deep = read(tmp_path).images
    expected = (torch.arange(256, dtype=torch.float64) / 255).float().reshape(1, 8, 32)
    assert torch.equal(turned, expected.rot90(-1, (1, 2)))
    assert torch.equal(deep, expected)


def test_a_damaged_picture_is_named(tmp_path):
    save(tmp_path, "cat/a.png")
    (tmp_path / "cat/b.png").write_bytes(b"nothing")
    with pytest.raises(UnperturbError, match=r"b\.png: it is damaged"):
        read(tmp_path)


@pytest.fixture
def listed(tmp_path):
    save(tmp_path, "cats/a.png", "dogs/b, c.png")

    def open_text(text, *names):
        (tmp_path / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(tmp_path / "list.csv", names or None)

    return open_text


@pytest.mark.parametrize(
    "text",
    [
        'path,label\ncats/a.png,3\n"dogs/b, c.png",0\n',
        'cats/a.png,3\n"dogs/b, c.png",0',
        "\ufeffFile name;Label\r\ncats\\a.png;3,0\r\n;\r\n\r\n.\\dogs\\b, c.png;0\r\n",
        "3.0\tcats/a.png\r0.0\t./dogs/b, c.png\r",
        'sep=,\nMy pictures, 2024\n\nnote,label,path,\nx,03,cats/a.png,\n,0,"dogs/b, c.png",\n',
        'Labels\ncats/a.png, 3\n# a comment\n"dogs/b, c.png", 0\n',
        ',path,label\n0,cats/a.png,3.000000e+00\n,path,label\n1,"dogs/b, c.png",0\n',
        'id,target\ncats/a.png,3\n"dogs/b, c.png",0\n',
        'cats/a.png 3\n"dogs/b, c.png" 0\n',
    ],
)
def test_csv_spellings(listed, text):
    source = listed(text)
    assert (source.ids, source.labels, levels(source)) == (["cats/a.png", "dogs/b, c.png"], [3, 0], [0, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n\ncats/gone.png,1\n", "line 3: there is no picture 'cats/gone.png'"),
        ("path,label\ncats/a.png,1\nTotal,1\n", "line 3: there is no picture 'Total'"),
        ("path,label\ncats/a.png,2.5\n", "line 2: the label '2.5'"),
        ("path;label\ncats/a.png;1.000\n", "line 2: the label '1.000'"),
        ("path,label,id\ncats/a.png,1,a\ncats/a.png,#N/A,b\ncats/a.png,2,c\n", "line 3: the label '#N/A'"),
        ("ImageId,TrueLabel\ncats/a,0\n", "line 2: TrueLabel counts from 1"),
        ("id,label\ngone,0\ncats/a,1\n", "line 2: there is no picture 'gone'"),
        ("path,label\ncats/a.png,tench, Tinca tinca\n", "line 2: it has 3 values, not 2"),
        ("path,label\ncats/a.png,1\n./cats/a.png,2\n", "line 3: 'cats/a.png' is already listed on line 2"),
        ('path,label\ncats/a.png,"cat\n', "line 2: its quotation marks"),
        ("cats/a.png,1,2\n", "line 1: it is unclear which column"),
        ("path,label,label\ncats/a.png,1,2\n", "line 1: several columns"),
        ("path,label\ncats/a.png,café\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("path,label\ncats/a.png,1\n".encode("utf-16"), "line 1 is not UTF-8"),
        ("path,label\n", "no line of it names a picture"),
        ("", "it is empty"),
    ],
)
def test_csv_errors_name_the_line(listed, text, message):
    with pytest.raises(UnperturbError, match=rf"list\.csv: {message}"):
        listed(text)


def test_csv_names_and_unlabelled_lists(listed):
    assert listed("tench, Tinca tinca;cats/a.png\n7;dogs/b, c.png\n", "7", "tench").labels == ["tench", "7"]
    assert listed("cats/a.png\ndogs/b, c.png\n").labels is None
    with pytest.warns(UserWarning, match="'Rasse' is taken"):
        assert listed("Bild;Rasse\ncats/a.png;Perser\n", "Perser").labels == ["Perser"]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("path;label\ncats/a.png;\ndogs/b, c.png;1\n", [NO_LABEL, "dog"]),
        ("cats/a.png;\ndogs/b, c.png;dog\n", [NO_LABEL, "dog"]),
        ("cats/a.png;-1\ndogs/b, c.png;dog\n", [NO_LABEL, "dog"]),
        ("path;label\ncats/a.png;\ndogs/b, c.png;-1.0\n", None),
        ("path\ncats/a.png\n", None),
    ],
)
def test_csv_blank_labels(listed, text, labels):
    assert listed(text, "cat", "dog").labels == labels


@pytest.mark.parametrize("place", [".", "images", "list", "list_images"])
def test_csv_ids_without_a_suffix(listed, tmp_path, place):
    save(tmp_path / place, "0.png", "1.JPG", "v1.2.png")
    source = listed("id,label\n1,0\n0,1\nv1.2,7\n")
    assert (source.ids, source.labels, levels(source)) == (["1", "0", "v1.2"], [0, 1, 7], [1, 0, 2])
    assert listed("0.png,1\n").labels == [1]
    assert listed("v1.2\n1\n").labels is None
    save(tmp_path / place, "0.jpg")
    with pytest.raises(UnperturbError, match=r"line 2: '0' could be '0\.jpg', '0\.png'"):
        listed("id,label\n0,1\n")


def test_the_nips_2017_listing_counts_from_one(listed, tmp_path):
    save(tmp_path, "images/f3.png", "images/40.png")
    source = listed(
        "ImageId,URL,x1,TrueLabel,TargetClass,Author,,\n"
        "f3,https://example.org/a.jpg,0.5,1,415,A. Name,,\n40,https://example.org/b.jpg,0,1000,749,B,,\n"
    )
    assert (source.ids, source.labels, levels(source)) == (["f3", "40"], [0, 999], [0, 1])


@needs_shared
@pytest.mark.parametrize("name", ["photos/test", "photos/test/images.csv"])
def test_the_real_nips_2017_listing(name):
    source = read_data(SHARED / name, classes=1000, count=200, size="8")
    assert (len(source.ids), source.ids[0], source.labels[:2]) == (200, "f348adf7ea1967f7", [908, 917])


def test_csv_finds_accents_as_macos_stores_them(listed, tmp_path):
    save(tmp_path, unicodedata.normalize("NFD", "é.png"))
    assert levels(listed("é.png,1\n")) == [0]


def test_a_folder_with_images_csv_is_that_list(tmp_path, monkeypatch):
    save(tmp_path, "attacked/0.png", "attacked/1.png", "clean/0.png")
    (tmp_path / "images.csv").write_text("path,label,id\nattacked/1.png,4,cat/x.jpg\nattacked/0.png,2,007\n")
    monkeypatch.chdir(tmp_path)
    source = read(".", None)
    assert (source.ids, source.labels, levels(source)) == (["cat/x.jpg", "007"], [4, 2], [1, 0])


def test_what_is_not_data(tmp_path):
    for spec in ("", tmp_path / "gone", "data/gone.npz"):
        with pytest.raises(UnperturbError, match="no such file or folder, and it is neither"):
            read(spec)
    with pytest.raises(UnperturbError, match="no pictures and no data files"):
        read(tmp_path)
    save(tmp_path, "a.png")
    with pytest.raises(UnperturbError, match="it is one picture"):
        read(tmp_path / "a.png")


@needs_shared
def test_real_imagenet_folders():
    with pytest.warns(UserWarning, match="ImageNet's order"):
        assert sorted(evaluated(SHARED / "imagenet", Model(None, 1000), size="8", count=100).labels) == [
            *range(0, 1000, 10)
        ]
