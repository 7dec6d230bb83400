"""Settings objects that refuse a wrong value or a misspelt name."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar, dataclass_transform

import pydantic.dataclasses

from unperturb.errors import UnperturbError

Class = TypeVar("Class", bound=type)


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
