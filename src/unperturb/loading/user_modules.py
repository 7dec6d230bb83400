"""Models that the user's own code builds."""

from typing import Any

import torch
from torch import nn

from unperturb.errors import UnperturbError
from unperturb.loading.specs import imported
from unperturb.networks.precision import Frozen, choose_dtype


def from_factory(spec: str, precision: str, device: torch.device) -> nn.Module:
    with imported(spec) as factory:
        module = factory()
    if not isinstance(module, nn.Module):
        raise UnperturbError(f"a factory must return a torch.nn.Module, not {type(module).__name__}")
    return placed(module.eval().requires_grad_(False), precision, device)


def placed(module: Any, precision: str, device: torch.device | None) -> Any:
    """Moves or casts a user's module only when asked: which of its sums survive half precision is unknown."""
    if not isinstance(module, nn.Module):
        return module
    if precision != "auto":
        device = device or next((weight.device for weight in module.parameters()), torch.device("cpu"))
        dtype = choose_dtype(precision, device)
        if dtype.itemsize == 2:
            return Frozen(module, dtype, device)
        module.to(dtype)
    return module.to(device)
