"""An array that stays in its file, which may be compressed, and is read a row at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from unperturb.errors import UnperturbError

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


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
        stream.seek(self.offset + start)
        data = stream.read(size)
        if len(data) < size:
            raise UnperturbError("it is cut short")
        stream.read(0 if start + size < self._size else 1)  # at the end, gzip checks its checksum
        return np.frombuffer(data, self.dtype)


def stored_npy(open_stream: Opener, capacity: int) -> StoredArray:
    with open_stream() as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        return StoredArray(open_stream, stream.tell(), capacity, shape, dtype, is_fortran)
