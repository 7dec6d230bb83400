"""The images of a run: a seeded sample of a data set, read a batch at a time."""

import hashlib
import heapq
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms.v2 import functional

from unperturb._util.files import expand_home
from unperturb.attacks.threat import whole_levels
from unperturb.data.classes import match_classes
from unperturb.data.source import NO_LABEL, Source
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError, explained, warn
from unperturb.evaluation.options import DataOptions
from unperturb.evaluation.runner.models import LoadedModels
from unperturb.evaluation.scoring.checks import (
    Finding,
    check_clean_accuracy,
    check_empty,
    check_label_shift,
    is_near_chance,
)
from unperturb.evaluation.scoring.normalisation import check_normalisation
from unperturb.evaluation.scoring.plan import Shard
from unperturb.evaluation.scoring.reference import Reference, with_clean_answers
from unperturb.evaluation.scoring.statistics import interval
from unperturb.keys import Key
from unperturb.models.architectures.classifier import Classifier, class_names

_SHOWN = 8
_TRIED = 8
_SPOT_CHECKED = 16
_RENORMALISED = 64


def draw_sample(
    source: Source,
    count: int,
    seed: int,
    *,
    among: Collection[int] | None = None,
    excluding: Collection[str] = (),
    from_end: bool = False,
) -> list[int]:
    """The first `count` images of a seeded order, as ascending indices. A larger count keeps a smaller one's.

    Args:
        among: The only indices to take, if not all.
        excluding: Fingerprints of images to pass over.
        from_end: Take the last ones, which a run with the same seed reaches last.
    """

    def place(index: int) -> bytes:
        return hashlib.sha256(f"{seed}/{source.ids[index]}".encode(errors="surrogatepass")).digest()

    first = heapq.nlargest if from_end else heapq.nsmallest
    order = first(count + len(excluding), range(len(source)) if among is None else among, key=place)
    if excluding:
        ascending = sorted(order)
        images = zip(ascending, source.read(ascending), strict=True)
        seen = {index for index, image in images if image_fingerprint(image) in excluding}
        if len(seen) == len(order):
            raise UnperturbError("every image here was used to tune these settings: evaluate on other data")
        if left_out := len(seen.intersection(order[:count])):
            warn(f"the sample passes over {left_out} of its images, because the settings were tuned on them")
        order = [index for index in order if index not in seen]
    return sorted(order[:count])


def in_groups(source: Source, indices: list[int], earlier: Sequence[Sequence[str]]) -> list[list[int]]:
    """The sample as a run's `earlier` groups of ids, and then whatever is new. As one group if any is missing."""
    left = {source.ids[index]: index for index in indices}
    groups = [[left.pop(name) for name in ids if name in left] for ids in earlier]
    if [*map(len, groups)] != [*map(len, earlier)]:
        return [indices]
    return [group for group in (*groups, list(left.values())) if group]


def read_in_order(source: Source, indices: Sequence[int]) -> Iterator[Tensor]:
    """A source reads only ascending indices."""
    starts = [0, *(at for at in range(1, len(indices)) if indices[at] <= indices[at - 1]), len(indices)]
    return (image for start, stop in itertools.pairwise(starts) for image in source.read(indices[start:stop]))


def image_fingerprint(image: Tensor) -> str:
    return hashlib.sha256(image.contiguous().numpy().tobytes()).hexdigest()[:16]


@dataclass(frozen=True)
class Resize:
    """To the size at which images are attacked and defended: "auto" (the classifier's), "native", or a side.

    With `colour`, grey images get three channels, as the few in a set of photos do elsewhere.
    """

    size: str
    classifier: nn.Module
    colour: bool

    def __call__(self, image: Tensor) -> Tensor:
        resized = image = image.expand(3, -1, -1) if self.colour else image
        if self.size.isdecimal():
            square = functional.center_crop(image, [min(image.shape[1:])])
            resized = functional.resize(square, [int(self.size)] * 2).clamp(0, 1)
        elif self.size == "auto" and isinstance(self.classifier, Classifier):
            resized = self.classifier.resize(image[None])[0]
        # Rounded as a file would be, so that an attack saved as a PNG can use its whole budget.
        return image if resized.shape == image.shape else whole_levels(resized)


def usual_batch(shape: Sequence[int], device: torch.device) -> int:
    """As many images as make about four 224-pixel photos, or on a GPU eight times that."""
    return max(1, min(16, 4 * 224**2 // (shape[1] * shape[2]))) * (1 if device.type == "cpu" else 8)


def trial_images(source: Source, indices: Sequence[int], resize: Resize) -> Tensor:
    """The sample's first few images of one shape, on which to try the models."""
    return next(_batches(map(resize, source.read(indices[:_TRIED])), _TRIED))


class Sample:
    """Reads the images once, so that a bad file or a wrong class order shows before hours of work, not after.

    Args:
        groups: Ascending indices. No batch spans two groups, so a new group changes no earlier batch.

    Attributes:
        groups: Each group's positions in the sample.
        batches: Each shard's positions in the sample. A shard's images have one shape.
        shapes: Each shard's.
        fingerprints: Each image's, as the data holds it.
        labels: Each image's class in the model's numbering, or `NO_LABEL`.
        reference: The right answers, which are the model's own clean ones where there is no label.
        findings: Warnings, if the labels do not fit the model.
    """

    def __init__(
        self,
        source: Source,
        groups: Sequence[list[int]],
        resize: Resize,
        models: LoadedModels,
        batch: int,
        config: DataOptions,
        generator: str,
    ) -> None:
        indices, ends = [*itertools.chain(*groups)], itertools.accumulate(map(len, groups), initial=0)
        self.groups = [range(*pair) for pair in itertools.pairwise(ends)]
        self.source, self.indices, self.resize = source, indices, resize
        self.ids = [source.ids[index] for index in indices]
        self.batches: list[range] = []
        self.shapes: list[tuple[int, ...]] = []
        self.fingerprints: list[str] = []
        self._models, self._batch, self._config = models, batch, config
        self._key = Key(config.seed, generator=generator).fold("reference")
        outputs: list[Tensor] = []
        seen: set[tuple[int, ...]] = set()
        for images in (each for group in groups for each in _batches(self._fingerprinted(group), batch)):
            start, shape = self.batches[-1].stop if self.batches else 0, tuple(images.shape[1:])
            if shape not in seen:
                first = self._outputs(images[:1], [start])
            if not seen:
                self.label_count = models.task.label_count(first)
                self.labels = self._labels()
                lacks_labels = NO_LABEL in self.labels
            seen.add(shape)
            self.batches.append(range(start, start + len(images)))
            self.shapes.append(shape)
            if lacks_labels:
                outputs.append(self._outputs(images, self.batches[-1]))
        self.shown = _spread(len(self.groups[0]), _SHOWN)  # which stay as the run grows
        self.reference = self._reference(outputs)
        self.findings = [*self._check_labels(), *check_empty(self.reference)]

    def _labels(self) -> np.ndarray:
        config = self._config
        if config.ignore_labels or not (self._models.task.takes_labels and self.label_count):
            return np.full(len(self.ids), NO_LABEL)
        names, file = class_names(self._models.classifier), config.classes and expand_home(config.classes)
        try:
            everyone = match_classes(self.source, names, self.label_count, file, config.first_label)
        except UnperturbError as error:
            raise UnperturbError(f"{error}. To run without labels, pass --ignore-labels") from error
        return np.array([everyone[index] for index in self.indices])

    def _reference(self, outputs: list[Tensor]) -> Reference:
        """`outputs` has the model's on each clean batch, if any image lacks a label."""
        task, labels = self._models.task, torch.from_numpy(self.labels)
        names, labelled = class_names(self._models.classifier), labels != NO_LABEL
        if not outputs:
            return Reference(task, labels, len(labels), names, self.label_count)
        task, values = with_clean_answers(task, labels, outputs)
        classes = task.logits(outputs[0]).shape[1] if task.has_classes else None
        return Reference(task, values, int(labelled.sum()), names, classes)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.ids, self.labels.tolist(), self.fingerprints)).encode()).hexdigest()[:16]

    def group_shards(self, group: range) -> list[int]:
        return [number for number, batch in enumerate(self.batches) if batch.start in group]

    def group_fingerprint(self, group: range) -> str:
        own = [values[group.start : group.stop] for values in (self.ids, self.labels.tolist(), self.fingerprints)]
        shapes = [self.shapes[number] for number in self.group_shards(group)]
        return hashlib.sha256(repr((own, shapes)).encode()).hexdigest()[:16]

    def positions(self, numbers: Sequence[int]) -> list[int]:
        return [position for number in numbers for position in self.batches[number]]

    def shards(self, numbers: Sequence[int]) -> Iterator[Shard]:
        images = map(self.resize, read_in_order(self.source, [self.indices[at] for at in self.positions(numbers)]))
        for number in numbers:
            batch = self.batches[number]
            yield Shard(
                number,
                self.ids[batch.start : batch.stop],
                torch.stack(list(itertools.islice(images, len(batch)))),
                self.reference.values[batch.start : batch.stop].clone(),
                self.shown_rows(number),
            )

    def shown_rows(self, shard: int) -> list[int]:
        return [position - self.batches[shard].start for position in self.shown if position in self.batches[shard]]

    def _check_labels(self) -> Iterator[Finding]:
        """A few images settle it where they can: a large classifier would take an hour over all of them."""
        if not self.reference.labelled or not self.label_count:
            return
        labelled = np.flatnonzero(self.labels != NO_LABEL)
        some = labelled[_spread(len(labelled), _SPOT_CHECKED)]
        answers = self._answers(some.tolist())
        if len(some) < len(labelled) and is_near_chance(
            interval(self.labels[some] == answers)[0], self.label_count
        ):
            some, answers = labelled, self._answers(labelled.tolist())
        yield from check_label_shift(self.labels[some], answers, self._config.first_label)
        yield from check_clean_accuracy(BARE, float(np.mean(self.labels[some] == answers)), self.label_count)
        some, models = labelled[_spread(len(labelled), _RENORMALISED)], self._models
        batches = (batch.to(models.device) for batch in self._read(some.tolist()))
        yield from check_normalisation(models.classifier, models.task, batches, self.labels[some])

    def _read(self, positions: Sequence[int]) -> Iterator[Tensor]:
        images = read_in_order(self.source, [self.indices[at] for at in positions])
        return _batches(map(self.resize, images), self._batch)

    def _answers(self, positions: Sequence[int]) -> np.ndarray:
        answers: list[int] = []
        for batch in self._read(positions):
            own = positions[len(answers) : len(answers) + len(batch)]
            answers += self._models.task.answers(self._outputs(batch, own)).tolist()
        return np.array(answers)

    def _outputs(self, images: Tensor, positions: Sequence[int]) -> Tensor:
        key = self._key.with_ids(self.ids[at] for at in positions)
        with torch.no_grad(), explained(f"classify {self.ids[positions[0]]}"):
            return self._models.defences[BARE](images.to(self._models.device), key).cpu()

    def _fingerprinted(self, indices: Sequence[int]) -> Iterator[Tensor]:
        for image in self.source.read(indices):
            self.fingerprints.append(image_fingerprint(image))
            yield self.resize(image)


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(most, count)).round().astype(int).tolist()


def _batches(images: Iterator[Tensor], size: int) -> Iterator[Tensor]:
    for _, alike in itertools.groupby(images, key=lambda image: image.shape):
        while batch := list(itertools.islice(alike, size)):
            yield torch.stack(batch)
