"""Noise in proportion to a picture's exposure."""

import pytest
import torch
from small_models import smooth_images

from unperturb import Key, UnperturbError, load_defence, load_purifier
from unperturb.evaluation.smoothing import pixel_sigma
from unperturb.parts import GaussianDenoiser
from unperturb.purify.noise import exposure


def test_a_darker_picture_gives_the_same_result_darkened():
    purifier = load_purifier("one-shot,by_exposure=true,sigma=0.05", GaussianDenoiser())
    images = 0.2 + 0.5 * smooth_images(2, 3, 20, 30)
    torch.testing.assert_close(purifier(0.3 * images, Key(0)), 0.3 * purifier(images, Key(0)))


def test_a_lamp_does_not_set_the_exposure_and_black_has_some():
    images = torch.zeros(2, 3, 40, 50)
    images[0] = 0.3
    images[0, :, :2, :5] = 1
    assert exposure(images).flatten().tolist() == pytest.approx([0.3, 0.1])


def test_an_attack_moves_it_by_no_more_than_its_budget():
    images = 0.6 * smooth_images(8, 3, 32, 32)
    for change in (-0.03, 0.03, 0.03 * Key(0).normal(images).sign()):
        assert (exposure(images + change) - exposure(images)).abs().max() <= 0.03 + 1e-6


def test_its_gradient_is_exact():
    purifier = load_purifier("one-shot,by_exposure=true,sigma=0.02,copies=2", GaussianDenoiser())
    images = (0.2 + 0.3 * Key(1).normal(torch.empty(2, 3, 4, 4, dtype=torch.float64)).sigmoid()).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: purifier(x, Key(0)), images)


def test_the_remover_raises_the_noise_and_edits_no_pixel():
    denoiser, images = GaussianDenoiser(), torch.tensor([0.4, 0.6]).reshape(2, 1, 1, 1).expand(-1, 3, 4, 4)
    denoiser.remover, denoiser.sigma_factors = lambda x: 0.1 * (x > 0), lambda _: (1, 2)
    found = load_purifier("one-shot,by_exposure=true,adaptive=true,sigma=0.1", denoiser)(images, Key(0))
    for row, sigma in enumerate((0.1, 0.2)):
        fixed = load_purifier("one-shot,by_exposure=true", denoiser, sigma=sigma)(images, Key(0))
        torch.testing.assert_close(found[row], fixed[row])


def test_noise_that_depends_on_the_image_is_not_certified():
    defence = load_defence("one-shot,by_exposure=true", lambda x: x.flatten(1), denoiser=GaussianDenoiser())
    with pytest.raises(UnperturbError, match="depend on the image"):
        pixel_sigma(defence, (3, 4, 4))
