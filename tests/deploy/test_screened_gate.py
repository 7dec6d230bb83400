"""A gate from `screen` must meet the same images, and give the same scores, in every command."""

import tomllib
from pathlib import Path

import onnxruntime
import pytest
import torch
from gate_toys import Fragile, honest
from torch import nn
from torch.nn import functional

from unperturb import UnperturbError, evaluate, load_defence, screen, tune
from unperturb.cli.app import run
from unperturb.deploy.options import ServeConfig
from unperturb.deploy.pipeline import Pipeline
from unperturb.models.classifier import Classifier, Preprocessing
from unperturb.runtime.precision import has_int8

SETTINGS = "out/settings.toml"
SIZED, PLAIN = "test_screened_gate:sized", "test_screened_gate:plain"
pytestmark = pytest.mark.usefixtures("scratch_folder")


def plain():
    """It takes any size, and only colour."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def sized():
    return Classifier(plain(), Preprocessing(size=(8, 8), resize=8, mean=(0, 0, 0), std=(1, 1, 1)), None)


def pictures(count, side=8):
    return (255 * functional.interpolate(honest(count, noise=0.05)[0], side, mode="bilinear")).round() / 255


def calibrated(model=PLAIN, side=8, **options):
    options = {"method": "bit-depth", "false_alarms": 0.1, "out": "out", "set": "faint_noise=0"} | options
    return screen(pictures(4, side), model, clean=pictures(24, side), **options)


def export(model, *options):
    return run(["export", "--classifier", model, "--method", SETTINGS, "--out", "gate.onnx", *options])


@pytest.mark.usefixtures("quick_tracing")
def test_an_export_that_resizes_gives_the_screens_scores():
    expected = calibrated(SIZED, side=13)
    assert export(SIZED) == 0
    (score,) = onnxruntime.InferenceSession("gate.onnx").run(["score"], {"images": pictures(4, 13).numpy()})
    torch.testing.assert_close(torch.from_numpy(score), expected.score, atol=2e-3, rtol=0)


@pytest.mark.usefixtures("quick_tracing")
def test_an_export_takes_only_the_size_that_was_screened(capsys):
    calibrated(side=13, size=6)
    assert export(PLAIN) == 0
    assert onnxruntime.InferenceSession("gate.onnx").get_inputs()[0].shape[2:] == [6, 6]
    assert export(PLAIN, "--size", "13") == export(SIZED) == 2
    assert " ".join(capsys.readouterr().err.split()).count("were set at --size 6") == 2


@pytest.mark.skipif(not has_int8(), reason="int8 needs an x86 CPU")
def test_the_precision_is_kept_by_export_and_another_draws_a_warning():
    from unperturb.deploy.onnx.export import OnnxExport
    from unperturb.deploy.options import ExportConfig

    calibrated(method="auto", precision="int8", device="cpu")
    job = OnnxExport(ExportConfig(method=SETTINGS, classifier=PLAIN, out="gate.onnx"))
    assert job.preprocessor.describe()["precision"] == "int8"
    with pytest.warns(UserWarning, match="set at --precision int8, and this run has float32"):
        load_defence(SETTINGS, plain(), precision="float32")
    report = evaluate(pictures(2), plain(), [SETTINGS], [], draws=1, precision="float32")
    assert any("set at --precision int8" in each["message"] for each in report["warnings"])


def test_a_grey_picture_is_widened_as_the_clean_ones_were():
    calibrated()
    grey = pictures(2)[:, :1]
    alone, widened = (screen(each, PLAIN, method=SETTINGS).score for each in (grey, grey.expand(-1, 3, -1, -1)))
    assert torch.equal(alone, widened)
    pipeline = Pipeline.load(ServeConfig(method=SETTINGS, classifier=PLAIN), print)
    assert len(pipeline.query(grey[0], classify=True).image) == 3


def test_a_file_written_with_a_changed_purifier_goes_on_warning():
    calibrated()
    with pytest.warns(UserWarning, match="another bits"):
        screen(pictures(2), PLAIN, method=SETTINGS, set="bits=1", out="screened")
    options = {"tries": {"share": [0, 0.3]}, "set": "bits=1", "attacks": ["pgd-transfer,steps=1"], "eps": 1e-4}
    tune(pictures(6).flip(3), plain(), SETTINGS, max_drop=1, out="tuned", **options)
    for folder in ("screened", "tuned"):
        with pytest.warns(UserWarning, match="another bits"):
            load_defence(f"{folder}/settings.toml", plain())


def test_settings_after_the_files_name_do_not_let_it_be_overwritten():
    calibrated()
    with pytest.raises(UnperturbError, match="is an input"):
        screen(pictures(2), PLAIN, method=f"{SETTINGS},bits=1", out="out")
    assert "bits" not in tomllib.loads(Path(SETTINGS).read_text())


def test_serve_refuses_a_gate_whose_task_has_no_one_class():
    calibrated(task="multilabel")
    with pytest.raises(UnperturbError, match="/classify"):
        Pipeline.load(ServeConfig(method=SETTINGS, classifier=PLAIN), print)


@pytest.mark.parametrize("size", ["0", "-3", '"huge"'])
def test_a_wrong_size_in_the_file_is_refused(size):
    Path("gate.toml").write_text(f'method = "gated"\nmax_collapse = 1\n[tuning]\nsize = {size}')
    with pytest.raises(UnperturbError, match="setting size"):
        load_defence("gate.toml", Fragile())


def test_a_task_that_is_no_name_is_refused():
    with pytest.raises(UnperturbError, match="there is no task 5"):
        calibrated(set="task=5")


def retrained():
    (model := plain())[0].reset_parameters()
    return model


def renormalised():
    return sized().renormalised([0.5] * 3, [0.25] * 3)


def with_softmax():
    return nn.Sequential(plain(), nn.Softmax(1)).double().eval()


@pytest.mark.parametrize("model", ["retrained", "renormalised"])
def test_thresholds_are_refused_for_another_model(model, capsys):
    calibrated()
    with pytest.raises(UnperturbError, match="set for another model"):
        screen(pictures(2), spec := f"test_screened_gate:{model}", method=SETTINGS)
    with pytest.raises(UnperturbError, match="set for another model"):
        Pipeline.load(ServeConfig(method=SETTINGS, classifier=spec), print)
    with pytest.raises(UnperturbError, match="set for another model"):
        load_defence(SETTINGS, spec)
    assert export(spec) == 2
    assert "set for another model" in capsys.readouterr().err


def test_thresholds_serve_for_the_same_model_in_another_form():
    expected = calibrated().score
    torch.testing.assert_close(
        screen(pictures(4), with_softmax(), method=SETTINGS).score, expected, atol=1e-3, rtol=0
    )
