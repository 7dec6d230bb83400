"""The images of a run: a seeded sample of a data set, read a batch at a time."""

import hashlib
import heapq
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.transforms.v2 import functional

from unperturb.data.classes import match_classes
from unperturb.data.source import Source
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.checks import Finding, check_clean_accuracy, is_near_chance
from unperturb.evaluation.defence import Defence
from unperturb.evaluation.plan import BARE, Shard
from unperturb.evaluation.statistics import interval
from unperturb.keys import Key
from unperturb.networks.classifier import Classifier, class_names
from unperturb.notices import warn

_LARGEST_SIDE = 4096
_SHOWN = 8
_SPOT_CHECKED = 16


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
            warn(f"{left_out} images were left out, because the settings were tuned on them")
        order = [index for index in order if index not in seen]
    return sorted(order[:count])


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

    def __post_init__(self) -> None:
        is_side = self.size.isdecimal() and 0 < float(self.size) <= _LARGEST_SIDE  # int raises on long numerals
        if not is_side and self.size not in ("auto", "native"):
            raise UnperturbError(f"size must be auto, native or a side of up to {_LARGEST_SIDE}, not {self.size!r}")

    def __call__(self, image: Tensor) -> Tensor:
        resized = image = image.expand(3, -1, -1) if self.colour else image
        if self.size.isdecimal():
            square = functional.center_crop(image, [min(image.shape[1:])])
            resized = functional.resize(square, [int(self.size)] * 2).clamp(0, 1)
        elif self.size == "auto" and isinstance(self.classifier, Classifier):
            resized = self.classifier.resize(image[None])[0]
        # Rounded as a file would be, so that an attack saved as a PNG can use its whole budget.
        return image if resized.shape == image.shape else (255 * resized).round() / 255


def usual_batch(shape: Sequence[int], device: torch.device) -> int:
    """As many images as make about four 224-pixel photos, or on a GPU eight times that."""
    return max(1, min(16, 4 * 224**2 // (shape[1] * shape[2]))) * (8 if device.type == "cuda" else 1)


class Sample:
    """Reads the images once, so that a bad file or a wrong class order shows before hours of work, not after.

    Attributes:
        batches: Each shard's positions in the sample. A shard's images have one shape.
        shapes: Each shard's.
        fingerprints: Each image's, as the data holds it.
        findings: A warning, if the bare classifier is near chance on the clean images.
    """

    def __init__(
        self,
        source: Source,
        indices: list[int],
        resize: Resize,
        bare: Defence,
        device: torch.device,
        batch: int,
        classes_file: Path | None,
    ) -> None:
        self.source, self.indices, self.resize = source, indices, resize
        self.ids = [source.ids[index] for index in indices]
        self.batches: list[range] = []
        self.shapes: list[tuple[int, ...]] = []
        self.fingerprints: list[str] = []
        self._bare, self._device, self._batch = bare, device, batch
        seen: set[tuple[int, ...]] = set()
        for images in _batches(self._fingerprinted(), batch):
            start, shape = self.batches[-1].stop if self.batches else 0, tuple(images.shape[1:])
            if shape not in seen:
                logits = self._classify(images[:1], start)
            if not seen:
                self.classes, self.class_names = logits.shape[1], class_names(bare.classifier)
                everyone = match_classes(source, self.class_names, self.classes, classes_file)
                self.labels = np.array([everyone[index] for index in indices])
            seen.add(shape)
            self.batches.append(range(start, start + len(images)))
            self.shapes.append(shape)
        self.shown = self._spread(_SHOWN)
        self.findings = list(self._check_accuracy())

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.ids, self.labels.tolist(), self.fingerprints)).encode()).hexdigest()[:16]

    def positions(self, numbers: Sequence[int]) -> list[int]:
        return [position for number in numbers for position in self.batches[number]]

    def shards(self, numbers: Sequence[int]) -> Iterator[Shard]:
        images = map(self.resize, self.source.read([self.indices[at] for at in self.positions(numbers)]))
        for number in numbers:
            batch = self.batches[number]
            yield Shard(
                number,
                self.ids[batch.start : batch.stop],
                torch.stack(list(itertools.islice(images, len(batch)))),
                torch.tensor(self.labels[batch.start : batch.stop]),
                shown=[position - batch.start for position in self.shown if position in batch],
            )

    def _spread(self, most: int) -> list[int]:
        positions = np.linspace(0, len(self.ids) - 1, min(most, len(self.ids)))
        return [int(position) for position in positions.round()]

    def _check_accuracy(self) -> Iterator[Finding]:
        """A few images settle it where they can: a large classifier would take an hour over all of them."""
        right = self._is_right(self._spread(_SPOT_CHECKED))
        if len(right) < len(self.ids) and is_near_chance(interval(right)[0], self.classes):
            right = self._is_right(range(len(self.ids)))
        return check_clean_accuracy(BARE, float(right.mean()), self.classes)

    def _is_right(self, positions: Sequence[int]) -> NDArray[np.bool_]:
        images = map(self.resize, self.source.read([self.indices[at] for at in positions]))
        predictions: list[int] = []
        for batch in _batches(images, self._batch):
            predictions += self._classify(batch, positions[len(predictions)]).argmax(1).tolist()
        return np.equal(self.labels[list(positions)], predictions)

    def _classify(self, images: Tensor, position: int) -> Tensor:
        with torch.no_grad(), explained(f"classify {self.ids[position]}"):
            return self._bare(images.to(self._device), Key(0))

    def _fingerprinted(self) -> Iterator[Tensor]:
        for image in self.source.read(self.indices):
            self.fingerprints.append(image_fingerprint(image))
            yield self.resize(image)


def _batches(images: Iterator[Tensor], size: int) -> Iterator[Tensor]:
    for _, alike in itertools.groupby(images, key=lambda image: image.shape):
        while batch := list(itertools.islice(alike, size)):
            yield torch.stack(batch)
