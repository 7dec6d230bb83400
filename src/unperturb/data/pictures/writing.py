"""Writing a picture as PNG, JPEG or WebP, with a mark that tells it from the user's own files."""

import io
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base as Tag

from unperturb._util.files import atomic_write
from unperturb.data.pictures import png
from unperturb.data.pictures.picture import Picture
from unperturb.errors import UnperturbError, summary, warn

SOFTWARE = "unperturb"
# The first suffix of each is the usual one.
OUTPUT_SUFFIXES = {"PNG": (".png",), "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"), "WEBP": (".webp",)}

_NAMES = {"JPEG": "JPEG", "WEBP": "WebP"}
_LONGEST_SIDE = {"JPEG": 65_500, "WEBP": 16_383}
_QUALITY = 90
_LARGEST_PROFILE = 1 << 20  # Pillow refuses to open a PNG with a larger one
# EXIF with the one tag Software. It is spelt out, so that its bytes are the same with every version of Pillow.
_EXIF = struct.pack(">4sIHHHIII10s", b"MM\0*", 8, 1, Tag.Software, 2, 10, 26, 0, SOFTWARE.encode())


def format_of(path: Path) -> str:
    return next((name for name, suffixes in OUTPUT_SUFFIXES.items() if path.suffix.lower() in suffixes), "PNG")


def bears_our_mark(info: Mapping[Any, Any]) -> bool:
    return info.get("Software") == SOFTWARE or info.get("exif") in (_EXIF, b"Exif\0\0" + _EXIF)


def check_fits(picture: Picture, format: str) -> None:
    """Refuses what the format would lose. It is cheap, so it can come before the long work."""
    if format == "PNG":
        return
    if picture.pixels.dtype != np.uint8:
        raise UnperturbError(f"{_NAMES[format]} cannot hold its 16 bits; use --format png")
    if format == "JPEG" and picture.alpha is not None and np.asarray(picture.alpha).min() < 255:
        raise UnperturbError("JPEG cannot hold its transparency; use --format png or --format webp")
    if max(picture.pixels.shape[:2]) > (longest := _LONGEST_SIDE[format]):
        raise UnperturbError(f"{_NAMES[format]} cannot hold over {longest:,} pixels on a side; use --format png")


def write_picture(picture: Picture, path: Path) -> None:
    """In the format that the suffix names, and otherwise as PNG."""
    check_fits(picture, format_of(path))
    try:
        with atomic_write(path) as file:
            encode(picture, file, format_of(path))
    except OSError as error:
        raise UnperturbError(f"cannot write {path}: {summary(error)}") from error


def encode(picture: Picture, file: BinaryIO, format: str) -> None:
    if format == "PNG":
        encode_png(picture, file)
        return
    image, profile = _image(picture), _profile(picture)
    options = {"quality": _QUALITY, **picture.quality.get(format, {})}
    if format == "WEBP":
        options["exact"] = True  # keeps the colours under transparent pixels
        if image.mode == "L":  # WebP has only RGB, which a grey profile does not describe
            profile = None
        if picture.alpha is not None:
            image.putalpha(picture.alpha)
    image.save(file, format, exif=b"Exif\0\0" + _EXIF, icc_profile=profile, **options)


def encode_png(picture: Picture, file: BinaryIO, compress_level: int = 6) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", SOFTWARE)
    options: dict[str, Any] = {"pnginfo": text, "icc_profile": _profile(picture), "compress_level": compress_level}
    options["compress_type"] = zlib.Z_RLE  # on purified photos it is four times as fast, and no larger
    if picture.alpha is not None and picture.pixels.dtype == np.uint16:
        opacity = np.asarray(picture.alpha)
        opacity = opacity.astype(np.uint16) * (65535 // np.iinfo(opacity.dtype).max)
        pairs = np.dstack([picture.pixels, opacity]).astype(">u2", order="C")
        Image.fromarray(pairs.view(np.uint8)).save(coded := io.BytesIO(), "PNG", **options)
        file.write(png.relabelled(coded.getvalue(), png.DEEP_GREY_ALPHA))
        return
    image = _image(picture)
    if picture.alpha is not None:
        image.putalpha(picture.alpha)
    image.save(file, "PNG", **options)


def _image(picture: Picture) -> Image.Image:
    return Image.fromarray(picture.pixels[..., 0] if picture.pixels.shape[2] == 1 else picture.pixels)


def _profile(picture: Picture) -> bytes | None:
    if len(picture.icc_profile or b"") <= _LARGEST_PROFILE:
        return picture.icc_profile
    warn("a colour profile of over 1 MB is not copied, so that picture's colours may look different")
    return None
