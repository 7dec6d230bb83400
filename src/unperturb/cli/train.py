"""`unperturb train`."""

from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import App

from unperturb._util.words import duration
from unperturb.cli.terminal import note, note_hardware, result, table
from unperturb.training.options import TrainClassifierConfig, TrainConfig, TrainDenoiserConfig, TrainGuardConfig

if TYPE_CHECKING:
    from unperturb.training.job import Training
    from unperturb.training.record import TrainingRecord

train = App(name="train", help="Train a denoiser, a classifier or a guard on your own images.")


@train.command(sort_key=0)
def denoiser(*, config: TrainDenoiserConfig) -> None:
    """Train a denoiser on images of any size, labelled or not. Other commands take its folder as --denoiser.

    With --data and --classifier alone, it fine-tunes the bundled denoiser for your images and your model, and
    ends by comparing the two under attack.
    """
    _train(config)


@train.command(sort_key=1)
def classifier(*, config: TrainClassifierConfig) -> None:
    """Train a small classifier on the images that have labels. Other commands take its folder as --classifier."""
    _train(config)


@train.command(sort_key=2)
def guard(*, config: TrainGuardConfig) -> None:
    """Train a small classifier on attacked images. The method guarded takes its folder as the setting guard."""
    _train(config)


def _train(config: TrainConfig) -> None:
    from unperturb.training.inputs import checked_inputs

    inputs = checked_inputs(config)  # which reports a wrong flag or path before torch loads
    from unperturb.training.job import carry_out

    if record := carry_out(inputs, _run_with_notes):
        _print_record(record, config.written)


def _run_with_notes(job: "Training") -> None:
    trainer, inputs = job.trainer, job.inputs
    if job.finished:
        return note(f"{inputs.out} already holds this model.")
    note_hardware({"the network": trainer.average}, trainer.precision)
    if job.resumed:
        start = f"Resuming at {trainer.spent:.0%} of"
    elif inputs.snapshot:
        start = f"Continuing from {inputs.start} at {trainer.spent:.0%} of"
    else:
        start = f"Training {f'from {inputs.start} ' if inputs.start else ''}for"
    note(f"{start} {inputs.config.budget}. If it is stopped, the same command resumes it.")
    job.run(report=note)


def _print_record(record: "TrainingRecord", folder: Path) -> None:
    from unperturb.training.card import COMPARISON_CAVEAT, comparison_table
    from unperturb.training.record import CARD

    result(f"Trained on {record.images:,} images in {duration(record.seconds)}.")
    if not record.finished:
        result(f"Training is unfinished: this snapshot is at {record.spent:.0%} of {record.budget}.")
    result(f"On {record.scored:,} held-out images:")
    for name, value in record.scores.items():
        result(f"  {name}: {value:.2f}")
    if record.comparison:
        title, header, rows = comparison_table(record.comparison)
        result(title)
        table(header, rows, numbers=(1, 2))
        result(COMPARISON_CAVEAT)
    result(f"The model is {folder}, and its card is {folder / CARD}")
