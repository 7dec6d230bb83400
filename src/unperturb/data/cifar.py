"""CIFAR-10 and CIFAR-100 as their authors publish them: pickled or binary batches, in an archive or unpacked."""

import io
import re
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unperturb._util.pickles import Ignored, unpickle
from unperturb.data.source import Source, as_text, by_part, from_integers, row_numbers
from unperturb.data.specs import choose_split, refuse_split
from unperturb.errors import UnperturbError, explained, foreign_code

BATCH_NAME = re.compile(r"(data_batch_\d|test_batch|train|test)(\.bin)?")
_META_NAMES = ("batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt")
_IMAGE_BYTES = 3 * 32 * 32
_MAX_BATCH_BYTES = 1 << 30  # the largest real one has 155 MB


class CifarBatches(Source):
    """`path` is an archive, a folder or one batch. One batch is in memory at a time."""

    def __init__(self, path: Path, split: str | None) -> None:
        is_batch = path.is_file() and BATCH_NAME.fullmatch(path.name)
        self._path = path.parent if is_batch else path
        with _opened(self._path) as (names, read):
            if is_batch:
                refuse_split(split)
            self._batches = [path.name] if is_batch else _choose_batches(names, split)
            meta = next((name for name in _META_NAMES if name in names), None)
            labels = {}
            # In the stored order, because going back in a gzipped archive starts it again.
            for name in (name for name in names if name == meta or name in self._batches):
                with explained(f"read {name}"):
                    if name == meta:
                        self.class_names = _class_names(name, read(name))
                    else:
                        labels[name] = _batch(name, read(name))[1]
        self._sizes = [len(labels[name]) for name in self._batches]
        self.labels = [label for name in self._batches for label in labels[name]]
        self.ids = row_numbers(sum(self._sizes))

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        with explained(f"read {self._path}"), _opened(self._path) as (_, read):
            for batch, rows in by_part(indices, self._sizes):
                images, _labels = _batch(self._batches[batch], read(self._batches[batch]))
                yield from (from_integers(images[row].reshape(3, 32, 32)) for row in rows)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[list[str], Callable[[str], bytes]]]:
    """The names of the files in a folder or an archive, and a function that reads one."""
    if path.is_dir():
        yield [file.name for file in path.iterdir() if file.is_file()], lambda name: (path / name).read_bytes()
        return
    with foreign_code():
        archive = tarfile.open(path)  # noqa: SIM115
    members: dict[str, tarfile.TarInfo] = {}

    def read(name: str) -> bytes:
        with foreign_code():
            stream = archive.extractfile(members[name])
            return stream.read() if stream else b""

    with archive:
        with foreign_code():
            for member in archive:  # a huge one is refused before it is unpacked on the way to the next
                if member.size > _MAX_BATCH_BYTES:
                    raise UnperturbError(f"{member.name} claims {member.size:,} bytes, too many for a CIFAR batch")
                if member.isfile():
                    members[PurePosixPath(member.name).name] = member
        yield list(members), read


def _choose_batches(names: Sequence[str], split: str | None) -> list[str]:
    splits: dict[str, list[str]] = {}
    for name in sorted(filter(BATCH_NAME.fullmatch, names)):
        splits.setdefault("test" if name.startswith("test") else "train", []).append(name)
    if not splits:
        raise UnperturbError("it is an archive without CIFAR batches: unpack it, and pass the folder")
    return splits[choose_split(splits, split)]


def _batch(name: str, data: bytes) -> tuple[NDArray[np.uint8], list[int]]:
    """The images, flat, and their labels."""
    if name.endswith(".bin"):
        label_bytes = 1 if "batch" in name else 2  # CIFAR-100 has a coarse label, then the fine one
        if len(data) % (label_bytes + _IMAGE_BYTES):
            raise UnperturbError("it is cut short, or is not a CIFAR batch")
        records = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + _IMAGE_BYTES)
        return records[:, label_bytes:], records[:, label_bytes - 1].tolist()
    fields = _fields(data)
    images, labels = fields.get("data"), fields.get("fine_labels", fields.get("labels"))
    if not (
        isinstance(images, _PickledArray)
        and isinstance(labels, list)
        and all(isinstance(label, int) for label in labels)
        and isinstance(images.data, bytes | bytearray)
        and images.shape == (len(labels), _IMAGE_BYTES)
        and len(pixels := np.frombuffer(images.data, np.uint8)) == len(labels) * _IMAGE_BYTES
    ):
        raise UnperturbError("it is not a CIFAR batch, which holds a list of labels and 3,072 bytes for each")
    return pixels.reshape(-1, _IMAGE_BYTES, order="F" if images.is_fortran else "C"), [*map(int, labels)]


def _class_names(name: str, data: bytes) -> list[str]:
    if name.endswith(".txt"):
        return as_text(data).split()
    fields = _fields(data)
    names = fields.get("fine_label_names", fields.get("label_names", []))
    if not isinstance(names, list | tuple) or not all(isinstance(name, str | bytes) for name in names):
        raise UnperturbError("its class names are not a list of names")
    return list(map(as_text, names))


class _PickledArray:
    """Stands in for NumPy's array, whose own unpickling trusts the file with raw memory."""

    # A damaged file may set none of these.
    data: Any = None
    shape: Any = None
    is_fortran: Any = False

    def __init__(self, *arguments: Any) -> None:
        # Protocol 5 passes these as arguments; earlier ones as a state.
        if len(arguments) == 4:
            self.data, _, self.shape, order = arguments
            self.is_fortran = order == "F"

    def __setstate__(self, state: Any) -> None:
        _, self.shape, _, self.is_fortran, self.data = state


_STAND_INS = {
    ("numpy.core.multiarray", "_reconstruct"): _PickledArray,
    ("numpy.core.numeric", "_frombuffer"): _PickledArray,
    ("numpy", "ndarray"): Ignored,
    ("numpy", "dtype"): Ignored,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),  # how Python 3 writes bytes in protocol 2
}


def _fields(data: bytes) -> dict[str, Any]:
    """A pickled dictionary of plain values and arrays of bytes. Nothing that it names is imported or called."""

    def stand_in_for(module: str, name: str) -> Any:
        return _STAND_INS.get((module.replace("numpy._core", "numpy.core"), name))

    stored = unpickle(io.BytesIO(data), stand_in_for, encoding="bytes")  # as Python 2's strings may be pixels
    items = stored.items() if isinstance(stored, dict) else ()
    return {as_text(key): value for key, value in items if isinstance(key, str | bytes)}
