"""Settings objects that refuse a wrong value or a misspelt name."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar, dataclass_transform

import pydantic.dataclasses

from unperturb._util.choices import is_ours
from unperturb.errors import UnperturbError, foreign_code

Class = TypeVar("Class", bound=type)
_NUMBERS = ("sigma", "t", "steps", "lam", "rounds", "strength", "quality", "bits")


def setting_error(error: pydantic.ValidationError, order: Sequence[str] = ()) -> UnperturbError:
    """`order` names the settings that were passed by position."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:  # it concerns several settings, and the input is all of them
        return UnperturbError(message)
    name = problem["loc"][0]
    if isinstance(name, int) and name < len(order):
        name = order[name]
    if problem["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        return UnperturbError(f"{error.title} has no setting {name!r}")
    given = "" if problem["type"].startswith("missing") else f" = {problem['input']!r}"
    return UnperturbError(f"setting {name}{given}: {message}")


def refuse_booleans(settings: Mapping[str, Any]) -> None:
    """pydantic would read them as 0 or 1."""
    for name in _NUMBERS:
        if isinstance(settings.get(name), bool):
            raise UnperturbError(f"setting {name} must be a number, not {settings[name]}")


def call_checked(function: Callable[..., Any], /, *arguments: Any, **settings: Any) -> Any:
    """Calls `function` with its settings checked against their annotations."""
    refuse_booleans(settings)
    with nullcontext() if is_ours(function) else foreign_code():
        if inspect.isfunction(function):
            function = pydantic.validate_call(config={"arbitrary_types_allowed": True})(function)
        try:
            return function(*arguments, **settings)
        except pydantic.ValidationError as error:
            raise setting_error(error) from None


@dataclass_transform(frozen_default=True)
def checked(cls: Class) -> Class:
    """A frozen dataclass whose fields are checked against their annotations."""
    made: Any = pydantic.dataclasses.dataclass(cls, frozen=True, config={"extra": "forbid"})
    construct = made.__init__

    @functools.wraps(construct)
    def construct_or_explain(self: Any, *arguments: Any, **settings: Any) -> None:
        try:
            construct(self, *arguments, **settings)
        except pydantic.ValidationError as error:
            raise setting_error(error, list(made.__dataclass_fields__)) from None

    made.__init__ = construct_or_explain
    return made
