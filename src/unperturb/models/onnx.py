"""A classifier from an ONNX file. It runs in torch, with gradients, if its conversion agrees with ONNX Runtime.

A quantised one is answered by ONNX Runtime, and gets its gradients from a float twin that is converted in that way.
This file's libraries are an extra, so it is imported only for such a model.
"""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import onnx
import onnx.inliner
import onnxruntime
import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError, explained, foreign_code, is_out_of_memory
from unperturb.keys import Key
from unperturb.models.classifier import (
    AnySizeClassifier,
    Classifier,
    GraphInput,
    chosen_normalisation,
    graph_classifier,
)
from unperturb.models.onnx_twin import dequantised, quantised_operators
from unperturb.runtime.modules import in_batches, like, with_attributes
from unperturb.runtime.precision import Twinned, call_exactly, is_recurrent

Outputs = dict[str, Tensor]

_NOISE = "noise"  # the second input of a file from `export --noise-input`
_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
# Tried in turn on a graph that declares no size. Some of those still take only one.
_TRIAL_SIDES = (64, 224, 32, 28)
# Of an output's largest value. Rounding alone stays well below it, and a wrongly converted layer does not.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
# Of an output's length. Rounded activations cost far less on a typical image, and a misread operator more.
_TWIN_TOLERANCE = 0.5
_CHECKED_AT_ONCE = 8
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")

# The converter doubts itself aloud, but every conversion is checked against ONNX Runtime.
warnings.filterwarnings("ignore", module=r"onnx2pytorch\.")


def load_onnx(path: Path, options: Mapping[str, Any], device: torch.device) -> nn.Module:
    with explained("read it as ONNX"), foreign_code():
        model = onnx.load(path, format="protobuf")  # with any weights that it keeps beside it
        content = model.SerializeToString()
    if model.producer_name == "unperturb" and [output.name for output in model.graph.output] == ["purified"]:
        raise UnperturbError("it holds only a purifier. Export it with --classifier to get a model that classifies")
    operators = quantised_operators(_nodes(model))
    network = QuantisedNetwork(content, device, operators) if operators else OnnxNetwork(content, device)
    if network.takes_bytes:
        options = _for_bytes(options, network.input.channels)
    classifier = graph_classifier(network, _labels(model), options, OnnxClassifier, AnySizeOnnxClassifier)
    network.convert(model, lambda: _trial_input(classifier, network))
    return classifier


def _for_bytes(options: Mapping[str, Any], channels: int) -> Mapping[str, Any]:
    """Its network is given 0 to 255 in any case, so `std=1/255` must not scale the pixels again."""
    mean, std = chosen_normalisation(options, [0.0] * channels, [1.0] * channels)
    if any(mean) or not all(each == 1 or abs(255 * each - 1) < 0.01 for each in std):
        raise UnperturbError("its input is uint8, so it is given bytes from 0 to 255: leave out mean and std")
    return {name: value for name, value in options.items() if name not in ("mean", "std")}


def _labels(model: Any) -> list[str] | None:
    """The class names that `export` records, as a JSON list in the metadata."""
    with suppress(ValueError, RecursionError):
        labels = json.loads(next((entry.value for entry in model.metadata_props if entry.key == "labels"), ""))
        if isinstance(labels, list):
            return [str(label) for label in labels]
    return None


class OnnxNetwork(nn.Module):
    """NCHW images to the graph's output, or to a dict by name if it has several.

    Attributes:
        converted: The graph as a torch module, or None if it runs under ONNX Runtime.
        obstacle: Why it runs under ONNX Runtime, as a clause.
    """

    def __init__(self, content: bytes, device: torch.device) -> None:
        super().__init__()
        self.content, self.obstacle, self.training = content, "", False
        self.converted: nn.Module | None = None
        self._recurrent = False
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._inputs = [each.name for each in inputs]
        self._outputs = [each.name for each in outputs]
        tensors = (each for each in outputs if each.type.startswith("tensor(") and each.type != "tensor(string)")
        self._tensor_outputs = [each.name for each in tensors]
        takes_noise = self._inputs[1:] == [_NOISE] and len(inputs[1].shape) == 5 and type(inputs[1].shape[1]) is int
        self._draws = inputs[1].shape[1] if takes_noise else 0
        if len(inputs) != 1 + takes_noise:
            raise UnperturbError(f"it must take one input, the images, but takes {self._inputs}")
        if inputs[0].type not in _DTYPES:
            raise UnperturbError(f"its input must be of floats or bytes, not {inputs[0].type}")
        if not self._tensor_outputs:
            raise UnperturbError("none of its outputs is a tensor of numbers")
        self.input, self.dtype = GraphInput.of_shape(inputs[0].shape), _DTYPES[inputs[0].type]
        self.takes_bytes = self.dtype == torch.uint8
        # Empty, but `.to()` keeps its dtype and device in step with the converted weights'.
        self.register_buffer("_like", torch.empty(0, dtype=self.dtype, device=device), persistent=False)
        self._like: Tensor

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # failures arrive as exceptions
        options.intra_op_num_threads = torch.get_num_threads()
        with foreign_code():
            return onnxruntime.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_session"}

    @property
    def differentiable(self) -> bool:
        return self.converted is not None

    @property
    def gradients(self) -> str:
        if self.differentiable:
            return "Gradients are exact: the ONNX model was converted to torch, and agrees with ONNX Runtime."
        return f"The ONNX model runs under ONNX Runtime, which gives no gradients, because {self.obstacle}."

    def convert(self, model: onnx.ModelProto, trial: Callable[[], Tensor]) -> None:
        """Gives it gradients, or else an `obstacle`. `trial` makes the input on which they are checked."""
        if not self.dtype.is_floating_point:
            self.obstacle = "it takes whole numbers"
            return
        try:
            self.converted = _convert(model).to(self._like.device)
        except UnperturbError as error:
            self.obstacle = f"it does not convert to torch ({error})"
            return
        self._recurrent = is_recurrent(self.converted)
        x = trial()
        if obstacle := _mismatch(self, x) or _mismatch(self, x[:1]) or _missing_gradient(self, x[:1]):
            self.converted, self.obstacle = None, obstacle

    def checked_on(self, x: Tensor) -> "OnnxNetwork":
        """Itself, or a copy without gradients if they cannot be trusted on this input."""
        obstacle = self.differentiable and _mismatch(self, x)
        return with_attributes(self, converted=None, obstacle=obstacle) if obstacle else self

    def fingerprint_weights(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"differentiable": self.differentiable}  # which decides the attacks that can run

    def forward(self, x: Tensor) -> Tensor | Outputs:
        outputs = self._outputs_for(x, Key())
        return outputs if len(outputs) > 1 else outputs[self._tensor_outputs[0]]

    def _outputs_for(self, x: Tensor, key: Key) -> Outputs:
        return self.in_runtime(x, key) if self.converted is None else self.in_torch(x, key)

    def as_deployed(self) -> Self:
        """Under ONNX Runtime, for timing."""
        return with_attributes(self, converted=None)

    def in_runtime(self, x: Tensor, key: Key) -> Outputs:
        def run(batch: Tensor) -> Outputs:
            arrays = [each.detach().to("cpu", self.dtype).numpy() for each in self._feed(batch, key)]
            feed = dict(zip(self._inputs, arrays, strict=True))
            with explained(f"run the model on a batch of shape {arrays[0].shape}"), foreign_code():
                found = self._session.run(self._tensor_outputs, feed)
            return dict(zip(self._tensor_outputs, map(torch.from_numpy, found), strict=True))

        return like(in_batches(run, x, self.input.batch), x)

    def in_torch(self, x: Tensor, key: Key) -> Outputs:
        def run(batch: Tensor) -> Outputs:
            assert self.converted is not None
            # Copies, since some converted layers work in place.
            inputs = [each.to(self._like, copy=True) for each in self._feed(batch, key)]
            with explained(f"run the model in torch on a batch of shape {tuple(inputs[0].shape)}"), foreign_code():
                found = call_exactly(self.converted, *inputs, recurrent=self._recurrent)
                named = dict(zip(self._outputs, found if len(self._outputs) > 1 else [found], strict=True))
                return {name: torch.as_tensor(named[name]) for name in self._tensor_outputs}

        return like(in_batches(run, x, self.input.batch), x)

    def _feed(self, x: Tensor, key: Key) -> list[Tensor]:
        if self.takes_bytes:
            x = 255 * x if self.dtype.is_floating_point else (255 * x).round().clamp(0, 255)
        if not self._draws:
            return [self.input.arranged(x)]
        return [x, key.normal(x[:, None].expand(-1, self._draws, -1, -1, -1))]


class QuantisedNetwork(OnnxNetwork, Twinned):
    """Its outputs always come from ONNX Runtime. Rounding has no gradient, so they carry that of its float twin."""

    precision = "int8"

    def __init__(self, content: bytes, device: torch.device, operators: set[str]) -> None:
        super().__init__(content, device)
        self.twin: OnnxNetwork | None = None
        if self.input.batch is None and any(name.startswith("Dynamic") for name in operators):
            self.input = self.input._replace(batch=1)  # its ranges would otherwise depend on the other images

    def float_twin(self) -> nn.Module:
        return self if self.twin is None else self.twin

    @property
    def differentiable(self) -> bool:
        return self.twin is not None

    @property
    def gradients(self) -> str:
        start = "The ONNX model is quantised, and its answers come from ONNX Runtime"
        if self.differentiable:
            return f"{start}. Attacks follow the gradients of a float twin, made by dequantising its graph."
        return f"{start}. Rounding has no gradient, and a float twin cannot stand in, because {self.obstacle}."

    def convert(self, model: onnx.ModelProto, trial: Callable[[], Tensor]) -> None:
        try:
            with foreign_code():  # a scale, for one, may have a shape that only ONNX Runtime makes sense of
                model = dequantised(onnx.inliner.inline_local_functions(model))
            if left := quantised_operators(_nodes(model)):
                raise UnperturbError(f"{min(left)} has no float form here")
            twin = OnnxNetwork(model.SerializeToString(), self._like.device)
        except UnperturbError as error:
            self.obstacle = f"its graph cannot be dequantised ({error})"
            return
        twin.takes_bytes = self.takes_bytes
        twin.convert(model, trial)
        self.twin, self.obstacle = twin if twin.differentiable else None, twin.obstacle

    def checked_on(self, x: Tensor) -> OnnxNetwork:
        obstacle = self.twin is not None and (_mismatch(self.twin, x) or _departure(self.twin, self, x))
        return with_attributes(self, twin=None, obstacle=obstacle) if obstacle else self

    def _outputs_for(self, x: Tensor, key: Key) -> Outputs:
        found = self.in_runtime(x, key)
        outputs = {
            name: each.to(x) if each.dtype in (torch.uint8, torch.int8) else each for name, each in found.items()
        }
        if self.twin is not None and x.requires_grad and torch.is_grad_enabled():
            for name, smooth in self.twin.in_torch(x, key).items():
                if smooth.requires_grad and smooth.shape == outputs[name].shape:
                    outputs[name] = outputs[name] + (smooth - smooth.detach())
        return outputs


class _CheckedConversion(nn.Module):
    network: Any  # an OnnxNetwork, where the other base class takes any module
    network_input: Callable[[Tensor], Tensor]

    @property
    def differentiable(self) -> bool:
        return self.network.differentiable

    @property
    def has_float_twin(self) -> bool:
        return isinstance(self.network, QuantisedNetwork) and self.differentiable

    @property
    def gradients(self) -> str:
        """One sentence for a report, which says whether the model has gradients."""
        return self.network.gradients

    def checked_on(self, images: Tensor) -> nn.Module:
        """Itself if torch and ONNX Runtime agree on these images, and otherwise a copy that uses ONNX Runtime."""
        for batch in images.detach().split(_CHECKED_AT_ONCE) if self.differentiable and len(images) else ():
            if (network := self.network.checked_on(self.network_input(batch))) is not self.network:
                return with_attributes(self, network=network)
        return self


class OnnxClassifier(Classifier, _CheckedConversion):
    """An ONNX model that takes one size."""


class AnySizeOnnxClassifier(AnySizeClassifier, _CheckedConversion):
    """An ONNX model that takes images at their own size."""


# The conversion to torch.


def _convert(model: onnx.ModelProto) -> nn.Module:
    """The module takes the graph's inputs in order. If there can be none, the error says why."""
    from onnx2pytorch import ConvertModel

    with foreign_code():
        model = onnx.inliner.inline_local_functions(model)
    for node in _nodes(model):
        # The converter looks an unknown name up among torch's functions, and a file must not choose one to call.
        if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type):
            raise UnperturbError(f"it uses {node.op_type}, which is not a standard operator")
        if node.op_type in _RANDOM:
            raise UnperturbError("it draws random numbers, so a conversion could not be checked")
    _name_constants(model.graph)
    for graph in _graphs(model.graph):
        _remove_dots(graph)
    with foreign_code():
        return ConvertModel(model).eval().requires_grad_(False)


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for body in (*_graphs(model.graph), *model.functions) for node in body.node)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the bodies of its branches and loops at any depth."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for body in (attribute.g, *attribute.graphs):
            yield from _graphs(body)


def _remove_dots(graph: onnx.GraphProto) -> None:
    """The converter names each layer after its output, and torch's tracer takes a dot to mean a submodule."""
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = value.name.replace(".", "·")
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name.replace(".", "·") for name in names]


def _name_constants(graph: onnx.GraphProto) -> None:
    """Makes an initialiser of each constant and each alias of one: the converter looks for weights only there."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    outputs, folded = {output.name for output in graph.output}, []
    for index, node in enumerate(graph.node):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            value = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:
            value = constants[node.input[0]]
        else:
            continue
        if node.output[0] not in outputs:
            constants[node.output[0]] = named = graph.initializer.add()
            named.CopyFrom(value)
            named.name = node.output[0]
            folded.append(index)
    for index in reversed(folded):
        del graph.node[index]


# The checks that decide whether the conversion's gradients can be trusted.


def _trial_input(classifier: Classifier | AnySizeClassifier, network: OnnxNetwork) -> Tensor:
    """Two images of noise, as the network sees them, at a size that ONNX Runtime accepts."""
    problems, sizes = [], [(side, side) for side in _TRIAL_SIDES]
    for size in [classifier.preprocessing.size] if isinstance(classifier, Classifier) else sizes:
        x = classifier.network_input(Key(0).normal(torch.empty(2, 3, *size)).sigmoid())
        try:
            network.in_runtime(x, Key(0))
            return x
        except UnperturbError as error:
            problems.append(error)
    raise UnperturbError(
        f"{problems[0]}. If it takes another size, add that to its name, as in model.onnx,size=299"
    )


@torch.no_grad()
def _mismatch(network: OnnxNetwork, x: Tensor) -> str | None:
    """How the conversion departs from ONNX Runtime on `x`, if it does."""
    expected = network.in_runtime(x, Key(0))
    try:
        found = network.in_torch(x, Key(0))
    except UnperturbError as error:
        if is_out_of_memory(error):
            raise
        return f"its conversion to torch fails ({error})"
    tolerance = _HALF_TOLERANCE if network.dtype == torch.float16 else _TOLERANCE
    for name, right in expected.items():
        if found[name].shape != right.shape:
            return f"its conversion to torch gives the output {name} another shape"
        ours, right = found[name].cpu().double(), right.cpu().double()
        largest = right.nan_to_num(0, 0, 0).abs().max().item() if right.numel() else 0
        if not torch.allclose(ours, right, rtol=0, atol=tolerance * largest + 1e-6, equal_nan=True):
            return f"its conversion to torch changes the output {name} by {(ours - right).abs().max().item():.2g}"
    return None


@torch.no_grad()
def _departure(twin: OnnxNetwork, network: OnnxNetwork, x: Tensor) -> str | None:
    """Whether the twin is another model than the quantised one, judged by the median image."""
    expected = network.in_runtime(x, Key(0))
    for name, ours in twin.in_runtime(x, Key(0)).items():
        if ours.is_floating_point() and ours.shape == expected[name].shape and ours.shape[:1] == x.shape[:1]:
            ours, right = (each.reshape(len(x), -1).float() for each in (ours, expected[name]))
            if ((ours - right).norm(dim=1) / right.norm(dim=1)).nanmedian() > _TWIN_TOLERANCE:
                return f"its output {name} is far from the twin's"
    return None


@torch.enable_grad()
def _missing_gradient(network: OnnxNetwork, x: Tensor) -> str | None:
    """Why no useful gradient reaches `x`, if none does."""
    x = x.detach().requires_grad_()
    outputs = [output for output in network.in_torch(x, Key(0)).values() if output.requires_grad]
    if not outputs:
        return "its outputs are not differentiable"
    # Unequal weights, since probabilities have a constant sum.
    weights = [torch.arange(1, output.numel() + 1).to(output).sin().reshape(output.shape) for output in outputs]
    try:
        with foreign_code():
            (gradient,) = torch.autograd.grad(outputs, x, weights)
    except UnperturbError as error:
        return f"its conversion to torch cannot be differentiated ({error})"
    return None if gradient.any() and gradient.isfinite().all() else "its gradient is zero or not finite"
