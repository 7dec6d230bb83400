"""Progress bars on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from unperturb._util.words import duration

# It is given the share of a run that is done, and the seconds that are left.
Watcher = Callable[[float, float], None]
_LOG_INTERVAL = 60


def progress_bar(*, time_left: bool = True, shown: bool | None = None) -> Progress:
    """By default it is shown on a terminal or in a notebook. It is plain text, which needs no widgets there."""
    forced = True if shown or "ipykernel" in sys.modules else None
    console = Console(stderr=True, soft_wrap=True, force_terminal=forced, force_jupyter=False)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn() if time_left else TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=shown is False or not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),  # otherwise piped results would end up on the terminal
    )


@contextmanager
def watching(shown: bool | None = None, log: Callable[[str], None] | None = None) -> Iterator[Watcher | None]:
    """A bar or, where none is shown, a line a minute in any `log`. None if there is neither."""
    logged = time.monotonic()
    with progress_bar(time_left=False, shown=shown) as progress:
        bar = progress.add_task("Starting", total=1)

        def watcher(share: float, seconds_left: float) -> None:
            nonlocal logged
            left = f"about {duration(seconds_left)} left"
            progress.update(bar, completed=min(share, 0.999), description=left)
            if log and progress.disable and time.monotonic() - logged > _LOG_INTERVAL:
                log(f"{share:.0%} done, {left}")
                logged = time.monotonic()

        yield watcher if log or not progress.disable else None


def download_bar() -> Progress:
    """It counts bytes. Its last state stays on a terminal, and is the one line that a log gets."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        DownloadColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        redirect_stdout=sys.stdout.isatty(),
    )
