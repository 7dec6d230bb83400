"""A world in which a gate and a guard are understood exactly. The functions serve as `gate_toys:name` factories.

An image's class is whether it is bright. The model reads that, and far more strongly a fine pattern that honest
images lack, so a small attack turns it. The denoiser keeps only the brightness.
"""

import torch
from torch import nn
from toys import DIRECTION, SHAPE, score

PATTERN = DIRECTION - DIRECTION.mean((1, 2), keepdim=True)


def honest(count, seed=0, noise=1 / 255):
    """8-bit images of alternating classes, 0.1 to 0.3 from mid-grey, and their labels."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 2
    levels = 0.5 + (2 * labels - 1) * (0.1 + 0.2 * torch.rand(count, generator=generator))
    images = levels[:, None, None, None] + noise * torch.randn(count, *SHAPE, generator=generator)
    return (255 * images).round() / 255, labels


def attacked(images, labels, levels=8):
    return images - (2 * labels - 1)[:, None, None, None] * levels / 255 * PATTERN.sign()


def brightness(images):
    return images.mean((1, 2, 3)) - 0.5


def level(images):
    """The log-odds of class 1."""
    return 20 * brightness(images) + 30 * score(images - images.mean((2, 3), keepdim=True) + 0.5)


class Fragile(nn.Module):
    labels = ("=dark", "<b>bright")

    def __init__(self):
        super().__init__()
        self.seen = 0

    def forward(self, images):
        self.seen += len(images)
        return torch.stack([-level(images), level(images)], 1) / 2


class Guard(nn.Module):
    """Its lead is ten times the distance from mid-grey, which an ℓ∞ attack lowers by ten times its budget."""

    def forward(self, images):
        return torch.stack([-brightness(images), brightness(images)], 1) * 5


class Flattening(nn.Module):
    def forward(self, x, sigma):
        return x.mean((2, 3), keepdim=True).expand_as(x)


class WithRemover(Flattening):
    def remover(self, x):
        return x - x.mean((2, 3), keepdim=True)


def fragile():
    return Fragile()


def guard():
    return Guard()


def denoiser():
    return WithRemover()
