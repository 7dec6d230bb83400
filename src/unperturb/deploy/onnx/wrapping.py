"""A user's own ONNX graph inside ours. It is never converted through torch: the trace leaves a call open for it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, compose, helper, inliner, numpy_helper, version_converter
from torch import Tensor, nn

from unperturb.defences.base import Defence
from unperturb.deploy.onnx.tracing import DOMAIN, OPSET, define, open_call, open_calls
from unperturb.errors import UnperturbError, explained, foreign_code
from unperturb.models.onnx import OnnxNetwork, QuantisedNetwork
from unperturb.runtime.modules import with_attributes, with_parts
from unperturb.tasks.activations import Activation, Call
from unperturb.tasks.outputs import LOGIT_KEYS, pick_rows

_ACTIVATIONS = ("Softmax", "Sigmoid")


class UsersGraph(nn.Module):
    """Stands for an ONNX network, and gives only its row of logits or probabilities for each image.

    Attributes:
        before_activation: Whether a trace takes the rows from before the graph's last softmax or sigmoid.
    """

    def __init__(self, network: OnnxNetwork, name: str) -> None:
        super().__init__()
        self.network, self.name, self.before_activation, self.training = network, name, False, False
        self.model = onnx.ModelProto.FromString(network.content)
        self.is_quantised = isinstance(network, QuantisedNetwork)
        self._output, self._width = self.model.graph.output[0].name, 0
        if len(_inputs(self.model.graph)) != 1:
            raise UnperturbError("an ONNX classifier that takes noise is a defended model already")

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            if not self._width:
                raise UnperturbError("the ONNX model gives no row of logits an image at this size")
            x = (255 * x).round().clamp(0, 255) if self.network.takes_bytes else x
            shape = (x.shape[0], self._width)
            return open_call(self._call(self.before_activation), self.network.input.arranged(x), shape=shape)
        returned = self.network(x)
        rows = pick_rows(returned, LOGIT_KEYS, len(x))
        outputs = {self._output: returned} if isinstance(returned, Tensor) else returned
        self._output = next(name for name, each in outputs.items() if _holds(each, rows))
        self._width = rows.shape[1]
        return rows

    def _call(self, before_activation: bool) -> str:
        return f"{self.name}{'_logits' * before_activation}"

    @property
    def logits(self) -> str | None:
        """The tensor that torch would take the logits from. It cannot see into a graph that ONNX Runtime runs."""
        makers = {name: node for node in self.model.graph.node for name in node.output}
        names = [self._output] if self.network.converted is not None else []
        for name in names:  # which grows, nearest first
            if (node := makers.pop(name, None)) and node.op_type in _ACTIVATIONS:
                return str(node.input[0])
            names += node.input if node else ()
        return None

    def link(self, whole: onnx.ModelProto) -> None:
        for before_activation in (False, True):
            if open_calls(whole, name := self._call(before_activation)):
                rows = self.logits if before_activation else self._output
                body = self._body(str(rows), _opset(whole), f"{name}/")
                define(whole, name, body, renames_weights=False)
                known = {each.domain for each in whole.opset_import}
                whole.opset_import.extend(each for each in body.opset_import if each.domain not in known)
                whole.ir_version = max(whole.ir_version, self.model.ir_version)

    def _body(self, rows: str, opset: int, prefix: str) -> onnx.ModelProto:
        """From a batch of floats of any length to float rows."""
        with foreign_code():
            model = _at_opset(inliner.inline_local_functions(self.model), opset)
        (given,) = _inputs(model.graph)
        kind, name = given.type.tensor_type.elem_type, prefix + given.name
        del model.graph.input[:], model.graph.output[:], model.graph.value_info[:]
        model.graph.input.append(_floats(given.name))
        model = compose.add_prefix(model, prefix)
        graph, batch = model.graph, self.network.input.batch
        nodes = [
            helper.make_node("Cast", ["batch"], [name], to=kind),
            *graph.node,
            helper.make_node("Cast", [prefix + rows], ["found"], to=TensorProto.FLOAT),
        ]
        nodes = [*(_in_batches(nodes, batch) if batch else nodes), _constant("rows_shape", [-1, self._width])]
        nodes.append(helper.make_node("Reshape", ["all_found" if batch else "found", "rows_shape"], ["rows"]))
        if batch:
            nodes += [_constant("zero", [0]), helper.make_node("Slice", ["rows", "zero", "counts"], ["own_rows"])]
        ends = [_floats("images" if batch else "batch")], [_floats("own_rows" if batch else "rows")]
        body = helper.make_graph(nodes, self.name, *ends, graph.initializer)
        return helper.make_model(body, opset_imports=model.opset_import)


def _holds(output: Tensor, rows: Tensor) -> bool:
    return output.numel() == rows.numel() and torch.allclose(output.reshape(rows.shape).to(rows), rows, 0, 0, True)


def _in_batches(nodes: list[onnx.NodeProto], size: int) -> Iterator[onnx.NodeProto]:
    """For a graph that takes batches of one `size`. The last is filled up with the first images."""
    make = helper.make_node
    yield from (_constant(*pair) for pair in {"start": 0, "step": 1, "size": size, "split": [-1, size]}.items())
    yield make("Shape", ["images"], ["counts"], end=1)
    yield make("Squeeze", ["counts"], ["count"])
    yield make("Neg", ["count"], ["negative"])
    yield make("Mod", ["negative", "size"], ["missing"])
    yield make("Add", ["count", "missing"], ["filled"])
    yield make("Range", ["start", "filled", "step"], ["places"])
    yield make("Mod", ["places", "count"], ["chosen"])
    yield make("Reshape", ["chosen", "split"], ["grouped"])
    yield make("Gather", ["images", "grouped"], ["batches"])
    body = helper.make_graph(nodes, "batch", [_floats("batch")], [_floats("found")])
    yield make("Scan", ["batches"], ["all_found"], body=body, num_scan_inputs=1)


def _constant(name: str, value: Any) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value, np.int64)))


def _floats(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


def _inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older files list their weights among them."""
    weights = {each.name for each in graph.initializer}
    return [each for each in graph.input if each.name not in weights]


def _opset(model: onnx.ModelProto) -> int:
    return next((int(each.version) for each in model.opset_import if each.domain in ("", "ai.onnx")), OPSET)


def _at_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """A file has one opset. Raising it respells the few operators whose attributes have become inputs."""
    if _opset(model) == opset:
        return model
    with explained(f"raise a graph from opset {_opset(model)} to {opset}"), foreign_code():
        return version_converter.convert_version(model, opset)


def with_users_graphs(defence: Defence) -> tuple[Defence, list[UsersGraph]]:
    """The defence with a stand-in for each ONNX network, and those."""
    graphs: list[UsersGraph] = []

    def stand_in(part: nn.Module) -> nn.Module | None:
        if not isinstance(part, OnnxNetwork):
            return None
        graphs.append(UsersGraph(part, f"model{len(graphs) or ''}"))
        return graphs[-1]

    return with_parts(defence, stand_in), graphs


def taking_logits_from_inside(defence: Defence) -> Defence:
    """For a trace. The logarithm of a confident model's probabilities would not give its logits back."""
    graph: Any = getattr(defence.classifier, "network", None)
    if not (isinstance(graph, UsersGraph) and defence._activation and defence._activation.name and graph.logits):
        return defence

    class FromInside(Activation):
        def logits(self, call: Call, images: Tensor) -> Any:
            graph.before_activation = True
            try:
                return call(images)
            finally:
                graph.before_activation = False

    return with_attributes(defence, _activation=FromInside(*defence._activation))


def linked(whole: onnx.ModelProto, graphs: list[UsersGraph]) -> onnx.ModelProto:
    """Ours with theirs behind its open calls, at the newest opset of any, and with their metadata."""
    if not graphs:
        return whole
    whole = inliner.inline_local_functions(whole)
    if not any(each.domain == DOMAIN for each in whole.opset_import):
        whole.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    whole = _at_opset(whole, max(OPSET, *(_opset(each.model) for each in graphs)))
    for graph in graphs:
        graph.link(whole)
    whole.metadata_props.extend(graphs[0].model.metadata_props)
    return whole
