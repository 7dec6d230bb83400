"""MNIST's IDX files, gzipped or not."""

import gzip
import re
import struct
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO, cast

import numpy as np

from unperturb.data.arrays import ImageArray, StoredArray
from unperturb.data.labels import plain_labels
from unperturb.data.source import Source
from unperturb.data.splits import choose_split
from unperturb.errors import UnperturbError, explained, foreign_code

UNSIGNED_BYTES = b"\0\0\x08"
IMAGES_NAME = re.compile(r"(?P<split>.*?)[-_.]?images[-_.]idx[34][-_.]ubyte(\.gz)?")
_BEST_GZIP_RATIO = 1032


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def unzipped(path: Path) -> IO[bytes]:
    """Goes by content, since browsers unpack a download and leave .gz in its name."""
    return cast(IO[bytes], gzip.open(path)) if is_gzipped(path) else path.open("rb")


def choose_images(files: Sequence[Path], split: str | None) -> Path:
    """Where a file lies there both gzipped and not, the plain one is read."""
    splits = {found["split"]: file for file in reversed(files) if (found := IMAGES_NAME.fullmatch(file.name))}
    return splits[choose_split(splits, split)]


def open_idx(path: Path) -> Source:
    images = _stored(path)
    if len(images.shape) == 1:
        raise UnperturbError("it holds only labels: pass the file of images, or the folder")
    labels = None
    if labels_file := _labels_beside(path):
        with explained(f"read {labels_file.name}"):
            labels = plain_labels(_stored(labels_file).whole())
    return ImageArray(str(path), images, labels)


def _labels_beside(images: Path) -> Path | None:
    def spelling(name: str) -> str:
        return re.sub(r"[-_.]|idx\d|gz$", "", name)

    before, found, after = spelling(images.name).rpartition("images")
    siblings = sorted(filter(Path.is_file, images.parent.iterdir())) if found else []
    return next((file for file in siblings if spelling(file.name) == f"{before}labels{after}"), None)


def _stored(path: Path) -> StoredArray:
    with foreign_code(), unzipped(path) as stream:
        magic, rest = stream.read(4), stream.read(4 * 255)
    if len(magic) < 4 or not magic.startswith(UNSIGNED_BYTES):
        raise UnperturbError("it is not an IDX file of unsigned bytes")
    sizes = rest[: 4 * magic[3]]
    if len(sizes) < 4 * magic[3]:
        raise UnperturbError("it is cut short")
    capacity = path.stat().st_size * (_BEST_GZIP_RATIO if is_gzipped(path) else 1)
    shape = struct.unpack(f">{magic[3]}I", sizes)
    return StoredArray(partial(unzipped, path), 4 + len(sizes), capacity, shape, np.dtype(np.uint8))
