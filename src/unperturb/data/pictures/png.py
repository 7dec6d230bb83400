"""What Pillow lacks for PNG: large metadata, and transparency at 16 bits."""

import io
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from unperturb.data.pictures import pillow
from unperturb.data.pictures.levels import from_pillow, profile_in
from unperturb.data.pictures.orientation import orientation_in, upright
from unperturb.data.pictures.picture import Header, Picture

MAGIC = b"\x89PNG\r\n\x1a\n"
# A depth and a colour type. Both have four bytes a pixel, so a file of one can be coded as the other.
DEEP_GREY_ALPHA, RGBA = b"\x10\x04", b"\x08\x06"

_DEEP_RGB = b"\x10\x02"
_KIND = slice(24, 26)
# A chunk of this length cannot unpack to the megabyte at which Pillow refuses the whole file.
_SAFE_LENGTH = 1000
_MOST_UNPACKED = 64 << 20


def open_png(file: BinaryIO) -> Header:
    file, metadata = _without_large_metadata(file)
    file.seek(0)
    kind = file.read(_KIND.stop)[_KIND]
    image = pillow.open_as(PngImageFile, file)
    pillow.refuse_animation(image)
    image.info.update(metadata)

    def decode() -> Picture:
        if kind == DEEP_GREY_ALPHA:
            file.seek(0)
            coded = pillow.load(pillow.open_as(PngImageFile, io.BytesIO(relabelled(file.read(), RGBA))))
            values, info = np.asarray(coded).view(">u2").astype(np.uint16), coded.info | image.info
            picture = Picture(values[..., :1].copy(), Image.fromarray(values[..., 1]))
            return upright(replace(picture, icc_profile=profile_in(info.get("icc_profile"))), orientation_in(info))
        picture = from_pillow(pillow.load(image))
        if kind == _DEEP_RGB and isinstance(key := image.info.get("transparency"), tuple):
            picture = replace(picture, alpha=_alpha_from_deep_key(file, picture, key))
        return upright(picture, orientation_in(image.info))

    header = pillow.header_of(image, decode)
    return header._replace(shape=header.shape._replace(channels=1)) if kind == DEEP_GREY_ALPHA else header


def relabelled(data: bytes, kind: bytes) -> bytes:
    """The same file, with another depth and colour type in its header."""
    header = data[12 : _KIND.start] + kind + data[_KIND.stop : 29]
    return data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]


def _alpha_from_deep_key(file: BinaryIO, picture: Picture, key: tuple[int, ...]) -> Image.Image:
    """Pillow keeps each value's high byte. Told that the bytes are in the other order, it gives the low one."""
    image = pillow.open_as(PngImageFile, file)
    image.tile = [tile._replace(args="RGB;16L") for tile in image.tile]
    values = picture.pixels.astype(np.uint16) << 8 | np.asarray(pillow.load(image))
    return Image.fromarray(np.uint8(255) * (values != key).any(2))


def _without_large_metadata(file: BinaryIO) -> tuple[BinaryIO, dict[str, bytes]]:
    """A file that Pillow accepts, and the colour profile and XMP if they were taken out of it."""
    large = list(_large_metadata(file))
    if not large:
        return file, {}
    file.seek(0)
    data, kept, position = file.read(), [], 0
    metadata: dict[str, bytes] = {}
    for kind, start, end in large:
        keyword, _, content = data[start + 8 : end - 4].partition(b"\0")
        if keyword == b"Raw profile type exif":
            continue
        if kind == b"iCCP" and "icc_profile" not in metadata:
            metadata["icc_profile"] = _unpacked(content[1:])
        elif kind == b"iTXt" and keyword == b"XML:com.adobe.xmp" and "xmp" not in metadata:
            text = content[2:].split(b"\0", 2)[-1]
            metadata["xmp"] = _unpacked(text) if content.startswith(b"\1") else text
        kept.append(data[position:start])
        position = end
    return io.BytesIO(b"".join([*kept, data[position:]])), {key: value for key, value in metadata.items() if value}


def _large_metadata(file: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
    """The kind, start and end of each chunk of text or profile that is over the safe length."""
    start = file.seek(len(MAGIC))
    while len(head := file.read(8)) == 8 and head[4:].isalpha() and head[4:] != b"IEND":
        length = int.from_bytes(head[:4])
        if length > _SAFE_LENGTH and head[4:] in (b"tEXt", b"zTXt", b"iTXt", b"iCCP"):
            yield head[4:], start, start + 12 + length
        start = file.seek(start + 12 + length)


def _unpacked(data: bytes) -> bytes:
    """Empty if it is damaged or absurdly large, as the picture is whole without it."""
    stream = zlib.decompressobj()
    try:
        content = stream.decompress(data, _MOST_UNPACKED)
    except zlib.error:
        return b""
    return content if stream.eof else b""
