import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from unperturb import UnperturbError
from unperturb.parts import GaussianDenoiser, Tiled


class FixedSize(GaussianDenoiser):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.tiles = shape, 0

    def forward(self, x, sigma):
        assert x.shape[1:] == self.shape
        self.tiles += len(x)
        return super().forward(x, sigma)


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([(3, 3), (1, 1), (3, 1)]))
def test_tiling_a_pixelwise_denoiser_changes_nothing(height, width, channels):
    x, sigma = torch.randn(2, channels[0], height, width), torch.tensor([0.2, 0.7])
    tiled = Tiled(FixedSize((channels[1], 8, 12)), (8, 12), channels[1])
    torch.testing.assert_close(tiled(x, sigma), GaussianDenoiser()(x, sigma))
    assert tiled.denoiser.tiles == 2 * tiled.tile_count(*x.shape[1:])


def test_a_photo_of_several_bands():
    x, sigma = torch.randn(2, 3, 700, 900), torch.tensor([0.2, 0.7])
    torch.testing.assert_close(Tiled(GaussianDenoiser(), 32)(x, sigma), GaussianDenoiser()(x, sigma))


class Centring(nn.Module):
    def forward(self, x, sigma):
        return x - sigma[:, None, None, None] * x.mean((2, 3), keepdim=True)


def test_large_tiles_blend_alike_with_and_without_a_gradient():
    x, sigma = torch.randn(2, 3, 300, 410).cumsum(3), torch.tensor([0.2, 0.7])
    tiled = Tiled(Centring(), (120, 130))
    torch.testing.assert_close(tiled(x, sigma), tiled(x.clone().requires_grad_(), sigma))


def test_grey_through_a_colour_denoiser_is_the_posterior_mean():
    """For independent channels of variance v, their mean has variance v / 3."""
    x = torch.randn(1, 1, 20, 9)
    torch.testing.assert_close(Tiled(GaussianDenoiser(), 8)(x, 0.3), GaussianDenoiser(std=0.5 / 3**0.5)(x, 0.3))


class Disagreeing(nn.Module):
    """The worst case for seams: every tile is flat, at 0 or at 1."""

    def forward(self, x, sigma):
        return torch.randint(2, (len(x), 1, 1, 1)).expand_as(x).float()


@pytest.mark.parametrize("shape", [(224, 224), (57, 333)])
def test_tiles_that_disagree_fade_into_each_other(shape):
    blended = Tiled(Disagreeing(), 32)(torch.zeros(1, 3, *shape), 0.3)
    assert blended.max() - blended.min() > 0.99
    assert max(blended.diff(dim=axis).abs().max() for axis in (2, 3)) < 0.13


@pytest.mark.parametrize(
    ("shape", "sigma", "message"),
    [
        ((2, 4, 8, 8), 0.1, "1 or 3 channels"),
        ((2, 3, 8, 8), torch.ones(3), "one an image"),
        ((2, 3, 8, 8), -1, "negative"),
    ],
)
def test_bad_arguments(shape, sigma, message):
    with pytest.raises(UnperturbError, match=message):
        Tiled(GaussianDenoiser(), 8)(torch.zeros(shape), sigma)
