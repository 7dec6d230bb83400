"""`unperturb train`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from cyclopts import App

from unperturb.cli.terminal import note, progress_bar, result
from unperturb.cli.train_options import ClassifierOptions, DenoiserOptions, TrainingOptions, TrainingRun
from unperturb.files import expand_home

if TYPE_CHECKING:
    from unperturb.jobs.train import Training
    from unperturb.training.settings import ClassifierSettings, DenoiserSettings

train = App(name="train", help="Train a denoiser or a classifier on your own images.")


@train.command(sort_key=0)
def denoiser(
    *, run: TrainingRun, training: TrainingOptions | None = None, options: DenoiserOptions | None = None
) -> None:
    """Train a denoiser on images of any size, labelled or not. Other commands take its folder as --denoiser."""
    from unperturb.training.settings import DenoiserSettings

    _train(DenoiserSettings, run, _given(training, options))


@train.command(sort_key=1)
def classifier(
    *, run: TrainingRun, training: TrainingOptions | None = None, options: ClassifierOptions | None = None
) -> None:
    """Train a small classifier on labelled images. Other commands take its folder as --classifier."""
    from unperturb.training.settings import ClassifierSettings

    _train(ClassifierSettings, run, _given(training, options))


def _given(*groups: Any) -> dict[str, Any]:
    flags = {name: value for group in groups if group for name, value in asdict(group).items()}
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    return given | {name: given[name].replace(",", " ").split() for name in given.keys() & {"widths", "blocks"}}


def _train(kind: type["DenoiserSettings | ClassifierSettings"], run: TrainingRun, flags: dict[str, Any]) -> None:
    from unperturb.jobs.train import CARD, Training
    from unperturb.reports.tables import duration
    from unperturb.training.recipes import training_settings
    from unperturb.training.team import join_team

    settings, out = training_settings(kind, run.recipe, flags, trust_code=run.trust_code), expand_home(run.out)
    with join_team(run.device) as team:
        job = Training(settings, out, team, run.precision)
        with job.opened():
            if team.leads and job.finished:
                note(f"{out} already holds this model.")
            elif team.leads:
                budget = f"{settings.minutes:g} minutes" if settings.minutes else f"{settings.images:,} images"
                start = f"Resuming at {job.trainer.spent:.0%} of" if job.trainer.images else "Training for"
                note(f"{start} {budget}. If it is stopped, the same command resumes it.")
                _run_with_progress(job, run.checkpoint_seconds)
            elif not job.finished:
                job.run(lambda _: None, run.checkpoint_seconds)
    if team.leads:
        record = job.outcome()
        result(f"Trained on {record['images']:,} images in {duration(record['seconds'])}.")
        result(f"On {record['scored']:,} held-out images:")
        for name, value in record["scores"].items():
            result(f"  {name}: {value:.2f}")
        result(f"The model is {out}, and its card is {out / CARD}")


def _run_with_progress(job: "Training", checkpoint_seconds: float) -> None:
    trainer = job.trainer
    with progress_bar() as progress:
        task = progress.add_task("Reading the images", total=1)
        progress.update(task, completed=trainer.spent)

        def show(scores: dict[str, float]) -> None:
            state = f"{trainer.images:,} images, loss {trainer.tally.loss:.4f}"
            progress.update(task, completed=trainer.spent, description=state)
            if scores:
                figures = "; ".join(f"{name}: {value:.2f}" for name, value in scores.items())
                note(f"{trainer.spent:.0%}: {state}. Held out: {figures}")

        job.run(show, checkpoint_seconds)
