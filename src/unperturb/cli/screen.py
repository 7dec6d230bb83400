"""`unperturb screen`."""

from typing import Annotated

from cyclopts import Parameter

from unperturb._util.words import plural
from unperturb.cli.terminal import note, note_hardware, progress_bar, result
from unperturb.deploy.screening.options import OUTPUTS, ScreenConfig


def screen(paths: Annotated[list[str], Parameter(name="PATH", negative=())], /, *, config: ScreenConfig) -> int:
    """Flag the images that look attacked, and write a defence that purifies only those.

    No labels are needed. The exit status is 0 when every image was screened, whether or not any was flagged, 1 when
    some could not be, and 2 when the command could not start.

    Args:
        paths: Pictures, folders to search for them, and data sets.
    """
    config.check()
    config.check_paths(paths)
    from unperturb.deploy.screening.job import ScreenJob

    failures = []

    def failed(reason: str) -> None:
        failures.append(reason)
        note(f"Failed: {reason}")

    job = ScreenJob(config, paths, failed)
    note_hardware({"the purifier": job.purifier, "the model": job.models.classifier})
    with progress_bar() as progress:
        bar = progress.add_task("Screening", total=job.count)
        found = job.run(lambda count: progress.advance(bar, count))
    result(found.summary)
    if failures:
        result(f"{plural(len(failures), 'image')} could not be screened, and the table leaves such images out.")
    result(f"Wrote {', '.join(OUTPUTS)} in {config.out}")
    return 1 if failures else 0
