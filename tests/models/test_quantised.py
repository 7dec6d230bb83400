"""Models that ONNX Runtime or torch quantised. The oracles are ONNX Runtime, and the network before quantising."""

import pickle

import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn
from torch.nn import functional

from unperturb import evaluate, load_classifier
from unperturb.runtime.devices import precision_of
from unperturb.runtime.precision import float_twin

pytestmark = [pytest.mark.usefixtures("scratch_folder"), pytest.mark.filterwarnings("ignore")]
IMAGES = functional.interpolate(
    torch.rand(8, 3, 4, 4, generator=torch.Generator().manual_seed(0)), 16, mode="bilinear"
)


class Mixed(nn.Module):
    """It has most of the operators that have a quantised form."""

    def __init__(self):
        super().__init__()
        self.stem, self.block, self.gate = (
            nn.Conv2d(3, 8, 3),
            nn.Conv2d(8, 8, 3, padding=1, groups=2),
            nn.Conv2d(8, 8, 1),
        )
        self.tokens, self.head = nn.Linear(16, 16), nn.Linear(144, 4)

    def forward(self, x):
        x = functional.max_pool2d(self.stem(4 * x - 2).relu(), 2)
        x = (x + self.block(x)) * self.gate(functional.adaptive_avg_pool2d(x, 1)).sigmoid()
        x = functional.avg_pool2d(torch.cat([functional.leaky_relu(x, 0.2), functional.relu6(self.block(x))], 1), 2)
        x = self.tokens(x.flatten(2).transpose(1, 2))
        return self.head((x + x.softmax(-1)).flatten(1))


def quantised(form, **options):
    network = Mixed().eval().requires_grad_(False)
    network.head.bias -= network(IMAGES).mean(0)
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(network, (IMAGES,), "float.onnx", dynamo=False, opset_version=17, **free)
    if form == "dynamic":
        quantization.quantize_dynamic(
            "float.onnx", "model.onnx", weight_type=quantization.QuantType.QUInt8, **options
        )
        return network
    batches = iter([{"x": IMAGES.numpy()}])
    reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True} | options
    quantization.quantize_static("float.onnx", "model.onnx", reader, quantization.QuantFormat[form], **options)
    return network


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("dynamic", {}),
        ("QDQ", {}),
        ("QDQ", {"per_channel": True, "activation_type": quantization.QuantType.QInt8}),
        ("QDQ", {"extra_options": {"AddQDQPairToWeight": True, "UseQDQContribOps": True}}),
        ("QOperator", {}),
        ("QOperator", {"per_channel": True}),
    ],
    ids=str,
)
def test_onnx_runtime_answers_and_the_twin_has_the_float_networks_gradient(form, options):
    network, images = quantised(form, **options), IMAGES.clone().requires_grad_()
    model = pickle.loads(pickle.dumps(load_classifier("model.onnx"))).checked_on(images)
    assert (model.has_float_twin, precision_of(model)) == (True, "int8"), model.gradients
    assert "float twin" in model.gradients
    assert "exact" not in model.gradients
    session = onnxruntime.InferenceSession("model.onnx")
    real = torch.cat([torch.from_numpy(session.run(None, {"x": x.numpy()})[0]) for x in IMAGES.split(1)])
    assert torch.equal(model(IMAGES), real)
    assert torch.equal(model(images), real)
    twin = float_twin(model)
    assert (twin(images) - real).norm() < 0.15 * real.norm()
    right, *ours = (torch.autograd.grad(each(images)[:, 0].sum(), images)[0] for each in (network, twin, model))
    assert max(float((each - right).norm() / right.norm()) for each in ours) < 0.3


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_an_attack_breaks_it(form):
    quantised(form)
    report = evaluate(IMAGES, "model.onnx", ["none"], ["pgd-eot"], eps=0.1, steps=10)
    assert [row["accuracy"] for row in report["results"][:2]] == [1, 0]
    assert report["results"][1]["view"] == "float twin"
    assert "float twin" in report["verdict"]


def write(kind, body):
    header = f'<ir_version: 8, opset_import: ["": 17]> graph ({kind}[n,3,4,4] i) => (float[n,3] y)'
    text = f"{header} <float s = {{0.01}}, uint8 z = {{100}}> {{ {body} p = GlobalAveragePool(x) y = Flatten(p) }}"
    onnx.save(onnx.parser.parse_model(text), "model.onnx")


def test_a_quantised_graph_of_bytes_has_a_twin():
    write("uint8", "x = DequantizeLinear(i, s, z)")
    model, images = load_classifier("model.onnx"), torch.rand(2, 3, 4, 4)
    torch.testing.assert_close(float_twin(model)(images), 2.55 * images.mean((2, 3)) - 1)
    torch.testing.assert_close(model(images), (255 * images).round().mean((2, 3)) / 100 - 1)


@pytest.mark.parametrize(
    "body",
    [
        "t = ReduceMax<keepdims=0>(i) q = QuantizeLinear(i, t, z) x = DequantizeLinear(q, s, z)",
        "r = Round(i) q = QuantizeLinear(r, s, z) x = DequantizeLinear(q, s, z)",
    ],
)
def test_without_a_twin_the_quantising_is_named(body):
    write("float", body)
    model = load_classifier("model.onnx")
    assert (model.differentiable, model.has_float_twin, precision_of(model)) == (False, False, "int8")
    assert "quantised" in model.gradients
    assert float_twin(model) is model


def test_a_twin_that_is_another_model_on_the_users_images_is_dropped():
    write("float", "q = QuantizeLinear(i, s, z) x = DequantizeLinear(q, s, z)")
    model = load_classifier("model.onnx")
    assert model.checked_on(torch.full((2, 3, 4, 4), 0.5)) is model
    assert "far from the twin's" in model.checked_on(torch.full((2, 3, 4, 4), 0.004)).gradients
    assert model.has_float_twin


def by_torch():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Flatten(), nn.Linear(768, 4)))


@pytest.mark.parametrize("spec", ["test_quantised:by_torch", "model.pt"])
def test_what_torch_quantised_has_no_gradients(spec):
    torch.jit.trace(by_torch(), IMAGES).save("model.pt")
    model = load_classifier(spec, trust_code=True)
    assert not model.differentiable
    assert "quantised by torch" in model.gradients
    assert model(IMAGES).shape == (8, 4)
