"""A denoiser's remover, and the pair of denoisers that `default` is."""

import pytest
import torch

from unperturb import Key, UnperturbError, load_defence, load_denoiser, load_purifier
from unperturb.attacks.attack import make_attack
from unperturb.evaluation.judge import seen_by
from unperturb.evaluation.smoothing import pixel_sigma
from unperturb.models.loading import suited_settings
from unperturb.parts import GaussianDenoiser


class Removing(GaussianDenoiser):
    def remover(self, x):
        return x / 4


def test_the_correction_is_subtracted_before_the_noise():
    images = torch.rand(2, 3, 5, 7, dtype=torch.float64, requires_grad=True)
    removing, plain = (load_purifier("one-shot", Removing(), remover=gain, copies=2) for gain in (1.5, 0))
    assert torch.allclose(removing.correction(images), (images - 0.5) / 4)
    assert torch.allclose(removing(images, Key(0)), plain(images - 1.5 * removing.correction(images), Key(0)))
    assert torch.allclose(removing(images, Key(0), correction=0 * images), plain(images, Key(0)))
    known = removing.correction(images)
    assert torch.allclose(removing(images, Key(0), correction=known), removing(images, Key(0)))
    assert torch.autograd.gradcheck(lambda x: removing(x, Key(0)), images, fast_mode=True)


class Limited(Removing):
    def remover_limit(self, _x):
        return 12


def test_no_pixel_loses_more_than_the_limit():
    images = torch.linspace(0.2, 0.8, 48, dtype=torch.float64).reshape(1, 3, 4, 4).requires_grad_()
    limited, plain = (load_purifier("one-shot", Limited(), remover=gain) for gain in (2, 0))
    subtracted = ((images - 0.5) / 2).clamp(-12 / 255, 12 / 255)
    assert torch.allclose(limited(images, Key(0)), plain(images - subtracted, Key(0)))
    assert torch.allclose(limited.correction(images), (images - 0.5) / 4)  # the gate's score has no limit
    assert torch.autograd.gradcheck(lambda x: limited(x, Key(0)), images, fast_mode=True)


@pytest.mark.parametrize("method", ["one-shot", "gated,purifier=one-shot,max_correction=0.001,levels=1"])
def test_an_attack_sees_the_same_answers_and_the_limits_secant(method):
    images = torch.tensor([0.52, 0.9], dtype=torch.float64).reshape(2, 1, 1, 1).requires_grad_()
    defence = load_defence(method, two_logits, denoiser=Limited(), remover=2, sigma=0.001)
    seen = seen_by(defence, make_attack("pgd-eot", {}))
    assert torch.allclose(seen(images, Key(0)), defence(images, Key(0)))
    exact, secant = (torch.autograd.grad(each(images, Key(0))[:, 0].sum(), images)[0] for each in (defence, seen))
    # Half of the distance from grey is subtracted, until that passes the limit.
    assert (secant - exact).flatten().tolist() == pytest.approx([0, -12 / 255 / 0.4], abs=1e-4)


def two_logits(images):
    return torch.cat([images, -images], 1).flatten(1)


class Adapting(GaussianDenoiser):
    """It finds an attack of one grey level in bright images, and none in dark ones."""

    def remover(self, x):
        return 2 / 255 * (x > 0).to(x)

    def sigma_factors(self, _x):
        return 0.5, 3


def test_an_adaptive_round_gives_each_image_the_sigma_for_what_was_found_in_it():
    images = torch.tensor([0.3, 0.7, 0.2], dtype=torch.float64)[:, None, None, None].repeat(1, 3, 5, 4)
    adaptive = load_purifier("one-shot,sigma=0.1,remover=2,adaptive=true,copies=2", Adapting())
    low, high = (load_purifier("one-shot,remover=2,copies=2", Adapting(), sigma=each) for each in (0.05, 0.3))
    expected = torch.where(images > 0.5, high(images, Key(0)), low(images, Key(0)))
    assert torch.allclose(adaptive(images, Key(0)), expected)
    assert torch.allclose(adaptive(images, Key(0), correction=adaptive.correction(images)), expected)
    assert torch.autograd.gradcheck(lambda x: adaptive(x, Key(0)), images.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(("levels", "factor"), [(0.39, 0.5), (0.41, 3)])
def test_the_alarm_is_at_four_tenths_of_a_grey_level(levels, factor):
    images = torch.full((1, 3, 64, 64), 0.5)
    adaptive = load_purifier("one-shot,sigma=0.02,remover=1,adaptive=true", Adapting(std=100))
    purified = adaptive(images, Key(0), correction=torch.full_like(images, levels / 255))
    assert float(2 * purified.std()) == pytest.approx(0.02 * factor, rel=0.03)


def test_adaptive_is_idle_without_the_remover_and_needs_two_factors():
    images = torch.rand(1, 3, 8, 8)
    idle, plain = (load_purifier(method, "default@2") for method in ("auto,remover=0", "one-shot,sigma=0.18"))
    assert torch.equal(idle(images, Key(0)), plain(images, Key(0)))
    with pytest.raises(UnperturbError, match="sigma_factors"):
        load_purifier("one-shot,remover=1,adaptive=true", Removing())


def test_a_method_with_a_remover_needs_one_and_cannot_be_certified():
    assert load_purifier("one-shot", GaussianDenoiser()).correction(torch.rand(1, 3, 4, 4)) is None
    with pytest.raises(UnperturbError, match="has no remover"):
        load_purifier("one-shot,remover=1", GaussianDenoiser())
    with pytest.raises(UnperturbError, match="remover sees the image"):
        pixel_sigma(load_defence("one-shot,remover=1", torch.flatten), (3, 8, 8))
    with pytest.raises(UnperturbError, match="noise may depend on the image"):
        pixel_sigma(load_defence("auto", torch.flatten), (3, 8, 8))
    assert pixel_sigma(load_defence("one-shot", torch.flatten, sigma=0.5), (3, 8, 8)) == 0.25


@pytest.mark.parametrize(("shape", "name"), [((3, 64, 20), "small"), ((3, 20, 65), "photo"), ((1, 9, 9), "small")])
def test_default_picks_by_the_longer_side(shape, name):
    images = torch.rand(1, *shape)
    usual = {"precision": "float32", **suited_settings("default")}
    pair, one = (load_purifier(denoiser=spec, **usual) for spec in ("default", name))
    assert torch.equal(pair(images, Key(0)), one(images, Key(0)))
    assert torch.equal(pair.correction(images), one.correction(images))


def test_auto_takes_the_pairs_settings_from_its_name_or_from_the_loaded_denoiser():
    settings = suited_settings("default")
    for denoiser in (None, load_denoiser()):
        (round_,) = load_purifier("auto", denoiser).rounds
        assert (round_.sigmas[0], round_.remover, round_.adaptive) == (settings["sigma"], 0, True)
