"""What a classifier learns: the labels, on shifted images or on attacked ones (Madry et al. 2018).

A guard learns another model's classes, under the one-step attack N-FGSM (de Jorge et al. 2022).
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.tensors import queued
from unperturb._util.words import plural
from unperturb.attacks.threat import Threat
from unperturb.data.classes import match_classes
from unperturb.data.source import NO_LABEL, Source, readable
from unperturb.errors import UnperturbError, warn
from unperturb.keys import Key
from unperturb.models.classifier import Classifier, class_names
from unperturb.models.trained import ClassifierConfig
from unperturb.tasks.classify import log_odds
from unperturb.training.crops import LARGEST_CROP, CropSampler, Subset, usual_side, with_channels
from unperturb.training.inputs import Inputs
from unperturb.training.loop import Objective, ProcessGroup
from unperturb.training.networks import (
    FrozenClassifier,
    MixedPrecision,
    image_channels,
    initial_network,
    training_attack,
)
from unperturb.training.options import TrainClassifierConfig

_MOST_CLASSES = 100_000
_START_NOISE = 2  # budgets, either way: it is what keeps one-step training from collapsing
_SCORED_STEPS, _MOST_ATTACKED = 10, 256
_COLLAPSE_POINTS = 25
_LABELLED_AT_ONCE = 1 << 18  # pixels


class Classes(NamedTuple):
    """Each image's class index, the number of classes, and their names if there are any."""

    labels: Tensor
    number: int
    names: tuple[str, ...] | None


class ClassifierObjective(Objective[TrainClassifierConfig]):
    model_config: ClassifierConfig
    _largest_size = LARGEST_CROP

    def __init__(
        self,
        inputs: Inputs[TrainClassifierConfig],
        sources: Sequence[Source],
        shapes: Sequence[Sequence[torch.Size]],
        group: ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(inputs, group, dtype)
        config, channels = self.config, image_channels(inputs, shapes[0])
        if config.batch < 2 * group.size:
            raise UnperturbError("a classifier's batch needs two images or more for each process")
        self._threat = Threat.parse(config.norm, config.eps)
        labelled, (self._labels, classes, names) = self._labelled(sources[0])
        self.unlabelled = len(sources[0]) - len(labelled)
        size = max(4, config.size or usual_side(shapes[0], self._largest_size))
        self.model_config = ClassifierConfig(
            channels=channels, architecture=config.architecture, size=size, classes=classes, labels=names
        )
        self.network = initial_network(self.model_config, inputs.start, config.seed, group.device)
        self._classifier = self._wrapped(self.network)
        sampler = CropSampler(
            labelled,
            size=size,
            values=channels * size**2,
            transform=lambda image: with_channels(self._classifier.resize(image[None])[0], channels),
            batch=config.batch,
            seed=config.seed,
            flip=config.flip,
            shift=config.shift,
        )
        self.samplers, (self._held_out, self._held_out_indices) = [sampler], sampler.read_held_out()
        self.scored = len(self._held_out)

    def _labelled(self, source: Source) -> tuple[Source, Classes]:
        labelled = _with_labels(source)
        return labelled, _classes(labelled.labels or (), source.class_names)

    def _wrapped(self, network: nn.Module) -> Classifier:
        return Classifier(
            MixedPrecision(network, self.dtype), self.model_config.preprocessing(), self.model_config.labels
        )

    def loss(self, step: int, spent: float) -> Tensor:
        rows, device = self.group.rows(self.config.batch), self.group.device
        images, indices = self.samplers[0].draw(step, rows, device)
        labels = queued(self._labels[indices], device)
        if self.config.adversarial:
            # The attack must not enter the batch statistics, and needs no gradient of the weights.
            self.network.eval().requires_grad_(False)
            images = self._attacked(images, labels, self.inputs.key(rows, step))
            self.network.train().requires_grad_(True)
        logits, smoothing = self._classifier(images), self.config.label_smoothing
        total = functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        return total / self.config.batch

    def _attacked(self, images: Tensor, labels: Tensor, key: Key) -> Tensor:
        steps, threat = self.config.attack_steps, self._threat
        return training_attack(lambda x: log_odds(self._classifier(x), labels), images, threat, steps, key)

    @torch.no_grad()
    def score(self, network: nn.Module) -> dict[str, float]:
        logits = torch.cat([self._wrapped(network)(x) for x in self._held_out.split(self.config.batch)])
        right = logits.argmax(1) == self._labels[self._held_out_indices]
        return {"Accuracy, %": 100 * float(right.float().mean())}


def _with_labels(source: Source) -> Source:
    if not (indices := [index for index, label in enumerate(source.labels or ()) if label != NO_LABEL]):
        raise UnperturbError(
            "a classifier needs a label for each image that it learns from, and the data has none: sort the "
            "pictures into a folder for each class, or pass a CSV of path and label"
        )
    if len(indices) == len(source):
        return source
    warn(f"training leaves out {plural(len(source) - len(indices), 'image')} without a label, of {len(source):,}")
    return Subset(source, indices, source.labels)


def _classes(labels: Sequence[int | str], class_names: Sequence[str] | None) -> Classes:
    if len(set(labels)) < 2:
        raise UnperturbError("the data has one class, and a classifier needs two or more")
    if any(isinstance(label, str) for label in labels):
        # Numerals in their own order: 2 before 10.
        found = {str(label) for label in labels}
        names = tuple(sorted(found, key=lambda name: (len(name) if name.isdecimal() else math.inf, name)))
        index_of = {name: index for index, name in enumerate(names)}
        return Classes(torch.tensor([index_of[str(label)] for label in labels]), len(names), names)
    numbers = [int(label) for label in labels]
    given = tuple(class_names) if class_names else None
    classes = len(given) if given else max(numbers) + 1
    if min(numbers) < 0 or max(numbers) >= min(classes, _MOST_CLASSES):
        raise UnperturbError(f"class numbers must be from 0 to {min(classes, _MOST_CLASSES) - 1:,}")
    return Classes(torch.tensor(numbers), classes, given)


class GuardObjective(ClassifierObjective):
    """With a classifier, it takes that one's classes in their order, and its answers where labels are missing."""

    def _labelled(self, source: Source) -> tuple[Source, Classes]:
        if not self.config.all_classifiers:
            if source.labels is None:
                raise UnperturbError("the data has no labels: give the --classifier whose answers the guard learns")
            return super()._labelled(source)
        (name,), device = self.config.all_classifiers, self.group.device
        _, first = next(readable(source, range(len(source))))
        teacher = FrozenClassifier(self.inputs, name, torch.float32, first[None].to(device), resize=True)
        self.frozen_models[name] = teacher.identity
        if isinstance(teacher.model, Classifier):  # images are brought to its size before the guard sees them
            self._largest_size = min(self._largest_size, *teacher.model.preprocessing.size)
        names = class_names(teacher.model)
        labels = match_classes(source, names, teacher.classes)
        missing = [index for index, label in enumerate(labels) if label == NO_LABEL]
        for indices, images in _batches(source, missing):
            with torch.no_grad():
                answers = teacher.logits(images.to(device), Key(0)).argmax(1).tolist()
            for index, answer in zip(indices, answers, strict=True):
                labels[index] = answer
        kept = [index for index, label in enumerate(labels) if label != NO_LABEL]
        named = tuple(names) if names and len(names) == teacher.classes else None
        return Subset(source, kept, labels), Classes(torch.tensor(labels)[kept], teacher.classes, named)

    def _attacked(self, images: Tensor, labels: Tensor, key: Key) -> Tensor:
        if self.config.attack_steps > 1:
            return super()._attacked(images, labels, key)
        return self._one_step(self._classifier, images, labels, key, _START_NOISE)

    def _one_step(self, model: nn.Module, images: Tensor, labels: Tensor, key: Key, noise: float) -> Tensor:
        """A step of the whole budget from a random point, with no projection back."""
        threat = self._threat
        x = (images + noise * (threat.random_point(images, key) - images)).clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(log_odds(model(x), labels).sum(), x)
        return (x.detach() + threat.per_pixel(images[0].numel()) * threat.direction(gradient)).clamp(0, 1)

    def score(self, network: nn.Module) -> dict[str, float]:
        """A collapsed network resists the one-step attack and no other, so both are scored."""
        model, device, key = self._wrapped(network), self.group.device, Key(0)
        images = self._held_out[:_MOST_ATTACKED].to(device)
        labels = self._labels[self._held_out_indices[:_MOST_ATTACKED]].to(device)
        attacks = (
            self._one_step(model, images, labels, key, 0),
            training_attack(lambda x: log_odds(model(x), labels), images, self._threat, _SCORED_STEPS, key),
        )
        with torch.no_grad():
            one_step, iterated = (100 * float((model(x).argmax(1) == labels).float().mean()) for x in attacks)
        if one_step - iterated > _COLLAPSE_POINTS:
            warn(
                f"the guard has collapsed: it keeps {one_step:.0f}% under one step of attack, and {iterated:.0f}% "
                f"under {_SCORED_STEPS}. Train again with --attack-steps 3 or a smaller --eps, and another --out"
            )
        return super().score(network) | {
            f"Accuracy under FGSM, on the first {len(images)}, %": one_step,
            f"Accuracy under PGD-{_SCORED_STEPS}, on the first {len(images)}, %": iterated,
        }


def _batches(source: Source, indices: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
    """Neighbours of one shape go together."""
    for shape, alike in itertools.groupby(readable(source, indices), lambda pair: pair[1].shape):
        while part := dict(itertools.islice(alike, max(1, _LABELLED_AT_ONCE // shape[1:].numel()))):
            yield list(part), torch.stack(list(part.values()))
