"""The two promises: programs written against a release keep working, and what it stored opens and resumes."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import toys
from release import commands
from safetensors.torch import load_file
from torch.testing import assert_close

import unperturb
from unperturb.cli.app import run

FROZEN = Path(__file__).parent / "release"
SURFACE = json.loads((FROZEN / "0e2c6e2.json").read_text())
# They name a model or a program, and are no result.
NAMES = {"weights", "fingerprint", "denoiser", "versions", "command", "message"}


@pytest.fixture
def stored(scratch_folder):
    shutil.unpack_archive(FROZEN / "0e2c6e2.zip")


def finish(command, out):
    assert run([*command.split(), "--out", out]) == 0


def assert_holds(found, released, place="report"):
    """`found` has every key of `released`, and its values up to rounding."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in found, f"{place} lacks {key}"
            if key not in NAMES:
                assert_holds(found[key], value, f"{place}.{key}")
    elif isinstance(released, list):
        assert len(found) == len(released), place
        for number, pair in enumerate(zip(found, released, strict=True)):
            assert_holds(*pair, f"{place}[{number}]")
    else:
        assert found == (pytest.approx(released, 0.01, 0.01) if isinstance(released, float) else released), place


def test_every_public_name_takes_its_arguments():
    now = commands.public_names()
    for name, parameters in SURFACE["names"].items():
        bare = [each.strip("*=") for each in now[name]]
        positional = [each.strip("=") for each in parameters if each[0] != "*" and each != "settings"]
        assert bare[: len(positional)] == positional, name
        assert {each.strip("*=") for each in parameters} <= set(bare), name
        required = [{each.strip("*") for each in side if each[-1] != "="} for side in (now[name], parameters)]
        assert required[0] - {"options"} <= required[1], name


def test_every_flag_is_still_there():
    now = commands.flags()
    assert {command: sorted({*flags} - {*now[command]}) for command, flags in SURFACE["flags"].items()} == {
        command: [] for command in SURFACE["flags"]
    }


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("name", commands.RUNS)
def test_an_interrupted_run_resumes_to_the_report_of_its_release(name):
    kept = {path: path.read_bytes() for path in Path(name).rglob("*.npz")}
    finish(commands.RUNS[name], name)
    assert_holds(json.loads(Path(name, "report.json").read_text()), json.loads(Path(f"{name}.json").read_text()))
    assert kept == {path: path.read_bytes() for path in kept} != {}
    if name == "reproduce":  # whose units are named by their settings: new names would mean that none was reused
        assert len(list(Path(name).rglob("*.npz"))) == 2 * len(kept)
    if name == "tune":
        ours, theirs = (tomllib.loads(Path(path).read_text()) for path in ("tune/settings.toml", "tuned.toml"))
        assert (ours["sigma"], ours["tuning"]) == (theirs["sigma"], theirs["tuning"])


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize(("name", "command"), [("denoiser", commands.TRAIN), ("guided", commands.TRAIN_GUIDED)])
def test_an_interrupted_training_resumes_to_the_same_weights(name, command, capsys):
    finish(command, f"{name}-stopped")
    assert "Resuming at" in capsys.readouterr().err
    assert_close(*(load_file(f"{name}{end}/model.safetensors") for end in ("-stopped", "")), atol=2e-3, rtol=0)
    finish(command, name)
    assert "already holds" in capsys.readouterr().err


@pytest.mark.usefixtures("stored")
def test_settings_files_and_trained_models_give_what_they_gave():
    images, key, outputs = (
        toys.at_distances([0.1, 1])[0],
        unperturb.Key(0, generator="pcg64"),
        np.load("outputs.npz"),
    )
    for name in ("settings.toml", "tuned.toml"):
        purified = unperturb.load_purifier(name, precision="float32")(images, key=key)
        assert purified.numpy() == pytest.approx(outputs[name], abs=1e-4)
    purified = unperturb.load_purifier(denoiser="default@1", precision="float32")(images, key=key)
    assert purified.numpy() == pytest.approx(outputs["auto"], abs=1e-4)
    assert unperturb.load_classifier("./resnet")(images).numpy() == pytest.approx(outputs["resnet"], abs=1e-4)


@pytest.mark.usefixtures("stored")
def test_an_export_is_replaced_by_one_that_computes_the_same():
    def read():
        metadata = {each.key: json.loads(each.value) for each in onnx.load("export.onnx").metadata_props}
        return metadata, onnxruntime.InferenceSession("export.onnx").run(["purified"], inputs)[0]

    shape = onnxruntime.InferenceSession("export.onnx").get_inputs()[1].shape[1:]
    noise = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    inputs = {"images": toys.at_distances([0.1, 1])[0].numpy(), "noise": noise}
    before = read()
    finish(commands.EXPORT, "export.onnx")
    after = read()
    assert_holds(after[0], before[0])
    assert after[1] == pytest.approx(before[1], abs=1e-5)
