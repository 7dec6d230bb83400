"""Which way up a picture is stored."""

import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag

from unperturb.data.pictures.picture import Picture


def orientation_in(info: Mapping[Any, Any]) -> int:
    """EXIF's number for it, from the metadata that Pillow found. Faulty metadata counts as upright."""
    exif = info.get("exif")
    if exif is None and isinstance(text := info.get("Raw profile type exif"), str):  # ImageMagick's PNGs
        with suppress(ValueError):
            exif = bytes.fromhex("".join(text.split("\n")[3:]))
    if isinstance(exif, bytes) and (found := _in_exif(exif)) is not None:
        return found
    xmp = info.get("xmp")
    match = re.search(rb'tiff:Orientation(?:="|>)([0-9])', xmp) if isinstance(xmp, bytes) else None
    return int(match[1]) if match else 1


def _in_exif(exif: bytes) -> int | None:
    """Cameras write faulty EXIF, on which Pillow's parser issues warnings that only a global filter can stop."""
    exif = exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (count,) = struct.unpack_from(f"{order}H", exif, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", exif, entry)
            if tag == Tag.Orientation:
                return struct.unpack_from(order + ("I" if kind in (4, 9) else "H"), exif, entry + 8)[0]
    return None


def upright(picture: Picture, orientation: int) -> Picture:
    if orientation not in range(2, 9):
        return picture

    def turned(values: NDArray[Any]) -> NDArray[Any]:
        values = values.swapaxes(0, 1) if orientation >= 5 else values
        down, across = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
        return values[::down, ::across].copy()

    alpha = None if picture.alpha is None else Image.fromarray(turned(np.asarray(picture.alpha)))
    return replace(picture, pixels=turned(picture.pixels), alpha=alpha)
