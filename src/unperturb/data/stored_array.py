"""An array that stays in its file, which may be compressed, and is read a row at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from unperturb._util.errors import UnperturbError, foreign_code

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

_MOST_AXES = 32
_MOST_EMPTY = 1 << 30


@dataclass(frozen=True)
class StoredArray:
    """The values start at `offset` in the stream that `open` gives, which holds at most `capacity` bytes."""

    open: Opener
    offset: int
    capacity: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool = False

    def __post_init__(self) -> None:
        # An empty array fits any file, so its other sides need a limit of their own.
        sides = [side or 1 for side in self.shape]
        is_plain = all(type(side) is int and side >= 0 for side in self.shape) and len(sides) <= _MOST_AXES
        if (
            not is_plain
            or (not self._size and math.prod(sides) > _MOST_EMPTY)
            or self.dtype.shape
            or not self.dtype.itemsize
        ):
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


def stored_npy(open_stream: Opener, capacity: int) -> StoredArray:
    with open_stream() as stream, foreign_code():
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        offset = stream.tell()
    return StoredArray(open_stream, offset, capacity, shape, dtype, is_fortran)
