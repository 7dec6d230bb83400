"""Unpickling with stand-ins, so that nothing that a file names is ever imported or called."""

import pickle
import pickletools
from collections.abc import Callable
from typing import IO, Any

from unperturb.errors import UnperturbError, foreign_code, summary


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

    start = stream.tell()
    _check_sizes(stream)
    stream.seek(start)
    with foreign_code():  # a damaged file can call any stand-in with any arguments
        return Unpickler(stream, encoding=encoding).load()


def _check_sizes(stream: IO[bytes]) -> None:
    """The unpickler fills as much memory as a length or an index asks for, so one wrong byte can cost gigabytes."""
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if opcode.name in ("PUT", "LONG_BINPUT") and int(argument or 0) > count:
                raise ValueError("an index is out of range")
    except (ValueError, OverflowError) as error:
        raise UnperturbError(f"it is cut short or damaged: {summary(error)}") from error
