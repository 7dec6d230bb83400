"""What is written beside a trained model for people to read: its card, samples, and what fine-tuning gained."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
import torch
from matplotlib.figure import Figure
from torch import nn

from unperturb._util.files import atomic_write
from unperturb._util.words import duration, plural
from unperturb.attacks.registry import CLEAN
from unperturb.data.classes import match_classes
from unperturb.defences.building import load_purifier
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError, warn
from unperturb.evaluation.evaluate import Evaluation
from unperturb.evaluation.options import EvaluateConfig
from unperturb.models.classifier import Classifier, class_names
from unperturb.models.loading import suited_settings
from unperturb.models.trained import ClassifierConfig, DenoiserConfig
from unperturb.training.crops import Subset
from unperturb.training.denoising import SCORED_SIGMAS, DenoiserObjective, TrainingSet
from unperturb.training.inputs import Inputs
from unperturb.training.options import TrainGuardConfig
from unperturb.training.record import Comparison, Estimate, TrainingRecord

COMPARISON_CAVEAT = (
    "That classifier guided the training, and the attack does not know the denoiser. "
    "Run unperturb evaluate for more images and stronger attacks."
)
_NO_ATTACKS = "The figures above say nothing about attacks: `unperturb evaluate` measures those."
_WEAK_ATTACKS = "The attacks above are quick ones: `unperturb evaluate` has stronger ones."
_SHOWN = 8
_COUNT, _DRAWS = 32, 2
_ATTACK, _STEPS = "pgd-transfer", 10
# A model that states no size is shown images as they are, unless that would take very long.
_LARGEST_NATIVE, _USUAL_SIDE = 512, 224


def write_card(
    path: Path, config: DenoiserConfig | ClassifierConfig, inputs: Inputs[Any], record: TrainingRecord
) -> None:
    settings = inputs.config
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
        f"- {_code(each.data)}: {count:,} images trained on, and {held_out:,} held out"
        for each, (count, held_out) in zip(inputs.sets, record.data, strict=True)
    ]
    if record.unlabelled:
        data.append(f"- {plural(record.unlabelled, 'image')} without a label, left out")
    figures = [f"| {name} | {value:.2f} |" for name, value in record.scores.items()]
    table = inputs.as_recipe()
    recipe = tomli_w.dumps(_stated(table) | {"data": list(map(_stated, table["data"]))})
    licence = "None is stated yet. The terms of the data, and of any model that guided training, may apply."
    is_guard = isinstance(settings, TrainGuardConfig)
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


def _stated(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if value is not None}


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


def comparison_table(comparison: Comparison) -> tuple[str, tuple[str, ...], list[tuple[str, ...]]]:
    """A title that says what was measured, a header, and the rows."""
    images = plural(comparison.count, "held-out image")
    title = (
        f"{comparison.measure.capitalize()} in % on {images}, with 95% intervals. "
        f"The attack is {comparison.attack} with {comparison.steps} steps, at {comparison.threat}."
    )
    names = {"bare": "no denoiser", "before": "before training", "after": "after training"}
    rows: list[tuple[str, ...]] = [
        (names.get(name, name), str(clean), str(attacked))
        for (name, clean), attacked in zip(comparison.clean.items(), comparison.attacked.values(), strict=False)
    ]
    return title, ("", "clean", "attacked"), rows


def _compared(comparison: Comparison | None) -> list[str]:
    if comparison is None:
        return []
    title, header, rows = comparison_table(comparison)
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---", "--:", "--:"), *rows))
    return [f"{title} The classifier is {_code(comparison.classifier)}.", table, COMPARISON_CAVEAT]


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
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=120)


def compare(objective: DenoiserObjective) -> Comparison | None:
    """A short evaluation of the denoiser before and after training, behind the first classifier that guided it."""
    inputs, device = objective.inputs, objective.group.device
    guided = next((each for each in objective.sets if each.classifiers), None)
    if guided is None or inputs.config.init is None:
        return None
    used: dict[str, Any] = objective.model_config.suited_settings()
    used |= {"precision": inputs.config.precision, "device": device}
    try:
        denoisers = {"before": inputs.model(inputs.config.init), "after": inputs.out}
        methods = {
            # The model that it started from may have had no remover, and is then not adaptive either.
            name: load_purifier("one-shot", each, **used | {"remover": suited_settings(each).get("remover", 0)})
            for name, each in denoisers.items()
        }
        report = _evaluate(inputs, guided, methods, device)
    except UnperturbError as error:  # the model is whole, and must not be lost over this
        warn(f"the denoiser was not compared with the one that it started from: {error}")
        return None
    clean, attacked = (
        {
            "bare" if row["method"] == BARE else row["method"]: Estimate.model_validate(row)
            for row in report["results"]
            if row["attack"] == attack
        }
        for attack in (CLEAN, _ATTACK)
    )
    return Comparison(
        measure="accuracy" if report["reference"] == "labels" else "agreement",
        classifier=guided.config.classifier[0],
        attack=_ATTACK,
        steps=_STEPS,
        threat=str(guided.threat),
        count=report["data"]["count"],
        clean=clean,
        attacked=attacked,
    )


def _evaluate(inputs: Inputs[Any], guided: TrainingSet, methods: Any, device: torch.device) -> dict[str, Any]:
    classifier, given = guided.classifiers[0], inputs.model(guided.config.classifier[0])
    is_small = max(max(shape[1:]) for shape in guided.shapes) <= _LARGEST_NATIVE
    try:  # on the whole set, since a few images may not show which classes it has
        labels = match_classes(guided.source, class_names(classifier.model), classifier.classes)
    except UnperturbError:
        labels = None

    def evaluation(labels: list[int] | None, scratch: str) -> Evaluation:
        held_out: Any = Subset(guided.source, guided.held_out_indices, labels)
        config = EvaluateConfig(
            data=held_out,
            out=None,
            classifier=given,
            method=methods,
            attack=(_ATTACK,),
            steps=_STEPS,
            draws=_DRAWS,
            count=min(_COUNT, len(held_out)),
            size="auto" if is_small or isinstance(classifier.model, Classifier) else str(_USUAL_SIDE),
            norm=guided.config.norm,
            eps=guided.threat.eps_text,
            device=None if callable(given) else str(device),
            trust_code=inputs.config.trust_code,
        )
        return Evaluation(config, Path(scratch))

    with tempfile.TemporaryDirectory() as scratch:
        job = evaluation(labels, scratch)
        if labels is None or job.setup.sample.findings:
            warn("the data's labels do not fit the classifier, so its own clean answers are the reference")
            job = job if labels is None else evaluation(None, scratch)
        return job.run()
