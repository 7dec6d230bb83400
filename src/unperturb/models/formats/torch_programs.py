"""TorchScript and .pt2 files. Loading either can run code, so the registry asks for the user's trust first."""

import hashlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError, explained, foreign_code
from unperturb.models.architectures.classifier import AnySizeClassifier, Classifier
from unperturb.models.formats.graph_inputs import GraphInput, graph_preprocessing, read_input
from unperturb.models.formats.preprocessing_options import at_size
from unperturb.models.formats.request import ModelRequest
from unperturb.runtime.modules import in_batches, like
from unperturb.runtime.precision import call_exactly

Reader = Callable[[bytes, torch.device], tuple[nn.Module, GraphInput, torch.dtype]]


class SavedProgram(nn.Module):
    """Runs the program in a file's `content`. It keeps the content, since such programs cannot be pickled."""

    def __init__(self, read: Reader, content: bytes, device: torch.device) -> None:
        super().__init__()
        self._read, self._content, self.training = read, content, False
        self.program, self.input, dtype = read(content, device)
        for weight in self.program.parameters():
            weight.requires_grad_(False)
        # Empty, but `.to()` keeps its dtype and device in step with the weights'.
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device=device), persistent=False)
        self._like: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedProgram, (self._read, self._content, self._like.device)

    def train(self, mode: bool = True) -> Self:
        return self  # an exported program refuses to change its mode

    def fingerprint_weights(self) -> str:
        return hashlib.sha256(self._content).hexdigest()

    def forward(self, x: Tensor) -> Any:
        return like(in_batches(self._run, self.input.arranged(x.to(self._like)), self.input.batch), x)

    def _run(self, x: Tensor) -> Any:
        task = f"run the model on a batch of shape {tuple(x.shape)}; if it takes another size, add ,size=N"
        with explained(task), foreign_code():
            return call_exactly(self.program, x)


def load_torchscript(request: ModelRequest[Path]) -> nn.Module:
    return _load(_read_torchscript, request)


def load_exported_program(request: ModelRequest[Path]) -> nn.Module:
    return _load(_read_exported_program, request)


def _load(read: Reader, request: ModelRequest[Path]) -> nn.Module:
    network = SavedProgram(read, request.source.read_bytes(), request.device)
    size, mean, std = graph_preprocessing(network.input, request)
    labels = getattr(network.program, "labels", None)
    if size is None:
        return AnySizeClassifier(network, mean, std, labels)
    return Classifier(network, at_size(size, mean, std), labels)


def _read_torchscript(content: bytes, device: torch.device) -> tuple[nn.Module, GraphInput, torch.dtype]:
    with foreign_code():
        program = torch.jit.load(io.BytesIO(content), map_location=device).eval()
    weights = [weight for weight in program.parameters() if weight.is_floating_point()]
    # The file does not record its input, so the first convolution tells grey from colour.
    grey = next((weight.shape[1] == 1 for weight in weights if weight.ndim == 4), False)
    return program, GraphInput(channels=1 if grey else 3), weights[0].dtype if weights else torch.float32


def _read_exported_program(content: bytes, device: torch.device) -> tuple[nn.Module, GraphInput, torch.dtype]:
    from torch.export.passes import move_to_device_pass

    with foreign_code():
        exported = move_to_device_pass(torch.export.load(io.BytesIO(content)), device)
        program = exported.module()
    names = exported.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder") if node.name in names]
    if len(names) != 1 or not inputs or not isinstance(inputs[0], Tensor) or not inputs[0].is_floating_point():
        raise UnperturbError("it must take one input, a float tensor of images")
    return program, read_input(inputs[0].shape), inputs[0].dtype
