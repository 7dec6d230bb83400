"""`demo`: attacks scikit-image's sample photos, purifies them, and draws what the classifier says of each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import skimage.color
import skimage.data
import torch
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from skimage.util import img_as_float32
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.files import atomic_write
from unperturb._util.tensors import device_of
from unperturb.attacks.ascent import PGD
from unperturb.attacks.target import Target
from unperturb.attacks.threat import Threat
from unperturb.data.decoding import SOFTWARE
from unperturb.deploy.models import (
    Prediction,
    check_has_classes,
    find_task,
    load_model,
    load_preprocessor,
    predict,
    preprocess,
    read_outputs,
)
from unperturb.deploy.options import DemoConfig
from unperturb.errors import UnperturbError, explained
from unperturb.keys import Key
from unperturb.models.classifier import Classifier
from unperturb.tasks.base import Task

PHOTOS = ("chelsea", "coffee", "motorcycle")
CIFAR_PHOTOS = ("chelsea", "horse")  # those that show one of CIFAR-10's classes
EPS_LEVELS, ATTACK_STEPS = 4, 20
ATTACK = f"PGD-{ATTACK_STEPS} at ℓ∞ {EPS_LEVELS}/255"
PERTURBATION = f"Perturbation, ×{255 / (2 * EPS_LEVELS):.0f}"
_HEADINGS = {"clean": "Clean", "attacked": "Attacked"}
CAVEAT = (
    "This attack did not know of the defence: it was made against the bare classifier.\n"
    "An attacker who differentiates through the purifier does far more damage."
)


class Panel(NamedTuple):
    image: Tensor
    prediction: Prediction


class Demo:
    """The models of a config, which it loads."""

    def __init__(self, config: DemoConfig) -> None:
        configs = [replace(config, method=method) for method in config.methods]
        self.methods = {each.method_name: load_preprocessor(each) for each in configs}
        classifier = load_model(config)
        assert classifier is not None
        self.classifier, self.task, self.seed = classifier, find_task(classifier), config.seed
        check_has_classes(self.task, "demo", "Use evaluate to attack it")
        if not getattr(classifier, "differentiable", True):
            raise UnperturbError("demo needs a gradient, which this model does not give. Use evaluate to attack it")
        self.photos = CIFAR_PHOTOS if config.offline else PHOTOS
        self.title = f"{config.classifier_spec} under {ATTACK}, before and after purification"

    @torch.no_grad()
    def attack_and_purify(self, photo: str) -> dict[str, Panel]:
        """The photo at each stage, and after each method."""
        with explained(f"attack and purify the photo {photo}"):
            key, clean = Key(self.seed, ids=[photo]), _sample(photo, self.classifier)
            attacked = _attack(self.classifier, self.task, clean, key.fold("attack"))
            magnified = (0.5 + (attacked - clean) * 255 / (2 * EPS_LEVELS)).clamp(0, 1)
            stages = {"clean": clean, "attacked": attacked, PERTURBATION: magnified}
            stages |= {name: preprocess(each, attacked, key.fold("defence")) for name, each in self.methods.items()}
            images = torch.cat([*stages.values()])
            panels = map(Panel, images.cpu(), predict(self.classifier, images, self.task))
            return dict(zip(stages, panels, strict=True))


def _attack(classifier: nn.Module, task: Task, clean: Tensor, key: Key) -> Tensor:
    """PGD away from the likeliest 1% of the classes together: one kind of cat for another is no mistake."""
    ranking = task.logits(read_outputs(classifier, clean, task))[0].argsort(descending=True)
    groups = ranking.tensor_split([max(1, len(ranking) // 100)])

    def near_or_far(images: Tensor, _key: Key) -> Tensor:
        logits = task.logits(read_outputs(classifier, images, task))
        return torch.stack([logits[:, group].logsumexp(1) for group in groups], dim=1)

    target, eps = Target(near_or_far, ranking.new_zeros(1), random=False, batch=1), EPS_LEVELS / 255
    return PGD(ATTACK_STEPS, step_size=eps / 4)(target, clean, Threat("linf", eps), key)


def _sample(photo: str, classifier: nn.Module) -> Tensor:
    """The photo at the size that the classifier sees, which is where an attack is made and undone."""
    pixels = skimage.data.stereo_motorcycle()[0] if photo == "motorcycle" else getattr(skimage.data, photo)()
    pixels = img_as_float32(pixels if pixels.ndim == 3 else skimage.color.gray2rgb(pixels))
    image = torch.from_numpy(pixels).permute(2, 0, 1)[None].to(device_of(classifier))
    if isinstance(classifier, Classifier):
        return classifier.resize(image)
    return functional.interpolate(image, (224, 224), mode="bilinear", antialias=True)


def draw(rows: Sequence[Mapping[str, Panel]], title: str, path: Path) -> None:
    size = (2.5 * len(rows[0]), 2.8 * len(rows) + 1.3)
    figure = Figure(figsize=size, layout=ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.05))
    figure.suptitle(title, fontsize=12, parse_math=False)
    figure.supxlabel(CAVEAT, fontsize=11)
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    for name, axes in zip(rows[0], grid[0], strict=True):
        axes.set_title(_HEADINGS.get(name, name), fontweight="bold", parse_math=False)
    for row, row_axes in zip(rows, grid, strict=True):
        for (name, panel), axes in zip(row.items(), row_axes, strict=True):
            unchanged = panel.prediction.label == row["clean"].prediction.label
            colour = "#555555" if name == PERTURBATION else "#11692d" if unchanged else "#b3261e"
            axes.imshow(panel.image.clamp(0, 1).permute(1, 2, 0).numpy(), interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False)
            axes.set_xlabel(str(panel.prediction), color=colour, fontsize=12, parse_math=False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100, metadata={"Software": SOFTWARE})
