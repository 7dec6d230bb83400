"""Small models for the tests. The functions also serve as `small_models:name` factories."""

from pathlib import Path

import pytest
import torch
from diffusers import UNet2DModel
from torch import nn

from unperturb import Key
from unperturb.defences.registry import METHODS
from unperturb.parts import GaussianDenoiser, Round, Step

RECIPES = [name for name, entry in METHODS.items() if entry.denoises]
SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs CIFAR-10 and its ResNets in ../shared/data")


def tiny_unet(**changes):
    torch.manual_seed(0)
    config = {
        "sample_size": 8,
        "block_out_channels": (8, 16),
        "norm_num_groups": 4,
        "layers_per_block": 1,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    return UNet2DModel(**config | changes).eval().requires_grad_(False)


def gaussian():
    return GaussianDenoiser()


class Nonlinear(nn.Module):
    """A denoiser that mixes neighbours and is not linear, so that gradients depend on the noise."""

    def __init__(self):
        super().__init__()
        self.sigmas = []

    def forward(self, x, sigma):
        self.sigmas.append(sigma)
        blurred = (x + x.roll(1, 2) + x.roll(1, 3)) / 3
        return x + sigma * torch.tanh(blurred - x - x.square() / 4)


class Brightness(nn.Module):
    labels = ("dark, dim", "[bold]light")

    def forward(self, images):
        level = 40 * (images.mean((1, 2, 3)) - 0.5)
        return torch.stack([-level, level], dim=1)


def brightness():
    return Brightness()


def broken():
    return nn.Linear(5, 2)


def two_rounds(sigma: float = 0.2):
    return [Round([sigma, sigma / 2, 0]), Round([sigma / 2, 0])]


def make_step(x, denoiser, sigma, sigma_next, image=None):
    return Step(
        x=x,
        estimate=denoiser(x, sigma),
        sigma=sigma,
        sigma_next=sigma_next,
        image=(x + 1) / 2 if image is None else image,
        denoiser=denoiser,
        key=Key(1),
    )


def smooth_images(*shape, dtype=torch.float32):
    """Images in [0.25, 0.75] whose spectrum falls with frequency, as a photo's does."""
    x = torch.randn(*shape, dtype=dtype).cumsum(2).cumsum(3)
    return 0.5 + 0.25 * x / x.abs().amax((1, 2, 3), keepdim=True)


def smooth_logits(images):
    """Stands in for CGDM's classifier, with second derivatives that do not vanish."""
    pooled = nn.functional.adaptive_avg_pool2d(images.mean(1, keepdim=True), 2).flatten(1)
    return torch.sin(9 * pooled + torch.arange(4).to(pooled))


def cheap_settings(method):
    """The methods of hundreds of calls in a few, and CGDM's guide strong enough to matter."""
    cgdm = {"steps": 6, "features": smooth_logits, "strength": 2000}
    return {"reap": {"steps": 2}, "gdmp": {"steps": 3}, "cgdm": cgdm}.get(method, {})


class EmbeddingPrior(nn.Module):
    def forward(self, noisy, time, text):
        return noisy / 2 + text


def embedding_prior():
    return EmbeddingPrior()
