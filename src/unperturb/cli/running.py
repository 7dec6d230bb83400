"""What a long run prints: its cost first, its progress, and its table."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from unperturb.cli.run_options import DataOptions
from unperturb.cli.terminal import note, plural, progress_bar, result, table
from unperturb.files import expand_home

if TYPE_CHECKING:
    from unperturb.evaluation.cost import Cost
    from unperturb.jobs.certify import Certification
    from unperturb.jobs.evaluate import Evaluation
    from unperturb.reproduction.job import Reproduction

_LONG_RUN = 3600
_LOG_INTERVAL = 60


def carry_out(
    job: "Evaluation | Certification | Reproduction", run: DataOptions, command: str, *, hint: str, **more: Any
) -> dict[str, Any] | None:
    """The report, or None after a dry run."""
    from unperturb.evaluation.cost import total
    from unperturb.reports.tables import duration
    from unperturb.runs.workers import Workers

    workers = Workers(run.workers, run.scheduler)
    for line in _warning_lines(finding._asdict() for finding in job.findings):
        note(line)
    prices = job.price()
    cost = total(list(prices.values()))
    resuming = "Left to do" if (job.folder.path / "run.json").exists() else "Cost"
    note(
        f"{resuming}: up to {plural(cost.calls, 'network call')} on {plural(len(job.study.sample.ids), 'image')}, "
        f"{cost.gradient_calls:,} with a gradient. About {duration(cost.seconds)} for one process here."
    )
    if cost.seconds > _LONG_RUN:
        note(f"For a first answer sooner, pass {hint} or a lower --count. A stopped run resumes.")
    if run.dry_run:
        return None
    with _progress(prices) as on_saved:
        return job.run(workers, command, on_saved, **more)


def print_report(report: Mapping[str, Any]) -> None:
    from unperturb.reports.figures import threat_text
    from unperturb.reports.tables import UPPER_BOUND, percent

    print_warnings(report)
    result(
        f"Accuracy in % on {plural(report['data']['count'], 'image')} at {threat_text(report)}, with 95% intervals"
    )
    tries = max(row["worst_of"]["tries"] for row in report["results"])
    table(
        ("method", "attack", "sees", "one draw", "vote", f"worst of {tries}", ""),
        [
            (
                row["method"],
                row["attack"],
                row["view"] or "",
                percent(row),
                *(f"{100 * row[name]['accuracy']:.1f}" for name in ("majority_vote", "worst_of")),
                "(!)" if row["warnings"] else "",
            )
            for row in report["results"]
        ],
        numbers=(3, 4, 5),
    )
    if any(row["warnings"] for row in report["results"]):
        result("(!) marks a row that a warning concerns.")
    result(UPPER_BOUND)


def print_warnings(report: Mapping[str, Any]) -> None:
    for line in _warning_lines(report["warnings"]):
        result(line)


def print_written(run: DataOptions, names: Sequence[str]) -> None:
    folder = expand_home(run.out)
    result(f"Wrote {', '.join(name for name in names if (folder / name).exists())} in {folder}")


def _warning_lines(warnings: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    from unperturb.reports.tables import subject

    for warning in warnings:
        yield f"Warning{f' ({subject(warning)})' if subject(warning) else ''}: {warning['message']}"


@contextmanager
def _progress(prices: "Mapping[str, Cost]") -> Iterator[Callable[[str], None]]:
    """A bar on a terminal, a line a minute in a log. The time left is the estimate, scaled to the pace so far."""
    from unperturb.reports.tables import duration

    whole, done = sum(cost.seconds for cost in prices.values()), 0.0
    started = logged = time.monotonic()
    with progress_bar(time_left=False) as progress:
        bar = progress.add_task(f"about {duration(whole)} left", total=whole)

        def on_saved(unit: str) -> None:
            nonlocal done, logged
            done += prices[unit].seconds if unit in prices else 0
            now, damping = time.monotonic(), 0.05 * whole + 1e-9
            left = f"about {duration((whole - done) * (now - started + damping) / (done + damping))} left"
            progress.update(bar, completed=done, description=left)
            if progress.disable and now - logged > _LOG_INTERVAL:
                note(f"{done / whole:.0%} done, {left}")
                logged = now

        yield on_saved
