"""Each kind of input is first read whole and checked. Then it is mutated, and may give only a result or our error.

`FUZZ_EXAMPLES=3000 pytest tests/test_fuzz.py` looks further.
"""

import gzip
import io
import os
import pickle
import re
import shutil
import struct
import tarfile
import zipfile
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import torch
from checkpoint_writers import PlainSongUNet, edm_pickle
from data.public import Model, command, evaluated, read_picture
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from unperturb import Key, UnperturbError, evaluate, load_classifier, load_denoiser, load_purifier, train

pytestmark = [pytest.mark.usefixtures("scratch_folder"), pytest.mark.filterwarnings("ignore")]
fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 40)),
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


def survives(mutations, read, path=None, settings=fuzz):
    """`read` gets each mutation, or finds it at `path`. Some must be refused, or they never reached the reader."""
    refused = []

    @settings
    @given(mutations)
    def check(content):
        try:
            if path is None:
                read(content)
            else:
                Path(path).write_bytes(content)
                read()
        except UnperturbError as error:
            refused.append(error)

    check()
    assert refused


def file_survives(path, mutate, read, **options):
    """`path` holds a valid file, and is left so."""
    valid = Path(path).read_bytes()
    survives(mutate(valid), read, path, **options)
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


def picture(format, mode="RGB", row=0, **options):
    return written(lambda file: Image.fromarray(IMAGES[row]).convert(mode).save(file, format, **options))


def parquet():
    table = pa.table({"image": [{"bytes": picture("PNG", "L", row)} for row in (0, 1)], "label": [1, 0]})
    table = table.replace_schema_metadata(
        {"huggingface": '{"info":{"features":{"label":{"names":["bee","ant"]}}}}'}
    )
    return written(lambda file: pq.write_table(table, file))


def cifar(protocol):
    return pickle.dumps({"data": np.tile(IMAGES.reshape(2, 16), 192), "labels": [0, 1]}, protocol)


def npz(**members):
    return zipped(**{"images": npy(IMAGES), "labels": npy(LABELS), **members})


def try_out(data="a.npz", methods=("none",), attacks=(), **options):
    return evaluate(data, MODEL, methods, attacks, count=2, draws=1, **options)


IMAGES, LABELS = 8 * np.arange(32, dtype=np.uint8).reshape(2, 4, 4), np.arange(2, dtype=np.uint8)
MODEL = Model(["ant", "bee"], 2)
# The file's name, its content, how that is mutated, and how it is then packed. A member of an archive is mutated
# before it is packed, or the checksum would catch everything.
DATA = {
    "idx": ("t10k-images-idx3-ubyte", idx(IMAGES), spliced, bytes),
    "idx.gz": ("t10k-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES), mtime=0), spliced, bytes),
    "cifar": ("test_batch", cifar(2), spliced, bytes),
    "cifar.bin": ("test_batch.bin", np.c_[LABELS, np.tile(IMAGES.reshape(2, 16), 192)].tobytes(), spliced, bytes),
    "cifar.tar": ("a.tar", tarred(cifar(4)), spliced, bytes),
    "cifar.tar batch": ("a.tar", cifar(5), spliced, tarred),
    "npy": ("a.npy", npy(IMAGES), text, bytes),
    "npz": ("a.npz", npz(), spliced, bytes),
    "npz images": ("a.npz", npy(IMAGES), text, lambda images: npz(images=images)),
    "npz labels": ("a.npz", npy(LABELS), text, lambda labels: npz(labels=labels)),
    "npz names": ("a.npz", npy(["ant", "bee"]), spliced, lambda labels: npz(labels=labels)),
    "pt": ("a.pt", written(partial(torch.save, (torch.tensor(IMAGES), torch.tensor(LABELS)))), spliced, bytes),
    "parquet": ("a.parquet", parquet(), spliced, bytes),
    "csv": ("a.csv", b"path,label,id\na.png,0,x\nb.png,1,y\n", text, bytes),
    "csv ids": ("a.csv", b"ImageId,TrueLabel\na,1\nb,2\n", text, bytes),
    "csv names": ("a.csv", b'a.png;"ant"\nb.png;bee\n', text, bytes),
}


@pytest.fixture(autouse=True)
def _data(scratch_folder):
    Path("a.npz").write_bytes(npz())


@pytest.mark.parametrize("kind", DATA)
def test_data(kind):
    name, valid, mutate, pack = DATA[kind]
    Path("t10k-labels-idx1-ubyte").write_bytes(idx(LABELS))
    for stem, pixels in zip("ab", IMAGES, strict=True):
        Image.fromarray(pixels).save(f"{stem}.png")
    Path(name).write_bytes(pack(valid))
    _, labels, images = evaluated(name, MODEL, with_ids=False)
    assert labels == (None if kind == "npy" else [0, 1])
    assert np.array_equal([(255 * image).round().flatten()[:16] for image in images], IMAGES.reshape(2, 16))

    def look(images):
        assert images.shape[1] in (1, 3)
        assert 0 <= images.min() <= images.max() <= 1
        return images

    survives(mutate(valid).map(pack), lambda: try_out(name, {"look": look}), name)


PICTURES = {
    "jpeg": [
        picture("JPEG", quality=100)[:-2],
        picture("JPEG", quality=100, progressive=True),
        picture("JPEG", "CMYK", quality=100),
    ],
    "png": [
        picture("PNG", "P", transparency=0),
        written(lambda file: Image.fromarray(IMAGES[0] * np.uint16(257)).save(file, "PNG", transparency=0)),
        picture("PNG", "LA"),
    ],
    "tiff": [
        picture("TIFF"),
        written(
            lambda file: Image.fromarray(IMAGES[0] * np.uint16(257)).save(file, "TIFF", compression="tiff_lzw")
        ),
        written(lambda file: tifffile.imwrite(file, np.dstack([IMAGES[0] / 255] * 4), photometric="rgb")),
        written(lambda file: tifffile.imwrite(file, IMAGES[0] / 255, compression="zlib")),
    ],
    "heif": [(Path(__file__).parent / "data/heif/alpha.heic").read_bytes()],
    "others": [picture(format, lossless=True) for format in ("WEBP", "GIF", "BMP", "PPM", "TGA")],
}


@pytest.mark.parametrize("kind", PICTURES)
def test_pictures(kind, monkeypatch):
    monkeypatch.setattr("unperturb.data.decoding.MAX_PIXELS", 10**5)  # one wrong byte can ask for gigabytes
    for valid in PICTURES[kind]:
        red = read_picture(valid).pixels[..., 0]
        expected = np.tile(5 * np.arange(48), (32, 1)) if kind == "heif" else IMAGES[0]
        np.testing.assert_allclose(red / np.iinfo(red.dtype).max * 255, expected, atol=4)
    survives(st.sampled_from(PICTURES[kind]).flatmap(spliced), read_picture)


@pytest.mark.parametrize("labels", [["bee", "ant"], [2, 1], ["2", "1"]])
def test_class_lists(labels):
    np.savez("a.npz", images=IMAGES, labels=labels)
    Path("classes.txt").write_text(f"{labels[1]}\n{labels[0]}\n")
    assert evaluated("a.npz", MODEL, classes="classes.txt").labels == [1, 0]
    file_survives("classes.txt", text, lambda: try_out(classes="classes.txt"))


def test_edm_pickles():
    network, x = PlainSongUNet(ncsn=False), torch.randn(1, 3, 8, 8)
    Path("edm.pkl").write_bytes(edm_pickle(network.tensors))
    # EDM's preconditioning, at a sigma of 0.3 for data of deviation 0.4.
    expected = 0.64 * x + 0.24 * network(2 * x, torch.tensor([0.3]).log() / 4)
    torch.testing.assert_close(load_denoiser("edm.pkl", precision="float32")(x, 0.3), expected, atol=1e-4, rtol=0)
    fewer = settings(fuzz, max_examples=fuzz.max_examples // 2)
    file_survives("edm.pkl", spliced, lambda: load_denoiser("edm.pkl"), settings=fewer)


def shrinking(x, sigma):
    return 0.9 * x


def test_settings_files():
    Path("a.toml").write_text(
        'format_version = 2\nmethod = "mani-pure"\nsigma = 0.3\nsteps = 2\nlam = 0.5\nsolver = "heun"\n'
        'copies = 2\nnoise = "mani"\nbands = 4\n[tuning]\nimages = ["ab"]\n'
    )
    same = load_purifier("mani-pure", shrinking, sigma=0.3, steps=2, lam=0.5, solver="heun", copies=2, bands=4)
    images = torch.rand(1, 3, 16, 16)
    assert torch.equal(load_purifier("a.toml", shrinking)(images, key=Key(0)), same(images, key=Key(0)))
    file_survives("a.toml", text, lambda: load_purifier("a.toml", shrinking))
    Path("a.toml").write_text(Path("a.toml").read_text().replace("format_version = 2", "format_version = 1"))
    assert load_purifier("a.toml", shrinking)(images).shape == images.shape
    file_survives("a.toml", text, lambda: load_purifier("a.toml", shrinking))


def fails_after_reading(name, action):
    """The lack of something else stops the long work. Only an error that names the input is a refusal."""
    with pytest.raises(UnperturbError) as error:
        action()
    if name in str(error.value):
        raise error.value


def test_recipes():
    np.savez("b.npz", images=np.zeros((24, 8, 8), np.uint8))
    Path("a.toml").write_text(
        'images = 10\nwidths = [8]\nblocks = [1]\nsigma = 0.2\ninit = "none"\n'
        '[[data]]\npath = "b.npz"\nbatch = 2\nflip = true\nsize = 8\n'
    )
    assert train("denoiser", recipe="a.toml", out="model")["images"] == 10
    Path("b.npz").unlink()
    Path("a.toml").write_text(Path("a.toml").read_text() + 'eps = "4/255"\nclassifiers = ["mine"]\n')
    again = partial(train, "denoiser", recipe="a.toml", out="other")
    fails_after_reading("a.toml", again)
    file_survives("a.toml", text, lambda: fails_after_reading("a.toml", again))


def test_experiments():
    Path("a.toml").write_text(
        'title = "Mine"\ndraws = 3\ncolumns = [{ label = "A", attack = "pgd-eot,steps=1", eps = "4/255" }]\n'
        'rows = [{ label = "Bare", method = "none", paper = [12.5] }, '
        '{ label = "Ours", method = "ddpm,steps=2" }]\n'
        'claims = [{ text = "It helps", first = ["Ours", "A"], second = ["Bare", "A"] }]\n'
        '[models.other]\nkind = "denoiser"\ndefault = "robust"\n'
    )
    flags = ["--classifier", "small_models:brightness", "--denoiser", "small_models:gaussian", "--max-eot", 1]
    again = partial(command, "reproduce", "a.toml", "--data", "a.npz", "--out", "out", *flags)
    printed = again()
    assert all(word in printed for word in ("Mine", "Bare", "Ours", "12.5", "It helps"))
    Path("a.npz").write_bytes(b"")
    fails_after_reading("a.toml", again)
    file_survives("a.toml", text, lambda: fails_after_reading("a.toml", again))


def test_a_trained_denoisers_config():
    np.savez("a.npz", images=np.zeros((24, 8, 8), np.uint8))
    train("denoiser", "a.npz", out="model", widths=[8], blocks=[1], sigma=0.2, images=4, batch=4)
    assert load_denoiser("model")(torch.zeros(1, 1, 8, 8), 0.2).shape == (1, 1, 8, 8)
    file_survives("model/config.json", text, lambda: load_denoiser("model"))


def test_a_trained_classifiers_config():
    np.savez("a.npz", images=np.zeros((24, 8, 8), np.uint8), labels=["a", "b"] * 12)
    train("classifier", "a.npz", out="model", architecture="resnet-8", images=4, batch=4)
    assert list(load_classifier("model").labels) == ["a", "b"]
    file_survives("model/config.json", text, lambda: load_classifier("model"))


@pytest.mark.parametrize(("pattern", "mutate"), [("run.json", text), ("*/*.npz", spliced)])
def test_run_folders(pattern, mutate):
    resume = partial(try_out, methods=["jpeg"], out="run")
    first = resume()
    assert resume()["results"] == first["results"]
    shutil.copytree("run", "whole")
    stored = min(Path("run").glob(pattern))

    def read(content):
        shutil.rmtree("run")
        shutil.copytree("whole", "run")
        stored.write_bytes(content)
        resume()

    survives(mutate(stored.read_bytes()), read)


def words(valid):
    return text(valid.encode()).map(os.fsdecode) | st.text(max_size=12)


def priced(*flags):
    """Reads the options and loads the models, and attacks nothing."""
    return command("evaluate", "--data=a.npz", "--classifier=small_models:brightness", "--dry-run", *flags)


def test_methods():
    valid, options = "ddpm,steps=3,sigma=8/255,solver=heun", {"denoiser": "small_models:gaussian"}
    *_, method = try_out(methods=[valid], **options)["methods"].values()
    assert method["settings"].items() >= {"steps": 3, "sigma": 8 / 255, "solver": "heun"}.items()
    Image.fromarray(IMAGES[0]).save("a.png")
    flags = ["a.png", "--out=out", "--denoiser=small_models:gaussian"]
    survives(words(valid), lambda method: command("purify", *flags, f"--method={method}"))


def test_attacks():
    valid = "pgd-eot,steps=3,step_size=2/255,loss=ce"
    (attack,) = try_out(attacks=[valid])["attacks"].values()
    assert attack.items() >= {"steps": 3, "step_size": 2 / 255, "loss": "ce"}.items()
    survives(words(valid), lambda attack: priced("--method=none", f"--attack={attack}"))


@pytest.mark.parametrize("norm", ["linf", "L2"])
def test_budgets(norm):
    def read(eps):
        threat = try_out(norm=norm, eps=eps)["threat"]
        assert try_out(norm=norm, eps=threat["eps"])["threat"] == threat
        return threat

    assert read("4/255") == {"norm": norm.lower(), "eps": "4/255", "eps_value": 4 / 255}
    survives(words("8/255") | st.floats().map(str), read)


def test_sizes():
    def export(size, denoiser="gone.safetensors"):
        command("export", "--out=a.onnx", "--method=one-shot", f"--denoiser={denoiser}", f"--size={size}")

    export("12x8", "small_models:gaussian")
    assert [side.dim_value for side in onnx.load("a.onnx").graph.input[0].type.tensor_type.shape.dim[2:]] == [12, 8]
    survives(words("224x160"), lambda size: fails_after_reading("--size", partial(export, size)))
