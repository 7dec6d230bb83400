import itertools
import math
from dataclasses import replace

import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler
from small_models import Nonlinear, make_step, smooth_images, tiny_unet

from unperturb import Key, UnperturbError, load_purifier
from unperturb.parts import (
    EDM,
    VP,
    EulerMaruyama,
    Exponential,
    ExponentialHeun,
    GaussianDenoiser,
    Heun,
    VPEulerMaruyama,
)

VARIANCE = 0.25


class Basis:
    """In place of a key: 'noise' that is a unit vector, so that a linear solver reveals its coefficients."""

    def __init__(self, index):
        self.index = index

    def normal(self, like):
        return torch.eye(like.shape[1], dtype=like.dtype)[None, self.index]


def final_variance(solver, sigmas):
    """The output's variance for Gaussian data, without sampling error."""
    x = torch.zeros(1, len(sigmas), dtype=torch.float64)
    x[0, 0] = math.sqrt(VARIANCE + sigmas[0] ** 2)
    for index, levels in enumerate(itertools.pairwise(sigmas), start=1):
        x = solver(replace(make_step(x, GaussianDenoiser(), *levels), key=Basis(index)))
    return x.square().sum().item()


@pytest.mark.parametrize(
    ("solver", "schedule", "expected"),
    [
        (Heun, (25, 8), [0.2510, 0.2520, 0.2530]),
        (Heun, (100, 30), [0.2501, 0.2501, 0.2502]),
        (EulerMaruyama, (25, 8), [0.2335, 0.2285, 0.2263]),
        (EulerMaruyama, (100, 30), [0.2458, 0.2444, 0.2437]),
    ],
)
def test_variance_on_the_papers_schedules(solver, schedule, expected):
    found = [final_variance(solver(lam), EDM().sigmas(*schedule)) for lam in (0, 0.75, 1)]
    assert found == pytest.approx(expected, abs=6e-5)


@pytest.mark.parametrize("lam", [0, 0.25, 0.75, 1, 1.5, lambda sigma: 2 * sigma])
@pytest.mark.parametrize(
    ("solver", "order"),
    [(EulerMaruyama, 1), (Exponential, 1), (VPEulerMaruyama, 1), (Heun, 2), (ExponentialHeun, 2)],
)
def test_variance_converges_at_the_solvers_order(solver, order, lam):
    def error(steps):
        sigmas = torch.linspace(0.6, 0.2, steps + 1, dtype=torch.float64).tolist()
        return abs(final_variance(solver(lam), sigmas) - (VARIANCE + 0.2**2))

    assert error(400) < 0.01 * VARIANCE
    assert math.log2(error(200) / error(400)) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize(("solver", "order"), [(EulerMaruyama, 1), (Heun, 2), (ExponentialHeun, 2)])
@pytest.mark.parametrize("lam", [0, 0.75])
def test_the_mean_converges_to_its_closed_form(solver, order, lam):
    def error(steps):
        x = torch.tensor([[1.0, 0.0]], dtype=torch.float64)
        for levels in itertools.pairwise(torch.linspace(1, 0.1, steps + 1, dtype=torch.float64).tolist()):
            x = solver(lam)(replace(make_step(x, GaussianDenoiser(), *levels), key=Basis(1)))
        return abs(x[0, 0] - ((VARIANCE + 0.01) / (VARIANCE + 1)) ** ((1 + lam**2) / 2))

    assert math.log2(error(80) / error(160)) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("lam", [0, 0.25, 0.5, 0.75, 1])
@pytest.mark.parametrize("process", ["edm", "ve", "vp"])
@pytest.mark.parametrize(("solver", "steps"), [("heun", 40), ("exponential-heun", 80)])
def test_the_whole_purifier_keeps_the_datas_variance(solver, steps, process, lam):
    images = 0.5 + 0.1 * torch.randn(2, 3, 128, 128)
    purifier = load_purifier(
        "purify++", GaussianDenoiser(std=0.2), process=process, solver=solver, steps=steps, lam=lam
    )
    assert purifier(images, key=Key(0)).var().item() == pytest.approx(0.01, rel=0.02)


@pytest.mark.parametrize("lam", [0, 0.25, 0.5, 0.75, 1])
@pytest.mark.parametrize(("schedule", "tolerance"), [((25, 8), 0.1), ((100, 30), 0.01), ((200, 60), 0.003)])
def test_exponential_heun_keeps_the_marginal_at_each_level_of_the_papers_schedules(schedule, tolerance, lam):
    sigmas = EDM().sigmas(*schedule)
    found = [final_variance(ExponentialHeun(lam), sigmas[: index + 1]) for index in range(len(sigmas))]
    for variance, sigma in zip(found, sigmas, strict=True):  # it errs on the smooth side
        assert 1 - tolerance < variance / (VARIANCE + sigma**2) < 1 + 1e-9


@pytest.mark.parametrize("lam", [0, 0.75, 1, 3])
def test_exponential_heun_leaves_no_excess_noise_in_a_flat_region(lam):
    """There D is constant, and the state's noise must be sigma_next exactly. Heun's excess is its speckle."""
    step = make_step(0.3 * torch.randn(1, 3, 256, 256), lambda x, sigma: 0 * x, 0.3, 0.1)
    assert ExponentialHeun(lam)(step).std().item() == pytest.approx(0.1, rel=0.01)
    assert not lam or Heun(lam)(step).std() > 0.15


def test_exponential_heun_follows_its_formula():
    step = make_step(torch.randn(2, 3, 4, 4, dtype=torch.float64), Nonlinear(), 0.4, 0.1)

    def move(estimate):
        noise = 0.1 * math.sqrt(1 - 0.25**1.125) * step.key.normal(step.x)
        return estimate + 0.25**1.5625 * (step.x - estimate) + noise

    expected = move((step.estimate + Nonlinear()(move(step.estimate), 0.1)) / 2)
    torch.testing.assert_close(ExponentialHeun(0.75)(step), expected)


def test_lam_is_read_from_its_function():
    step = make_step(torch.randn(1, 1, 4, 4), Nonlinear(), 0.4, 0.2)
    torch.testing.assert_close(Heun(lambda sigma: 2 * sigma)(step), Heun(0.6)(step))
    with pytest.raises(UnperturbError, match="returned -1"):
        Heun(lambda sigma: -1)(step)


def step_noise(index, like):
    return Key(0, path=[0, index, "solver"]).normal(like)


def test_diffpure_is_euler_maruyama_on_the_vp_sde():
    images, denoiser = smooth_images(2, 3, 8, 8, dtype=torch.float64), Nonlinear()
    alpha_bar = lambda time: math.exp(-0.1 * time - 9.95 * time**2)  # noqa: E731
    noise = Key(0, path=[0, "noise"]).normal(images)
    x = math.sqrt(alpha_bar(0.1)) * (2 * images - 1) + math.sqrt(1 - alpha_bar(0.1)) * noise
    for index in range(100):
        time = 0.1 - index / 1000
        alpha, beta = alpha_bar(time), 0.1 + 19.9 * time
        clean = denoiser(x / math.sqrt(alpha), math.sqrt(1 / alpha - 1))
        score = (math.sqrt(alpha) * clean - x) / (1 - alpha)
        x = x + beta * (x / 2 + score) / 1000 + math.sqrt(beta / 1000) * step_noise(index, x)

    found = load_purifier("diffpure", denoiser, sigma=VP().sigma(0.1))(images, key=Key(0))
    torch.testing.assert_close(found, ((clean + 1) / 2).clamp(0, 1), atol=1e-9, rtol=0)


@pytest.mark.parametrize("steps", [5, 100])
@pytest.mark.parametrize(("scheduler", "lam"), [(DDPMScheduler, 1), (DDIMScheduler, 0)])
def test_ddpm_is_diffusers_scheduler(unet_folder, monkeypatch, scheduler, lam, steps):
    images, unet = smooth_images(2, 3, 8, 8), tiny_unet()
    scheduler = scheduler(clip_sample=False, timestep_spacing="trailing")
    scheduler.set_timesteps(10 * steps)
    draws = (step_noise(index, images) for index in range(steps))
    monkeypatch.setattr("diffusers.schedulers.scheduling_ddpm.randn_tensor", lambda *_, **__: next(draws))
    x = scheduler.add_noise(2 * images - 1, Key(0, path=[0, "noise"]).normal(images), torch.tensor([99]))
    for index in scheduler.timesteps[-steps:]:
        x = scheduler.step(unet(x, index).sample, index, x).prev_sample

    purifier = load_purifier("ddpm", unet_folder, precision="float32", device="cpu", steps=steps, lam=lam)
    torch.testing.assert_close(purifier(images, key=Key(0)), ((x + 1) / 2).clamp(0, 1), atol=1e-4, rtol=0)
