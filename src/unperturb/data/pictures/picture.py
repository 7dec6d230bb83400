"""A picture in memory, the limits on its size, and shrinking it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unperturb.errors import UnperturbError

MAX_PIXELS = 200_000_000
MAX_SIDE = 100_000


class TooLargeError(UnperturbError):
    """A picture is past the limits, and may be whole."""


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    def shrunk(self, size: int | None) -> "Shape":
        """The same proportions, with a shorter side of at most `size`."""
        shorter = min(self.height, self.width)
        if size is None or shorter <= size:
            return self
        return Shape(self.channels, round(self.height * size / shorter), round(self.width * size / shorter))


@dataclass(frozen=True)
class Picture:
    """`pixels` is (height, width, 1 or 3), of 8 bits or, if grey, of 16. The rest is carried to the output.

    Attributes:
        alpha: Of 8 bits or, beside 16-bit grey, of 8 or 16.
        quality: For the format that the picture came in, Pillow's options that compress it as it was.
    """

    pixels: NDArray[np.unsignedinteger]
    alpha: Image.Image | None = None
    icc_profile: bytes | None = None
    quality: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


class Header(NamedTuple):
    """An open file that is not yet decoded. `shape` may be that before any rotation."""

    format: str | None
    shape: Shape
    decode: Callable[[], Picture]
    info: Mapping[Any, Any] = {}


def check_size(height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        raise TooLargeError(f"it is over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side")
    if min(height, width) < 1:
        raise UnperturbError("it is damaged: it has no pixels")


def check_shrunk_size(size: int | None) -> None:
    if size is not None and size < 1:
        raise UnperturbError(f"--size must be at least 1, not {size}")


def shrink(picture: Picture, size: int | None) -> Picture:
    """Antialiased, to a shorter side of at most `size`. A picture that is small enough is returned as it is."""
    height, width, channels = picture.pixels.shape
    shape = Shape(channels, height, width).shrunk(size)
    if shape == (channels, height, width):
        return picture

    def resized(plane: NDArray[Any]) -> NDArray[Any]:
        image = Image.fromarray(plane.astype(np.float32, copy=False))
        return np.array(image.resize((shape.width, shape.height), Image.Resampling.BICUBIC))

    def rounded(values: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
        return np.rint(values).clip(0, np.iinfo(like.dtype).max).astype(like.dtype)

    planes = [resized(picture.pixels[..., channel]) for channel in range(channels)]
    alpha = None
    if picture.alpha is not None:
        opacity = np.asarray(picture.alpha)
        cover = resized(opacity)
        # Weighting by opacity keeps hidden colours from bleeding into the visible edge.
        for channel, plane in enumerate(planes):
            weighted = resized(np.multiply(picture.pixels[..., channel], opacity, dtype=np.float32))
            np.divide(weighted, cover, out=plane, where=cover > 0.5)
        alpha = Image.fromarray(rounded(cover, opacity))
    return replace(picture, pixels=rounded(np.dstack(planes), picture.pixels), alpha=alpha)
