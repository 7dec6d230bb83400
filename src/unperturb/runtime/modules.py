"""Handling any torch module: copying it with other parts, walking its output, and loading it in ordinary modes."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from unperturb.keys import borrowed_generators

# Copies of a module with some of its parts exchanged.


Module = TypeVar("Module", bound=nn.Module)


def with_attributes(module: Module, **attributes: Any) -> Module:
    """A copy that shares the weights, and leaves the original as it is."""
    changed = copy.copy(module)
    changed._modules = dict(module._modules)
    for name, value in attributes.items():
        setattr(changed, name, value)
    return changed


def with_parts(module: nn.Module, substitute: Callable[[nn.Module], nn.Module | None]) -> Any:
    """`module` with each part for which there is a substitute exchanged, or itself if there is no such part."""
    if (whole := substitute(module)) is not None:
        return whole
    children = {name: child for name, child in module._modules.items() if child is not None}
    changed = {name: new for name, child in children.items() if (new := with_parts(child, substitute)) is not child}
    return with_attributes(module, **changed) if changed else module


# A model's output, which is a tensor, or any nesting of dicts, lists and tuples that holds tensors.


def map_tensors(function: Callable[..., Tensor], *outputs: Any) -> Any:
    """Applies `function` to the tensors at each place in the outputs. Other values are the first output's."""
    return tree_map(lambda *leaves: function(*leaves) if isinstance(leaves[0], Tensor) else leaves[0], *outputs)


def like(output: Any, x: Tensor) -> Any:
    """The output on the device of `x`, with its floats in the dtype of `x`."""
    return map_tensors(lambda tensor: tensor.to(x) if tensor.is_floating_point() else tensor.to(x.device), output)


def in_batches(model: Callable[[Tensor], Any], x: Tensor, batch: int | None) -> Any:
    """Runs a model that takes exactly `batch` images on any number. `None` means that it takes any number."""
    # A trace cannot loop over a free batch. Most such models take any number, and an export is checked afterwards.
    if batch is None or torch.compiler.is_exporting() or len(x) == batch:
        return model(x)

    def padded(part: Tensor) -> Any:
        output = model(torch.cat([part, part.new_zeros(batch - len(part), *part.shape[1:])]))
        return map_tensors(lambda rows: rows[: len(part)] if rows.shape[:1] == (batch,) else rows[None], output)

    return map_tensors(lambda *parts: torch.cat(parts), *map(padded, x.split(batch)))


# Keeps the torch modes that a caller happens to be in out of the weights that are loaded.


@contextmanager
def ordinary_modes() -> Iterator[None]:
    """Weights made in inference mode could never enter an attacker's graph, and autocast would round some.

    Building a network also draws random weights, which must not move the caller's generator.
    """
    with (
        borrowed_generators(torch.device("cpu")),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
