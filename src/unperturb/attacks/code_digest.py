"""What tells one function of the user's from another without running it."""

import functools
import hashlib
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

from unperturb.models.architectures.digests import digest

_DEEPEST = 6


def code_digest(function: Any) -> str:
    """Covers its source, and the data and functions that it refers to. Another module's code counts by name."""
    inner = function.func if isinstance(function, functools.partial) else function
    parts = _parts(function, getattr(inner, "__module__", None), _DEEPEST)
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]


def _parts(value: Any, home: str | None, depth: int) -> Iterator[str]:
    if isinstance(value, bool | int | float | str | bytes | np.generic | None):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield repr(value.tolist())
    elif isinstance(value, Tensor | nn.Module):
        yield digest([value] if isinstance(value, Tensor) else value.state_dict().values())
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)
    for each in _contents(value, home) if depth else ():
        yield from _parts(each, home, depth - 1)


def _contents(value: Any, home: str | None) -> list[Any]:
    if isinstance(value, Mapping):
        return [each for pair in value.items() for each in pair]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    if getattr(value, "__module__", None) != home:
        return []
    if inspect.isfunction(value):
        named = inspect.getclosurevars(value)
        referred = sorted({**named.globals, **named.nonlocals}.items())
        return [_source(value), value.__defaults__, value.__kwdefaults__, *referred]
    kind = value if inspect.isclass(value) else type(value)
    public = {name: each for name, each in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return [public, *filter(inspect.isfunction, vars(kind).values())]


def _source(function: Any) -> Any:
    """Bytecode differs between versions of Python, so it is only for a function that has no source of its own."""
    with suppress(OSError):
        if function.__name__ != "<lambda>":
            return textwrap.dedent(inspect.getsource(function))
    return function.__code__
