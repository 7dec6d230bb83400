"""Writing a picture as PNG, JPEG or WebP, with a mark that tells the file from the user's own."""

import io
import struct
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base as Tag

from unperturb._util.files import atomic_write
from unperturb.data.decoding import SOFTWARE, Picture, open_picture, read_picture
from unperturb.errors import UnperturbError, summary, warn

# The first suffix of each is the usual one.
OUTPUT_SUFFIXES = {"PNG": (".png",), "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"), "WEBP": (".webp",)}
# EXIF with the one tag Software. It is spelt out, so that its bytes are the same with every version of Pillow.
_EXIF = struct.pack(">4sIHHHIII10s", b"MM\0*", 8, 1, Tag.Software, 2, 10, 26, 0, SOFTWARE.encode())


def is_our_output(path: Path) -> bool:
    with suppress(UnperturbError), open_picture(path) as header:
        return header.info.get("Software") == SOFTWARE or header.info.get("exif") in (_EXIF, b"Exif\0\0" + _EXIF)
    return False


def format_of(path: Path) -> str:
    return next((name for name, suffixes in OUTPUT_SUFFIXES.items() if path.suffix.lower() in suffixes), "PNG")


def check_fits(picture: Picture, format: str) -> None:
    """Refuses what the format would lose. It is cheap, so it can come before the long work."""
    if format == "PNG":
        return
    name, longest = ("JPEG", 65_500) if format == "JPEG" else ("WebP", 16_383)
    if picture.pixels.dtype != np.uint8:
        raise UnperturbError(f"{name} cannot hold its 16 bits; use --format png")
    if format == "JPEG" and picture.alpha is not None and picture.alpha.min() < 255:
        raise UnperturbError("JPEG cannot hold its transparency; use --format png or --format webp")
    if max(picture.pixels.shape[:2]) > longest:
        raise UnperturbError(f"{name} cannot hold over {longest:,} pixels on a side; use --format png")


def write_picture(picture: Picture, path: Path) -> None:
    """In the format that the suffix names, and otherwise as PNG."""
    check_fits(picture, format_of(path))
    try:
        with atomic_write(path) as file:
            _encode(picture, file, format_of(path))
    except OSError as error:
        raise UnperturbError(f"cannot write {path}: {summary(error)}") from error


def as_written(picture: Picture, format: str) -> Picture:
    """The picture with the pixels that a file in this format will hold, as JPEG and WebP change them."""
    if format == "PNG":
        return picture
    _encode(picture, file := io.BytesIO(), format)
    return replace(picture, pixels=read_picture(file.getvalue()).pixels[..., : picture.pixels.shape[2]])


def _encode(picture: Picture, file: BinaryIO, format: str) -> None:
    if format == "PNG":
        return encode_png(picture, file)
    options = {"quality": 90, "icc_profile": _copied_profile(picture), **picture.quality.get(format, {})}
    if format == "WEBP":
        options["exact"] = True  # keeps the colours under transparent pixels
        if picture.pixels.shape[2] == 1:  # WebP has only RGB, which a grey profile does not describe
            options["icc_profile"] = None
    image = _to_pillow(replace(picture, alpha=None) if format == "JPEG" else picture)
    image.save(file, format, exif=b"Exif\0\0" + _EXIF, **options)


def encode_png(picture: Picture, file: BinaryIO, compress_level: int = 6) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", SOFTWARE)
    options: dict[str, Any] = {"pnginfo": text, "icc_profile": _copied_profile(picture)}
    # On purified photos, run-length coding is four times as fast, and no larger.
    options |= {"compress_level": compress_level, "compress_type": zlib.Z_RLE}
    if picture.alpha is None or picture.pixels.dtype == np.uint8:
        return _to_pillow(picture).save(file, "PNG", **options)
    # Pillow cannot write 16-bit grey with alpha. 8-bit RGBA has four bytes a pixel too, so only the header differs.
    alpha = picture.alpha.astype(np.uint16) * (65535 // np.iinfo(picture.alpha.dtype).max)
    pairs = np.dstack([picture.pixels, alpha]).astype(">u2", order="C")
    Image.fromarray(pairs.view(np.uint8)).save(coded := io.BytesIO(), "PNG", **options)
    data = coded.getvalue()
    header = data[12:24] + b"\x10\x04" + data[26:29]
    file.write(data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:])


def _to_pillow(picture: Picture) -> Image.Image:
    image = Image.fromarray(picture.pixels[..., 0] if picture.pixels.shape[2] == 1 else picture.pixels)
    if picture.alpha is not None:
        image.putalpha(Image.fromarray(picture.alpha))
    return image


def _copied_profile(picture: Picture) -> bytes | None:
    if len(picture.icc_profile or b"") <= 1 << 20:  # Pillow refuses to open a PNG with a larger one
        return picture.icc_profile
    warn("a colour profile of over 1 MB is not copied, so that picture's colours may look different")
    return None
