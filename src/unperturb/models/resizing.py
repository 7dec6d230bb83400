"""Resizing, cropping and padding as Pillow and torchvision do them, with gradients."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from unperturb._util.tensors import antialiased, sent_to

# Pillow's filters that torch lacks: how far each reaches, and its weight at a signed distance.
_KERNELS: dict[str, tuple[float, Callable[[Tensor], Tensor]]] = {
    "lanczos": (3, lambda x: x.sinc() * (x / 3).sinc()),
    "hamming": (1, lambda x: x.sinc() * (0.54 + 0.46 * (math.pi * x).cos())),
    "box": (0.5, lambda x: ((x > -0.5) & (x <= 0.5)).to(x)),
}
INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "nearest-exact", *_KERNELS)


def resized(images: Tensor, size: Sequence[int], interpolation: str) -> Tensor:
    if interpolation == "nearest-exact":  # torch's, which differs from Pillow's where two pixels are equally near
        return functional.interpolate(images, tuple(size), mode=interpolation)
    if interpolation == "nearest":
        rows, columns = (sent_to(images, each, torch.long) for each in map(_nearest, images.shape[2:], size))
        return images.index_select(2, rows).index_select(3, columns)
    if interpolation not in _KERNELS:
        return antialiased(images, size, interpolation).clamp(0, 1)
    rows, columns = (
        sent_to(images, _weights(given, wanted, *_KERNELS[interpolation]))
        for given, wanted in zip(images.shape[2:], size, strict=True)
    )
    return (rows @ images @ columns.T).clamp(0, 1)


def _nearest(given: int, wanted: int) -> Tensor:
    places = Image.fromarray(np.arange(given, dtype=np.int32)[None]).resize((wanted, 1), Image.Resampling.NEAREST)
    return torch.tensor(np.asarray(places)[0])


def _weights(given: int, wanted: int, reach: float, kernel: Callable[[Tensor], Tensor]) -> Tensor:
    """What each new pixel takes from each old one. Shrinking widens the kernel."""
    old, new = (torch.arange(length, dtype=torch.float64, device="cpu") for length in (given, wanted))
    centres, width = (new[:, None] + 0.5) * (given / wanted), max(1, given / wanted)
    # In Pillow's order of operations, which decides the box that a pixel on the border falls in.
    first, end = ((centres + side * reach * width + 0.5).floor() for side in (-1, 1))
    weights = kernel((old - centres + 0.5) * (1 / width)) * ((old >= first) & (old < end))
    return weights / weights.sum(1, keepdim=True)


def centre_crop(images: Tensor, size: Sequence[int], *, rounds_down: bool = False) -> Tensor:
    """A side that is shorter already stays as it is."""
    margins = (max(0, have - want) / 2 for have, want in zip(images.shape[2:], size, strict=True))
    top, left = (int(margin) if rounds_down else round(margin) for margin in margins)
    return images[:, :, top : top + size[0], left : left + size[1]]


def centre_pad(images: Tensor, size: Sequence[int], fill: Sequence[float]) -> Tensor:
    rows, columns = (want - have for have, want in zip(images.shape[2:], size, strict=True))
    colour = sent_to(images, fill)[:, None, None]
    margins = (columns // 2, (columns + 1) // 2, rows // 2, (rows + 1) // 2)
    return functional.pad(images, margins) + colour * functional.pad(
        images.new_zeros(images.shape[2:]), margins, value=1
    )
