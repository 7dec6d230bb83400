"""What a classifier learns: the labels, on shifted images or on attacked ones (Madry et al. 2018)."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb.attacks.losses import log_odds
from unperturb.data.source import NO_LABEL, Source
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.loading.trained import ClassifierConfig
from unperturb.networks.classifier import Classifier
from unperturb.training.networks import MixedPrecision, ascend, initial_network
from unperturb.training.pool import Pool, with_channels
from unperturb.training.settings import ClassifierSettings
from unperturb.training.team import Team

_LARGEST_SIZE = 64
_MOST_CLASSES = 100_000


class Classifying:
    def __init__(
        self,
        settings: ClassifierSettings,
        source: Source,
        shapes: Sequence[torch.Size],
        team: Team,
        dtype: torch.dtype,
    ) -> None:
        self._settings, self._data, self._team, self._dtype = settings, settings.data[0], team, dtype
        self._labels, classes, names = _classes(source)
        size = self._data.size or min(_LARGEST_SIZE, statistics.median_low(min(shape[1:]) for shape in shapes))
        self.config = ClassifierConfig(
            channels=3 if any(shape[0] == 3 for shape in shapes) else 1,
            architecture=settings.architecture,
            size=max(4, size),
            classes=classes,
            labels=names,
        )
        if self._data.batch < 2 * team.size:
            raise UnperturbError("a classifier's batch needs two images or more for each process")
        self.network = initial_network(self.config, settings.init, settings.seed, team.device)
        self._classifier = self._wrapped(self.network)
        pool = Pool(
            source,
            size=self.config.size,
            values=self.config.channels * self.config.size**2,
            prepare=lambda image: with_channels(self._classifier.resize(image[None])[0], self.config.channels),
            batch=self._data.batch,
            seed=settings.seed,
            flip=self._data.flip,
            shift=settings.shift,
        )
        self.pools, (self._held_out, self._held_out_indices) = [pool], pool.read_held_out()
        self.scored = len(self._held_out)

    def _wrapped(self, network: nn.Module) -> Classifier:
        return Classifier(MixedPrecision(network, self._dtype), self.config.preprocessing(), self.config.labels)

    def loss(self, step: int, spent: float) -> Tensor:
        rows, device = self._team.rows(self._data.batch), self._team.device
        images, indices = self.pools[0].draw(step, rows)
        images, labels = images.to(device), self._labels[indices].to(device)
        if self._settings.adversarial:
            self.network.eval()  # the attack's steps must not enter the batch statistics
            images = ascend(
                lambda x: log_odds(self._classifier(x), labels),
                images,
                self._data.threat,
                self._settings.attack_steps,
                Key(self._settings.seed, rows, (step,)),
            )
            self.network.train()
        logits, smoothing = self._classifier(images), self._settings.label_smoothing
        total = functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        return total / self._data.batch

    @torch.no_grad()
    def score(self, network: nn.Module) -> dict[str, float]:
        logits = torch.cat([self._wrapped(network)(x) for x in self._held_out.split(self._data.batch)])
        right = logits.argmax(1) == self._labels[self._held_out_indices]
        return {"Accuracy, %": 100 * float(right.float().mean())}


def _classes(source: Source) -> tuple[Tensor, int, tuple[str, ...] | None]:
    """Each image's class index, the number of classes, and their names if the data has any."""
    if source.labels is None or NO_LABEL in source.labels:
        raise UnperturbError(
            "a classifier needs a label for every image: sort the pictures into a folder for each class, "
            "or pass a CSV of path and label"
        )
    if len(set(source.labels)) < 2:
        raise UnperturbError("the data has one class, and a classifier needs two or more")
    if any(isinstance(label, str) for label in source.labels):
        # Numerals in their own order: 2 before 10.
        found = {str(label) for label in source.labels}
        names = tuple(sorted(found, key=lambda name: (len(name) if name.isdecimal() else math.inf, name)))
        index_of = {name: index for index, name in enumerate(names)}
        return torch.tensor([index_of[str(label)] for label in source.labels]), len(names), names
    numbers = [int(label) for label in source.labels]
    given = tuple(source.class_names) if source.class_names else None
    classes = len(given) if given else max(numbers) + 1
    if min(numbers) < 0 or max(numbers) >= min(classes, _MOST_CLASSES):
        raise UnperturbError(f"class numbers must be from 0 to {min(classes, _MOST_CLASSES) - 1:,}")
    return torch.tensor(numbers), classes, given
