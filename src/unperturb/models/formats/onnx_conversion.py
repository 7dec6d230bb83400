"""An ONNX graph as a torch module, so that it has gradients."""

from collections.abc import Iterator

import onnx
import onnx.inliner
from torch import nn

from unperturb.errors import UnperturbError, foreign_code

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


def convert(model: onnx.ModelProto) -> nn.Module:
    """The module takes the graph's inputs in order. If there can be none, the error says why."""
    from onnx2pytorch import ConvertModel

    with foreign_code():
        model = onnx.inliner.inline_local_functions(model)
    for node in _nodes(model.graph):
        # The converter looks an unknown name up among torch's functions, and a file must not choose one to call.
        if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type):
            raise UnperturbError(f"it uses {node.op_type}, which is not a standard operator")
        if node.op_type in _RANDOM:
            raise UnperturbError("it draws random numbers, so a conversion could not be checked")
    _name_constants(model.graph)
    _remove_dots(model.graph)
    with foreign_code():
        return ConvertModel(model).eval().requires_grad_(False)


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for body in (attribute.g, *attribute.graphs):
                yield from _nodes(body)


def _remove_dots(graph: onnx.GraphProto) -> None:
    """The converter names each layer after its output, and torch's tracer takes a dot to mean a submodule."""
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = value.name.replace(".", "·")
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name.replace(".", "·") for name in names]
        for attribute in node.attribute:
            for body in (*([attribute.g] if attribute.HasField("g") else ()), *attribute.graphs):
                _remove_dots(body)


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
