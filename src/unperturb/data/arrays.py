"""Images that are the rows of an array: NumPy's .npy and .npz, PyTorch's tensors, and MNIST's IDX files.

An array stays in its file, which may be compressed, and is read a row at a time.
"""

import gzip
import math
import pickle
import re
import struct
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from unperturb.data.decoding import MAX_SIDE, ROUNDING
from unperturb.data.source import LABEL_NAMES, Source, from_integers, plain_labels, plain_text, row_numbers
from unperturb.data.specs import (
    FOR_TRAINING,
    MAX_PIXELS,
    SPLIT_WORDS,
    choose_split,
    examples,
    role_of,
    several,
    words,
)
from unperturb.errors import UnperturbError, explained, foreign_code, warn


@dataclass(frozen=True)
class StoredArray:
    """The values start at `offset` in the stream that `open` gives, which holds at most `capacity` bytes."""

    open: Callable[[], IO[bytes]]
    offset: int
    capacity: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool = False

    def __post_init__(self) -> None:
        # An empty array fits any file, so its other sides need a limit of their own.
        is_plain = all(type(side) is int and side >= 0 for side in self.shape) and len(self.shape) <= 32
        is_plain = is_plain and (self._size > 0 or math.prod(side or 1 for side in self.shape) <= 1 << 30)
        if not is_plain or self.dtype.shape or not self.dtype.itemsize:
            raise UnperturbError(f"it is damaged: no array has the shape {self.shape} and the type {self.dtype}")
        if self.offset + self._size > self.capacity and not self.dtype.hasobject:
            raise UnperturbError(f"it is cut short or damaged: it is too small for an array of shape {self.shape}")

    @property
    def _size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def whole(self) -> NDArray[Any]:
        with self.open() as stream:
            values = self._values(stream, 0, self._size)
        return values.reshape(self.shape, order="F" if self.is_fortran else "C")

    def rows(self, indices: Sequence[int]) -> Iterator[NDArray[Any]]:
        if self.is_fortran:  # each row is spread over the whole file
            yield from map(self.whole().__getitem__, indices)
            return
        size = self._size // self.shape[0]
        with self.open() as stream:
            for index in indices:
                yield self._values(stream, index * size, size).reshape(self.shape[1:])

    def _values(self, stream: IO[bytes], start: int, size: int) -> NDArray[Any]:
        if self.dtype.hasobject:
            raise UnperturbError("it holds Python objects, which could run code: save plain numbers or text")
        with foreign_code():  # the stream may be unpacking a damaged archive
            stream.seek(self.offset + start)
            data = stream.read(size)
            stream.read(0 if start + size < self._size else 1)  # at the end, gzip checks its checksum
        if len(data) < size:
            raise UnperturbError("it is cut short")
        return np.frombuffer(data, self.dtype)


Array = StoredArray | NDArray[Any]


class ImageArray(Source):
    """`name` says where the array is, for messages."""

    def __init__(self, name: str, images: Array, labels: Sequence[int | str] | None) -> None:
        self._name, self._images, self.labels = name, images, labels
        self._channels_last = _has_channels_last(images.shape)
        if images.dtype.kind not in "iuf":
            raise UnperturbError(f"its images are of type {images.dtype}: save uint8, or floats in [0, 1]")
        if labels is not None and len(labels) != images.shape[0]:
            raise UnperturbError(f"it has {images.shape[0]:,} images but {len(labels):,} labels")
        self.ids = row_numbers(images.shape[0])

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        images = self._images
        rows = images.rows(indices) if isinstance(images, StoredArray) else (images[index] for index in indices)
        for index in indices:
            with explained(f"read image {index} of {self._name}"):
                pixels = next(rows)
                image = _in_unit_range(np.atleast_3d(pixels).transpose(2, 0, 1) if self._channels_last else pixels)
            yield image


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    if len(shape) == 3 and shape[2] != 3:
        sides, last = shape[1:], True
    elif len(shape) == 4 and shape[1] in (1, 3):
        sides, last = shape[2:], False
        if shape[3] in (1, 3):
            warn(f"images of shape {shape} are taken to have their channels first")
    elif len(shape) == 4 and shape[3] in (1, 3):
        sides, last = shape[1:3], True
    else:
        raise UnperturbError(
            f"its images have the shape {shape}: save (N, C, H, W) or (N, H, W, C) with 1 or 3 channels, "
            "or (N, H, W)"
        )
    if min(sides) < 1 or max(sides) > MAX_SIDE or sides[0] * sides[1] > MAX_PIXELS:
        raise UnperturbError(f"its images claim to be {sides[0]:,} by {sides[1]:,} pixels")
    return last


def _in_unit_range(pixels: NDArray[Any]) -> Tensor:
    low, high = float(pixels.min()), float(pixels.max())
    if pixels.dtype.kind in "iu":
        if low < 0 or high > 255:
            raise UnperturbError(f"its values span [{low:g}, {high:g}]: save uint8, or floats in [0, 1]")
        return from_integers(pixels.astype(np.uint8))
    if not np.isfinite(pixels).all():
        raise UnperturbError("some of its values are NaN or infinite")
    if low < -ROUNDING or high > 1 + ROUNDING:
        raise UnperturbError(f"its values span [{low:g}, {high:g}], not [0, 1]: {_remedy(low, high)}")
    return torch.from_numpy(pixels.astype(np.float32, order="C")).clamp_(0, 1)


def _remedy(low: float, high: float) -> str:
    if low >= -ROUNDING and high > 2:
        return "if white is 255, save x / 255"
    if low >= -1 - ROUNDING and high <= 1 + ROUNDING:
        return "if black is -1, save (x + 1) / 2; if it is 0, clip the images"
    return "undo any normalisation (x * std + mean) and clip the images before saving them"


# NumPy's .npz and .npy files, and files of PyTorch tensors.


def open_npy(path: Path) -> Source:
    return ImageArray(str(path), _stored_npy(lambda: path.open("rb"), path.stat().st_size), None)


def open_zip(path: Path, split: str | None) -> Source:
    """Both NumPy and PyTorch save zip files."""
    with foreign_code(), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("/data.pkl") for member in members):
        return open_tensors(path, split)
    arrays = {
        member.filename.removesuffix(".npy"): _stored_npy(partial(_member, path, member), member.file_size)
        for member in members
        if member.filename.endswith(".npy")
    }
    if not arrays:
        raise UnperturbError("it is a zip file without arrays: unpack it, and pass the folder")
    return _from_arrays(path, arrays, split)


def open_tensors(path: Path, split: str | None) -> Source:
    with foreign_code():
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError:
            raise UnperturbError("it is not a file of plain tensors, and code in a file is never run") from None
    if not isinstance(stored, dict):
        values = stored if isinstance(stored, tuple | list) else [stored]
        stored = {f"arr_{position}": value for position, value in enumerate(values)}
    arrays = {str(name): _as_array(value) for name, value in stored.items() if isinstance(value, Tensor)}
    return _from_arrays(path, arrays, split)


def _stored_npy(open_stream: Callable[[], IO[bytes]], capacity: int) -> StoredArray:
    with open_stream() as stream, foreign_code():
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        offset = stream.tell()
    return StoredArray(open_stream, offset, capacity, shape, dtype, is_fortran)


def _member(path: Path, member: zipfile.ZipInfo) -> IO[bytes]:
    with foreign_code(), zipfile.ZipFile(path) as archive:  # the member keeps the file open
        return archive.open(member)


def _as_array(tensor: Tensor) -> NDArray[Any]:
    with foreign_code():  # NumPy has nothing for sparse or quantised tensors
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def _whole(array: Array) -> NDArray[Any]:
    return array.whole() if isinstance(array, StoredArray) else array


def _from_arrays(path: Path, arrays: Mapping[str, Array], split: str | None) -> Source:
    stacks = [name for name, array in arrays.items() if len(array.shape) >= 3]
    if not stacks:
        shapes = examples(f"{name} {array.shape}" for name, array in arrays.items()) or "no arrays"
        raise UnperturbError(
            f"it needs an array of shape (N, C, H, W), (N, H, W, C) or (N, H, W), and has {shapes}"
        )
    chosen = _choose_images(stacks, split)
    labels = _companion(arrays, chosen, LABEL_NAMES)
    if labels is None and chosen == "arr_0" and "arr_1" not in stacks:
        labels = arrays.get("arr_1")
    source = ImageArray(str(path), arrays[chosen], None if labels is None else plain_labels(_whole(labels)))
    if (ids := _companion(arrays, chosen, ["ids"])) is not None:
        source.ids = plain_text(_whole(ids))
        if len(source.ids) != arrays[chosen].shape[0]:
            raise UnperturbError(f"it has {arrays[chosen].shape[0]:,} images but {len(source.ids):,} ids")
        if repeated := [name for name, times in Counter(source.ids).items() if times > 1]:
            raise UnperturbError(f"its ids must be unique, and it repeats {examples(repeated)}")
    if (classes := arrays.get("classes", arrays.get("class_names"))) is not None:
        source.class_names = plain_text(_whole(classes))
    return source


def _choose_images(stacks: Sequence[str], split: str | None) -> str:
    unnamed = split in (None, FOR_TRAINING)
    if unnamed and "images" in stacks:
        return "images"
    # Beside x_adv, x_test is not the obvious choice that it is beside x_train.
    if unnamed and len(stacks) > 1 and not all(map(role_of, stacks)):
        raise several(stacks)
    return choose_split(stacks, split)


def _companion(arrays: Mapping[str, Array], images: str, names: Sequence[str]) -> Array | None:
    """The array with one of these names that belongs to the images: y_test to x_test, and never y_train."""
    found = {
        (role_of(key), "_".join(word for word in words(key) if word not in SPLIT_WORDS)): array
        for key, array in arrays.items()
    }
    image_roles = {role_of(key) for key, array in arrays.items() if len(array.shape) >= 3}
    roles = [role_of(images), None] if len(image_roles) == 1 else [role_of(images)]
    if role_of(images) is None and "adv" in words(images):
        roles.append("test")
    return next((found[role, name] for role in roles for name in names if (role, name) in found), None)


# MNIST's IDX files, gzipped or not.

IDX_MAGIC = b"\0\0\x08"  # of unsigned bytes
IDX_NAME = re.compile(r"(?P<split>.*?)[-_.]?images[-_.]idx[34][-_.]ubyte(\.gz)?")
_BEST_GZIP_RATIO = 1032


def unzipped(path: Path) -> IO[bytes]:
    """Goes by content, since browsers unpack a download and leave .gz in its name."""
    with path.open("rb") as file:
        return cast(IO[bytes], gzip.open(path)) if file.read(2) == b"\x1f\x8b" else path.open("rb")


def open_idx(path: Path) -> Source:
    images = _stored_idx(path)
    if len(images.shape) == 1:
        raise UnperturbError("it holds only labels: pass the file of images, or the folder")
    labels = None
    if labels_file := _labels_beside(path):
        with explained(f"read {labels_file.name}"):
            labels = plain_labels(_stored_idx(labels_file).whole())
    return ImageArray(str(path), images, labels)


def _labels_beside(images: Path) -> Path | None:
    def spelling(name: str) -> str:
        return re.sub(r"[-_.]|idx\d|gz$", "", name)

    before, found, after = spelling(images.name).rpartition("images")
    siblings = sorted(filter(Path.is_file, images.parent.iterdir())) if found else []
    return next((file for file in siblings if spelling(file.name) == f"{before}labels{after}"), None)


def _stored_idx(path: Path) -> StoredArray:
    with foreign_code(), unzipped(path) as stream:
        magic, rest = stream.read(4), stream.read(4 * 255)
    if len(magic) < 4 or not magic.startswith(IDX_MAGIC):
        raise UnperturbError("it is not an IDX file of unsigned bytes")
    sizes = rest[: 4 * magic[3]]
    if len(sizes) < 4 * magic[3]:
        raise UnperturbError("it is cut short")
    capacity = path.stat().st_size * (_BEST_GZIP_RATIO if isinstance(stream, gzip.GzipFile) else 1)
    shape = struct.unpack(f">{magic[3]}I", sizes)
    return StoredArray(partial(unzipped, path), 4 + len(sizes), capacity, shape, np.dtype(np.uint8))
