"""Our own parsers on mutated valid files: only a result or an `UnperturbError` may come out.

`FUZZ_EXAMPLES=3000 pytest tests/test_fuzz.py` looks further.
"""

import gzip
import io
import os
import pickle
import re
import struct
import tarfile
import tracemalloc
import zipfile
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import torch
from checkpoint_writers import PlainSongUNet, edm_pickle
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from unperturb import UnperturbError, load_classifier, load_denoiser, load_purifier
from unperturb._util.choices import parse_choice
from unperturb.attacks.attack import choose_attacks
from unperturb.attacks.registry import find_preset
from unperturb.attacks.threat import Threat
from unperturb.data.cifar import load_plain
from unperturb.data.classes import match_classes
from unperturb.data.pictures.codec import encode_png, read_picture
from unperturb.data.source import NO_LABEL
from unperturb.data.sources import open_data
from unperturb.deploy.options import parse_sides as _parse_size
from unperturb.evaluation.experiments.files import read_experiment
from unperturb.evaluation.folder import RunFolder, stored_conventions
from unperturb.models.trained import ClassifierConfig, DenoiserConfig, save_trained
from unperturb.training.inputs import with_recipe
from unperturb.training.options import TrainDenoiserConfig

pytestmark = [pytest.mark.usefixtures("scratch_folder"), pytest.mark.filterwarnings("ignore")]
fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

_TOKEN = re.compile(rb'"[^"\n]*"|[\w.+/-]+')
_VALUES = [
    *b'0 -1 1.5 1e999 1e-999 nan inf NaN Infinity true null "" "x" [] {} [[]] [1] ["x"] [{}] 1979-05-27'.split(),
    *b'{a=1} {"a":1} 1/0 "\\u0000" "~no-such-user" "a,b=1,b=2"'.split(),
    "²".encode(),
    b"9" * 30,
    b"9" * 400,
    b"9" * 5000,
    b"[" * 5000,
]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """A mutated name may look like a hub id."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@st.composite
def spliced(draw, valid):
    """A few bytes replaced, added or dropped, mostly near the ends, where the structure is. Or cut short."""
    content = valid
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, 160) | st.integers(-160, -1) | st.integers(0, len(valid))) % (len(content) + 1)
        new = draw(st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, b"\0" * 4, b'"', b"\n", b","]))
        content = content[:at] + new + content[at + draw(st.sampled_from([len(new)] * 4 + [0, 1, len(valid)])) :]
    return content


@st.composite
def reworded(draw, valid):
    """A word, number or string replaced, so that the text usually still parses."""
    token = draw(st.sampled_from(list(_TOKEN.finditer(valid))))
    return valid[: token.start()] + draw(st.sampled_from(_VALUES)) + valid[token.end() :]


def text(valid):
    return reworded(valid) | spliced(valid)


def survives(data, path, mutations, read):
    """`path` holds a valid file, and is left so."""
    valid = Path(path).read_bytes()
    try:
        Path(path).write_bytes(data.draw(mutations(valid)))
        with suppress(UnperturbError):
            read()
    finally:
        Path(path).write_bytes(valid)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def tarred(content):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("cifar/test_batch")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content)
    return file.getvalue()


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def picture(format, mode="RGB", **options):
    return written(lambda file: Image.fromarray(IMAGES[0] * 16).convert(mode).save(file, format, **options))


def parquet():
    table = pa.table({"image": [{"bytes": picture("PNG")}] * 2, "label": [0, 1]})
    table = table.replace_schema_metadata({"huggingface": '{"info":{"features":{"label":{"names":["ant","1"]}}}}'})
    return written(lambda file: pq.write_table(table, file, store_schema=False))


IMAGES, LABELS = np.arange(32, dtype=np.uint8).reshape(2, 4, 4), np.arange(2, dtype=np.uint8)
BATCH = {"data": np.zeros((2, 3072), np.uint8), "labels": [0, 1]}
# The file's name, and its mutations. Inside an archive, a member is mutated too, or its checksum would catch all.
DATA = {
    "idx": ("t10k-images-idx3-ubyte", spliced(idx(IMAGES))),
    "idx.gz": ("t10k-images-idx3-ubyte.gz", spliced(gzip.compress(idx(IMAGES), mtime=0))),
    "cifar": ("test_batch", spliced(pickle.dumps(BATCH, 2)) | spliced(pickle.dumps(BATCH, 5))),
    "cifar.bin": ("test_batch.bin", spliced(bytes(2 * 3073))),
    "cifar.tar": ("a.tar", spliced(tarred(pickle.dumps(BATCH, 4))) | spliced(pickle.dumps(BATCH, 4)).map(tarred)),
    "npy": ("a.npy", text(npy(IMAGES))),
    "npz": (
        "a.npz",
        spliced(zipped(images=npy(IMAGES), labels=npy(LABELS)))
        | text(npy(LABELS)).map(lambda labels: zipped(images=npy(IMAGES), labels=labels))
        | text(npy(IMAGES)).map(lambda images: zipped(images=images, labels=npy(LABELS))),
    ),
    "npz names": ("a.npz", spliced(npy(["ant", "1"])).map(lambda names: zipped(images=npy(IMAGES), labels=names))),
    "pt": ("a.pt", spliced(written(lambda file: torch.save((torch.tensor(IMAGES), torch.tensor(LABELS)), file)))),
    "parquet": ("a.parquet", spliced(parquet())),
    "csv ids": ("a.csv", text(b"ImageId,TrueLabel\na,1\nb,2\n")),
    "csv": ("a.csv", text(b"path,label,id\na.png,0,x\nb.png,1,y\n") | text(b'a.png;"ant"\nb.png;1\n')),
}


@pytest.mark.parametrize("kind", DATA)
def test_data(kind):
    Path("t10k-labels-idx1-ubyte").write_bytes(idx(LABELS))
    for picture in ("a.png", "b.png"):
        Image.fromarray(IMAGES[0]).save(picture)

    @fuzz
    @given(DATA[kind][1])
    def check(content):
        Path(DATA[kind][0]).write_bytes(content)
        with suppress(UnperturbError):
            source = open_data(DATA[kind][0])
            for image in source.read(range(min(2, len(source)))):
                assert len(image) in (1, 3)
                assert 0 <= image.min() <= image.max() <= 1
            assert {*match_classes(source, ["ant", "1"], 2)} <= {NO_LABEL, 0, 1}

    check()


PICTURES = {
    "jpeg": [picture("JPEG"), picture("JPEG", progressive=True)[:-2], picture("JPEG", "CMYK")],
    "png": [picture("PNG", "P", transparency=0), picture("PNG", "I;16", transparency=0), picture("PNG", "LA")],
    "tiff": [
        picture("TIFF"),
        picture("TIFF", "I;16", compression="tiff_lzw"),
        written(lambda file: tifffile.imwrite(file, np.ones((4, 4, 4), "f4"), photometric="rgb")),
        written(lambda file: tifffile.imwrite(file, IMAGES[0] / 16, compression="zlib")),
    ],
    "heif": [(Path(__file__).parent / "data/heif/alpha.heic").read_bytes()],
    "others": [picture(format) for format in ("WEBP", "GIF", "BMP", "PPM", "TGA")],
}


@pytest.mark.parametrize("kind", PICTURES)
def test_pictures(kind, monkeypatch):
    monkeypatch.setattr("unperturb.data.pictures.picture.MAX_PIXELS", 10**5)  # one wrong byte can ask for gigabytes

    @fuzz
    @given(st.sampled_from(PICTURES[kind]).flatmap(spliced))
    def check(content):
        with suppress(UnperturbError):
            encode_png(read_picture(content), io.BytesIO())

    check()


def test_labels_of_thousands_of_digits():
    np.savez("a.npz", images=IMAGES, labels=["0", "9" * 5000])
    with pytest.raises(UnperturbError):
        match_classes(open_data("a.npz"), None, 2)


@pytest.mark.parametrize(
    "damage", [b"}r\0\0\0\1", b"\x96" + (2**28).to_bytes(8, "little")], ids=["index", "length"]
)
def test_a_damaged_pickle_takes_no_more_memory_than_its_size(damage):
    tracemalloc.start()
    try:
        with pytest.raises(UnperturbError, match="damaged"):
            load_plain(io.BytesIO(b"\x80\x05" + damage + b"."))
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@fuzz
@given(text(b"ant\nbee\n") | text(b"1\n2\n"), st.sampled_from([["ant", "bee"], [1, 2], ["1", "2"]]))
def test_class_lists(content, labels):
    np.savez("a.npz", images=IMAGES, labels=labels)
    Path("classes.txt").write_bytes(content)
    with suppress(UnperturbError):
        assert {*match_classes(open_data("a.npz"), None, 2, Path("classes.txt"))} <= {NO_LABEL, 0, 1}


def test_edm_pickles():
    Path("edm.pkl").write_bytes(edm_pickle(PlainSongUNet(ncsn=False).tensors))
    load_denoiser("edm.pkl")

    @settings(fuzz, max_examples=fuzz.max_examples // 3)
    @given(st.data())
    def check(data):
        survives(data, "edm.pkl", spliced, lambda: load_denoiser("edm.pkl"))

    check()


def _train_settings():
    return with_recipe(TrainDenoiserConfig(out="m", recipe="a.toml"))


TOML = {
    "settings": (
        'format_version = 1\nmethod = "mani-pure"\nsigma = 0.3\nsteps = 2\nlam = 0.5\nsolver = "heun"\n'
        'copies = 2\nnoise = "mani"\nbands = 4\n[tuning]\nimages = ["ab"]\n',
        lambda: load_purifier("a.toml", lambda x, sigma: x),
    ),
    "recipe": (
        'images = 10\nwidths = [8]\nblocks = [1]\nsigma = 0.2\ninit = "mine"\n'
        '[[data]]\npath = "a"\nbatch = 2\neps = "4/255"\nclassifiers = ["mine"]\n',
        _train_settings,
    ),
    "experiment": (
        'title = "Mine"\ndraws = 3\ncolumns = [{ label = "A", attack = "pgd-eot,steps=5", eps = "4/255" }]\n'
        'rows = [{ label = "B", method = "none", paper = [12.5] }, { label = "C", method = "ddpm,steps=2" }]\n'
        'claims = [{ text = "It helps", first = ["C", "A"], second = ["B", "A"] }]\n'
        '[models.other]\nkind = "denoiser"\ndefault = "robust"\n',
        lambda: read_experiment("a.toml"),
    ),
}


@pytest.mark.parametrize("kind", TOML)
def test_toml_files(kind):
    valid, read = TOML[kind]
    Path("a.toml").write_text(valid)
    read()

    @fuzz
    @given(st.data())
    def check(data):
        survives(data, "a.toml", text, read)

    check()


@pytest.mark.parametrize(
    ("config", "load"),
    [
        (DenoiserConfig(channels=1, widths=[8], blocks=[1], preconditioning="edm", sigma=0.2), load_denoiser),
        (
            ClassifierConfig(channels=1, architecture="resnet-8", size=8, classes=2, labels=["a", "b"]),
            load_classifier,
        ),
    ],
    ids=["denoiser", "classifier"],
)
def test_a_trained_models_config(config, load):
    save_trained(Path("model"), config, config.network())
    load("model")

    @fuzz
    @given(st.data())
    def check(data):
        survives(data, "model/config.json", text, lambda: load("model"))

    check()


def test_run_folders():
    folder = RunFolder(
        Path("run"),
        {"seed": 0, "methods": {"a": {"sigma": 0.5}}},
        (),
        answers={"none": [0.5, 1.0]},
        gradients={"none": [2.0]},
    )
    folder.start()
    folder.save("unit", {"predictions": LABELS})

    @fuzz
    @given(st.data())
    def check(data):
        survives(data, "run/run.json", text, lambda: (stored_conventions(folder.path), folder.check()))
        survives(data, "run/shards/unit.npz", spliced, lambda: folder.load("unit"))

    check()


def words(valid):
    return text(valid.encode()).map(os.fsdecode) | st.text(max_size=12)


@fuzz
@given(words("ddpm,steps=3,sigma=8/255,solver=heun"), words("pgd-eot,steps=3,step_size=2/255,loss=ce"))
def test_choices(method, attack):
    with suppress(UnperturbError):
        name, own = parse_choice(method)
        load_purifier(name, lambda x, sigma: x, **own)
    with suppress(UnperturbError):
        choose_attacks([attack], find_preset("quick"), {})


@fuzz
@given(st.sampled_from(["linf", "L2", "l1"]), words("8/255") | st.floats().map(str), words("224x160"))
def test_threats_and_sizes(norm, eps, size):
    with suppress(UnperturbError):
        threat = Threat.parse(norm, eps)
        assert Threat.parse(norm, threat.eps_text) == threat
    with suppress(UnperturbError):
        assert all(1 <= side <= 4096 for side in _parse_size(size))
