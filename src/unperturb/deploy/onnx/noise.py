"""A key's draws as nodes of the graph: random ones, or slices of an input."""

from collections.abc import Callable
from typing import SupportsIndex

import onnx
from onnx.helper import make_node, make_tensor
from torch import Tensor

from unperturb.deploy.onnx.tracing import Shape, open_call, open_calls
from unperturb.keys import Key

NOISE = "noise"
_DRAW = "Draw"


class NumberedKey(Key):
    """Numbers its streams in the order of their first use, and takes each one's noise from `draw(number, like)`."""

    _draw: Callable[[int, Tensor], Tensor]
    _drawn: dict[tuple[int | str, ...], Tensor]

    def __init__(self, draw: Callable[[int, Tensor], Tensor]) -> None:
        super().__init__(0)
        vars(self).update(_draw=draw, _drawn={})

    def fold(self, label: SupportsIndex | str) -> Key:
        key = NumberedKey(self._draw)
        vars(key).update(path=super().fold(label).path, _drawn=self._drawn)
        return key

    def normal(self, like: Tensor) -> Tensor:
        if self.path not in self._drawn:  # a pair of copies asks twice for one noise
            self._drawn[self.path] = self._draw(len(self._drawn), like)
        return self._drawn[self.path].clone()  # callers work on it in place


def tracing_key() -> Key:
    return NumberedKey(lambda number, like: open_call(_DRAW, like, number=number))


def draw_afresh(model: onnx.ModelProto) -> dict[int, str]:
    """Fill in the draws with random nodes. Returns the name of each draw's tensor."""
    if not open_calls(model, _DRAW):  # runtimes warn of constants that nothing uses
        return {}
    model.graph.initializer.append(make_tensor("noise.half", onnx.TensorProto.FLOAT, [], [0.5]))
    model.graph.initializer.append(make_tensor("noise.on", onnx.TensorProto.BOOL, [], [True]))

    def nodes(number: int, like: str, out: str) -> list[onnx.NodeProto]:
        # ONNX Runtime starts RandomNormalLike alike in every session of a process. Only Dropout's generator
        # moves on, so it chooses the signs. Where a runtime skips Dropout, the noise is still standard normal.
        normal, keep, opposite = (f"noise.{number}.{part}" for part in ("normal", "keep", "opposite"))
        return [
            make_node("RandomNormalLike", [like], [normal]),
            make_node("Dropout", [normal, "noise.half", "noise.on"], [f"noise.{number}.unused", keep]),
            make_node("Neg", [normal], [opposite]),
            make_node("Where", [keep, normal, opposite], [out]),
        ]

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


def _fill(model: onnx.ModelProto, nodes: Callable[[int, str, str], list[onnx.NodeProto]]) -> dict[int, str]:
    draws = {node.output[0]: node.attribute[0].i for node in open_calls(model, _DRAW)}
    filled = []
    for node in model.graph.node:
        out = node.output[0]
        filled += nodes(draws[out], node.input[0], out) if out in draws else [node]
    del model.graph.node[:]
    model.graph.node.extend(filled)
    return {number: name for name, number in draws.items()}
