"""What every kind of data set offers: ids, plain labels, and images that are read as they are needed."""

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unperturb.data.decoding import read_picture
from unperturb.errors import UnperturbError, warn

MAX_IMAGES = 50_000_000
NO_LABEL = -1
# What the column or array of labels is called, in order of preference.
LABEL_NAMES = ("label", "labels", "fine_label", "fine_labels", "y", "y_true", "class", "cls", "target", "targets")
# How text says that an image has no label.
BLANK_LABELS = ("", str(NO_LABEL))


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

    def encoded(self, indices: Sequence[int]) -> Iterator[Path | bytes] | None:
        """In place of `read`, the pictures' files or bytes, if it holds them so."""
        return None

    @abstractmethod
    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        """The images at these ascending indices, lazily: float32, (1 or 3, height, width), in [0, 1]."""


class PictureFiles(Source):
    def __init__(self, paths: Sequence[Path], ids: Sequence[str], labels: Sequence[int | str] | None) -> None:
        self._paths, self.ids, self.labels = paths, ids, labels

    def file(self, index: int) -> Path:
        return self._paths[index]

    def encoded(self, indices: Sequence[int]) -> Iterator[Path]:
        return map(self.file, indices)

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        return (decode(self._paths[index], str(self._paths[index])) for index in indices)


def decode(picture: Path | bytes, name: str) -> Tensor:
    try:
        return from_integers(read_picture(picture).on_white().transpose(2, 0, 1))
    except UnperturbError as error:
        raise UnreadableImageError(f"cannot read {name}: {error}") from error


def from_integers(pixels: NDArray[np.unsignedinteger[Any]]) -> Tensor:
    values = pixels.astype(np.float32, order="C")
    values /= np.float32(np.iinfo(pixels.dtype).max)
    return torch.from_numpy(values)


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


# Labels, from whatever form they are stored in.


def plain_labels(values: NDArray[Any]) -> Sequence[int | str] | None:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and values.dtype.kind in "biuf":
        if not (((values == 0) | (values == 1)).all() and (values.sum(1) == 1).all()):
            raise UnperturbError("its labels have several columns but are not one-hot: save one index an image")
        values = values.argmax(1)
    if values.ndim != 1:
        raise UnperturbError(f"its labels have the shape {values.shape}: save one index or name an image")
    if values.dtype.kind in "US":
        return unless_unlabelled([NO_LABEL if name in BLANK_LABELS else name for name in plain_text(values)])
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all() or (values % 1).any():
        raise UnperturbError("its labels are neither whole numbers nor names")
    return unless_unlabelled([int(value) for value in values.tolist()])


def unless_unlabelled(labels: Sequence[int | str]) -> Sequence[int | str] | None:
    return None if all(label == NO_LABEL for label in labels) else labels


def plain_text(values: NDArray[Any]) -> list[str]:
    if values.dtype.kind not in "USbiuf":
        raise UnperturbError(f"its names or ids are of type {values.dtype}: save text or numbers")
    flat = values.ravel()
    if flat.dtype.kind == "U" and (np.frombuffer(flat.tobytes(), f"{flat.dtype.byteorder}u4") > 0x10FFFF).any():
        raise UnperturbError("it is damaged: its names or ids are not text")
    return list(map(as_text, flat.tolist()))


def as_text(value: object) -> str:
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        raise UnperturbError("a name in it is not UTF-8 text") from None


# Reading from all over a set.


class Survey(NamedTuple):
    """`identity` is the same wherever the data lies, and another if its names, labels or surveyed images change."""

    shapes: list[torch.Size]
    identity: str


def readable(source: Source, indices: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
    """Passes over damaged pictures with a warning, since one in a million must not end hours of training."""
    done = skipped = 0
    while done < len(indices):
        try:
            for image in source.read(indices[done:]):
                done += 1
                yield indices[done - 1], image
            break
        except UnreadableImageError as error:
            done, skipped = done + 1, skipped + 1
            if skipped == len(indices):
                raise UnperturbError(f"too few of the images can be read: {error}") from error
            warn(f"{error}. It is left out")


def survey(source: Source) -> Survey:
    """Reads up to 64 images from all over the set."""
    chosen = sorted(np.random.default_rng(0).permutation(len(source))[:64].tolist())
    shapes, digest = [], hashlib.sha256()
    for _, image in readable(source, chosen):
        shapes.append(image.shape)
        digest.update(image.contiguous().numpy().data)
    for values in (source.ids, source.labels or ()):
        for value in values:
            digest.update(f"{value}\0".encode(errors="backslashreplace"))
    return Survey(shapes, f"{len(source):,} images ({digest.hexdigest()[:12]})")
