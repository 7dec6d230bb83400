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
FIRST, SECOND = RELEASES = tuple(commands.RUNS)
each_release = pytest.mark.parametrize("release", RELEASES)
KEYWORDS = ("settings", "options")  # as in **settings
# They name a model or a program, and are no result.
NAMES = {"weights", "fingerprint", "denoiser", "versions", "command", "message", "verdict"}


@pytest.fixture
def stored(scratch_folder, release):
    shutil.unpack_archive(FROZEN / f"{release}.zip")
    with commands.without_bfloat16():
        yield


@pytest.fixture
def surface(release):
    return json.loads((FROZEN / f"{release}.json").read_text())


def each_command(by_release):
    cases = [pytest.param(r, n, c, id=f"{r}-{n}") for r, named in by_release.items() for n, c in named.items()]
    return pytest.mark.parametrize(("release", "name", "command"), cases)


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


@each_release
def test_every_public_name_takes_its_arguments(surface):
    now = commands.public_names()
    for name, parameters in surface["names"].items():
        bare = [each.strip("*=") for each in now[name]]
        positional = [each.strip("=") for each in parameters if each[0] != "*" and each not in KEYWORDS]
        assert bare[: len(positional)] == positional, name
        assert {each.strip("*=") for each in parameters} <= set(bare), name
        required = [{each.strip("*") for each in side if each[-1] != "="} for side in (now[name], parameters)]
        assert required[0] - {"options"} <= required[1], name


@each_release
def test_every_flag_is_still_there(surface):
    now = commands.flags()
    assert {command: sorted({*flags} - {*now[command]}) for command, flags in surface["flags"].items()} == {
        command: [] for command in surface["flags"]
    }


@pytest.mark.usefixtures("stored")
@each_command(commands.RUNS)
def test_an_interrupted_run_resumes_to_the_report_of_its_release(name, command):
    kept = {path: path.read_bytes() for path in Path(name).rglob("*.npz")}
    finish(command, name)
    found, released = (json.loads(path.read_text()) for path in (Path(name, "report.json"), Path(f"{name}.json")))
    assert_holds(*(map(toys.untimed, (found, released)) if "milliseconds" in released else (found, released)))
    assert kept == {path: path.read_bytes() for path in kept} != {}
    if command.startswith("reproduce"):  # whose units are named by their settings, and so would not be reused
        assert len(list(Path(name).rglob("*.npz"))) <= 2 * len(kept)
    if name == "tune":
        ours, theirs = (tomllib.loads(Path(path).read_text()) for path in ("tune/settings.toml", "tuned.toml"))
        assert (ours["sigma"], ours["tuning"]) == (theirs["sigma"], theirs["tuning"])


@pytest.mark.usefixtures("stored")
@each_release
def test_what_a_release_finished_is_not_computed_again_and_the_run_can_grow():
    """Its stored answers are replaced with a class that no model gives, which the report must then show."""
    kept = list(Path("evaluate/shards").glob("*.npz"))
    marked = 0
    for path in kept:
        arrays = dict(np.load(path))
        for name in (name for name in arrays if name.endswith("predictions")):
            arrays[name] = np.ones_like(arrays[name]) * 7
            marked += len(arrays[name])
        np.savez(path, **arrays)
    Path("evaluate/report.tex").write_text("mine")
    before = Path("evaluate/run.json").read_text()
    finish(commands.RUNS[FIRST]["evaluate"] + " --dry-run", "evaluate")
    assert Path("evaluate/run.json").read_text() == before
    for more in ("", " --method jpeg"):
        finish(commands.RUNS[FIRST]["evaluate"] + more, "evaluate")
        found = Path("evaluate/predictions.csv").read_text().count(",undecided")
        assert found > 0.8 * marked  # the check with no budget is not in that file
    assert (Path("evaluate/report.tex").read_text() == "mine") == ('"format_version": 1' in before)


@pytest.mark.usefixtures("stored")
@each_command(commands.TRAININGS)
def test_an_interrupted_training_resumes_to_the_same_weights(name, command, capsys):
    finish(command, f"{name}-stopped")
    assert "Resuming at" in capsys.readouterr().err
    resumed, whole = (load_file(f"{name}{end}/model.safetensors") for end in ("-stopped", ""))
    assert resumed.keys() == whole.keys()
    # A remover's last steps meet today's attacks and loss, which the denoiser behind it hardly feels.
    alike = [key for key in whole if not key.startswith("remover.")]
    most = 2e-3 if len(alike) == len(whole) else 5e-3
    assert_close(*({key: each[key] for key in alike} for each in (resumed, whole)), atol=most, rtol=0)
    finish(command, name)
    assert "already holds" in capsys.readouterr().err


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("release", [SECOND])
def test_settings_files_and_trained_models_give_what_they_gave():
    found = commands.outputs()
    for name, released in np.load("outputs.npz").items():
        assert found[name] == pytest.approx(released, abs=1e-4), name


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("release", [FIRST])
def test_those_of_the_first_release_do_so_with_its_generator():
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
@pytest.mark.parametrize("release", [SECOND])
@pytest.mark.parametrize("name", ["purify.toml", "mani.toml"])
def test_settings_written_from_an_older_file_keep_its_defaults(name):
    tries = {"lam": [0.75, 1]}
    options = {"attacks": ["pgd-transfer,steps=1"], "eps": "1/255", "max_drop": 1, "draws": 1, "out": "again"}
    report = unperturb.tune("data.npz", "toys:linear", name, tries=tries, **options)
    new, old = (
        unperturb.load_purifier(each, lam=report["settings"]["lam"]) for each in ("again/settings.toml", name)
    )
    assert new.describe() == old.describe()
    assert new.rounds == old.rounds != unperturb.load_purifier(report["settings"]["method"]).rounds
    assert unperturb.load_purifier(name, guides=[]).rounds[0].guides == ()


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("release", [SECOND])
@pytest.mark.parametrize(("out", "store", "calls"), [("new", "reproduce/store", 5), ("reproduce", "new", 15)])
def test_an_experiment_has_the_defaults_of_its_folder_whatever_its_store(out, store, calls):
    finish(f"{commands.RUNS[SECOND]['reproduce']} --store {store} --skip PGD", out)
    results = json.loads(Path(out, "report.json").read_text())["results"]
    assert [each["calls"] for each in results if each["row"] == "Purify++"] == [calls]


@pytest.mark.usefixtures("stored")
@each_release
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
