"""`unperturb purify`."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from unperturb._util.words import plural
from unperturb.cli.terminal import note, note_hardware, progress_bar, result
from unperturb.deploy.options import PurifyConfig

if TYPE_CHECKING:
    from unperturb.data.pictures.plan import PlannedPicture

_LARGE_SIDE = 1000


def purify(paths: Annotated[list[Path], Parameter(name="PATH", negative=())], /, *, config: PurifyConfig) -> int:
    """Purify pictures, and by default write each as a PNG of the same size.

    A picture may have up to 200 megapixels. The exit status is 0 when every picture was purified, 1 when
    some could not be purified or labelled, and 2 when the command could not start.

    Args:
        paths: Pictures, and folders to search for them.
    """
    config.check_paths(paths)
    config.check()
    plan = config.plan(paths)
    if plan.strays:
        note(f"Passing over {plural(len(plan.strays), 'file')} with no picture suffix, such as {plan.strays[0]}")
    for failure in plan.failures:
        note(f"Failed: {failure.source}: {failure.reason}")
    if plan.replaced:
        note(f"Replacing {plural(plan.replaced, 'file')} in {config.folder}")
    if any(min(picture.shape[1:]) > _LARGE_SIDE for picture in plan.pictures):
        note(
            "Hint: large photos purify faster, and are better defended, if --size shrinks them to the model's size."
        )

    started = time.monotonic()
    done, unlabelled = _run(config, plan.pictures) if plan.pictures else (0, 0)
    failed = len(plan.failures) + len(plan.pictures) - done
    ending = f"; {failed:,} failed." if failed else "."
    note(f"Purified {plural(done, 'picture')} in {time.monotonic() - started:.0f} s{ending}")
    return 1 if failed or unlabelled else 0


def _run(config: PurifyConfig, pictures: "list[PlannedPicture]") -> tuple[int, int]:
    """Prints each outcome. Returns how many pictures were written, and how many of those got no label."""
    from unperturb.data.pictures.plan import Failure
    from unperturb.deploy.folder import FolderJob

    job = FolderJob.load(config, pictures)
    note_hardware({"the method": job.preprocessor, "the model": job.classifier})
    calls, done, unlabelled = sum(map(job.cost, pictures)), 0, 0
    cost = f": {plural(calls, 'network call')}" if job.preprocessor.rounds else ""
    note(f"Purifying {plural(len(pictures), 'picture')} with {job.preprocessor.caption(config.method_name)}{cost}.")
    _print_header("input", "output", *([] if job.classifier is None else ["label before -> after"]))
    with progress_bar() as progress:
        bar = progress.add_task(f"0/{len(pictures)}", total=calls)
        with job.counting_calls(lambda count: progress.advance(bar, count)):
            for number, outcome in enumerate(job.run(pictures), start=1):
                progress.update(bar, description=f"{number}/{len(pictures)}")
                if isinstance(outcome, Failure):
                    note(f"Failed: {outcome.source}: {outcome.reason}")
                    continue
                if outcome.label_error:
                    note(f"No label for {outcome.source}: {outcome.label_error}")
                    unlabelled += 1
                labels = [] if outcome.before is None else [f"{outcome.before} -> {outcome.after}"]
                result(outcome.source, outcome.target, *labels)
                done += 1
    return done, unlabelled


def _print_header(*columns: str) -> None:
    """Programs read standard output as one picture a line, so only a terminal gets the header there."""
    if sys.stdout.isatty():
        result(*columns)
    else:
        note("  ".join(columns))
