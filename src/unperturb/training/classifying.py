"""What a classifier learns: the labels, on shifted images or on attacked ones (Madry et al. 2018)."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.tensors import queued
from unperturb._util.words import plural
from unperturb.data.source import NO_LABEL, Source
from unperturb.errors import UnperturbError, warn
from unperturb.keys import Key
from unperturb.models.architectures.classifier import Classifier
from unperturb.models.formats.trained import ClassifierConfig
from unperturb.tasks.losses import log_odds
from unperturb.training.crops import CropSampler, with_channels
from unperturb.training.identity import ModelIdentity
from unperturb.training.inputs import TrainingInputs
from unperturb.training.networks import MixedPrecision, image_channels, initial_network, training_attack
from unperturb.training.processes import ProcessGroup
from unperturb.training.settings import ClassifierSettings
from unperturb.training.subset import Subset

_MOST_CLASSES = 100_000


class Classes(NamedTuple):
    """Each image's class index, the number of classes, and their names if there are any."""

    labels: Tensor
    number: int
    names: tuple[str, ...] | None


class ClassifierObjective:
    _largest_size = 64

    def __init__(
        self,
        inputs: TrainingInputs,
        source: Source,
        shapes: Sequence[torch.Size],
        group: ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        settings = inputs.settings
        assert isinstance(settings, ClassifierSettings)
        self._settings, self._data, self._group, self._dtype = settings, settings.data[0], group, dtype
        self.frozen_models: Mapping[str, ModelIdentity] = {}
        self._inputs = inputs
        labelled, (self._labels, classes, names) = self._labelled(source)
        self.unlabelled = len(source) - len(labelled)
        size = self._data.size or min(self._largest_size, statistics.median_low(min(shape[1:]) for shape in shapes))
        self.config = ClassifierConfig(
            channels=image_channels(inputs, shapes),
            architecture=settings.architecture,
            size=max(4, size),
            classes=classes,
            labels=names,
        )
        if self._data.batch < 2 * group.size:
            raise UnperturbError("a classifier's batch needs two images or more for each process")
        self.network = initial_network(self.config, inputs.start, settings.seed, group.device)
        self._classifier = self._wrapped(self.network)
        sampler = CropSampler(
            labelled,
            size=self.config.size,
            values=self.config.channels * self.config.size**2,
            transform=lambda image: with_channels(self._classifier.resize(image[None])[0], self.config.channels),
            batch=self._data.batch,
            seed=settings.seed,
            flip=self._data.flip,
            shift=settings.shift,
        )
        self.samplers, (self._held_out, self._held_out_indices) = [sampler], sampler.read_held_out()
        self.scored = len(self._held_out)

    def _labelled(self, source: Source) -> tuple[Source, Classes]:
        labelled = _with_labels(source)
        return labelled, _classes(labelled.labels or (), source.class_names)

    def _wrapped(self, network: nn.Module) -> Classifier:
        return Classifier(MixedPrecision(network, self._dtype), self.config.preprocessing(), self.config.labels)

    def loss(self, step: int, spent: float) -> Tensor:
        rows, device = self._group.rows(self._data.batch), self._group.device
        images, indices = self.samplers[0].draw(step, rows, device)
        labels = queued(self._labels[indices], device)
        if self._settings.adversarial:
            # The attack must not enter the batch statistics, and needs no gradient of the weights.
            self.network.eval().requires_grad_(False)
            images = self._attacked(images, labels, self._inputs.key(rows, step))
            self.network.train().requires_grad_(True)
        logits, smoothing = self._classifier(images), self._settings.label_smoothing
        total = functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        return total / self._data.batch

    def _attacked(self, images: Tensor, labels: Tensor, key: Key) -> Tensor:
        steps, threat = self._settings.attack_steps, self._data.threat
        return training_attack(lambda x: log_odds(self._classifier(x), labels), images, threat, steps, key)

    @torch.no_grad()
    def score(self, network: nn.Module) -> dict[str, float]:
        logits = torch.cat([self._wrapped(network)(x) for x in self._held_out.split(self._data.batch)])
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
