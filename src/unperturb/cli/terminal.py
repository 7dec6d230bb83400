"""Results go to standard output; progress, notes and errors to standard error."""

import os
import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def _inert(text: str) -> str:
    """File names and labels may hold escape codes or undecodable bytes: show those, do not send them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def result(*columns: object) -> None:
    line = "\t".join(_inert(str(column)) for column in columns)
    try:
        print(line, flush=True)
    except BrokenPipeError:  # as after `| head`: the files are still wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def note(text: str) -> None:
    print(_inert(text), file=sys.stderr, flush=True)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def progress_bar() -> Progress:
    console = Console(stderr=True, soft_wrap=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),  # otherwise piped results would end up on the terminal
    )
