"""A model's output, which is a tensor, or any nesting of dicts, lists and tuples that holds tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map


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
