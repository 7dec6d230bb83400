"""The images of a run: a seeded sample of a data set, read a batch at a time."""

import hashlib
import heapq
import itertools
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms.v2 import functional

from unperturb._util.files import as_text, expand_home
from unperturb.attacks.threat import Threat, whole_levels
from unperturb.data.classes import count_classes, match_classes
from unperturb.data.loading import LISTING_NAME, open_data
from unperturb.data.source import NO_LABEL, Source
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError, explained, warn
from unperturb.evaluation.checks import (
    Finding,
    check_clean_accuracy,
    check_empty,
)
from unperturb.evaluation.examination import (
    examine_accuracy,
    examine_convention,
    examine_label_shift,
    is_near_chance,
    refuse_nothing_found,
)
from unperturb.evaluation.judge import Batch, Reference, with_clean_answers
from unperturb.evaluation.models import LoadedModels
from unperturb.evaluation.options import DataOptions
from unperturb.evaluation.statistics import interval
from unperturb.identity import image_fingerprint, short_hash
from unperturb.keys import Key
from unperturb.models.classifier import Classifier, class_names
from unperturb.models.specs import Spec
from unperturb.tasks.base import class_name

_SHOWN = 8
_TRIED = 8
_SPOT_CHECKED = 16
_RENORMALISED = 64
_NEAR_CHANCE = 1024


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


def usual_batch(shape: Sequence[int], device: torch.device, *, gradients: bool = True) -> int:
    """As many images as make about four 224-pixel photos, or on a GPU eight times that."""
    most = 16 if gradients else 64
    return max(1, min(most, 4 * 224**2 // (shape[1] * shape[2]))) * (1 if device.type == "cpu" else 8)


def trial_images(source: Source, indices: Sequence[int], resize: Resize) -> Tensor:
    """The sample's first few images of one shape, on which to try the models."""
    return next(_batches(map(resize, source.read(indices[:_TRIED])), _TRIED))


class Sample:
    """Reads the images once, so that a bad file or a wrong class order shows before hours of work, not after.

    Args:
        groups: Ascending indices. No batch spans two groups, so a new group changes no earlier batch.

    Attributes:
        groups: Each group's positions in the sample.
        batches: Each batch's positions in the sample. A batch's images have one shape.
        shapes: Each batch's.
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
        key: Key,
    ) -> None:
        indices, ends = [*itertools.chain(*groups)], itertools.accumulate(map(len, groups), initial=0)
        self.groups = [range(*pair) for pair in itertools.pairwise(ends)]
        self.source, self.indices, self.resize = source, indices, resize
        self.ids = [source.ids[index] for index in indices]
        self.batches: list[range] = []
        self.shapes: list[tuple[int, ...]] = []
        self.fingerprints: list[str] = []
        self._models, self._batch, self._config = models, batch, config
        self._key = key.fold("reference")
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
                outputs.append(models.task.kept(self._outputs(images, self.batches[-1])))
        self.shown = _spread(len(self.groups[0]), _SHOWN)  # which stay as the run grows
        self.reference = self._reference(outputs)
        with explained("use the classifier"):
            if self.reference.task.is_empty(self.reference.values).all():
                refuse_nothing_found(models.classifier, models.task, self._on_device(self.shown)[0])
            self.findings = [*self._examine_labels(), *check_empty(self.reference)]

    def _labels(self) -> np.ndarray:
        config = self._config
        if config.ignore_labels or not self._models.task.takes_labels:
            return np.full(len(self.ids), NO_LABEL)
        names, file = class_names(self._models.classifier), config.classes and expand_home(config.classes)
        try:
            if self.source.labels is None:
                return np.full(len(self.ids), NO_LABEL)
            self.label_count = self.label_count or count_classes(self.source, file)
            everyone = match_classes(self.source, names, self.label_count, file, config.first_label)
        except UnperturbError as error:
            raise UnperturbError(f"{error}. To run without labels, pass --ignore-labels") from error
        return np.array([everyone[index] for index in self.indices])

    def _reference(self, outputs: list[Tensor]) -> Reference:
        """`outputs` has the model's on each clean batch, if any image lacks a label."""
        task, labels = self._models.task, torch.from_numpy(self.labels)
        names, labelled = class_names(self._models.classifier), labels != NO_LABEL
        if not outputs:
            return Reference(task, labels, len(labels), names, self.label_count if task.has_classes else None)
        task, values = with_clean_answers(task, labels, outputs)
        classes = task.logits(outputs[0]).shape[1] if task.has_classes else None
        return Reference(task, values, int(labelled.sum()), names, classes)

    @property
    def fingerprint(self) -> str:
        return short_hash(repr((self.ids, self.labels.tolist(), self.fingerprints)))

    @property
    def description(self) -> dict[str, list[Any]]:
        """For each image, its id and fingerprint, and its group: its class if it has a label, or its top folder."""
        groups = [
            (name.partition("/")[0] if "/" in name else None)
            if label == NO_LABEL
            else class_name(label, self.reference.names)
            for name, label in zip(self.ids, self.labels.tolist(), strict=True)
        ]
        return {"ids": self.ids, "fingerprints": self.fingerprints, "groups": groups}

    def group_fingerprint(self, group: range) -> str:
        own = [values[group.start : group.stop] for values in (self.ids, self.labels.tolist(), self.fingerprints)]
        shapes = [shape for shape, batch in zip(self.shapes, self.batches, strict=True) if batch.start in group]
        return short_hash(repr((own, shapes)))

    def positions(self, numbers: Sequence[int]) -> list[int]:
        return [position for number in numbers for position in self.batches[number]]

    def read(self, numbers: Sequence[int]) -> Iterator[Batch]:
        images = map(self.resize, read_in_order(self.source, [self.indices[at] for at in self.positions(numbers)]))
        for number in numbers:
            batch = self.batches[number]
            yield Batch(
                number,
                self.ids[batch.start : batch.stop],
                torch.stack(list(itertools.islice(images, len(batch)))),
                self.reference.values[batch.start : batch.stop].clone(),
                self.shown_rows(number),
            )

    def shown_rows(self, batch: int) -> list[int]:
        return [position - self.batches[batch].start for position in self.shown if position in self.batches[batch]]

    def _examine_labels(self) -> Iterator[Finding]:
        """A few images settle it where they can: a large classifier would take an hour over all of them."""
        if not self.reference.labelled or not self.label_count:
            return
        labelled, models = np.flatnonzero(self.labels != NO_LABEL), self._models
        # A file that says nothing of its normalisation may be a little wrong, which takes more images to show.
        is_assumed = getattr(models.classifier, "normalisation_is_assumed", False)
        for most in (_RENORMALISED if is_assumed else _SPOT_CHECKED, _RENORMALISED, _NEAR_CHANCE):
            some = labelled[_spread(len(labelled), most)]
            labels, answers = self.labels[some], self._answers(some.tolist())
            if len(some) == len(labelled) or not is_near_chance(interval(labels == answers)[0], self.label_count):
                break
        examine_label_shift(labels, answers, self._config.first_label)
        few = _spread(len(some), _RENORMALISED)
        right, places = labels == answers, some[few]
        if (
            is_assumed
            or not isinstance(models.classifier, Classifier)
            or is_near_chance(right.mean(), self.label_count, 0.5)
        ):
            examine_convention(
                models.classifier,
                models.task,
                lambda rows: self._on_device(places[list(rows)].tolist()),
                labels[few],
                right[few],
                self.label_count,
            )
        examine_accuracy(right, self.label_count)
        yield from check_clean_accuracy(BARE, float(right.mean()), self.label_count)

    def _on_device(self, positions: Sequence[int]) -> list[Tensor]:
        return [batch.to(self._models.device) for batch in self._images_at(positions)]

    def _images_at(self, positions: Sequence[int]) -> Iterator[Tensor]:
        images = read_in_order(self.source, [self.indices[at] for at in positions])
        return _batches(map(self.resize, images), self._batch)

    def _answers(self, positions: Sequence[int]) -> np.ndarray:
        answers: list[int] = []
        for batch in self._images_at(positions):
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


# Adversarial images that were made earlier, by `attack` or by another tool, paired with the clean ones.

_HALF_LEVEL = 0.5 / 255


def _without_suffix(image_id: str) -> str:
    return posixpath.splitext(image_id)[0]


def _stem(image_id: str) -> str:
    stem = _without_suffix(posixpath.basename(image_id))
    return (stem.lstrip("0") or "0") if stem.isdecimal() else stem


# Tools keep a picture's path, or change its suffix, or keep only its name or row number.
_PAIRINGS: tuple[Callable[[str], str], ...] = (as_text, _without_suffix, _stem)


class SavedAttack:
    """`partner` gives, for the index of a clean image, that of its adversarial one."""

    def __init__(self, spec: Spec, clean: Source) -> None:
        self.name = f"saved:{Path(spec).name or spec}"
        listing = Path(spec).parent / LISTING_NAME
        ours_unlisted = Path(spec).name == "images" and listing.exists() and listing.with_name("run.json").exists()
        self.spec, self.source = spec, open_data(listing if ours_unlisted else spec)
        for pairing in _PAIRINGS:
            theirs, ours = [*map(pairing, self.source.ids)], [*map(pairing, clean.ids)]
            copies = Counter(ours)
            if len(set(theirs)) == len(theirs) and all(copies[name] == 1 for name in theirs):
                index_of = {name: index for index, name in enumerate(ours)}
                self.partner = {index_of[name]: index for index, name in enumerate(theirs)}
                return
        stranger = next((self.source.ids[index] for index, name in enumerate(theirs) if copies[name] != 1), None)
        raise UnperturbError(
            f"cannot pair the images of {spec} with the data's (such as {stranger or self.source.ids[0]!r}): "
            "each needs the path, the file name or the row number of one clean image"
        )

    def images(self, sample: Sample, numbers: Sequence[int]) -> Iterator[Tensor]:
        """A batch for each of these batches."""
        indices = [self.partner[sample.indices[position]] for position in sample.positions(numbers)]
        channels = 3 if sample.resize.colour else -1
        images = (image.expand(channels, -1, -1) for image in read_in_order(self.source, indices))
        for number in numbers:
            batch = [next(images) for _ in sample.batches[number]]
            if odd := next((tuple(x.shape) for x in batch if x.shape != sample.shapes[number]), None):
                raise UnperturbError(
                    f"{self.spec} has an image of shape {odd} where the clean one has {sample.shapes[number]}. "
                    "If it was attacked at its own size, pass --size native"
                )
            yield torch.stack(batch)

    def survey(self, sample: Sample, threat: Threat) -> tuple[list[str], list[Finding]]:
        """Checks the images against the budget. Returns each group's fingerprint, and what is doubtful."""
        numbers, distances, slack = range(len(sample.batches)), [], []
        digests = {group: hashlib.sha256() for group in sample.groups}
        for batch, images in zip(sample.read(numbers), self.images(sample, numbers), strict=True):
            distances += threat.distance(images, batch.images).tolist()
            slack += [_HALF_LEVEL / Threat(threat.norm, 1).per_pixel(images[0].numel())] * len(images)
            group = next(each for each in digests if sample.batches[batch.number].start in each)
            digests[group].update(images.numpy().tobytes())
        # Projecting the wrong image would score as a failed attack.
        beyond = np.subtract(distances, slack)
        if np.median(beyond) > 1.25 * threat.eps or beyond.max() > 2 * threat.eps:
            raise UnperturbError(
                f"the images of {self.spec} are typically {np.median(distances):.3g} from the clean ones, and "
                f"{max(distances):.3g} for {sample.ids[beyond.argmax()]}, where the budget is {threat}. "
                "Pass their own --norm and --eps, and the data and order that they came from"
            )
        findings = []
        if over := int(np.greater(distances, threat.eps * 1.0001 + 1e-6).sum()):
            message = (
                f"{over} images were over the budget, reaching {max(distances):.4g}, and were projected onto it."
            )
            findings.append(Finding("over-budget", message))
        if unchanged := distances.count(0):
            message = (
                f"{unchanged} images equal the clean ones. Tools return those that they skip or fail to break."
            )
            findings.append(Finding("unperturbed", message))
        return [digest.hexdigest()[:16] for digest in digests.values()], findings
