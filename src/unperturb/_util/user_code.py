"""Specs of the form `package.module:function`, which name the user's own code."""

import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from unperturb._util.choices import choice_name
from unperturb.errors import UnperturbError, foreign_code

_FUNCTION = re.compile(r"(?P<module>[^\W\d][\w.]*):(?P<name>[^\W\d]\w*)")


def is_function(spec: object) -> bool:
    return isinstance(spec, str) and bool(_FUNCTION.fullmatch(spec)) and not os.path.exists(spec)


def is_ours(part: object) -> bool:
    """Whether this package defines the function, or the object's class."""
    return str(getattr(part, "__module__", "")).startswith("unperturb.")


def names_code(spec: object) -> bool:
    """Reads the spec as the loaders do, which drop spaces and whatever settings follow."""
    return isinstance(spec, str) and (is_function(spec) or is_function(choice_name(spec)))


def refuse_code(specs: Iterable[object], *, trusted: bool) -> None:
    if not trusted and (code := next(filter(names_code, specs), None)):
        raise UnperturbError(f"it names code to run, {code}; allow that with --trust-code or trust_code=True")


@contextmanager
def imported(spec: str) -> Iterator[Any]:
    """The function that `spec` names. Meanwhile the working folder is importable."""
    module, name = spec.split(":")
    folder = os.getcwd()
    sys.path.append(folder)  # last, so that a stray file there cannot shadow an installed package
    try:
        with foreign_code():
            function = getattr(importlib.import_module(module), name)
        if not callable(function):
            raise UnperturbError("it is not a function")
        yield function
    finally:
        sys.path[:] = [entry for entry in sys.path if entry is not folder]  # an equal entry is the caller's
