"""Unpickling with stand-ins, so that nothing that a file names is ever imported or called."""

import pickle
from collections.abc import Callable
from typing import IO, Any

from unperturb.errors import UnperturbError


class Ignored:
    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def unpickle(stream: IO[bytes], stand_in_for: Callable[[str, str], Any], encoding: str = "ASCII") -> Any:
    """`stand_in_for(module, name)` gives what takes that name's place, or None to refuse the file."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            stand_in = stand_in_for(module, name)
            if stand_in is None:
                raise UnperturbError(f"it asks for {module}.{name}, and code in a file is never run")
            return stand_in

    return Unpickler(stream, encoding=encoding).load()
