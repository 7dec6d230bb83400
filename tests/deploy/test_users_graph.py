"""`export` around a user's own ONNX file. The oracles are that file under ONNX Runtime, and the gate in torch."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

from unperturb import load_defence
from unperturb.cli.app import run

pytestmark = [
    pytest.mark.usefixtures("scratch_folder", "quick_tracing"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
IMAGES = torch.randint(256, (5, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255
CALM_GATE = "gated,purifier=bit-depth,max_collapse=99,faint_noise=0"


class Network(nn.Module):
    def __init__(self, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.convolution, self.linear, self.before, self.after = nn.Conv2d(3, 4, 3), nn.Linear(4, 3), before, after

    def forward(self, x):
        return self.after(self.linear(self.convolution(self.before(x)).relu().mean((2, 3))))


def save(network, example=IMAGES[:2], free=True, opset=17, outputs=("out",)):
    axes = {"images": {0: "n"}} if free else None
    names = {"input_names": ["images"], "output_names": [*outputs]}
    torch.onnx.export(
        network, (example,), "own.onnx", dynamic_axes=axes, opset_version=opset, dynamo=False, **names
    )


def results(path, images):
    return onnxruntime.InferenceSession(path).run(None, {"images": np.asarray(images)})


def export(method, *flags, model="own.onnx"):
    assert run(["export", "--method", method, "--classifier", model, "--out", "whole.onnx", *flags]) == 0
    onnx.checker.check_model("whole.onnx")
    return results("whole.onnx", IMAGES)


def weights(path):
    return sorted(onnx.numpy_helper.to_array(each).tobytes() for each in onnx.load(path).graph.initializer)


@pytest.mark.parametrize(("opset", "batch"), [(11, None), (20, 2)])
def test_any_opset_and_batch_size_keep_their_answers_and_weights(opset, batch):
    save(network := Network(), free=batch is None, opset=opset)
    Path("names.txt").write_text("\ufeffcat\r\nchien, é\r\nbird\r\n\r\n", "utf-8")
    logits, _, flagged = export(CALM_GATE, "--classes", "names.txt")
    np.testing.assert_allclose(logits, network(IMAGES).detach(), atol=1e-6)
    assert not flagged.any()
    assert [weights("whole.onnx").count(each) for each in weights("own.onnx") if len(each) > 8] == [1] * 4
    metadata = onnxruntime.InferenceSession("whole.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == ["cat", "chien, é", "bird"]


def test_a_gate_without_other_noise_takes_its_faint_noise_as_an_input():
    save(network := Network())
    method = "gated,purifier=bit-depth,max_collapse=99,faint_noise=20"
    assert run(["export", "--method", method, "--classifier", "own.onnx", "--out", "w.onnx", "--noise-input"]) == 0
    images, noise = (128 * IMAGES).round() / 255, torch.randn(5, 1, 3, 8, 8)
    logits, *_ = onnxruntime.InferenceSession("w.onnx").run(
        None, {"images": images.numpy(), "noise": noise.numpy()}
    )
    seen = images + 20 / 255 * images.amax((1, 2, 3), keepdim=True) * noise[:, 0]
    np.testing.assert_allclose(logits, network(seen.clamp(0, 1)).detach(), atol=1e-6)


def test_bytes_with_channels_last_and_a_second_output():
    pixels = (255 * IMAGES).round().byte().permute(0, 2, 3, 1)
    network = Network(lambda x: x.permute(0, 3, 1, 2) / 255, lambda x: (x.argmax(1), x))
    save(network, pixels, outputs=("label", "logits"))
    np.testing.assert_allclose(export("bit-depth,bits=8")[0], results("own.onnx", pixels)[1], atol=1e-6)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = [{"images": IMAGES.numpy()}]

    def get_next(self):
        return self.batches.pop() if self.batches else None


@pytest.mark.parametrize("kind", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_graph_stays_quantised(kind):
    save(Network())
    if kind == "dynamic":
        quantization.quantize_dynamic("own.onnx", "int8.onnx", weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static("own.onnx", "int8.onnx", Calibration(), quantization.QuantFormat[kind])
    logits, *_ = export(CALM_GATE, model="int8.onnx")
    expected = np.concatenate([results("int8.onnx", image[None])[0] for image in IMAGES])
    np.testing.assert_allclose(logits, expected, atol=1e-6)
    assert np.abs(expected - results("own.onnx", IMAGES)[0]).max() > 1e-5


class Confident(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.end = end

    def forward(self, x):
        return self.end(300 * (x.mean((2, 3)) - 0.5))


@pytest.mark.parametrize("end", [lambda x: x.softmax(1), lambda x: x[:, :1].sigmoid()], ids=["softmax", "sigmoid"])
def test_a_gate_reads_the_logits_behind_probabilities_that_round_to_zero_and_one(end):
    """Four levels turn 204 into 170 and 51 into 85, each of which moves a logit by 40."""
    save(Confident(end))
    images = torch.tensor([[204, 51, 20], [204, 20, 20], [230, 20, 20]])[..., None, None].repeat(1, 1, 8, 8) / 255
    assert results("own.onnx", images)[0][:, 0].tolist() == [1, 1, 1]
    export(method := "gated,purifier=bit-depth,bits=2,max_collapse=1,faint_noise=0,levels=1")
    probabilities, score, flagged = results("whole.onnx", images)
    expected = load_defence(method, "own.onnx").decide(images)
    assert score[0] == pytest.approx(80 if probabilities.shape[1] == 3 else 40, abs=0.01)
    np.testing.assert_allclose(score, expected.score, atol=0.01)
    np.testing.assert_allclose(probabilities, expected.outputs, atol=1e-4)
    assert flagged.tolist() == expected.flagged.tolist() == [True, True, False]


def test_pixels_on_another_scale_are_an_error():
    assert run(["export", "--method", "bit-depth", "--out", "whole.onnx"]) == 0
    with_nan = IMAGES.clone()
    with_nan[3, 1, 2, 2] = torch.nan
    for images in (255 * IMAGES, 2 * IMAGES - 1, with_nan):
        with pytest.raises(Exception, match=r"images must be floats in \[0, 1\]"):
            results("whole.onnx", images)
    assert np.isfinite(results("whole.onnx", IMAGES + 0.03)[0]).all()
