"""What tells one function of the user's from another without running it."""

import dis
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn

from unperturb.models.architectures.digests import digest

_DEEPEST = 6
_BOOKKEEPING = {"_abc_impl", "_is_protocol", *(name for name in vars(nn.Module()) if name.startswith("_"))}
_Plain = bool | int | float | str | bytes | np.generic | None


def code_digest(function: Any) -> str:
    """Covers its source, and the data and functions that it refers to. Another module's code counts by name."""
    inner = function.func if isinstance(function, functools.partial) else function
    parts = _parts(function, getattr(inner, "__module__", None), _DEEPEST)
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]


def _parts(value: Any, home: str | None, depth: int) -> Iterator[str]:
    if isinstance(value, _Plain):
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
    if isinstance(value, set | frozenset):
        return sorted((each for each in value if isinstance(each, _Plain)), key=repr)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.iscode(value):
        return [value.co_code, value.co_consts, value.co_names]
    state = {name: each for name, each in getattr(value, "__dict__", {}).items() if _is_state(name)}
    if getattr(value, "__module__", None) != home:  # such as a library's attack, made with the user's settings
        is_code = inspect.ismodule(value) or inspect.isclass(value)
        return [] if is_code else [pair for pair in state.items() if isinstance(pair[1], _Plain)]
    if inspect.isfunction(value):
        named = {name: value.__globals__[name] for name in _names(value.__code__) & value.__globals__.keys()}
        referred = sorted({**named, **inspect.getclosurevars(value).nonlocals}.items())
        return [_source(value), value.__defaults__, value.__kwdefaults__, *referred]
    kind = value if inspect.isclass(value) else type(value)
    classes = [vars(each) for each in kind.__mro__ if each.__module__ == home]
    members = [(name, member) for each in classes for name, member in each.items()]
    state |= {name: getattr(value, name, None) for name, member in members if inspect.ismemberdescriptor(member)}
    return [state, *(member for _, member in members if inspect.isfunction(member))]


def _is_state(name: str) -> bool:
    """Private attributes count too, but not those that Python and torch keep for themselves."""
    return not name.startswith("__") and name not in _BOOKKEEPING


def _names(code: CodeType) -> set[str]:
    """The globals that it reads, also in the functions and comprehensions inside it."""
    own = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return own.union(*map(_names, filter(inspect.iscode, code.co_consts)))


def _source(function: Any) -> Any:
    """Bytecode differs between versions of Python, so it is only for a function that has no source of its own."""
    with suppress(OSError):
        if function.__name__ != "<lambda>":
            return textwrap.dedent(inspect.getsource(function))
    return function.__code__
