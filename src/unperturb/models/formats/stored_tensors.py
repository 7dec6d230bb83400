"""Moves a file's tensors into a network, so that one missing, misshapen or left over is an error."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError

_BATCH_COUNT = "num_batches_tracked"  # only training reads it, and older files lack it


class StoredTensors:
    """Each can be taken once. `expected` says what they should be the tensors of, for messages.

    Build the network on the meta device: then only what the file holds takes memory.
    """

    def __init__(self, tensors: Mapping[str, Tensor], expected: str) -> None:
        self._left = {name: tensor for name, tensor in tensors.items() if not name.endswith(_BATCH_COUNT)}
        self._expected = expected

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def error(self, problem: str) -> UnperturbError:
        return UnperturbError(f"expected {self._expected}, but {problem}")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._left:
            raise self.error(f"it lacks the tensor {name}")
        return tuple(self._left[name].shape)

    def lengths(self, name: str, axes: int) -> tuple[int, ...]:
        """The shape of a tensor that the network's dimensions are read from."""
        if len(found := self.shape(name)) != axes or 0 in found:
            raise self.error(f"its {name} has shape {found}")
        return found

    def count(self, pattern: str) -> int:
        """How many tensors are named `pattern` with 0, 1, 2 and so on for its braces."""
        return next(index for index in range(len(self._left) + 1) if pattern.format(index) not in self._left)

    def take(self, name: str, *shape: int, floats: bool = True) -> Tensor:
        if (found := self.shape(name)) != shape:
            raise self.error(f"its {name} has shape {found}, not {shape}")
        tensor = self._left.pop(name)
        if tensor.layout != torch.strided or (floats and not tensor.is_floating_point()):
            raise self.error(f"its {name} is not a plain tensor of floats")
        return tensor

    def drop(self, prefix: str) -> None:
        self._left = {name: tensor for name, tensor in self._left.items() if not name.startswith(prefix)}

    def fill(self, module: nn.Module, prefix: str = "") -> None:
        """For a module whose tensors are stored as they are, under their own names after `prefix`."""
        found = {
            name: torch.tensor(0)
            if name.endswith(_BATCH_COUNT)
            else self.take(prefix + name, *wanted.shape, floats=wanted.is_floating_point())
            for name, wanted in module.state_dict().items()
        }
        module.load_state_dict(found, assign=True)

    def fill_parts(self, module: nn.Module, prefix: str, stored_names: Mapping[str, str]) -> None:
        """For one whose children are stored under other names."""
        for name, part in module.named_children():
            self.fill(part, f"{prefix}{stored_names[name]}.")

    def require_all_taken(self) -> None:
        if self._left:
            raise self.error(f"it has tensors left over, such as {min(self._left)} ({len(self._left)} in all)")


def assign(layer: nn.Module, weight: Tensor, bias: Tensor) -> None:
    layer.load_state_dict({"weight": weight.contiguous(), "bias": bias.contiguous()}, assign=True)
