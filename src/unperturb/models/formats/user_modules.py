"""Models that the user's own code builds."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from unperturb._util.tensors import dtype_name
from unperturb._util.user_code import imported
from unperturb.errors import UnperturbError, foreign_code
from unperturb.models.architectures.int8 import in_int8
from unperturb.models.formats.request import ModelRequest
from unperturb.runtime.modules import like
from unperturb.runtime.precision import choose_dtype, float_twin, input_dtype


def load_factory(request: ModelRequest[str]) -> nn.Module:
    return from_factory(request.source, request.precision, request.device)


def from_factory(spec: str, precision: str, device: torch.device) -> nn.Module:
    with imported(spec) as factory, foreign_code():
        module = factory()
    if not isinstance(module, nn.Module):
        raise UnperturbError(f"a factory must return a torch.nn.Module, not {type(module).__name__}")
    return placed(module.eval().requires_grad_(False), precision, device)


def placed(module: Any, precision: str, device: torch.device | None) -> Any:
    """Moves or casts a user's module only when asked: which of its sums survive half precision is unknown."""
    if not isinstance(module, nn.Module):
        return module
    if precision == "auto":
        return module.to(device)
    dtype = choose_dtype(precision, device or torch.device("cpu"))
    if precision == "int8":
        return in_int8(module.to(device))
    module = float_twin(module)
    weights = [weight for weight in module.state_dict().values() if weight.is_floating_point()]
    if dtype.itemsize > 2 and any(weight.dtype != dtype for weight in weights):
        module = copy.deepcopy(module).to(dtype)  # the caller may go on using theirs
    return (module if dtype == torch.float32 else _InPrecision(module, dtype)).to(device)


class _InPrecision(nn.Module):
    """Half precision by autocast, which leaves the weights alone; float64 by casting the input.

    After a later cast, such as `.half()`, it runs in the precision of that cast.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self.dtype, self.training = module, dtype, module.training
        self.precision, self._loaded_in = dtype_name(dtype), input_dtype(module)
        for name in ("channels", "labels", "task", "differentiable", "gradients"):
            if hasattr(module, name):
                setattr(self, name, getattr(module, name))

    @property
    def __wrapped__(self) -> nn.Module:
        """Whose signature this one's `forward` has."""
        return self.module

    def forward(self, x: Tensor, *conditions: Any, **options: Any) -> Any:
        if (dtype := input_dtype(self.module)) != self._loaded_in:
            return like(self.module(x.to(dtype), *conditions, **options), x)
        if self.dtype == torch.float64:
            return like(self.module(x.double(), *conditions, **options), x)
        with torch.autocast(x.device.type, self.dtype):
            return like(self.module(x, *conditions, **options), x)
