import pickle
from pathlib import Path

import onnx
import onnx.parser
import onnxruntime
import pytest
import timm
import torch
from small_models import Nonlinear
from torch import nn

from unperturb import Defended, UnperturbError, load_classifier, load_purifier
from unperturb.cli.app import run
from unperturb.deploy.onnx.export import describe
from unperturb.deploy.onnx.graph import build_graph
from unperturb.identity import fingerprint

pytestmark = [pytest.mark.usefixtures("scratch_folder"), pytest.mark.filterwarnings("ignore")]
POOL = "p = GlobalAveragePool(x) y = Flatten(p)"


def write(signature, body):
    text = f'<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]> graph {signature} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), "model.onnx")


@pytest.mark.parametrize("batch", [1, 2, None])
def test_a_network_has_its_own_outputs_and_gradients(batch):
    network, images = timm.create_model("test_resnet", num_classes=3).eval(), torch.rand(3, 3, 32, 32)
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}} if batch is None else {}
    torch.onnx.export(network, (images[:batch],), "model.dat", dynamo=False, **free)
    model, results = load_classifier("model.dat"), []
    assert model.differentiable, model.gradients
    for each in (model, network):
        logits = each(images.requires_grad_())
        results.append((logits, torch.autograd.grad(logits[:, 0].sum(), images)))
    torch.testing.assert_close(*results)
    assert model.gradients.startswith("Gradients are exact")
    assert model.checked_on(images) is model
    assert model(torch.rand(1, 1, 50, 40)).shape == (1, 3)


def test_channels_last_and_several_outputs():
    body = f"x = Transpose<perm=[0,3,1,2]>(i) {POOL} best = ArgMax<axis=1, keepdims=0>(y)"
    write("(float[1,4,6,3] i) => (float[1,3] y, int64[1] best)", body)
    model, images = load_classifier("model.onnx,mean=[0.1,0.2,0.3],std=0.5"), torch.rand(3, 3, 4, 6)
    means = (images.mean((2, 3)) - torch.tensor([0.1, 0.2, 0.3])) / 0.5
    assert model.differentiable, model.gradients
    for each in (model, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(each(images), {"y": means, "best": means.argmax(1)})
    with pytest.raises(UnperturbError, match="only images of 4 × 6"):
        load_classifier("model.onnx,size=8")


def test_a_free_size_is_left_alone_unless_one_is_given():
    write("(float[n,3,h,w] x) => (float[n,3] y)", POOL)
    images = torch.rand(2, 3, 5, 9)
    torch.testing.assert_close(load_classifier("model.onnx")(images), images.mean((2, 3)))
    assert load_classifier("model.onnx,size=7").resize(images).shape == (2, 3, 7, 7)


@pytest.mark.parametrize(
    ("kind", "step", "expected", "reason"),
    [
        ("float", "x = com.microsoft.Gelu(i)", nn.GELU(), "not a standard operator"),
        ("float", "x = Round(i)", torch.round, "gradient is zero"),
        ("uint8", "x = Cast<to=1>(i)", lambda x: (255 * x).round(), "whole numbers"),
    ],
)
def test_what_has_no_gradients_runs_under_onnx_runtime(kind, step, expected, reason):
    write(f"({kind}[1,3,4,4] i) => (float[1,3] y)", f"{step} {POOL}")
    model, images = load_classifier("model.onnx"), torch.rand(2, 3, 4, 4, requires_grad=True)
    assert not model.differentiable
    assert reason in model.gradients
    torch.testing.assert_close(model(images), expected(images).mean((2, 3)))
    assert model.checked_on(images) is model


def test_bytes_are_scaled_once():
    write("(uint8[1,3,4,4] i) => (float[1,3] y)", f"x = Cast<to=1>(i) {POOL}")
    levels = torch.randint(256, (2, 3, 4, 4)).float()
    torch.testing.assert_close(load_classifier("model.onnx,std=1/255")(levels / 255), levels.mean((2, 3)))
    with pytest.raises(UnperturbError, match=r"uint8.*leave out mean and std"):
        load_classifier("model.onnx,mean=imagenet")


def test_a_conversion_that_differs_on_the_users_images_is_dropped():
    write("(float[n,3,4,4] x) => (float[n,3] y)", POOL)
    model, images = load_classifier("model.onnx"), torch.ones(2, 3, 4, 4)
    model.network.converted.register_forward_hook(lambda _, __, output: output.clamp(max=0.9))
    assert model.checked_on(images / 2) is model
    checked = model.checked_on(images)
    assert (model.differentiable, checked.differentiable) == (True, False)
    assert "changes the output y by 0.1" in checked.gradients
    assert torch.equal(checked(images), torch.ones(2, 3))
    assert fingerprint(checked) != fingerprint(model)


@pytest.mark.parametrize("noise_input", [False, True])
def test_our_own_export_loads(noise_input):
    purifier = load_purifier("one-shot", Nonlinear(), sigma=0.01)
    classifier = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    graph = build_graph(Defended(purifier, classifier), size=(8, 8), noise_input=noise_input)
    describe(graph.model, purifier, {}, ["red", "green", "blue"])
    onnx.save(graph.model, "model.onnx")
    model, images = load_classifier("model.onnx"), torch.rand(2, 3, 8, 8)
    assert (model.labels, model.differentiable) == (["red", "green", "blue"], noise_input), model.gradients
    torch.testing.assert_close(model(images), classifier(purifier(images)), atol=0.01, rtol=0)
    assert not torch.equal(model(images), model(images))


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("(float[n,9] x) => (float[n,9] y)", "y = Relu(x)", "batch of images"),
        ("(float[n,3,4,4] x, float[1] z) => (float[n,3] y)", POOL, "one input"),
        ("(float[n,3,4,4] x) => (float[n,3] y)", "y = Load(x)", "Load"),
    ],
)
def test_a_graph_of_something_else(signature, body, message):
    write(signature, body)
    with pytest.raises(UnperturbError, match=message):
        load_classifier("model.onnx")


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"\x08\x08\x3a\x7f"])
def test_a_damaged_file(content):
    Path("model.onnx").write_bytes(content)
    with pytest.raises(UnperturbError, match=r"cannot load the classifier model\.onnx"):
        load_classifier("model.onnx")


def test_a_file_with_a_fixed_batch_and_dotted_names_is_exported_behind_a_defence():
    network = nn.Sequential(nn.Sequential(nn.Sequential(nn.Conv2d(3, 4, 3))), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    torch.onnx.export(network.eval(), (torch.rand(1, 3, 8, 8),), "model.onnx", dynamo=False)
    assert any("." in node.output[0] for node in onnx.load("model.onnx").graph.node)
    assert run(["export", "--method", "bit-depth,bits=8", "--classifier", "model.onnx", "--out", "whole.onnx"]) == 0
    images = torch.randint(256, (3, 3, 8, 8)) / 255
    (logits,) = onnxruntime.InferenceSession("whole.onnx").run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), network(images))
