"""Hashes of tensors that depend on neither their device nor their layout in memory."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from unperturb._util.tensors import at_least_float32


def digest(values: Iterable[Any], *, widened: bool = False) -> str:
    """The hash of a state dict's values. With `widened`, half precision counts as the float32 that it equals."""
    total = hashlib.sha256()
    for tensor in _dense_tensors(values):
        tensor = at_least_float32(tensor) if widened and tensor.is_floating_point() else tensor
        total.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel() and not tensor.is_meta:
            flat = tensor.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
            total.update(flat.view(torch.uint8).numpy().data)
    return total.hexdigest()


def _dense_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """A quantised layer keeps its weights in a tuple, and a module's extra state may be a dict."""
    for value in values:
        if isinstance(value, Tensor):
            yield value.dequantize() if value.is_quantized else value.detach().to_dense()
        elif isinstance(value, list | tuple | dict):
            yield from _dense_tensors(value.values() if isinstance(value, dict) else value)
