"""The float twin of a quantised ONNX graph: the same weights and ranges, with no rounding of activations.

A quantised tensor becomes floats on the same grid, so an operator that only moves such values needs no change.
Quantising still clips, because quantisers drop a ReLU whose work the range does.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from unperturb.errors import UnperturbError, foreign_code

_MARKS = ("Quantize", "Dequantize", "QLinear", "Integer", "QGemm", "QAttention", "QOrdered", "NBits", "Bnb4")
# Their inputs are each operand with its scale and zero, and then the result's scale and zero.
_ELEMENTWISE = ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")
# Worked out at once on constants, since the converter to torch needs weights as initialisers.
_FOLDED = (
    "Constant",
    "ConstantOfShape",
    "Identity",
    "Cast",
    "Reshape",
    "Transpose",
    "QuantizeLinear",
    "DequantizeLinear",
)
_GRIDS: Mapping[int, tuple[int, int]] = {
    TensorProto.UINT8: (0, 255),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT16: (0, 65535),
    TensorProto.INT16: (-32768, 32767),
}


def quantised_operators(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    return {node.op_type for node in nodes if any(mark in node.op_type for mark in _MARKS)}


def dequantised(model: onnx.ModelProto) -> onnx.ModelProto:
    """An operator that it has no float form for stays as it is. `model` has no local functions."""
    graph = _FloatGraph(model.graph)
    for node in model.graph.node:
        graph.add(node)
    twin = onnx.ModelProto(ir_version=max(4, model.ir_version), opset_import=model.opset_import)
    inputs = [each for each in model.graph.input if each.name not in graph.constants]
    twin.graph.CopyFrom(helper.make_graph(graph.nodes, "twin", inputs, model.graph.output, graph.initialisers()))
    for value in (*twin.graph.input, *twin.graph.output):
        if value.type.tensor_type.elem_type in _GRIDS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return twin


class _FloatGraph:
    """Its methods take and return the names of tensors. An empty name is an input that was left out."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.nodes: list[onnx.NodeProto] = []
        self._outputs = {output.name for output in graph.output}
        self._probabilities: set[str] = set()

    def initialisers(self) -> list[TensorProto]:
        def in_floats(array: NDArray[Any]) -> NDArray[Any]:
            return array.astype(np.float32) if helper.np_dtype_to_tensor_dtype(array.dtype) in _GRIDS else array

        used = self._outputs.union(*map(_names_read, self.nodes))
        return [
            numpy_helper.from_array(in_floats(each), name) for name, each in self.constants.items() if name in used
        ]

    def add(self, node: onnx.NodeProto) -> None:
        if node.op_type == "DynamicQuantizeLinear":  # whose range holds every value, so any grid will do
            self.constants |= {node.output[1]: np.array(1, np.float32), node.output[2]: np.array(0, np.uint8)}
            result: str | None = node.input[0]
        else:
            result = None if self._is_constant(node) else self._float_form(node)
        self._append(node if result is None else helper.make_node("Identity", [result], node.output[:1]))

    def _float_form(self, node: onnx.NodeProto) -> str | None:
        given, kind = list(node.input), node.op_type.removeprefix("QLinear")
        inputs = given + [""] * 9
        settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if not quantised_operators([node]) or settings.pop("channels_last", 0):
            return None
        match kind:
            case "QuantizeLinear":
                return self._quantised(inputs[0], inputs[1], inputs[2], settings.get("output_dtype"))
            case "DequantizeLinear":
                return self._real(inputs[:3])
            case "ConvInteger" | "MatMulInteger":
                one, axis = self._constant(np.float32(1)), 0 if kind == "ConvInteger" else -1
                operands = self._real([inputs[0], one, inputs[2]]), self._real([inputs[1], one, inputs[3]], axis)
                return self._apply(kind.removesuffix("Integer"), *operands, **settings)
            case "MatMulIntegerToFloat":
                product = self._apply("MatMul", self._real(inputs[0:6:2]), self._real(inputs[1:6:2], -1))
                return self._apply("Add", product, inputs[6]) if inputs[6] else product
            case "DynamicQuantizeMatMul":
                product = self._apply("MatMul", inputs[0], self._real(inputs[1:4], -1))
                return self._apply("Add", product, inputs[4]) if inputs[4] else product
            case "Conv" | "MatMul":
                operands = self._real(inputs[:3]), self._real(inputs[3:6], 0 if kind == "Conv" else -1)
                result = self._apply(kind, *operands, *self._bias(inputs[8], inputs[1], inputs[4]), **settings)
                return self._quantised(result, inputs[6], inputs[7])
            case "QGemm":
                operands = self._real(inputs[:3]), self._real(inputs[3:6], 0 if settings.get("transB") else 1)
                bias = self._bias(inputs[6], inputs[1], inputs[4])
                result = self._apply("Gemm", *operands, *bias, **settings, beta=settings.get("alpha", 1.0))
                return self._quantised(result, inputs[7], inputs[8]) if inputs[7] else result
            case "Concat":
                parts = (self._real(inputs[at : at + 3]) for at in range(2, len(given), 3))
                return self._quantised(self._apply(kind, *parts, **settings), inputs[0], inputs[1])
            case "Where":
                result = self._apply(kind, inputs[0], self._real(inputs[1:4]), self._real(inputs[4:7]))
                return self._quantised(result, inputs[7], inputs[8])
        if kind not in _ELEMENTWISE:
            return None
        end = 6 if kind in ("Add", "Mul") else 3
        settings.pop("opset", None)
        result = self._apply(kind, *(self._real(inputs[at : at + 3]) for at in range(0, end, 3)), **settings)
        return self._quantised(result, inputs[end], inputs[end + 1])

    def _real(self, operand: list[str], axis: int = 0) -> str:
        """From a quantised tensor, its scale and its zero. Weights may have one of each along `axis`."""
        x, scale, zero = operand
        if x not in self.constants:
            step, offset = self._grid(scale, zero)
            return self._apply("Mul", self._apply("Sub", x, self._constant(offset)), self._constant(step))
        weights, step = self.constants[x], self._value(scale)
        shape = [-1 if each == axis % weights.ndim else 1 for each in range(weights.ndim)]
        offset = self._value(zero).astype(step.dtype).reshape(shape) if zero else np.zeros((), step.dtype)
        return self._constant((weights.astype(step.dtype) - offset) * step.reshape(shape))

    def _quantised(self, x: str, scale: str, zero: str, kind: int | None = None) -> str:
        step, offset = self._grid(scale, zero)
        result = self._apply("Add", self._apply("Div", x, self._constant(step)), self._constant(offset))
        if (
            x in self._probabilities
        ):  # whose grid may end just short of 1, which would hide a confident answer's gradient
            return result
        kind = helper.np_dtype_to_tensor_dtype(self._value(zero).dtype) if zero else kind or TensorProto.UINT8
        if kind not in _GRIDS:
            raise UnperturbError("its activations are not whole numbers of 8 or 16 bits")
        # Values within half a step of the ends are rounded, not clipped. An end at zero is a ReLU, and stays.
        low, high = _GRIDS[kind]
        ends = (low if offset == low else low - 0.5, high + 0.5)
        return self._apply("Clip", result, *(self._constant(np.array(end, step.dtype)) for end in ends))

    def _bias(self, bias: str, *scales: str) -> list[str]:
        if not bias:
            return []
        first, second = map(self._value, scales)
        return [self._constant(self._value(bias).astype(first.dtype) * (first * second).flatten())]

    def _grid(self, scale: str, zero: str) -> tuple[NDArray[Any], NDArray[Any]]:
        if (step := self._value(scale)).size != 1:
            raise UnperturbError("an activation has more than one scale")
        return step.reshape(()), np.array(self._value(zero).item() if zero else 0, step.dtype)

    def _value(self, name: str) -> NDArray[Any]:
        if name not in self.constants:
            raise UnperturbError("a scale, a zero or a bias is computed as it runs")
        return self.constants[name]

    def _constant(self, value: Any) -> str:
        self.constants[name := f"twin_constant_{len(self.constants)}"] = np.asarray(value)
        return name

    def _apply(self, operator: str, *inputs: str, **settings: Any) -> str:
        self._append(helper.make_node(operator, inputs, [name := f"twin_value_{len(self.nodes)}"], **settings))
        return name

    def _is_constant(self, node: onnx.NodeProto) -> bool:
        return node.op_type in _FOLDED and all(name in self.constants for name in node.input if name)

    def _append(self, node: onnx.NodeProto) -> None:
        if node.op_type in ("Softmax", "Sigmoid"):
            self._probabilities.add(node.output[0])
        if not self._is_constant(node):
            self.nodes.append(node)
            return
        from onnx.reference import ReferenceEvaluator

        standard = onnx.NodeProto(
            op_type=node.op_type, input=node.input, output=node.output, attribute=node.attribute
        )
        with foreign_code():
            found: Any = ReferenceEvaluator(standard).run(
                None, {name: self.constants[name] for name in node.input if name}
            )
        self.constants[node.output[0]] = np.asarray(found[0])


def _names_read(node: onnx.NodeProto) -> set[str]:
    """Also by the bodies of a branch or a loop."""
    inner = (
        each for attribute in node.attribute for body in (attribute.g, *attribute.graphs) for each in body.node
    )
    return set(node.input).union(*map(_names_read, inner))
