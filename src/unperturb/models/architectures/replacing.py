"""Copies of a module with some of its parts exchanged."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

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
