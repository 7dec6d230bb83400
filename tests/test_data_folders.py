"""Class folders and CSV files."""

import os
import unicodedata

import numpy as np
import pytest
import torch
from models import SHARED, needs_shared
from PIL import Image

from unperturb.data.classes import match_classes
from unperturb.data.sources import open_data
from unperturb.errors import UnperturbError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def save(top, *names):
    """The n-th picture has the grey level n."""
    for level, name in enumerate(names):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (3, 2), (level,) * 3).save(top / name, "PNG")


def levels(source):
    return [round(255 * float(image[0, 0, 0])) for image in source.read(range(len(source)))]


def test_class_folders_pass_over_strays(tmp_path):
    save(tmp_path, "dog/b.PNG", "cat/deep/a.png", ".cache/c.png", "cat/._a.png", "__MACOSX/cat/._a.png")
    for stray in ("cat/Thumbs.db", "notes.csv", "features.parquet"):
        (tmp_path / stray).write_text("x")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    source = open_data(tmp_path)
    assert (source.ids, source.labels, levels(source)) == (["cat/deep/a.png", "dog/b.PNG"], ["cat", "dog"], [1, 0])


def test_loose_pictures_beside_classes_are_reported(tmp_path):
    save(tmp_path, "cat/a.png", "b.png")
    with pytest.warns(UserWarning, match="1 of the pictures"):
        assert open_data(tmp_path).ids == ["cat/a.png"]


def test_a_flat_folder_is_unlabelled(tmp_path):
    save(tmp_path / "set#1", "a.png", "b.png")
    source = open_data(tmp_path / "set#1")
    assert (source.ids, source.labels) == (["a.png", "b.png"], None)
    with pytest.raises(UnperturbError, match="leave out #train"):
        open_data(f"{tmp_path}/set#1#train")


def test_splits(tmp_path):
    save(tmp_path, "train/cat/a.png", "val/cat/b.png")
    assert open_data(tmp_path).ids == open_data(f"{tmp_path}#validation").ids == ["cat/b.png"]
    assert open_data(f"{tmp_path}#train").ids == ["cat/a.png"]
    with pytest.raises(UnperturbError, match="no split 'test', only 'train', 'val'"):
        open_data(f"{tmp_path}#test")
    save(tmp_path, "Test/cat/c.png")
    assert open_data(tmp_path).ids == open_data(tmp_path / "Test").ids == ["cat/c.png"]


def test_longer_names_are_splits_only_if_each_has_another_role(tmp_path):
    save(tmp_path, "a/seg_train/cat/a.png", "a/seg_test/cat/b.png", "b/steam_train/a.png", "b/toy_train/b.png")
    assert open_data(tmp_path / "a").ids == ["cat/b.png"]
    assert open_data(tmp_path / "a", for_training=True).ids == ["cat/a.png"]
    assert open_data(tmp_path / "b").labels == ["steam_train", "toy_train"]


def test_train_is_a_class_beside_other_classes_and_a_split_alone(tmp_path):
    save(tmp_path, "vehicles/train/a.png", "vehicles/bus/b.png", "alone/train/cat/c.png")
    assert open_data(tmp_path / "vehicles").labels == ["bus", "train"]
    with pytest.warns(UserWarning, match="training split"):
        assert open_data(tmp_path / "alone").labels == ["cat"]


def test_pixels_are_exact_and_upright(tmp_path):
    ramp = np.arange(256, dtype=np.uint8).reshape(8, 32)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(ramp).save(tmp_path / "a.png", exif=exif)
    Image.fromarray(ramp.astype(np.uint16) * 257).save(tmp_path / "b.png")
    turned, deep = open_data(tmp_path).read([0, 1])
    expected = (torch.arange(256, dtype=torch.float64) / 255).float().reshape(1, 8, 32)
    assert torch.equal(turned, expected.rot90(-1, (1, 2)))
    assert torch.equal(deep, expected)


def test_a_damaged_picture_is_named_when_it_is_reached(tmp_path):
    save(tmp_path, "cat/a.png")
    (tmp_path / "cat/b.png").write_bytes(b"nothing")
    images = open_data(tmp_path).read([0, 1])
    assert next(images).shape == (3, 2, 3)
    with pytest.raises(UnperturbError, match=r"b\.png: it is damaged"):
        next(images)


@pytest.fixture
def listed(tmp_path):
    save(tmp_path, "cats/a.png", "dogs/b, c.png")

    def open_text(text):
        (tmp_path / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_data(tmp_path / "list.csv")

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
        ("path;label\ncats/a.png;1\ndogs/b, c.png;\n", "line 3: it has no label"),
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
    assert listed("tench, Tinca tinca;cats/a.png\n7;dogs/b, c.png\n").labels == ["tench, Tinca tinca", "7"]
    assert listed("cats/a.png\ndogs/b, c.png\n").labels is None
    with pytest.warns(UserWarning, match="'Rasse' is taken"):
        assert listed("Bild;Rasse\ncats/a.png;Perser\n").labels == ["Perser"]


def test_csv_finds_accents_as_macos_stores_them(listed, tmp_path):
    save(tmp_path, unicodedata.normalize("NFD", "é.png"))
    assert levels(listed("é.png,1\n")) == [0]


def test_a_folder_with_images_csv_is_that_list(tmp_path, monkeypatch):
    save(tmp_path, "attacked/0.png", "attacked/1.png", "clean/0.png")
    (tmp_path / "images.csv").write_text("path,label,id\nattacked/1.png,4,cat/x.jpg\nattacked/0.png,2,007\n")
    monkeypatch.chdir(tmp_path)
    source = open_data(".")
    os.chdir("clean")
    assert (source.ids, source.labels, levels(source)) == (["cat/x.jpg", "007"], [4, 2], [1, 0])


def test_what_is_not_data(tmp_path):
    for spec in ("", tmp_path / "gone", "data/gone.npz"):
        with pytest.raises(UnperturbError, match="no such file or folder, and it is neither"):
            open_data(spec)
    with pytest.raises(UnperturbError, match="no pictures and no data files"):
        open_data(tmp_path)
    save(tmp_path, "a.png")
    with pytest.raises(UnperturbError, match="it is one picture"):
        open_data(tmp_path / "a.png")


@needs_shared
def test_real_imagenet_folders():
    with pytest.warns(UserWarning, match="ImageNet's order"):
        assert sorted(match_classes(open_data(SHARED / "imagenet"), None, 1000)) == list(range(0, 1000, 10))
