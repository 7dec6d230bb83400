"""How users name things: with settings as in `ddpm,steps=3`, from a registry, or as `package.module:function`."""

import importlib
import json
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from unperturb.errors import UnperturbError, foreign_code

_BEFORE_SETTING = re.compile(r",(?=\s*[\w-]+\s*=)")


def choice_name(text: str) -> str:
    return _BEFORE_SETTING.split(text)[0].strip()


def parse_choice(text: str) -> tuple[str, dict[str, Any]]:
    return choice_name(text), parse_assignments(_BEFORE_SETTING.split(text)[1:])


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    settings = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        name = name.replace("-", "_")
        if not (name and equals):
            raise UnperturbError(f"a setting is written NAME=VALUE, not {assignment!r}")
        if name in settings:
            raise UnperturbError(f"{name} is given twice")
        settings[name] = parse_value(text)
    return settings


def parse_value(text: str) -> Any:
    if fraction := re.fullmatch(r"(\d+\.?\d*)/([1-9]\d*)", text):
        return float(fraction[1]) / float(fraction[2])
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


# Named things that load on first use, so that help, completion and typos need not wait for torch.


@dataclass(frozen=True)
class Entry:
    """One registered thing.

    Attributes:
        summary: What it is, in a few words for the help.
        target: Where it is defined, as "module:name".
    """

    summary: str
    target: str

    def load(self) -> Any:
        return pkgutil.resolve_name(self.target)


Kind = TypeVar("Kind", bound=Entry)


class Registry(dict[str, Kind], Generic[Kind]):
    """Entries by name. `noun` is what one is called in messages, and `others` what else a user may give."""

    def __init__(self, noun: str, entries: dict[str, Kind], others: str = "") -> None:
        super().__init__(entries)
        self.noun, self.others = noun, others

    def find(self, name: str) -> Kind:
        if not isinstance(name, str) or name.lower() not in self:
            raise UnperturbError(f"there is no {self.noun} {name!r}: use {self.names()}")
        return self[name.lower()]

    def names(self) -> str:
        return ", ".join(self) + (f", {self.others}" if self.others else "")

    def summaries(self) -> str:
        return "; ".join(entry.summary for entry in self.values())


# Specs of the form `package.module:function`, which name the user's own code.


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
