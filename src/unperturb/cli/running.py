"""What a long run prints: its cost first, then its progress, then what it wrote."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from unperturb._util.files import expand_home
from unperturb._util.words import duration, plural
from unperturb.cli.terminal import note, note_hardware, progress_bar, result
from unperturb.evaluation.options import DataOptions

if TYPE_CHECKING:
    from unperturb.evaluation.runner.job import Job
    from unperturb.evaluation.runner.pace import Watcher

_LONG_RUN = 3600
_LOG_INTERVAL = 60


def carry_out(job: "Job", command: str, *, hint: str) -> dict[str, Any] | None:
    """The report, or None after a dry run."""
    from unperturb.evaluation.scoring.cost import total

    print_warnings((finding._asdict() for finding in job.findings), note)
    note_hardware(job.setup.models.networks)
    if job.setup.config.scheduler:
        note("That is this process alone. The report says what the scheduler's workers ran on.")
    prices = job.price()
    cost = total(price.cost for price in prices.values())
    resuming = "Left to do" if (job.folder.path / "run.json").exists() else "Cost"
    note(
        f"{resuming}: up to {plural(cost.calls, 'network call')} on {plural(len(job.setup.sample.ids), 'image')}, "
        f"{cost.gradient_calls:,} with a gradient. About {duration(cost.seconds)} for one process here"
        f"{', and less if attacks win early' if cost.gradient_calls else ''}."
    )
    if job.unpriced:
        note(f"That leaves out the calls that {', '.join(job.unpriced)} will make.")
    if cost.seconds > _LONG_RUN:
        note(f"For a first answer sooner, pass {hint} or a lower --count. A stopped run resumes.")
    if job.setup.config.dry_run:
        return None
    with _progress() as watcher:
        return job.run(command, watcher, prices)


def print_warnings(warnings: Iterable[Mapping[str, Any]], show: Callable[[str], None]) -> None:
    from unperturb.evaluation.reports.tables import subject

    for warning in warnings:
        code = "" if warning["code"] == "input" else f" [{warning['code']}]"  # by which the manual lists it
        show(f"Warning{f' ({subject(warning)})' if subject(warning) else ''}: {warning['message']}{code}")


def print_written(config: DataOptions, names: Sequence[str]) -> None:
    folder = expand_home(config.out or "")
    result(f"Wrote {', '.join(name for name in names if (folder / name).exists())} in {folder}")


@contextmanager
def _progress() -> Iterator["Watcher"]:
    """A bar on a terminal, and a line a minute in a log."""
    logged = time.monotonic()
    with progress_bar(time_left=False) as progress:
        bar = progress.add_task("Starting", total=1)

        def watcher(share: float, seconds_left: float) -> None:
            nonlocal logged
            left = f"about {duration(seconds_left)} left"
            progress.update(bar, completed=min(share, 0.999), description=left)
            if progress.disable and time.monotonic() - logged > _LOG_INTERVAL:
                note(f"{share:.0%} done, {left}")
                logged = time.monotonic()

        yield watcher
