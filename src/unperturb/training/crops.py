"""Training images in bounded memory. A batch depends on the seed and the step alone, so a run can resume."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

from unperturb.data.source import Source, readable, unless_unlabelled
from unperturb.errors import UnperturbError, warn

LARGEST_CROP = 64
_MEMORY_BYTES = 1 << 30
_MOST_HELD_OUT = 1000
_MOST_LAPS = 64


@functools.lru_cache(maxsize=8)
def _order(count: int, *seed: int) -> NDArray[np.intp]:
    return np.random.default_rng(seed).permutation(count)


class Subset(Source):
    """`indices` ascend. `labels`, if there are any, has one for each image of the whole set."""

    def __init__(self, source: Source, indices: Sequence[int], labels: Sequence[int | str] | None) -> None:
        self._source, self._indices = source, indices
        self.ids = [source.ids[index] for index in indices]
        self.labels = labels and unless_unlabelled([labels[index] for index in indices])

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        return self._source.read([self._indices[index] for index in indices])


def usual_side(shapes: Sequence[torch.Size], most: int = LARGEST_CROP) -> int:
    return min(most, statistics.median_low(min(shape[1:]) for shape in shapes))


def with_channels(image: Tensor, channels: int) -> Tensor:
    if len(image) <= channels:
        return image.expand(channels, -1, -1)
    warn("nearly all of the images are grey, so those in colour are made grey too")
    return rgb_to_grayscale(image)


class CropSampler:
    """Square crops of a data set. A tenth of it, up to 1,000 images, is held out: the same under any seed.

    A set too large for memory is read in random parts, one after another.

    Args:
        size: The side of a crop. A smaller image is first extended by its edge.
        values: How many numbers a transformed image has, on average.
        transform: Applied to each image as it is read.
        shift: How far a crop may reach past the image's edge.
    """

    def __init__(
        self,
        source: Source,
        *,
        size: int,
        values: float,
        transform: Callable[[Tensor], Tensor],
        batch: int,
        seed: int,
        flip: bool,
        shift: int = 0,
    ) -> None:
        if len(source) < 2:
            raise UnperturbError("training needs two images or more, since one is held out")
        order, held_out = _order(len(source), 0), min(_MOST_HELD_OUT, math.ceil(len(source) / 10))
        self.held_out: list[int] = sorted(order[:held_out].tolist())
        self._trained_on = np.sort(order[held_out:])
        self._source, self._transform, self.size, self._shift = source, transform, size, shift
        self._batch, self._seed, self._flip = batch, seed, flip
        self._parts = min(len(self), math.ceil(2 * values * len(self) / _MEMORY_BYTES))
        # A photo is worth many crops for each time that it is decoded.
        laps = min(_MOST_LAPS, max(1, values // (3 * size**2)))
        self._steps_a_part = math.ceil(laps * len(self) / self._parts / batch)
        self._turn = -1
        self._indices: list[int] = []
        self._images: list[NDArray[np.float16]] = []  # NumPy cuts a crop in a fraction of torch's time

    def __len__(self) -> int:
        return len(self._trained_on)

    def draw(self, step: int, rows: Sequence[int], device: torch.device | None = None) -> tuple[Tensor, list[int]]:
        """These rows of the step's batch, and their indices in the data set."""
        self.prepare(step)
        turn, within = self._place(step)
        chances = np.random.default_rng([self._seed, 1, step]).random((self._batch, 3)).tolist()
        crops, indices = [], []
        for row in rows:
            lap, place = divmod(within * self._batch + row, len(self._images))
            chosen = _order(len(self._images), self._seed, 2, turn, lap)[place]
            crop = self._crop(self._images[chosen], chances[row][:2], self._shift)
            crops.append(crop[:, :, ::-1] if self._flip and chances[row][2] < 0.5 else crop)
            indices.append(self._indices[chosen])
        return torch.from_numpy(np.array(crops)).to(device).float(), indices

    def read_held_out(self, most: int = _MOST_HELD_OUT) -> tuple[Tensor, list[int]]:
        """The centre of each held-out image, and their indices in the data set."""
        found = itertools.islice(readable(self._source, self.held_out), most)
        centres = {index: self._crop(self._transform(x).numpy(), (0.5, 0.5), 0).copy() for index, x in found}
        return torch.from_numpy(np.array(list(centres.values()))), list(centres)

    def _place(self, step: int) -> tuple[int, int]:
        """How many parts were read before this step's, and how many steps that part has already served."""
        return (0, step) if self._parts == 1 else divmod(step, self._steps_a_part)

    def prepare(self, step: int) -> None:
        """Reads the part that the step draws from, unless it is in memory."""
        if (turn := self._place(step)[0]) != self._turn:
            epoch, part = divmod(turn, self._parts)
            chosen = _order(len(self), self._seed, 3, epoch)[part :: self._parts]
            self._turn, self._indices, self._images = turn, [], []
            for index, image in readable(self._source, np.sort(self._trained_on[chosen]).tolist()):
                self._indices.append(index)
                self._images.append(self._transform(image).half().contiguous().numpy())

    def _crop(self, image: NDArray[Any], place: Sequence[float], shift: int) -> NDArray[Any]:
        for axis, at in enumerate(place, 1):
            side = image.shape[axis]
            margin = shift + math.ceil(max(0, self.size - side) / 2)
            start = int(at * (side + 2 * margin - self.size + 1)) - margin
            if 0 <= start <= side - self.size:
                image = image[:, start : start + self.size] if axis == 1 else image[:, :, start : start + self.size]
            else:
                image = image.take(np.arange(start, start + self.size), axis, mode="clip")
        return image
