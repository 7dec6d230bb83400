"""What is written beside a trained model for people to read: its card, and a grid of samples."""

import re
from pathlib import Path

import tomli_w
import torch
from matplotlib.figure import Figure
from torch import nn

from unperturb._util.files import atomic_write
from unperturb._util.words import duration, plural
from unperturb.evaluation.reports.figures import save_figure
from unperturb.evaluation.reports.tables import percent
from unperturb.models.formats.trained import ClassifierConfig, DenoiserConfig
from unperturb.training.denoising import SCORED_SIGMAS, DenoiserObjective
from unperturb.training.record import Comparison, TrainingRecord
from unperturb.training.settings import GuardSettings, TrainingSettings

CARD, SAMPLES = "README.md", "samples.png"
COMPARISON_CAVEAT = (
    "That classifier guided the training, and the attack does not know the denoiser. "
    "Run unperturb evaluate for more images and stronger attacks."
)
_NO_ATTACKS = "The figures above say nothing about attacks: `unperturb evaluate` measures those."
_WEAK_ATTACKS = "The attacks above are quick ones: `unperturb evaluate` has stronger ones."
_SHOWN = 8


def write_card(
    path: Path, config: DenoiserConfig | ClassifierConfig, settings: TrainingSettings, record: TrainingRecord
) -> None:
    colour = "grey" if config.channels == 1 else "colour"
    seen = "the data above, and that of the model which it started from" if settings.init else "the data above"
    if isinstance(config, DenoiserConfig):
        what = f"A convolutional denoiser of {colour} images, with {config.preconditioning.upper()} preconditioning"
        what += " and a remover" if config.remover else ""
        limits = f"It has seen only {seen}. On other images, or at other noise levels, it may do worse."
    else:
        images = f"{config.size}-pixel {colour} images"
        what = f"A classifier ({config.architecture}) for {config.classes} classes of {images}"
        limits = f"It has seen only {seen}. It gives one of its classes to any image."
    data = [
        f"- {_code(each.path)}: {count:,} images trained on, and {held_out:,} held out"
        for each, (count, held_out) in zip(settings.data, record.data, strict=True)
    ]
    if record.unlabelled:
        data.append(f"- {plural(record.unlabelled, 'image')} without a label, left out")
    figures = [f"| {name} | {value:.2f} |" for name, value in record.scores.items()]
    recipe = tomli_w.dumps(settings.model_dump(mode="json", exclude=settings.unused, exclude_none=True))
    licence = "None is stated yet. The terms of the data, and of any model that guided training, may apply."
    is_guard = isinstance(settings, GuardSettings)
    use = "Use it as `--method guarded,guard=FOLDER`." if is_guard else f"Give this folder as `--{config.kind}`."
    attacks = _WEAK_ATTACKS if getattr(settings, "adversarial", False) else _NO_ATTACKS
    sections = [
        f"# unperturb {config.kind}",
        f"{what}, of {record.parameters:,} parameters. {use}",
        *_unfinished(record),
        "## Data",
        "\n".join(data),
        "## Compute",
        f"{record.images:,} images in {record.steps:,} steps, over {duration(record.seconds)} "
        f"on {record.hardware}, in {record.precision}.",
        *(f"At step {step:,} it went on from a snapshot, with a fresh optimiser." for step in record.continued_at),
        "## Figures",
        "\n".join([f"| On {record.scored:,} held-out images | |", "|---|--:|", *figures]),
        *_compared(record.comparison),
        "## Limits",
        limits if record.comparison else f"{limits} {attacks}",
        settings.notes.strip() or f"## Licence\n\n{licence}",
        "## Settings",
        "\n".join(f"    {line}".rstrip() for line in recipe.splitlines()),
    ]
    with atomic_write(path) as file:
        file.write("\n\n".join(sections).encode(errors="backslashreplace") + b"\n")


def comparison_table(comparison: Comparison) -> tuple[str, tuple[str, ...], list[tuple[str, ...]]]:
    """A title that says what was measured, a header, and the rows."""
    images = plural(comparison.count, "held-out image")
    title = (
        f"{comparison.measure.capitalize()} in % on {images}, with 95% intervals. "
        f"The attack is {comparison.attack} with {comparison.steps} steps, at {comparison.threat}."
    )
    names = {"bare": "no denoiser", "before": "before training", "after": "after training"}
    rows: list[tuple[str, ...]] = [
        (names.get(name, name), percent(clean.model_dump()), percent(attacked.model_dump()))
        for (name, clean), attacked in zip(comparison.clean.items(), comparison.attacked.values(), strict=False)
    ]
    return title, ("", "clean", "attacked"), rows


def _compared(comparison: Comparison | None) -> list[str]:
    if comparison is None:
        return []
    title, header, rows = comparison_table(comparison)
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---", "--:", "--:"), *rows))
    return [f"{title} The classifier is {_code(comparison.classifier)}.", table, COMPARISON_CAVEAT]


def _unfinished(record: TrainingRecord) -> list[str]:
    if record.finished:
        return []
    return [
        f"**Its training is unfinished.** This snapshot has seen {record.images:,} images, which is "
        f"{record.spent:.0%} of the budget of {record.budget}. To go on, run the same training with "
        "`--continue-from` and this folder."
    ]


def _code(text: str) -> str:
    """A Markdown code span, which keeps a file's name from being read as markup."""
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {' '.join(text.split())} {ticks}"


def write_samples(path: Path, objective: DenoiserObjective, network: nn.Module) -> None:
    rows = {}
    for sigma in SCORED_SIGMAS[1::2]:
        rows["clean"], rows[f"sigma {sigma}"], rows[f"{sigma}, denoised"] = objective.examples(
            network, sigma, _SHOWN
        )
    figure = Figure(figsize=(1.2 * len(rows["clean"]) + 0.4, 1.25 * len(rows)), layout="constrained")
    for axes, (name, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        strip = torch.cat(list(images), 2).expand(3, -1, -1)
        axes.imshow(strip.permute(1, 2, 0).cpu().numpy(), interpolation="nearest")
        axes.set(xticks=[], yticks=[], ylabel=name, frame_on=False)
    save_figure(figure, path)
