"""What happens to honest images on their way to a model. A remover must leave all of it alone."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import gaussian_blur

from unperturb.attacks.threat import whole_levels
from unperturb.defences.jpeg import Jpeg

# In grey levels: the least, the commonest and the most. Around the commonest, noise is most like an attack.
_NOISE = (0.5, 2, 6)
_SMALLEST_ZOOM = 0.55


def varied(image: Tensor, chance: float, random: np.random.Generator) -> Tensor:
    """With this chance, one (channels, height, width) image gets sensor noise, sharpening or compression."""
    if random.random() >= chance:
        return image
    change = (*[_noisy] * 4, _sharpened, _compressed)[random.integers(6)]
    return whole_levels(change(image, random))


def _noisy(image: Tensor, random: np.random.Generator) -> Tensor:
    """A camera's noise may be in brightness alone, and its demosaicing blurs it."""
    planes = len(image) if random.random() < 0.85 else 1
    noise = torch.from_numpy(random.standard_normal((planes, *image.shape[1:]), dtype=np.float32))
    if random.random() < 0.25:
        noise = 1.5 * gaussian_blur(noise, [3, 3], [random.uniform(0.4, 0.7)])
    return image + random.triangular(*_NOISE) / 255 * noise


def _sharpened(image: Tensor, random: np.random.Generator) -> Tensor:
    return image + random.uniform(0.3, 1.5) * (image - gaussian_blur(image, [5, 5], [random.uniform(0.6, 1.5)]))


def _compressed(image: Tensor, random: np.random.Generator) -> Tensor:
    return Jpeg(int(random.integers(30, 96))).transform(image[None])[0]


def zoomed(images: Tensor, side: int, random: np.random.Generator) -> Tensor:
    """A random square of the images, at their own scale or shrunk to `side`, as photos are before a model."""
    full = images.shape[2]
    if full == side:
        return images
    window = (
        side if random.random() < 0.25 else int(random.integers(side, min(full, int(side / _SMALLEST_ZOOM)) + 1))
    )
    top, left = random.integers(full - window + 1, size=2)
    images = images[:, :, top : top + window, left : left + window]
    mode = "bicubic" if random.random() < 0.7 else "bilinear"
    return functional.interpolate(images, side, mode=mode, antialias=True).clamp(0, 1)
