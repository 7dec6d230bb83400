"""Parquet, IDX, CIFAR, NumPy and PyTorch files, on disk and by name."""

import gzip
import io
import json
import os
import pickle
import struct
import tarfile
import tracemalloc
import zipfile

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torchvision
from data.public import NO_LABEL, read_data
from PIL import Image
from scipy.io import savemat
from small_models import SHARED, needs_shared

from unperturb import UnperturbError
from unperturb.data.loading import open_data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), dtype=np.uint8)
IMAGES = (torch.from_numpy(PIXELS).double() / 255).float()
LABELS = [2, 0, 1, 1, 0, 2]
NAMES = ["ant", "bee", "cow"]
SAMPLE = [0, 4]


def check(spec, images=IMAGES, labels=LABELS, names=None):
    """With `names`, the data must know its classes by name, as the model has them in the opposite order."""
    whole = read_data(spec, names and names[::-1], with_ids=False)
    assert whole.labels == (labels and [names[label] if names else label for label in labels])
    assert torch.equal(torch.stack(whole.images), images)
    if len(images) == 6:  # a sample is drawn by id, so this one also shows that the ids are the rows' numbers
        some = read_data(spec, count=2, ignore_labels=True, with_ids=False)
        assert torch.equal(torch.stack(some.images), images[SAMPLE])


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).save(file, "PNG")
    return file.getvalue()


def write_parquet(path, rows=slice(None), labels=LABELS, label="label", names=NAMES):
    table = pa.table({"img": [{"bytes": png(one), "path": None} for one in PIXELS[rows]], label: labels[rows]})
    features = {label: {"_type": "ClassLabel", "names": names}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=2)


@pytest.mark.parametrize(
    "layout", ["{split}-{shard:05}-of-00002", "plain_text/{split}-{shard}-of-2-ab12", "default/{split}/{shard}"]
)
def test_parquet_shards_and_splits(tmp_path, layout):
    for split, parts in {"test": (slice(3), slice(3, 6)), "train": (slice(1), slice(1, 2))}.items():
        for shard, rows in enumerate(parts, start=9):
            write_parquet(tmp_path / f"{layout.format(split=split, shard=shard)}.parquet", rows, label="fine_label")
    check(tmp_path, names=NAMES)
    check(f"{tmp_path}#train", IMAGES[:2], LABELS[:2], NAMES)


def test_parquet_configurations_are_never_mixed(tmp_path):
    write_parquet(tmp_path / "small/test-0-of-1.parquet", slice(2))
    write_parquet(tmp_path / "large/test-0-of-2.parquet")
    with pytest.raises(UnperturbError, match="as in #large/test"):
        read_data(tmp_path)
    with pytest.warns(UserWarning, match="2 Parquet files, of which 1"):
        check(f"{tmp_path}#large/test", names=NAMES)
    write_parquet(tmp_path / "large/test-1-of-2.parquet", names=NAMES[::-1])
    with pytest.raises(UnperturbError, match="class names differ"):
        read_data(tmp_path / "large")


def test_parquet_of_plain_bytes_and_without_labels(tmp_path):
    pq.write_table(pa.table({"image": list(map(png, PIXELS)), "label": list("abcdef")}), tmp_path / "a")
    check(tmp_path / "a", labels=range(6), names=list("abcdef"))
    write_parquet(tmp_path / "b", labels=[-1] * 6)
    check(tmp_path / "b", labels=None)
    pq.write_table(pa.table({"image": [b"junk"]}), tmp_path / "c")
    with pytest.raises(UnperturbError, match=r"row 0 of .*c: it is damaged"):
        read_data(tmp_path / "c")


def test_one_big_row_group_is_streamed(tmp_path):
    pictures = [png(PIXELS[0]) + os.urandom(20_000) for _ in range(2000)]
    table = pa.table({"image": pictures})
    pq.write_table(table, tmp_path / "big", use_dictionary=False, write_batch_size=32, compression="none")
    before = pa.total_allocated_bytes()
    for image in open_data(tmp_path / "big").read([0, 33, 1000, 1999]):
        assert torch.equal(image, IMAGES[0])
        assert pa.total_allocated_bytes() - before < table.nbytes / 4


def idx(array, shape=None):
    shape = shape or array.shape
    return struct.pack(f">3sB{len(shape)}I", b"\0\0\x08", len(shape), *shape) + array.astype(np.uint8).tobytes()


def write_mnist(folder, pack=bytes, suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("t10k", 6), ("train", 2)):
        (folder / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(PIXELS[:count, 0])))
        (folder / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(np.array(LABELS[:count]))))


@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")])
def test_idx(tmp_path, pack, suffix):
    write_mnist(tmp_path, pack, suffix)
    check(tmp_path, IMAGES[:, :1])
    check(tmp_path / f"t10k-images-idx3-ubyte{suffix}", IMAGES[:, :1])
    check(f"{tmp_path}#train", IMAGES[:2, :1], LABELS[:2])
    (tmp_path / f"t10k-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(np.zeros(5))))
    with pytest.raises(UnperturbError, match="6 images but 5 labels"):
        read_data(tmp_path)


def cifar_files(classes, binary, protocol=2):
    def batch(rows):
        flat, labels = PIXELS[rows].reshape(-1, 3072), LABELS[rows]
        if binary:
            coarse = [[9] * len(labels)] if classes == 100 else []
            return np.column_stack([*coarse, labels, flat]).astype(np.uint8).tobytes()
        return pickle.dumps({"data": flat, "labels" if classes == 10 else "fine_labels": labels}, protocol)

    if classes == 10:
        batches = {"data_batch_2": slice(2, 4), "test_batch": slice(6), "data_batch_1": slice(2)}
        meta, key = "batches.meta.txt" if binary else "batches.meta", b"label_names"
    else:
        batches = {"train": slice(4), "test": slice(6)}
        meta, key = "fine_label_names.txt" if binary else "meta", b"fine_label_names"
    files = {name + ".bin" * binary: batch(rows) for name, rows in batches.items()}
    return files | {meta: b"ant\nbee\ncow\n\n" if binary else pickle.dumps({key: [b"ant", b"bee", b"cow"]})}


def write_cifar(folder, files):
    (folder / "cifar").mkdir()
    with tarfile.open(folder / "cifar.tar.gz", "w:gz") as archive:
        for name, data in files.items():
            (folder / "cifar" / name).write_bytes(data)
            archive.add(folder / "cifar" / name, f"cifar/{name}")


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize(("binary", "protocol"), [(True, None), (False, 2), (False, 5)])
def test_cifar(tmp_path, classes, binary, protocol):
    write_cifar(tmp_path, cifar_files(classes, binary, protocol))
    for path in (tmp_path / "cifar.tar.gz", tmp_path / "cifar", tmp_path):
        check(path, names=NAMES)
        check(f"{path}#train", IMAGES[:4], LABELS[:4], NAMES)


def test_a_cifar_batch_as_python_2_wrote_it(tmp_path):
    (tmp_path / "test_batch").write_bytes(
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x06M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89T" + struct.pack("<I", PIXELS.size) + PIXELS.tobytes() + b"tb"
        b"U\x06labels](K\x02K\x00K\x01K\x01K\x00K\x02eu."
    )
    check(tmp_path / "test_batch")


@pytest.mark.parametrize(
    "damage", [b"}r\0\0\0\1", b"\x96" + (2**28).to_bytes(8, "little")], ids=["index", "length"]
)
def test_a_damaged_pickle_takes_no_more_memory_than_its_size(tmp_path, damage):
    (tmp_path / "test_batch").write_bytes(b"\x80\x05" + damage + b".")
    tracemalloc.start()
    try:
        with pytest.raises(UnperturbError, match="damaged"):
            read_data(tmp_path / "test_batch")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_code_in_a_file_is_never_run(tmp_path):
    trap = RunsCode(tmp_path / "ran")
    write_cifar(tmp_path, {"test_batch": pickle.dumps({"data": trap})})
    torch.save({"x": trap}, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", images=PIXELS, labels=np.array([trap] * 6))
    for name in ("cifar", "cifar.tar.gz", "a.pt", "a.npz"):
        with pytest.raises(UnperturbError, match=r"never run|could run code"):
            read_data(tmp_path / name)
    assert not trap.path.exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": LABELS, "clean": PIXELS[::-1]},
        {"X": PIXELS.transpose(0, 2, 3, 1), "Y": np.eye(3)[LABELS]},
        {"arr_0": IMAGES.numpy(), "arr_1": np.array(LABELS, float)},
        {"x_train": PIXELS[::-1], "y_train": [0] * 6, "x_test": PIXELS / 255, "y_test": np.c_[LABELS]},
        {"val_images": np.asfortranarray(PIXELS.astype(">i4")), "val_labels": LABELS},
        {"x_adv": PIXELS, "y_test": LABELS},
    ],
)
def test_npz(tmp_path, save, arrays):
    save(tmp_path / "a.npz", **arrays)
    check(tmp_path / "a.npz")
    check(tmp_path)


def test_npz_keeps_floats_ids_and_classes(tmp_path):
    images = torch.rand(2, 5, 4)
    images[0, 0, :2] = torch.tensor([-1e-6, 1 + 1e-6])
    np.savez(tmp_path / "a.npz", images=images, labels=[1, 0], ids=["b/1.jpg", "a"], classes=[b"x", b"y"])
    source = read_data(tmp_path / "a.npz", ["y", "x"])
    assert (source.ids, source.labels) == (["b/1.jpg", "a"], ["y", "x"])
    assert torch.equal(torch.cat(source.images), images.clamp(0, 1))


def test_clean_images_are_not_read_in_place_of_attacked_ones(tmp_path):
    np.savez(tmp_path / "a.npz", x_test=PIXELS[::-1], x_adv=PIXELS, y_test=LABELS)
    with pytest.raises(UnperturbError, match="as in #x_adv"):
        read_data(tmp_path / "a.npz")
    check(f"{tmp_path}/a.npz#x_adv")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS.astype(float)}, "save x / 255"),
        ({"x": IMAGES * 2 - 1}, r"save \(x \+ 1\) / 2"),
        ({"x": (IMAGES - 0.5) / 0.2}, "undo any normalisation"),
        ({"x": IMAGES * torch.nan}, "NaN"),
        ({"x": PIXELS.astype(int) * 4}, "save uint8"),
        ({"x": np.zeros((2, 8, 8, 4))}, "1 or 3 channels"),
        ({"x": np.zeros((8, 8, 3))}, "1 or 3 channels"),
        ({"x": np.zeros((2, 784))}, r"x \(2, 784\)"),
        ({"x": PIXELS[:0]}, "no images"),
        ({"x": PIXELS, "y": [0.5] * 6}, "neither whole numbers nor names"),
        ({"x": PIXELS, "y": np.ones((6, 3))}, "not one-hot"),
        ({"x": PIXELS, "ids": [1] * 6}, "repeats '1'"),
    ],
)
def test_unusable_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UnperturbError, match=rf"a\.npz: .*{message}"):
        read_data(tmp_path / "a.npz")


def test_npz_is_streamed(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", np.zeros((2000, 3, 32, 32), np.float32))
    tracemalloc.start()
    count = sum(1 for _ in open_data(tmp_path / "a.npz").read(range(0, 2000, 10)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200
    assert peak < 3_000_000


def test_npy_and_torch_files(tmp_path):
    np.save(tmp_path / "a.npy", IMAGES)
    torch.save({"adv_complete": IMAGES.clone().requires_grad_()}, tmp_path / "b.pth")
    torch.save(IMAGES, tmp_path / "c.pt", _use_new_zipfile_serialization=False)
    for name in ("a.npy", "b.pth", "c.pt"):
        check(tmp_path / name, labels=None)
    torch.save((IMAGES, torch.tensor(LABELS)), tmp_path / "d.pt")
    check(tmp_path / "d.pt")


@pytest.mark.parametrize("kept", [0.001, 0.45, 0.99])
def test_truncated_files_are_named(tmp_path, kept):
    write_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", PIXELS)
    np.save(tmp_path / "a.npy", PIXELS)
    torch.save(IMAGES, tmp_path / "a.pt")
    (tmp_path / "a.idx").write_bytes(idx(PIXELS[:, 0]))
    (tmp_path / "a.gz").write_bytes(gzip.compress(idx(PIXELS[:, 0])))
    write_cifar(tmp_path, cifar_files(10, True) | {"test_batch": cifar_files(10, False)["test_batch"]})
    for path in [*tmp_path.glob("*.*"), *tmp_path.glob("cifar/test*")]:
        os.truncate(path, int(path.stat().st_size * kept))
        with pytest.raises(UnperturbError, match=path.name):
            read_data(path)


@pytest.mark.parametrize("shape", [(2**31, 28, 28), (1, 2**31, 2**31), (2**31, 0, 0)])
def test_absurd_headers_are_refused(tmp_path, shape):
    (tmp_path / "a.gz").write_bytes(gzip.compress(idx(PIXELS[0], shape)))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "|u1", "fortran_order": False, "shape": shape})
    for name in ("a.gz", "a.npz"):
        with pytest.raises(UnperturbError, match=r"too small for an array|no array has the shape|claim to be"):
            read_data(tmp_path / name)


def test_torchvision_sets_come_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cache, datasets = tmp_path / "datasets", torchvision.datasets
    for kind in (datasets.MNIST, datasets.CIFAR10, datasets.SVHN):
        monkeypatch.setattr(kind, "download", lambda self: None)
    for module in (datasets.cifar, datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda *arguments: True)

    write_mnist(cache / "MNIST/raw")
    check("torchvision/MNIST", IMAGES[:, :1])
    check("torchvision/mnist#train", IMAGES[:2, :1], LABELS[:2])

    savemat(cache / "test_32x32.mat", {"X": PIXELS.transpose(2, 3, 1, 0), "y": [label or 10 for label in LABELS]})
    check("torchvision/SVHN")

    (folder := cache / "cifar-10-batches-py").mkdir()
    (folder / "test_batch").write_bytes(cifar_files(10, False)["test_batch"])
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": NAMES}))
    check("torchvision/CIFAR10", names=NAMES)

    with pytest.raises(UnperturbError, match="can be read are CIFAR10"):
        read_data("torchvision/Kinetics")


@pytest.mark.parametrize("branch", ["main", "refs/convert/parquet"])
def test_only_the_wanted_split_comes_from_the_hub(tmp_path, monkeypatch, branch):
    write_parquet(tmp_path / "shard")
    fetched = []

    def list_repo_files(repo_id, *, repo_type, revision):
        return ["README.md", *["a/train/0000.parquet", "a/test/0000.parquet"] * (revision == branch)]

    def hf_hub_download(repo_id, filename, *, repo_type, revision):
        fetched.append((repo_id, filename, repo_type, revision))
        return str(tmp_path / "shard")

    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    check("someone/insects", names=NAMES)
    assert set(fetched) == {("someone/insects", "a/test/0000.parquet", "dataset", branch)}


def test_a_hub_set_whose_test_labels_are_withheld_gives_its_validation_split(tmp_path, monkeypatch):
    names, fetched = ["test-0-of-2", "test-1-of-2", "validation-0-of-1"], []
    for name in names:
        write_parquet(tmp_path / f"{name}.parquet", **{"labels": [-1] * 6} if "test" in name else {})

    def hf_hub_download(repo_id, filename, *, repo_type, revision):
        fetched.append(filename.removesuffix(".parquet"))
        return str(tmp_path / filename)

    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [f"{n}.parquet" for n in names])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    for spec in ("someone/insects", tmp_path):
        with pytest.warns(UserWarning, match="no labels, so the validation split is used"):
            check(spec, names=NAMES)
    assert set(fetched) == {"test-0-of-2", "validation-0-of-1"}
    assert read_data("someone/insects#test").labels is None


@pytest.mark.parametrize("split", ["", "#test", "#plain/test", "#partial-test"])
def test_a_split_that_the_hub_converted_in_part(tmp_path, split):
    write_parquet(tmp_path / "plain/partial-test-part0/0000.parquet", slice(3))
    write_parquet(tmp_path / "plain/partial-test-part1/0000.parquet", slice(3, 6))
    write_parquet(tmp_path / "plain/partial-train/0000.parquet", slice(1))
    with pytest.warns(UserWarning, match="plain/partial-test is only the start of its split"):
        check(f"{tmp_path}{split}", names=NAMES)


def test_a_cached_hub_set_opens_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / "datasets--someone--insects", "a" * 40
    write_parquet(cached / "snapshots" / commit / "data/test-00000-of-00001.parquet")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    check("someone/insects", names=NAMES)
    with pytest.raises(UnperturbError, match="no such file or folder here, and the hub says"):
        read_data("someone/else")


@needs_shared
@pytest.mark.parametrize(
    ("name", "count", "labels", "shape"),
    [("cifar10", 5000, [3, 8, 8, 0], (3, 32, 32)), ("mnist", 10000, [7, 2, 1, 0], (1, 28, 28))],
)
def test_real_sets(name, count, labels, shape):
    source = open_data(SHARED / name)
    assert (len(source), source.labels[:4], next(source.read([count - 1])).shape) == (count, labels, shape)


@pytest.mark.parametrize(("label", "read"), [(2, 2), ("cat", "cat"), ([0, 1], 1), (None, None)])
def test_nulls_in_parquet_are_unlabelled(tmp_path, label, read):
    pq.write_table(pa.table({"image": list(map(png, PIXELS[:2])), "label": [None, label]}), tmp_path / "a")
    assert read_data(tmp_path / "a", ["cat"] if label == "cat" else None).labels == (read and [NO_LABEL, read])


@pytest.mark.parametrize(
    ("stored", "labels"), [([-1, 2], [NO_LABEL, 2]), (["", "cat"], [NO_LABEL, "cat"]), ([-1.0, -1.0], None)]
)
def test_unlabelled_rows_in_arrays(tmp_path, stored, labels):
    np.savez(tmp_path / "a.npz", images=PIXELS[:2], labels=stored)
    assert read_data(tmp_path / "a.npz", ["cat"] if "cat" in stored else None).labels == labels


def test_a_bug_of_ours_keeps_its_traceback(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", images=PIXELS, labels=LABELS)
    monkeypatch.setattr("unperturb.data.arrays.plain_labels", lambda _: {}["bug"])
    with pytest.raises(KeyError):
        read_data(tmp_path / "a.npz")
