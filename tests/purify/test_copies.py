"""The mean over mirrored noisy copies, and the method `auto`."""

import pytest
import torch
from small_models import smooth_images
from toys import Linear

from unperturb import Defended, Key, UnperturbError, certify, load_purifier
from unperturb.parts import GaussianDenoiser


@pytest.mark.parametrize("noise", ["white", "mani"])
def test_a_pair_cancels_the_noise_of_a_linear_denoiser(noise):
    images = smooth_images(2, 3, 8, 8).double()
    purified = load_purifier("one-shot", GaussianDenoiser(), sigma=0.5, copies=4, noise=noise)(images)
    assert torch.allclose(purified, 0.5 + (images - 0.5) / 2)


@pytest.mark.parametrize(("copies", "share"), [(1, 1), (2, 1), (3, 5 / 9), (8, 1 / 4)])
def test_pairs_are_independent(copies, share):
    """The square of the noise is the same within a pair, and has a variance of 2."""
    purifier = load_purifier("one-shot", lambda x, _: x**2, sigma=0.1, copies=copies)
    purified = purifier(torch.full((1, 1, 300, 300), 0.5), key=Key(0))
    assert float((2 * purified).var()) == pytest.approx(2e-4 * share, rel=0.05)


def test_in_many_steps_a_pair_is_better_than_two_draws():
    flat = torch.full((1, 1, 100, 100), 0.5)
    one, two = (load_purifier("ddpm", GaussianDenoiser(), copies=n)(flat, key=Key(0)).var() for n in (1, 2))
    assert two < 0.4 * one


@pytest.mark.parametrize("method", ["one-shot", "mani-pure"])
def test_calls_are_counted_and_gradients_are_whole(method):
    def denoiser(x, sigma):
        calls.append(sigma)
        return torch.tanh(x) / 2

    calls, purifier = [], load_purifier(method, denoiser, copies=3)
    images = smooth_images(1, 1, 4, 4).double()
    purifier(images)
    assert len(calls) == purifier.calls == 3 * load_purifier(method, denoiser).calls
    assert torch.autograd.gradcheck(lambda x: purifier(x, key=Key(0)), images.requires_grad_(), fast_mode=True)


def test_copies_cannot_be_certified():
    model = Defended(load_purifier("one-shot", GaussianDenoiser(), copies=2), Linear())
    with pytest.raises(UnperturbError, match="give the image away"):
        certify(model, torch.rand(1, 3, 8, 8))


@pytest.mark.parametrize("copies", [0, 1.5, True, "2", 10**6])
def test_a_wrong_count_is_refused(copies):
    with pytest.raises(UnperturbError, match="copies must be"):
        load_purifier("one-shot", GaussianDenoiser(), copies=copies)


def test_auto_is_ddpm_for_a_general_denoiser(unet_folder):
    for denoiser in (unet_folder, GaussianDenoiser(), "small_models:gaussian", "mnist-vp"):
        assert load_purifier(denoiser=denoiser).rounds == load_purifier("ddpm", denoiser).rounds


def test_auto_refuses_a_setting_that_would_do_nothing():
    with pytest.raises(UnperturbError, match="name a method"):
        load_purifier(lam=0.5)
