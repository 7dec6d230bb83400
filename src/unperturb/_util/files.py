"""Users' paths, and the text, TOML and CSV files that they hold. A file is written whole or not at all."""

import csv
import io
import json
import os
import secrets
import tempfile
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from unperturb.errors import UnperturbError, foreign_code, summary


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


# Reads the TOML files that users write: settings, recipes, experiments and options.


_LARGEST_FILE = 50_000_000


def read_table(path: Path, newest: int) -> tuple[dict[str, Any], int]:
    """The file's table, and its `format_version`. A file that states none is of version 1."""
    if path.stat().st_size > _LARGEST_FILE or not path.is_file():
        raise UnperturbError(f"it is not a text file of under {_LARGEST_FILE // 10**6} MB")
    text = read_text(path)
    with foreign_code():
        parsed = tomllib.loads(text)
    table = {name.replace("-", "_"): value for name, value in parsed.items()}
    version = table.pop("format_version", 1)
    if version not in range(1, newest + 1):
        raise UnperturbError(f"its format_version is {version!r}, and this unperturb reads numbers up to {newest}")
    return table, int(version)


# CSV files that a spreadsheet opens safely.


_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")  # Excel needs the mark
        writer = csv.writer(text)
        writer.writerow(header)
        writer.writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        text.detach()
