"""Opening and decoding with Pillow, under our own limit and without touching its settings."""

import struct
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from PIL import Image
from PIL.ImageFile import ImageFile

from unperturb.data.pictures.levels import channels_of, from_pillow
from unperturb.data.pictures.orientation import orientation_in, upright
from unperturb.data.pictures.picture import Header, Picture, Shape, TooLargeError, check_size
from unperturb.data.pictures.suffixes import PILLOW_FORMATS
from unperturb.errors import UnperturbError, foreign_code


class UnknownFormatError(UnperturbError):
    def __init__(self, message: str = "it is damaged, or is not a picture in a format that can be read") -> None:
        super().__init__(message)


def open_as(reader: Callable[[BinaryIO, str], ImageFile], file: BinaryIO) -> ImageFile:
    """Calls a format's reader directly, as `Image.open` would apply Pillow's global limit on pixels."""
    file.seek(0)
    with foreign_code():
        try:
            image = reader(file, "")
        except (SyntaxError, IndexError, TypeError, struct.error):  # how a reader declines a file
            raise UnknownFormatError from None
        except Image.DecompressionBombError:  # the readers of WebP and GIF apply that limit themselves
            raise TooLargeError("it is over Pillow's limit on pixels for its format; save it as PNG") from None
    check_size(image.height, image.width)
    return image


def open_other(file: BinaryIO, start: bytes) -> Header:
    """The formats that need no special care."""
    for name in PILLOW_FORMATS:
        if name in ("JPEG", "PNG", "TIFF"):
            continue
        reader, accepts = Image.OPEN.get(name, (None, None))
        # An answer in words says that Pillow was built without the format.
        if reader is None or (accepts and (not (answer := accepts(start)) or isinstance(answer, str))):
            continue
        try:
            image = open_as(reader, file)
        except UnknownFormatError:
            continue
        refuse_animation(image)
        return header_of(image, partial(_decode_webp, image, file) if name == "WEBP" else partial(decode, image))
    raise UnknownFormatError


def header_of(image: ImageFile, decode: Callable[[], Picture]) -> Header:
    return Header(image.format, Shape(channels_of(image), image.height, image.width), decode, image.info)


def load(image: ImageFile) -> ImageFile:
    with foreign_code():
        image.load()
    return image


def decode(image: ImageFile) -> Picture:
    return upright(from_pillow(load(image)), orientation_in(image.info))


def refuse_animation(image: ImageFile) -> None:
    with foreign_code():
        is_animated = getattr(image, "is_animated", False)
    if is_animated:
        raise several_pictures()


def several_pictures() -> UnperturbError:
    return UnperturbError("it has several frames or pages; save each as a picture of its own")


def _decode_webp(image: ImageFile, file: BinaryIO) -> Picture:
    """Notes whether it is lossless, which Pillow does not say."""
    picture = decode(image)
    file.seek(12)
    while len(chunk := file.read(8)) == 8 and not chunk.startswith((b"VP8 ", b"VP8L")):
        length = int.from_bytes(chunk[4:], "little")
        file.seek(length + length % 2, 1)
    return replace(picture, quality={"WEBP": {"lossless": chunk.startswith(b"VP8L")}})
