"""Users' paths, reading text, and writing a file whole or not at all."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from unperturb._util.errors import UnperturbError, summary


def expand_home(path: str | os.PathLike[str]) -> Path:
    """As a shell does. `Path.expanduser` raises on a name such as ~draft.png."""
    return Path(os.path.expanduser(path))


def real_path(path: Path) -> Path:
    """`Path.resolve` raises on links that go in a circle."""
    return Path(os.path.realpath(path))


def check_writable(folder: Path) -> None:
    """For before the long work. It leaves nothing behind, so of a new folder the nearest parent is tried."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\0")  # a full disk still has room for an empty file
    except OSError as error:
        raise UnperturbError(f"cannot write to {folder}: {summary(error)}") from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnperturbError(f"line {line} is not UTF-8 text: save the file with the encoding UTF-8") from None


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` once the block has ended without error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")
