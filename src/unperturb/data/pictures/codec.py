"""From a picture file to upright grey or RGB pixels, and back. It changes no globals, and is safe in threads."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from unperturb.data.pictures import heif, jpeg, pillow, png, tiff
from unperturb.data.pictures.levels import to_srgb, warn_if_dark
from unperturb.data.pictures.picture import MAX_PIXELS, MAX_SIDE, Header, Picture, Shape, TooLargeError
from unperturb.data.pictures.suffixes import UNSUPPORTED_SUFFIXES, why_skipped
from unperturb.data.pictures.writing import SOFTWARE, bears_our_mark, encode, encode_png, write_picture
from unperturb.errors import UnperturbError, summary

__all__ = [
    "MAX_PIXELS",
    "MAX_SIDE",
    "SOFTWARE",
    "Picture",
    "Shape",
    "TooLargeError",
    "as_written",
    "encode_png",
    "is_our_output",
    "read_format_and_shape",
    "read_picture",
    "read_shape",
    "to_srgb",
    "write_picture",
]


def read_shape(path: Path | bytes) -> Shape:
    """The shape, without decoding. Height and width may be those before any EXIF rotation."""
    return read_format_and_shape(path)[1]


def read_format_and_shape(path: Path | bytes) -> tuple[str | None, Shape]:
    """The format, such as "JPEG", goes by the content and not by the name."""
    with _opened(path) as header:
        return header.format, header.shape


def read_picture(path: Path | bytes) -> Picture:
    """Decode a file, or a file's bytes."""
    with _opened(path) as header:
        picture = header.decode()
    warn_if_dark(picture)
    return picture


def as_written(picture: Picture, format: str) -> Picture:
    """The picture with the pixels that a file in this format will hold, as JPEG and WebP change them."""
    if format == "PNG":
        return picture
    encode(picture, file := io.BytesIO(), format)
    return replace(picture, pixels=read_picture(file.getvalue()).pixels[..., : picture.pixels.shape[2]])


def is_our_output(path: Path) -> bool:
    try:
        with _opened(path) as header:
            return bears_our_mark(header.info)
    except UnperturbError:
        return False


@contextmanager
def _opened(path: Path | bytes) -> Iterator[Header]:
    """A failure of the system inside the block becomes an `UnperturbError` too."""
    try:
        if isinstance(path, Path) and path.exists() and not path.is_file():
            raise UnperturbError("it is not a regular file")
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that is rotated.
        with path.open("rb") if isinstance(path, Path) else io.BytesIO(path) as file:
            yield _header(file, path.suffix if isinstance(path, Path) else "")
    except (OSError, MemoryError) as error:
        raise UnperturbError(summary(error)) from error


def _header(file: BinaryIO, suffix: str) -> Header:
    start = file.read(64)
    if start.startswith(jpeg.MAGIC):
        return jpeg.open_jpeg(file)
    if start.startswith(png.MAGIC):
        return png.open_png(file)
    if suffix.lower() in UNSUPPORTED_SUFFIXES:  # most raw files would pass for a TIFF of their small preview
        raise UnperturbError(why_skipped(suffix))
    if start.startswith(tiff.MAGICS):
        return tiff.open_tiff(file)
    return heif.open_heif(file) if heif.is_heif(start) else pillow.open_other(file, start)
