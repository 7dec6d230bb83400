"""`unperturb export`, and its file as a user runs it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from small_models import smooth_images

import unperturb
from unperturb import Defended, Key, load_classifier, load_purifier
from unperturb.cli.app import run
from unperturb.defences.base import Defence
from unperturb.models.trained import DenoiserConfig, save_trained
from unperturb.purify.denoisers import ALARM, correction_size
from unperturb.runtime.precision import has_int8

CHEAP = ["--denoiser", "small_models:gaussian", "--method", "one-shot"]
pytestmark = pytest.mark.usefixtures("scratch_folder", "quick_tracing")


def whole():
    return Defence(torch.nn.Flatten())


def randomised(network):
    torch.manual_seed(0)
    for weight in network.parameters():  # some start at zero, which would hide the layers before them
        torch.nn.init.normal_(weight, std=0.2)
    return network


@pytest.fixture(scope="module")
def defended(tmp_path_factory, quick_tracing):
    """A settings file names a folder, so there are paths that could leak."""
    folder = tmp_path_factory.mktemp("private")
    config = DenoiserConfig(channels=1, widths=(4, 4), blocks=(1, 1), preconditioning="vp")
    save_trained(folder / "mine", config, randomised(config.network()))
    (folder / "tuned.toml").write_text('method = "one-shot"\ndenoiser = "mine"\nsigma = 0.4\n')
    options = ["--method", str(folder / "tuned.toml"), "--classifier", "mnist-lenet", "--noise-input"]
    assert run(["export", "--out", str(folder / "model.onnx"), *options]) == 0
    return folder / "model.onnx"


def test_it_resizes_and_then_purifies_as_torch_would(defended):
    purifier = load_purifier("one-shot", defended.parent / "mine", sigma=0.4, precision="float32", device="cpu")
    model = Defended(purifier, load_classifier("mnist-lenet", device="cpu"))
    session = onnxruntime.InferenceSession(defended)
    assert [value.shape for value in session.get_outputs()] == [["batch", 10]]
    for batch, *size in ((1, 28, 28), (5, 33, 47), (2, 1, 1), (1, 3, 384)):
        images = smooth_images(batch, 1, *size)
        resized = model.classifier.resize(images)
        noise = Key(1).fold(0).fold("noise").normal(resized)[:, None]
        (logits,) = session.run(["logits"], {"images": images.numpy(), "noise": noise.numpy()})
        with torch.no_grad():
            np.testing.assert_allclose(logits, model(resized, key=Key(1)), atol=2e-4)


@pytest.mark.skipif(not has_int8(), reason="int8 needs an x86 CPU")
def test_a_gate_in_int8_answers_as_torch_does(tmp_path, capsys):
    """Its shortcut clears the first image, and the second is flagged."""
    config = DenoiserConfig(
        channels=1, architecture="light", widths=(4,), blocks=(1,), remover=(4,), preconditioning="edm", sigma=0.2
    )
    save_trained(tmp_path, config, randomised(config.network()))
    images = torch.stack([torch.full((1, 28, 28), 0.5), Key(0).normal(torch.empty(1, 1, 28, 28))[0].sigmoid()])
    sizes = 255 * load_purifier(denoiser=tmp_path).correction(images).square().mean((1, 2, 3)).sqrt()
    limit = sizes.mean().item()
    method = f"gated,max_correction={limit},clear_below={limit},max_collapse=50,levels=1"
    options = ["--denoiser", str(tmp_path), "--classifier", "mnist-lenet", "--precision", "int8", "--noise-input"]
    assert run(["export", "--out", "gate.onnx", "--method", method, *options, "--size", "28"]) == 0
    assert "-> logits (batch, 10), score (batch), flagged (batch)" in capsys.readouterr().err

    noise = torch.stack([key.normal(images) for key in (Key(1).fold("faint"), Key(1).fold(0).fold("noise"))], 1)
    session = onnxruntime.InferenceSession("gate.onnx")
    logits, score, flagged = session.run(None, {"images": images.numpy(), "noise": noise.numpy()})
    gate = unperturb.load_defence(method, "mnist-lenet", denoiser=tmp_path, precision="int8", device="cpu")
    expected = gate.decide(images, Key(1))
    assert flagged.tolist() == expected.flagged.tolist() == [False, True]
    np.testing.assert_allclose(score, expected.score, rtol=1e-2)
    np.testing.assert_allclose(logits, expected.outputs, atol=0.05)
    model = onnx.load("gate.onnx")
    assert onnx.TensorProto.INT8 in {weight.data_type for weight in model.graph.initializer}
    assert {node.domain for node in model.graph.node} == {""}  # other runtimes read no functions


@pytest.mark.parametrize("size", [[], ["--size", "28"]])
def test_an_adaptive_purifier_picks_each_images_sigma_as_torch_does(tmp_path, size):
    sizes = {
        "channels": 1,
        "widths": (4,),
        "blocks": (1,),
        "remover": (4,),
        "sigma": 0.2,
        "sigma_factors": (0.5, 2),
        "remover_limit": 1,
    }
    network = (config := DenoiserConfig(architecture="light", preconditioning="vp", **sizes)).network()
    randomised(network).remover.unet.stem.bias.data.zero_()  # so it finds nothing in plain grey
    save_trained(tmp_path, config, network)
    images = torch.stack([torch.full((1, 28, 28), 0.5), Key(0).normal(torch.empty(1, 1, 28, 28))[0].sigmoid()])
    purifier = load_purifier(denoiser=tmp_path, precision="float32", device="cpu")
    assert (correction_size(purifier.correction(images)) > ALARM).tolist() == [False, True]
    options = ["--denoiser", str(tmp_path), "--precision", "float32", "--noise-input", *size]
    assert run(["export", "--out", "auto.onnx", *options]) == 0
    noise = Key(1).fold(0).fold("noise").normal(images)[:, None]
    session = onnxruntime.InferenceSession("auto.onnx")
    (purified,) = session.run(None, {"images": images.numpy(), "noise": noise.numpy()})
    np.testing.assert_allclose(purified, purifier(images, Key(1)), atol=1e-4)


def test_a_guard_answers_as_torch_does():
    method, images = "guarded,guard=mnist-lenet,bonus=3", smooth_images(3, 1, 28, 28)
    assert run(["export", "--out", "guard.onnx", "--method", method, "--classifier", "mnist-lenet"]) == 0
    (logits,) = onnxruntime.InferenceSession("guard.onnx").run(None, {"images": images.numpy()})
    bare = load_classifier("mnist-lenet", precision="float32", device="cpu")(images)
    np.testing.assert_allclose(logits, bare + 3 * torch.eye(10)[bare.argmax(1)], atol=2e-4)


def probable_guard():
    return torch.nn.Sequential(load_classifier("mnist-wrn", device="cpu"), torch.nn.Softmax(1))


def test_a_guard_that_gives_probabilities_is_exported_with_the_bonus_from_clean_images():
    method = "guarded,guard=test_export_cli:probable_guard,max_loss=0.2,clean=clean.npy"
    np.save("clean.npy", images := smooth_images(8, 1, 28, 28))
    assert run(["export", "--out", "guard.onnx", "--method", method, "--classifier", "mnist-lenet"]) == 0
    (logits,) = onnxruntime.InferenceSession("guard.onnx").run(None, {"images": images.numpy()})
    defence = unperturb.load_defence(method, "mnist-lenet", device="cpu")
    np.testing.assert_allclose(logits, defence(images), atol=1e-3)
    assert defence.bonus > 0


def test_the_file_has_its_settings_and_no_paths(defended):
    onnx.checker.check_model(defended)
    properties = {each.key: json.loads(each.value) for each in onnx.load(defended).metadata_props}
    settings = properties["unperturb"]
    assert [settings[role] for role in ("method", "denoiser", "classifier")] == [
        "tuned.toml",
        "mine",
        "mnist-lenet",
    ]
    assert settings["rounds"][0]["sigmas"] == [0.4, 0]
    assert settings["rounds"][0]["solver"] == {"type": "Exponential", "lam": 1}
    for path in (defended.parent.name, Path(unperturb.__file__).parent, "site-packages", '.py"'):
        assert str(path).encode() not in defended.read_bytes()


@pytest.mark.parametrize(
    ("options", "radii"),
    [("--size 8", [3, 2]), ("--size 2x65", [5 * 32 / 224] * 2), ("--size 8 --set phase_radius=0", [3, 0])],
)
def test_the_file_states_the_radii_that_its_size_chose(options, radii):
    method = ["--method", "mani-pure,steps=1,noise=white", "--denoiser", "small_models:gaussian"]
    assert run(["export", "--out", "model.onnx", *method, *options.split()]) == 0
    (settings,) = (json.loads(each.value) for each in onnx.load("model.onnx").metadata_props)
    (guide,) = settings["rounds"][0]["guides"]
    assert [guide["amplitude_radius"], guide["phase_radius"]] == pytest.approx(radii)


def test_each_process_draws_its_own_noise(capfd):
    assert run(["export", "--out", "new/model.onnx", *CHEAP]) == 0
    out, err = capfd.readouterr()
    assert out == f"{Path('new/model.onnx')}\n"
    lines = [*filter(None, err.splitlines())]  # an older Rich leaves a blank line for its progress bar
    assert lines[2] == "images (batch, 3, height, width) -> purified (batch, 3, height, width)"
    assert "workers that fork" in lines[3]
    assert len(lines) == 5
    script = (
        "import numpy, onnxruntime; session = onnxruntime.InferenceSession('new/model.onnx');"
        "print(abs(session.run(None, {'images': numpy.full((1, 3, 2, 2), 0.5, 'f')})[0] - 0.5).round(4))"
    )
    assert len({subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)}) == 2


FORKING = """
import os, secrets, numpy, onnxruntime
preloaded = onnxruntime.InferenceSession("model.onnx")
for worker in range(3):
    if not (child := os.fork()):
        onnxruntime.set_seed(secrets.randbits(31))
        session = onnxruntime.InferenceSession("model.onnx")
        (purified,) = session.run(None, {"images": numpy.full((1, 3, 1, 2), 0.5, "f")})
        print(abs(purified - 0.5).round(4).tolist(), flush=True)
        os._exit(0)
    os.waitpid(child, 0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_forked_workers_that_follow_the_advice_draw_their_own_noise():
    assert run(["export", "--out", "model.onnx", *CHEAP]) == 0
    assert len(set(subprocess.check_output([sys.executable, "-c", FORKING]).splitlines())) == 3


def test_bit_depth_is_exported(capfd):
    assert run(["export", "--out", "model.onnx", "--method", "bit-depth,bits=2"]) == 0
    capfd.readouterr()
    session, images = onnxruntime.InferenceSession("model.onnx"), torch.rand(2, 3, 5, 7).numpy()
    np.testing.assert_allclose(
        session.run(["purified"], {"images": images})[0], (3 * images).round() / 3, atol=1e-6
    )
    assert capfd.readouterr().err == ""
    assert json.loads(session.get_modelmeta().custom_metadata_map["unperturb"]) == {
        **dict.fromkeys(("denoiser", "classifier", "sigma")),
        "format_version": 1,
        "method": "bit-depth",
        "calls": 1,
        "rounds": [],
        "settings": {"bits": 2},
    }


def test_only_its_own_file_is_replaced_unasked(defended, capsys):
    Path("theirs.onnx").write_bytes(b"someone's work")
    assert run(["export", "--out", "theirs.onnx", *CHEAP]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert Path("theirs.onnx").read_bytes() == b"someone's work"
    shutil.copy(defended, "ours.onnx")
    assert (
        run(["export", "--out", "ours.onnx", *CHEAP, "--size", "4x6", "--classifier", "small_models:brightness"])
        == 0
    )
    assert "images (batch, 3, 4, 6) -> logits (batch, 2)" in capsys.readouterr().err
    labels = onnxruntime.InferenceSession("ours.onnx").get_modelmeta().custom_metadata_map["labels"]
    assert json.loads(labels) == ["dark, dim", "[bold]light"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "kept.onnx", "--classifier", "./kept.onnx"], "one of the inputs"),
        (["--out", "kept.onnx", "--denoiser", "folder"], "one of the inputs"),
        (["--out", "folder/config.json"], "ends in .onnx"),
        (["--out", "kept.onnx/model.onnx"], "cannot write"),
        (["--out", "kept.onnx", "--size", "0x4"], "--size is"),
        (["--out", "kept.onnx", "--size", "big"], "--size is"),
        (["--out", "kept.onnx", "--precision", "bfloat16"], "float32"),
        (["--out", "kept.onnx", "--device", "cuda"], "CPU"),
        (["--out", "kept.onnx", "--method", "cgdm"], "cannot be exported"),
        (["--out", "kept.onnx", "--method", "gated"], "needs a --classifier"),
        (
            ["--out", "kept.onnx", "--method", f"{__name__}:whole", "--classifier", "mnist-lenet"],
            "images into images",
        ),
        (["--out", "kept.onnx", "--method", "jpeg"], "jpeg cannot be exported"),
        (["--out", "kept.onnx", "--method", "bit-depth", "--noise-input"], "adds no noise"),
        (["--out", "kept.onnx", "--method", "bit-depth", "--classifier", "own_parts:InTuple"], "one tensor"),
        (["--out", "kept.onnx", *CHEAP, "--classifier", "small_models:broken"], "cannot be exported"),
    ],
)
def test_a_refusal_changes_nothing(arguments, message, capsys):
    Path("kept.onnx").write_bytes(b"weights")
    Path("folder").mkdir()
    Path("folder/model.safetensors").hardlink_to("kept.onnx")
    assert run(["export", "--overwrite", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert Path("kept.onnx").read_bytes() == b"weights"
    assert {path.name for path in Path().rglob("*")} == {"kept.onnx", "folder", "model.safetensors"}


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert run(["export", "--out", "model.onnx"]) == 2
    assert 'pip install "unperturb[onnx]"' in capsys.readouterr().err
