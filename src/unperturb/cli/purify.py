"""`unperturb purify`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from unperturb.cli.options import Flag, PurifierOptions
from unperturb.cli.terminal import note, plural, progress_bar, result
from unperturb.files import check_writable, expand_home

if TYPE_CHECKING:
    from unperturb.jobs.purify import FolderJob
    from unperturb.pictures.plan import Task

_LARGE_SIDE = 1000


def purify(
    paths: Annotated[list[Path], Parameter(name="PATH", negative=())],
    /,
    *,
    out: Path,
    classifier: str | None = None,
    seed: int | None = None,
    overwrite: Flag = False,
    options: PurifierOptions | None = None,
) -> int:
    """Purify pictures, and write each as a PNG of the same size.

    A picture may have up to 200 megapixels. The exit status is 0 when every picture was purified, 1 when
    some could not be purified or labelled, and 2 when the command could not start.

    Args:
        paths: Pictures, and folders to search for them.
        out: The folder for the results, which keep the inputs' folder structure.
        classifier: Print this classifier's label before and after: the bundled cifar10-wrn, a hub id such as
            timm/resnet50.a1_in1k, a folder from train, or any other that `evaluate --help` lists.
        seed: Makes the noise repeatable. Leave it out when defending: an attacker could use it.
        overwrite: Replace files in the output folder that unperturb did not write. Inputs never are.
    """
    from unperturb.pictures.plan import make_plan

    options, out = options or PurifierOptions(), expand_home(out)
    plan = make_plan([expand_home(path) for path in paths], out, overwrite=overwrite)
    if plan.strays:
        note(f"Passing over {plural(len(plan.strays), 'file')} with no picture suffix, such as {plan.strays[0]}")
    for failure in plan.failures:
        note(f"Failed: {failure.source}: {failure.reason}")
    if plan.replaced:
        note(f"Replacing {plural(plan.replaced, 'file')} in {out}")
    if any(min(task.shape[1:]) > _LARGE_SIDE for task in plan.tasks):
        note("Hint: large photos purify faster, and are better defended, if first shrunk to the classifier's size.")

    done, unlabelled, started = 0, 0, time.monotonic()
    if plan.tasks:
        check_writable(out)
        purifier = options.load()
        from unperturb.jobs.purify import FolderJob
        from unperturb.loading.classifiers import load_classifier

        model = None if classifier is None else load_classifier(classifier, device=options.device)
        done, unlabelled = _run(FolderJob(purifier, model, out, seed), plan.tasks, options.describe(purifier))
    failed = len(plan.failures) + len(plan.tasks) - done
    ending = f"; {failed:,} failed." if failed else "."
    note(f"Purified {plural(done, 'picture')} in {time.monotonic() - started:.0f} s{ending}")
    return 1 if failed or unlabelled else 0


def _run(job: "FolderJob", tasks: "list[Task]", description: str) -> tuple[int, int]:
    """Prints each outcome. Returns how many pictures were written, and how many of those got no label."""
    from unperturb.pictures.plan import Failure

    calls, done, unlabelled = sum(map(job.cost, tasks)), 0, 0
    note(f"Purifying {plural(len(tasks), 'picture')} with {description}: {plural(calls, 'network call')}.")
    with progress_bar() as progress:
        bar = progress.add_task(f"0/{len(tasks)}", total=calls)
        with job.counting_calls(lambda count: progress.advance(bar, count)):
            for number, outcome in enumerate(job.run(tasks), start=1):
                progress.update(bar, description=f"{number}/{len(tasks)}")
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
