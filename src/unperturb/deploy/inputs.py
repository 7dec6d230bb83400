"""The images that `screen` is given. Each picture gets a row, or is named with the reason why it has none."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from unperturb._util.files import expand_home
from unperturb._util.words import plural
from unperturb.data.decoding import TooLargeError, read_picture, read_shape, reduction
from unperturb.data.folders import is_picture, sorted_files, sorted_uploads
from unperturb.data.in_python import InMemory
from unperturb.data.loading import MOST_STRAY_PICTURES, open_data
from unperturb.data.source import PictureFiles, Source, from_integers
from unperturb.data.specs import examples
from unperturb.errors import UnperturbError, explained, summary, warn
from unperturb.identity import image_fingerprint
from unperturb.models.specs import Spec

OnFailure = Callable[[str], None]
_MOST_UNRESIZED = 2**24  # pixels, on which a small model already takes gigabytes
_MOST_NAMED = 20


class Item(NamedTuple):
    """`is_hidden` marks a second view of a transparent picture: the colours that dropping its alpha would show."""

    path: str
    image: Tensor
    fingerprint: str
    is_hidden: bool = False


class Images(NamedTuple):
    """A source, the ascending indices to take from it, and what goes before an id to make an image's path.

    The fingerprints of `clean` ones are stored, so they are those that `evaluate` finds in the whole pictures.
    """

    source: Source
    indices: Sequence[int]
    prefix: str = ""
    clean: bool = False

    def read(self, side: int | None, failed: OnFailure) -> Iterator[Item]:
        """`side` is the shorter side that they will be resized to. After a bad image, reading starts again."""
        position = 0
        while position < len(self.indices):
            rest = self.indices[position:]
            try:
                for each in self.source.encoded(rest) or self.source.read(rest):
                    path = self.prefix + self.source.ids[self.indices[position]]
                    if isinstance(each, Tensor):
                        yield Item(path, each, image_fingerprint(each))
                    else:
                        yield from self._decoded(path, each, side)
                    position += 1
                return
            except (UnperturbError, MemoryError) as error:
                reason = f"cannot read {self.prefix}{self.source.ids[self.indices[position]]}: {summary(error)}"
                position += 1
            failed(reason)

    def _decoded(self, path: str, file: Path | bytes, side: int | None) -> list[Item]:
        shape = read_shape(file) if side is None or self.clean else None
        if shape and side is None and shape.height * shape.width > _MOST_UNRESIZED:
            raise TooLargeError(f"it has over {_MOST_UNRESIZED:,} pixels, and is not resized: give a --size")
        picture = read_picture(file, side)
        views = [picture.on_white(), *([picture.pixels] if picture.is_transparent else [])]
        images = [from_integers(pixels.transpose(2, 0, 1)) for pixels in views]
        items = [Item(path, image, image_fingerprint(image), number > 0) for number, image in enumerate(images)]
        if shape and reduction(shape, side) > 1:
            items[0] = items[0]._replace(fingerprint=_whole_fingerprint(file))
        return items


def _whole_fingerprint(file: Path | bytes) -> str:
    """`image_fingerprint`, without holding the picture in floats."""
    digest = hashlib.sha256()
    for plane in read_picture(file).on_white().transpose(2, 0, 1):
        for rows in np.array_split(plane, 16):
            digest.update(from_integers(rows).numpy().data)
    return digest.hexdigest()[:16]


def open_images(given: Spec | Tensor, failed: OnFailure, *, clean: bool = False) -> list[Images]:
    """A folder means every picture below it, whatever splits or listings it holds. `clean` ones are one source."""

    def whole(source: Source, prefix: str = "") -> Images:
        return Images(source, range(len(source)), prefix, clean)

    def data_set(spec: Spec) -> Images:
        return whole(open_data(spec), f"{os.fspath(spec)}:")

    if isinstance(given, Tensor):
        return [whole(InMemory(given, None))]
    if not (path := expand_home(given)).is_dir():
        with explained(f"read {path}"):
            is_one = path.is_file() and is_picture(path)
        return [whole(PictureFiles([path], [str(path)], None)) if is_one else data_set(given)]
    search = sorted_files if clean else sorted_uploads
    pictures, others = search(path, lambda file, reason: failed(f"cannot read {file}: {reason}"))
    # Beside pictures, the hub keeps a table of captions by the name "metadata".
    tables = [file for file in others if file.suffix.lower() == ".parquet" and file.stem != "metadata"]
    if (not pictures and len(tables) < 2) or (clean and tables and len(pictures) <= MOST_STRAY_PICTURES):
        _name([file for file in (*pictures, *others) if file not in tables] if tables else [])
        return [data_set(given)]
    # The ids choose a sample, so they must not depend on how the folder was spelt.
    prefix = str(path / "_")[:-1]
    found = [whole(PictureFiles(pictures, [str(file)[len(prefix) :] for file in pictures], None), prefix)]
    for table in [] if clean else tables:
        others.remove(table)
        try:
            found.append(data_set(table))
        except UnperturbError as error:
            failed(str(error))
    _name(others)
    return found


def _name(others: Sequence[Path]) -> None:
    """The largest first, since an archive or a video matters more than a caption."""
    if others:
        largest = sorted(others, key=lambda file: -os.path.getsize(file) if os.path.exists(file) else 0)
        named = examples(map(str, largest), _MOST_NAMED)
        warn(f"passing over {plural(len(others), 'other file')}, which no row stands for: {named}")
