"""What is written beside a trained model for people to read: its card, and a grid of samples."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
import torch
from matplotlib.figure import Figure
from torch import nn

from unperturb.files import atomic_write
from unperturb.loading.trained import ClassifierConfig, DenoiserConfig
from unperturb.reports.figures import save_figure
from unperturb.reports.tables import duration
from unperturb.training.denoising import SCORED_SIGMAS, Denoising
from unperturb.training.settings import Settings

_SAMPLES = 8


def write_card(
    path: Path, config: DenoiserConfig | ClassifierConfig, settings: Settings, record: Mapping[str, Any]
) -> None:
    colour = "grey" if config.channels == 1 else "colour"
    if isinstance(config, DenoiserConfig):
        what = f"A convolutional denoiser of {colour} images, with {config.preconditioning.upper()} preconditioning"
        limits = "It has seen only the data above. On other images, or at other noise levels, it may do worse."
    else:
        what = f"A {config.architecture} for {config.classes} classes of {config.size}-pixel {colour} images"
        limits = "It has seen only the data above, and gives one of its classes to any image."
    data = [
        f"- {_code(each.path)}: {count:,} images trained on, and {held_out:,} held out"
        for each, (count, held_out) in zip(settings.data, record["data"], strict=True)
    ]
    figures = [f"| {name} | {value:.2f} |" for name, value in record["scores"].items()]
    recipe = tomli_w.dumps(settings.model_dump(mode="json", exclude_none=True))
    licence = "None is stated yet. The terms of the data, and of any model that guided training, may apply."
    sections = [
        f"# unperturb {config.kind}",
        f"{what}, of {record['parameters']:,} parameters. Give this folder as `--{config.kind}`.",
        "## Data",
        "\n".join(data),
        "## Compute",
        f"{record['images']:,} images in {record['steps']:,} steps, over {duration(record['seconds'])} "
        f"on {record['hardware']}, in {record['precision']}.",
        "## Figures",
        "\n".join([f"| On {record['scored']:,} held-out images | |", "|---|--:|", *figures]),
        "## Limits",
        f"{limits} The figures above say nothing about attacks: `unperturb evaluate` measures those.",
        settings.notes.strip() or f"## Licence\n\n{licence}",
        "## Settings",
        "\n".join(f"    {line}".rstrip() for line in recipe.splitlines()),
    ]
    with atomic_write(path) as file:
        file.write("\n\n".join(sections).encode(errors="backslashreplace") + b"\n")


def _code(text: str) -> str:
    """A Markdown code span, which keeps a file's name from being read as markup."""
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {' '.join(text.split())} {ticks}"


def write_samples(path: Path, objective: Denoising, network: nn.Module) -> None:
    rows = {}
    for sigma in SCORED_SIGMAS[1::2]:
        rows["clean"], rows[f"sigma {sigma}"], rows[f"{sigma}, denoised"] = objective.examples(
            network, sigma, _SAMPLES
        )
    figure = Figure(figsize=(1.2 * len(rows["clean"]) + 0.4, 1.25 * len(rows)), layout="constrained")
    for axes, (name, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        strip = torch.cat(list(images), 2).expand(3, -1, -1)
        axes.imshow(strip.permute(1, 2, 0).cpu().numpy(), interpolation="nearest")
        axes.set(xticks=[], yticks=[], ylabel=name, frame_on=False)
    save_figure(figure, path)
