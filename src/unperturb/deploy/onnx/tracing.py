"""From a torch module to an ONNX graph, in which calls may be left open to fill in afterwards."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import onnx
import torch
from onnx import inliner
from onnxscript import opset18 as op
from onnxscript import optimizer
from torch import Tensor, nn

from unperturb.errors import foreign_code

OPSET = 18
DOMAIN = "unperturb"

Shape = Sequence[int | str]  # a name stands for a length that is free
_EXAMPLE_LENGTHS = {"batch": 3, "height": 75, "width": 93}


class Applied(nn.Module):
    """`function` as a module. `owner` holds the weights that it uses."""

    def __init__(self, function: Callable[..., Any], owner: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, *tensors: Tensor) -> Any:
        return self.function(*tensors)


def open_call(name: str, *tensors: Tensor, shape: Sequence[int] | None = None, **attributes: Any) -> Tensor:
    """While tracing, one node that is defined later. Its result has the first tensor's shape, or `shape`."""
    shape = tensors[0].shape if shape is None else shape
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{name}", tensors, attributes, dtype=torch.float32, shape=shape, version=1
    )


def open_calls(model: onnx.ModelProto, name: str) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if (node.domain, node.op_type) == (DOMAIN, name)]


def trace(module: Applied, inputs: Mapping[str, Shape], *outputs: str, rewrite: bool = True) -> onnx.ModelProto:
    """Without `rewrite`, only constants are folded. The rewriter drops a factor within 1e-5 of one."""
    shapes = inputs.values()
    examples = tuple(torch.zeros([_EXAMPLE_LENGTHS.get(str(n)) or int(n) for n in shape]) for shape in shapes)
    free = tuple(
        {a: torch.export.Dim.DYNAMIC for a, n in enumerate(shape) if isinstance(n, str)} for shape in shapes
    )
    with _silence(), torch.no_grad(), foreign_code():
        # In two stages, because torch.onnx would retry a failed trace in other ways and blur the reason.
        program = torch.export.export(module, examples, dynamic_shapes=(free,), strict=False)
        exported = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.index_add.default: _index_add},
            optimize=rewrite,
            verbose=False,
        )
        assert exported is not None
        if not rewrite:
            optimizer.inline(exported.model)
            optimizer.fold_constants(exported.model)
            optimizer.remove_unused_nodes(exported.model)
        model = exported.model_proto
    del model.graph.value_info[:]  # in terms of the example's symbols; a runtime infers its own
    _forget_source(model)
    return model


def define(model: onnx.ModelProto, name: str, body: onnx.ModelProto) -> None:
    """Make `body` the function behind the open calls of `name`. They all share one copy of its weights."""
    graph = body.graph
    inputs = [value.name for value in (*graph.input, *graph.initializer)]
    outputs = [value.name for value in graph.output]
    model.functions.append(onnx.helper.make_function(DOMAIN, name, inputs, outputs, graph.node, body.opset_import))
    for number, weight in enumerate(graph.initializer):
        weight.name = f"{name}.{number}"
    model.graph.initializer.extend(graph.initializer)
    for node in open_calls(model, name):
        node.input.extend(weight.name for weight in graph.initializer)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """With standard operators alone, since OpenVINO, for one, reads no functions. The weights stay shared."""
    flat = inliner.inline_local_functions(model)
    standard = [each for each in flat.opset_import if each.domain != DOMAIN]
    del flat.opset_import[:]
    flat.opset_import.extend(standard)
    return flat


def _index_add(self: Any, dim: int, index: Any, source: Any) -> Any:
    """Overlapping tiles repeat an index. ScatterND, the usual translation, may add those on racing threads."""
    along = op.Constant(value_ints=[-1 if axis == dim else 1 for axis in range(len(self.shape))])
    indices = op.Expand(op.Reshape(index, along), op.Shape(source))
    return op.ScatterElements(self, indices, source, axis=dim, reduction="add")


def _forget_source(message: Any) -> None:
    """The exporter notes a stack trace, with this machine's paths, on every node."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                _forget_source(part)


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter logs, warns and prints whole graphs. Its failures still arrive as exceptions."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(level)
