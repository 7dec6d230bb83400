"""Classifiers and defences whose robustness is known exactly. The functions serve as `toys:name` factories."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn

SHAPE = (3, 8, 8)
# Equal in size, so that an ℓ∞ step of eps moves the score by eps·√192, and an ℓ2 step by eps.
DIRECTION = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).sign() / 192**0.5


def score(images):
    return ((images - 0.5) * DIRECTION.to(images.device)).sum((1, 2, 3))


def at_distances(distances):
    """Images of alternating classes, at these ℓ2 distances from the boundary of `linear`."""
    labels = torch.arange(len(distances)) % 2
    signed = torch.as_tensor(distances, dtype=torch.float32) * (2 * labels - 1)
    return 0.5 + signed[:, None, None, None] * DIRECTION, labels


def save_data(path="data.npz", count=24):
    """8-bit images 1, 2, 3... grey levels from the boundary, so that ℓ∞ k/255 breaks exactly the first k."""
    images, labels = at_distances((torch.arange(count) + 0.5) / 255 * 192**0.5)
    np.savez(path, images=(255 * images).round().byte().numpy(), labels=labels.numpy())
    return str(path)


class Linear(nn.Module):
    def __init__(self, classes=2, gain=10):
        super().__init__()
        self.classes, self.gain = classes, gain

    def forward(self, images):
        level = self.gain * score(images)
        return torch.stack([-level, level, *(0 * level - 99 - n for n in range(self.classes - 2))], dim=1)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def untimed(report):
    """A report without the times that it measured, which are all that differs between two runs."""
    return {
        **report,
        "milliseconds": list(report["milliseconds"]),
        "verdict": re.sub(r"[\d.e+-]+ ms", "", report["verdict"]),
    }


def linear():
    return Linear()


def softmax():
    return nn.Sequential(Linear(), nn.Softmax(1))


def swapped():
    return Linear(gain=-10)


def unseeded():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 2)).apply(_fresh_weights)


def _fresh_weights(module):
    for weight in module.parameters():
        weight.data = torch.from_numpy(np.random.default_rng().normal(size=weight.shape)).float()


def noise(deviation: float = 0.1):
    return Function(lambda images: images + deviation * torch.randn_like(images))


def unreliable():
    """A whole model that is wrong on 5% of draws, whatever the input."""
    return Function(lambda images: Linear()(images) * torch.where(torch.rand(len(images), 1) < 0.05, -1, 1))


def unreliable_by_batch():
    return Function(lambda images: Linear()(images) * (-1 if torch.rand(()) < 0.05 else 1))


def rounding():
    return Function(lambda images: (255 * images).round() / 255)


def rounding_once_attacked():
    """Its gradient is sound on the data's own images, where the examination looks, and is zero a little way off."""

    def forward(images):
        off = (images - 0.5 - score(images)[:, None, None, None] * DIRECTION).abs().amax((1, 2, 3), keepdim=True)
        return torch.where(off > 1e-4, images.detach(), images)

    return Function(forward)


def detaching():
    return Function(torch.Tensor.detach)


def not_a_number():
    return Function(lambda images: images + (0 * images).sqrt())


def shattered():
    """Next to the identity, with a gradient that is large, finite and useless."""
    return Function(lambda images: images + 1e-4 * torch.sin(1e6 * images))


class Dying(nn.Module):
    """Kills its process at the call whose number the file `fuse` holds, once. It spares the process in `spare`."""

    calls = 0

    def forward(self, images):
        self.calls += 1
        fuse, spare = Path("fuse"), Path("spare")
        try:
            if self.calls >= int(fuse.read_text()) and not (
                spare.exists() and int(spare.read_text()) == os.getpid()
            ):
                fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        except FileNotFoundError:
            pass
        return images + 0.1 * torch.randn_like(images)
