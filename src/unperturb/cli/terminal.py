"""Results go to standard output; progress, notes and errors to standard error."""

import os
import shutil
import sys
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import TextIO

from unperturb.errors import UnperturbError, summary


def _inert(text: str) -> str:
    """File names and labels may hold escape codes or undecodable bytes: show those, do not send them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _discard(stream: TextIO) -> None:
    """Or Python would fail again on what is left in the buffer, as it exits."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def result(*columns: object) -> None:
    line = "\t".join(_inert(str(column)) for column in columns)
    try:
        print(line, flush=True)
    except OSError as error:
        _discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):  # as after `| head`: the files are still wanted
            raise UnperturbError(f"cannot write to standard output: {summary(error)}") from error


def table(header: Sequence[str], rows: Sequence[Sequence[str]], numbers: Collection[int]) -> None:
    """Aligned columns, with those in `numbers` to the right. No cell is ever cut or wrapped, as rich's are."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = (cell.rjust(widths[n]) if n in numbers else cell.ljust(widths[n]) for n, cell in enumerate(row))
        result("  ".join(cells).rstrip())


def note(text: str) -> None:
    try:
        print(_inert(text), file=sys.stderr, flush=True)
    except OSError:  # a log that is full or closed is no reason to stop the work
        _discard(sys.stderr)


def note_hardware(models: Mapping[str, object], precision: str | None = None) -> None:
    """Says on which device, and in what precision, a command's loaded models run. They are given by name."""
    from unperturb.runtime.devices import describe_hardware

    note(f"Running on {describe_hardware(models, precision)}.")


def paragraphs(text: str) -> None:
    """Each line set apart, and wrapped between words on a terminal. In a pipe it stays one line."""
    width = min(100, shutil.get_terminal_size().columns)
    for paragraph in text.split("\n"):
        for line in ("", *(textwrap.wrap(paragraph, width) if sys.stdout.isatty() else [paragraph])):
            result(line)
    result("")
