"""From a torch module to an ONNX graph, in which calls may be left open to fill in afterwards.

A part that runs at every step is such a call, and is traced once. So is each draw of noise, which becomes random
nodes or a slice of an input.
"""

import copy
import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, SupportsIndex

import numpy as np
import onnx
import torch
from onnx import inliner, numpy_helper
from onnx.helper import make_node, make_tensor
from onnxscript import opset18 as op
from onnxscript import optimizer
from torch import Tensor, nn

from unperturb.errors import foreign_code
from unperturb.keys import Key

OPSET = 18
DOMAIN = "unperturb"
NOISE = "noise"
_DRAW = "Draw"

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
    """While tracing, one node that is defined later. Its result has `shape`, or else the first tensor's."""
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{name}", tensors, attributes, dtype=torch.float32, shape=shape or tensors[0].shape, version=1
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
            custom_translation_table=_TRANSLATIONS,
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


def define(model: onnx.ModelProto, name: str, body: onnx.ModelProto, *, renames_weights: bool = True) -> None:
    """Make `body` the function behind the open calls of `name`. They all share one copy of its weights."""
    graph = body.graph
    inputs = [value.name for value in (*graph.input, *graph.initializer)]
    outputs = [value.name for value in graph.output]
    model.functions.append(onnx.helper.make_function(DOMAIN, name, inputs, outputs, graph.node, body.opset_import))
    for number, weight in enumerate(graph.initializer if renames_weights else ()):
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


def refuse_other_scales(model: onnx.ModelProto, low: float, high: float) -> None:
    """Makes it fail on pixels outside these bounds, or NaN. ONNX has no assertion, but it checks an index.

    The first output is divided by what is gathered, so a runtime that gathers zero instead gives no finite result.
    """
    graph = model.graph
    images, out = graph.input[0].name, graph.output[0].name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = ["range.result" if name == out else name for name in names]
    for name, shape, value in (("low", [], low), ("high", [], high), ("one", [1], 1)):
        graph.initializer.append(make_tensor(f"range.{name}", onnx.TensorProto.FLOAT, shape, [value]))

    def add(operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        graph.node.append(make_node(operator, inputs, [f"range.{name}"], **attributes))
        return f"range.{name}"

    least, most, total = (add(f"Reduce{each}", each, images, keepdims=0) for each in ("Min", "Max", "Sum"))
    outside = add(
        "Or", "outside", add("Less", "under", least, "range.low"), add("Greater", "over", most, "range.high")
    )
    is_bad = add("Or", "bad", outside, add("Not", "nan", add("Equal", "number", total, total)))
    one = add("Gather", "divisor", "range.one", add("Cast", "index", is_bad, to=onnx.TensorProto.INT64))
    graph.node[-1].name = "images must be floats in [0, 1]: pass images / 255"  # which the runtime's error quotes
    graph.node.append(make_node("Div", ["range.result", one], [out]))


def _index_add(self: Any, dim: int, index: Any, source: Any) -> Any:
    """Overlapping tiles repeat an index. ScatterND, the usual translation, may add those on racing threads."""
    along = op.Constant(value_ints=[-1 if axis == dim else 1 for axis in range(len(self.shape))])
    indices = op.Expand(op.Reshape(index, along), op.Shape(source))
    return op.ScatterElements(self, indices, source, axis=dim, reduction="add")


def _pixel_unshuffle(self: Any, downscale_factor: int) -> Any:
    """Ten times as fast as the usual Transpose. It goes by planes, since SpaceToDepth would mix the channels."""
    planes = op.Reshape(self, op.Concat(op.Constant(value_ints=[-1, 1]), op.Shape(self, start=2), axis=0))
    cells = op.SpaceToDepth(planes, blocksize=downscale_factor)
    channels = op.Constant(value_ints=[-1, self.shape[1] * downscale_factor**2])
    return op.Reshape(cells, op.Concat(channels, op.Shape(cells, start=2), axis=0))


def _pixel_shuffle(self: Any, upscale_factor: int) -> Any:
    """Four times as fast as DepthToSpace: each of a cell's channels has a kernel that puts it in its place."""
    side, area = upscale_factor, upscale_factor**2
    kernels = op.Constant(value=numpy_helper.from_array(np.eye(area, dtype=np.float32).reshape(-1, 1, side, side)))
    cells = op.Reshape(self, op.Concat(op.Constant(value_ints=[-1, area]), op.Shape(self, start=2), axis=0))
    planes = op.ConvTranspose(cells, op.CastLike(kernels, self), strides=[side, side])
    channels = op.Constant(value_ints=[-1, self.shape[1] // area])
    return op.Reshape(planes, op.Concat(channels, op.Shape(planes, start=2), axis=0))


_TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.index_add.default: _index_add,
    torch.ops.aten.pixel_unshuffle.default: _pixel_unshuffle,
    torch.ops.aten.pixel_shuffle.default: _pixel_shuffle,
}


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


class NumberedKey(Key):
    """Numbers its streams in the order of their first use, and takes each one's noise from `draw(number, like)`."""

    _draw: Callable[[int, Tensor], Tensor]
    _drawn: dict[tuple[int | str, ...], Tensor]

    def __init__(self, draw: Callable[[int, Tensor], Tensor]) -> None:
        super().__init__(0)
        vars(self).update(_draw=draw, _drawn={})

    def fold(self, label: SupportsIndex | str) -> Key:
        return self._with(path=super().fold(label).path)

    def with_ids(self, ids: Any) -> Key:
        """For some of the rows, as a gate purifies only those that it cannot clear."""
        return self._with(ids=tuple(ids))

    def _with(self, **changes: Any) -> Key:
        vars(key := copy.copy(self)).update(changes)
        return key

    def normal(self, like: Tensor) -> Tensor:
        if self.path not in self._drawn:  # a pair of copies asks twice for one noise
            self._drawn[self.path] = self._draw(len(self._drawn), like)
        drawn = self._drawn[self.path]
        return drawn.clone() if self.ids is None else drawn[list(self.ids)]  # callers work on it in place


def tracing_key() -> Key:
    return NumberedKey(lambda number, like: open_call(_DRAW, like, number=number))


class ReplayedKey(NumberedKey):
    """Gives torch the noise that a graph had for `count` images, by the number of each draw."""

    def __init__(self, draws: Mapping[int, Tensor], count: int) -> None:
        # A draw that reaches no result is not in the graph.
        super().__init__(lambda number, like: draws.get(number, like.new_zeros(count, *like.shape[1:])))


def draw_afresh(model: onnx.ModelProto) -> dict[int, str]:
    """Fill in the draws with random nodes. Returns the name of each draw's tensor."""
    if not open_calls(model, _DRAW):  # runtimes warn of constants that nothing uses
        return {}
    constants: dict[str, Any] = {"half": np.float32(0.5), "on": np.True_}
    for name, index in {"zero": 0, "one": 1, "rows": -1, "columns": -2}.items():
        constants[name] = np.array([index], np.int64)
    model.graph.initializer.extend(numpy_helper.from_array(np.array(v), f"noise.{k}") for k, v in constants.items())

    def nodes(number: int, like: str, out: str) -> Iterator[onnx.NodeProto]:
        # ONNX Runtime starts RandomNormalLike alike in every session of a process. Only Dropout's generator moves
        # on, so it gives each row and column a sign. Where a runtime skips it, the noise is still standard normal.
        yield make_node("RandomNormalLike", [like], [noise := f"noise.{number}.normal"])
        for lines, signed in (("rows", f"noise.{number}.signed"), ("columns", out)):
            edge, unused, keep, bit, half, sign = (f"noise.{number}.{lines}.{part}" for part in range(6))
            yield make_node("Slice", [noise, "noise.zero", "noise.one", f"noise.{lines}"], [edge])
            yield make_node("Dropout", [edge, "noise.half", "noise.on"], [unused, keep])
            yield make_node("Cast", [keep], [bit], to=onnx.TensorProto.FLOAT)
            yield make_node("Sub", [bit, "noise.half"], [half])
            yield make_node("Sign", [half], [sign])
            yield make_node("Mul", [noise, sign], [noise := signed])

    return _fill(model, nodes)


def draw_from_input(model: onnx.ModelProto, images: Shape) -> dict[int, str]:
    """Fill in the draws from a new input, of shape (batch, draws, channels, height, width)."""

    def nodes(number: int, like: str, out: str) -> list[onnx.NodeProto]:
        index = f"noise.{number}.index"
        return [
            make_node("Constant", [], [index], value_int=number),
            make_node("Gather", [NOISE, index], [out], axis=1),
        ]

    draws = _fill(model, nodes)
    shape = [images[0], max(draws, default=-1) + 1, *images[1:]]
    model.graph.input.append(onnx.helper.make_tensor_value_info(NOISE, onnx.TensorProto.FLOAT, shape))
    return draws


def _fill(model: onnx.ModelProto, nodes: Callable[[int, str, str], Iterable[onnx.NodeProto]]) -> dict[int, str]:
    draws = {node.output[0]: node.attribute[0].i for node in open_calls(model, _DRAW)}
    filled: list[onnx.NodeProto] = []
    for node in model.graph.node:
        out = node.output[0]
        filled += nodes(draws[out], node.input[0], out) if out in draws else [node]
    del model.graph.node[:]
    model.graph.node.extend(filled)
    return {number: name for name, number in draws.items()}
