"""JPEG files, including whole ones that lack only their end marker."""

import io
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile, get_sampling

from unperturb.data.pictures import pillow
from unperturb.data.pictures.picture import Header, Picture
from unperturb.errors import UnperturbError

MAGIC = b"\xff\xd8\xff"

_END = b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")
_SCAN = 0xDA
_LONGEST_REAL_ZEROS = 16
# Arbitrary pixel data. Each holds every restart marker, as a decoder that awaits one passes over all else.
# They start at different ones, as it also leaves a gap if the first marker is one or two ahead of its own.
_FILLERS = [
    b"".join(
        random.Random(number).randbytes(64).replace(b"\xff", b"") + bytes([0xFF, 0xD0 + number % 8])
        for number in range(first, first + 16)
    )
    for first in (0, 4)
]


class _Jpeg(JpegImageFile):
    """Reads the first picture, and so passes over the previews and depth maps that phones put behind it."""

    def getexif(self) -> Image.Exif:
        # Pillow looks here for the resolution as it opens a file, and issues warnings if the EXIF is faulty.
        return Image.Exif()


def open_jpeg(file: BinaryIO) -> Header:
    image = pillow.open_as(_Jpeg, file)

    def decode() -> Picture:
        file.seek(0)
        data = file.read()
        # Pillow may take the zeros of an unfinished download for pixels, so its success alone proves nothing.
        has_end = data.endswith(_END) or any(kind == _END[1] for kind, _ in _segments(data))
        whole = pillow.load(image) if has_end else _with_end_marker(data, len(image.getbands()))
        if whole is None:
            raise UnperturbError("it is truncated: the end of the picture is missing")
        return replace(pillow.decode(whole), quality={"JPEG": _quality(whole)})

    return pillow.header_of(image, decode)


def _quality(image: ImageFile) -> dict[str, Any]:
    assert isinstance(image, JpegImageFile)
    tables = [[min(max(step, 1), 255) for step in table] for _, table in sorted(image.quantization.items())]
    if image.mode == "CMYK" or not 1 <= len(tables) <= 3:
        return {}
    return {"quality": -1, "qtables": tables, "subsampling": get_sampling(image)}


def _with_end_marker(data: bytes, components: int) -> ImageFile | None:
    """The decoded picture, if nothing else is missing.

    Given an end marker, libjpeg makes up whatever is missing. So the file is decoded again with filler before
    the marker: only if the picture was complete does the filler change nothing.
    """
    if len(data) - len(bare := data.rstrip(b"\0")) > _LONGEST_REAL_ZEROS:  # space kept for an unfinished download
        data = bare + b"\0" * bare.endswith(b"\xff")
    data = data.rstrip(b"\xff")
    if not _has_every_scan(data, components):
        return None

    def ending_in(end: bytes) -> ImageFile:
        return pillow.load(pillow.open_as(_Jpeg, io.BytesIO(data + end)))

    plain = ending_in(_END)
    return plain if all(ending_in(filler + _END).tobytes() == plain.tobytes() for filler in _FILLERS) else None


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The kind and content of each. The content is empty if the file ends in it or right after it."""
    position = 2
    while found := _SEGMENT.search(data, position):
        position = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        yield found[1][0], data[found.end() + 2 : position] if position < len(data) else b""


def _has_every_scan(data: bytes, components: int) -> bool:
    """A progressive file that is cut between two scans decodes without complaint, and is blurred."""
    finished: set[tuple[int, int]] = set()
    for kind, scan in _segments(data):
        if kind == _SCAN and len(scan) >= 6:
            first, last, precision = scan[-3:]
            if precision % 16 == 0:  # the last bit of these coefficients
                finished.update((part, n) for part in scan[1:-3:2][:4] for n in range(first, min(last, 63) + 1))
    return len(finished) == 64 * components
