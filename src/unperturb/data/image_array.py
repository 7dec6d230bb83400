"""Images that are the rows of one array."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unperturb._util.errors import UnperturbError, explained
from unperturb._util.notices import warn
from unperturb.data.pictures.codec import MAX_PIXELS, MAX_SIDE
from unperturb.data.source import Source, from_integers, row_numbers
from unperturb.data.stored_array import StoredArray

Array = StoredArray | NDArray[Any]

# Rounding in an attack's arithmetic leaves values this far outside [0, 1]. It is a quarter of a grey level.
_ROUNDING = 1e-3


class ImageArray(Source):
    """`name` says where the array is, for messages."""

    def __init__(self, name: str, images: Array, labels: Sequence[int | str] | None) -> None:
        self._name, self._images, self.labels = name, images, labels
        self._channels_last = _has_channels_last(images.shape)
        if images.dtype.kind not in "iuf":
            raise UnperturbError(f"its images are of type {images.dtype}: save uint8, or floats in [0, 1]")
        if labels is not None and len(labels) != images.shape[0]:
            raise UnperturbError(f"it has {images.shape[0]:,} images but {len(labels):,} labels")
        self.ids = row_numbers(images.shape[0])

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        images = self._images
        rows = images.rows(indices) if isinstance(images, StoredArray) else (images[index] for index in indices)
        for index in indices:
            with explained(f"read image {index} of {self._name}"):
                pixels = next(rows)
                image = _in_unit_range(np.atleast_3d(pixels).transpose(2, 0, 1) if self._channels_last else pixels)
            yield image


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    if len(shape) == 3 and shape[2] != 3:
        sides, last = shape[1:], True
    elif len(shape) == 4 and shape[1] in (1, 3):
        sides, last = shape[2:], False
        if shape[3] in (1, 3):
            warn(f"images of shape {shape} are taken to have their channels first")
    elif len(shape) == 4 and shape[3] in (1, 3):
        sides, last = shape[1:3], True
    else:
        raise UnperturbError(
            f"its images have the shape {shape}: save (N, C, H, W) or (N, H, W, C) with 1 or 3 channels, "
            "or (N, H, W)"
        )
    if min(sides) < 1 or max(sides) > MAX_SIDE or sides[0] * sides[1] > MAX_PIXELS:
        raise UnperturbError(f"its images claim to be {sides[0]:,} by {sides[1]:,} pixels")
    return last


def _in_unit_range(pixels: NDArray[Any]) -> Tensor:
    low, high = float(pixels.min()), float(pixels.max())
    if pixels.dtype.kind in "iu":
        if low < 0 or high > 255:
            raise UnperturbError(f"its values span [{low:g}, {high:g}]: save uint8, or floats in [0, 1]")
        return from_integers(pixels.astype(np.uint8))
    if not np.isfinite(pixels).all():
        raise UnperturbError("some of its values are NaN or infinite")
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        raise UnperturbError(f"its values span [{low:g}, {high:g}], not [0, 1]: {_remedy(low, high)}")
    return torch.from_numpy(pixels.astype(np.float32, order="C")).clamp_(0, 1)


def _remedy(low: float, high: float) -> str:
    if low >= -_ROUNDING and high > 2:
        return "if white is 255, save x / 255"
    if low >= -1 - _ROUNDING and high <= 1 + _ROUNDING:
        return "if black is -1, save (x + 1) / 2; if it is 0, clip the images"
    return "undo any normalisation (x * std + mean) and clip the images before saving them"
