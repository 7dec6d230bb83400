"""An ONNX graph that runs in torch where its conversion is faithful, and otherwise under ONNX Runtime."""

import hashlib
from functools import cached_property
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError, explained, foreign_code
from unperturb.keys import Key
from unperturb.models.formats.graph_inputs import read_input
from unperturb.runtime.modules import in_batches, like
from unperturb.runtime.precision import call_exactly

Outputs = dict[str, Tensor]

_NOISE = "noise"  # the second input of a file from `export --noise-input`
_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}


class OnnxNetwork(nn.Module):
    """NCHW images to the graph's output, or to a dict by name if it has several.

    Attributes:
        converted: The graph as a torch module, or None if it runs under ONNX Runtime.
        obstacle: Why it runs under ONNX Runtime, as a clause.
    """

    def __init__(self, content: bytes, device: torch.device, obstacle: str = "") -> None:
        super().__init__()
        self.content, self.obstacle, self.training = content, obstacle, False
        self.converted: nn.Module | None = None
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._inputs = [each.name for each in inputs]
        self._outputs = [each.name for each in outputs]
        self._tensor_outputs = [each.name for each in outputs if _is_numeric(each.type)]
        takes_noise = self._inputs[1:] == [_NOISE] and len(inputs[1].shape) == 5 and type(inputs[1].shape[1]) is int
        self._draws = inputs[1].shape[1] if takes_noise else 0
        if len(inputs) != 1 + takes_noise:
            raise UnperturbError(f"it must take one input, the images, but takes {self._inputs}")
        if inputs[0].type not in _DTYPES:
            raise UnperturbError(f"its input must be of floats or bytes, not {inputs[0].type}")
        if not self._tensor_outputs:
            raise UnperturbError("none of its outputs is a tensor of numbers")
        self.input, self.dtype = read_input(inputs[0].shape), _DTYPES[inputs[0].type]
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

    def under_runtime(self, obstacle: str) -> "OnnxNetwork":
        return OnnxNetwork(self.content, self._like.device, obstacle)

    def fingerprint_weights(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"differentiable": self.converted is not None}  # which decides the attacks that can run

    def forward(self, x: Tensor) -> Tensor | Outputs:
        outputs = self.in_runtime(x, Key()) if self.converted is None else self.in_torch(x, Key())
        return outputs if len(outputs) > 1 else outputs[self._tensor_outputs[0]]

    def in_runtime(self, x: Tensor, key: Key) -> Outputs:
        def run(batch: Tensor) -> Outputs:
            batch = batch if self.dtype.is_floating_point else (255 * batch).round().clamp(0, 255)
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
                found = call_exactly(self.converted, *inputs)
                named = dict(zip(self._outputs, found if len(self._outputs) > 1 else [found], strict=True))
                return {name: torch.as_tensor(named[name]) for name in self._tensor_outputs}

        return like(in_batches(run, x, self.input.batch), x)

    def _feed(self, x: Tensor, key: Key) -> list[Tensor]:
        if not self._draws:
            return [self.input.arranged(x)]
        return [x, key.normal(x[:, None].expand(-1, self._draws, -1, -1, -1))]


def _is_numeric(kind: str) -> bool:
    return kind.startswith("tensor(") and kind != "tensor(string)"
