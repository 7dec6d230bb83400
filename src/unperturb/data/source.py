"""What every kind of data set offers, and the parts that they share."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unperturb.data.pictures.codec import read_picture
from unperturb.errors import UnperturbError

MAX_IMAGES = 50_000_000
NO_LABEL = -1


class UnreadableImageError(UnperturbError):
    """One picture of a set is damaged, and the others may be whole."""


class Source(ABC):
    """A data set whose labels are in memory and whose pixels are not.

    Attributes:
        ids: A unique name for each image, which does not depend on where the data lies.
        labels: Indices or names, as the data gives them. An image without one has `NO_LABEL`, among names
            too. None if no image has one.
        class_names: What integer labels mean, if the data says.
    """

    ids: Sequence[str]
    labels: Sequence[int | str] | None = None
    class_names: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def file(self, index: int) -> Path | None:
        """The picture's own file, if it has one."""
        return None

    @abstractmethod
    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        """The images at these ascending indices, lazily: float32, (1 or 3, height, width), in [0, 1]."""


class PictureFiles(Source):
    def __init__(self, paths: Sequence[Path], ids: Sequence[str], labels: Sequence[int | str] | None) -> None:
        self._paths, self.ids, self.labels = paths, ids, labels

    def file(self, index: int) -> Path:
        return self._paths[index]

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        return (decode(self._paths[index], str(self._paths[index])) for index in indices)


def decode(picture: Path | bytes, name: str) -> Tensor:
    try:
        return from_integers(read_picture(picture).pixels.transpose(2, 0, 1))
    except UnperturbError as error:
        raise UnreadableImageError(f"cannot read {name}: {error}") from error


def from_integers(pixels: NDArray[np.unsignedinteger[Any]]) -> Tensor:
    return torch.from_numpy(pixels.astype(np.float32, order="C") / np.float32(np.iinfo(pixels.dtype).max))


def row_numbers(count: int) -> list[str]:
    if count > MAX_IMAGES:
        raise UnperturbError(f"it claims {count:,} images, which is over the limit of {MAX_IMAGES:,}")
    return [str(row) for row in range(count)]


def by_part(indices: Sequence[int], sizes: Iterable[int]) -> Iterator[tuple[int, list[int]]]:
    """For data stored in parts of these sizes: each part that is needed, and the indices within it."""
    start = 0
    for part, size in enumerate(sizes):
        if inside := indices[bisect_left(indices, start) : bisect_left(indices, start + size)]:
            yield part, [index - start for index in inside]
        start += size


def examples(names: Iterable[object], most: int = 5) -> str:
    """The first few, for a message."""
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
