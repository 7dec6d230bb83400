"""What a transformers image processor does, found by trying it: each family reads its settings in its own way."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unperturb._util.errors import UnperturbError, foreign_code
from unperturb._util.notices import warn
from unperturb.models.architectures.classifier import Preprocessing

_SIDE = 512
# The grey levels that a ramp gains from top to bottom and from left to right. With primes, rounding evens out.
_RISE = (101, 149)
_ROUGHEST = 2.0  # grey levels. Rounding leaves a resized ramp much nearer to a plane than this


def measured_preprocessing(processor: Any) -> Preprocessing:
    plain = [Image.new("RGB", (_SIDE, _SIDE), colour) for colour in ("black", "white", "red")]
    values = _processed(processor, [*plain, _ramp(_SIDE)])
    height, width = values.shape[2:]
    black, white, red = values[:3, :, height // 2, width // 2]
    square, wide = (
        _resized_to(255 * (picture[0] - black[0]) / (white[0] - black[0]))
        for picture in (values[3], _processed(processor, [_ramp(2 * _SIDE)])[0])
    )
    resize: int | tuple[int, int]
    if square is None or wide is None:
        warn("its image processor pads or otherwise changes a picture, and here the picture is only resized")
        resize = (height, width)
    else:
        resize = square if square == wide else square[0]  # it stretches, or else keeps the shape
    bgr = bool(red[0] < (black[0] + white[0]) / 2)
    if bgr:
        black, white = black.flip(0), white.flip(0)
    is_bilinear = getattr(processor, "resample", None) == Image.Resampling.BILINEAR
    return Preprocessing(
        size=(height, width),
        resize=resize,
        interpolation="bilinear" if is_bilinear else "bicubic",
        mean=(-black / (white - black)).tolist(),
        std=(1 / (white - black)).tolist(),
        bgr=bgr,
    )


def _processed(processor: Any, pictures: list[Image.Image]) -> Tensor:
    with foreign_code():
        values = processor(pictures, return_tensors="pt")["pixel_values"]
    if values.ndim != 4:
        raise UnperturbError("its image processor does not give one picture for each image")
    return values.double()


def _ramp(width: int) -> Image.Image:
    levels = np.add.outer(np.arange(_SIDE) * _RISE[0] / _SIDE, np.arange(width) * _RISE[1] / width)
    return Image.fromarray((2 + levels).round().astype(np.uint8)).convert("RGB")


def _resized_to(levels: Tensor) -> tuple[int, int] | None:
    """The whole ramp's height and width, from its slopes in this crop of it. None if it is no longer a ramp."""
    inner = levels[1:-1, 1:-1] - levels[1:-1, 1:-1].mean()  # a filter bends the edge
    rows, columns = (torch.arange(length) - (length - 1) / 2 for length in inner.shape)
    down = (inner.mean(1) * rows).sum() / rows.square().sum()
    across = (inner.mean(0) * columns).sum() / columns.square().sum()
    roughness = (inner - down * rows[:, None] - across * columns).std()
    if not (roughness < _ROUGHEST and down > 0 and across > 0):
        return None
    return round(_RISE[0] / float(down)), round(_RISE[1] / float(across))
