"""Named things that load on first use, so that help, completion and typos need not wait for torch."""

import pkgutil
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from unperturb.errors import UnperturbError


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
