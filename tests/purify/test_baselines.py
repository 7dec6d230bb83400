"""REAP, GDMP, CGDM and ADP against their published formulas, written here in the originals' coordinates."""

import math
from dataclasses import replace

import pytest
import torch
from skimage.metrics import structural_similarity
from small_models import Brightness, Nonlinear, make_step, smooth_images, smooth_logits
from torch import nn
from toys import Linear, at_distances

from unperturb import Defended, Key, UnperturbError, evaluate, load_purifier
from unperturb.attacks.attack import make_attack
from unperturb.evaluation.judge import seen_by
from unperturb.evaluation.smoothing import pixel_sigma
from unperturb.parts import GaussianDenoiser, Round, ddpm_sigma
from unperturb.purify.guides import Contrast, Proximity, ssim_gradient
from unperturb.purify.schedules import ddpm_step
from unperturb.purify.solvers import AdaptiveAscent

ALPHA_BAR = torch.cat([torch.ones(1), (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0)])


def outline(purifier):
    return [(round(ddpm_step(each.sigmas[0])), len(each.sigmas) - 1) for each in purifier.rounds]


@pytest.mark.parametrize(("t", "calls"), [(None, 470), (200, 620), (80, 380)])
def test_reap_has_the_published_rounds(t, calls):
    purifier, last = load_purifier("reap", Nonlinear(), t=t), t or 125
    assert outline(purifier) == [(30, 30)] * 4 + [(50, 50)] * 2 + [(last, last)] * 2
    assert purifier.calls == calls


def test_reap_is_attacked_through_its_own_surrogate_unless_told_otherwise():
    defence = Defended(load_purifier("reap", Nonlinear(), noise="mani", lam=0.5), Linear())
    assert outline(seen_by(defence, make_attack("pgd-surrogate", {})).purifier) == [(30, 1), (50, 1), (125, 5)]
    uniform = make_attack("pgd-surrogate", {"surrogate_steps": 3, "own_surrogate": False})
    assert seen_by(defence, uniform).purifier.calls == 24


class Scripted(nn.Module):
    def __init__(self, *rows):
        super().__init__()
        self.rows = iter(rows)

    def forward(self, images):
        return torch.tensor([next(self.rows)], dtype=torch.float32)


@pytest.mark.parametrize(
    ("rows", "winner"), [([(50, 0), (0, 0.1), (0, 0.1)], 1), ([(2, 0), (0, 3)], 1), ([(2, 0), (0, 1)], 0)]
)
def test_a_vote_counts_labels_and_breaks_ties_by_probability(rows, winner):
    assert Defended(nn.Identity(), Scripted(*rows)).vote(torch.rand(1, 3, 2, 2), len(rows)).tolist() == [winner]


def test_a_vote_draws_afresh_and_so_beats_one_call():
    model = Defended(load_purifier("one-shot", GaussianDenoiser(), sigma=0.5), Brightness())
    images = torch.full((200, 1, 2, 2), 0.6)
    assert model(images, Key(0)).argmax(1).sum() < 175
    assert model.vote(images, 15, Key(0)).sum() > 190


def ssim_map(x, y):
    line = torch.exp(-((torch.arange(11.0, dtype=x.dtype) - 5) ** 2) / 4.5)
    window = torch.outer(line, line).expand(x.shape[1], 1, 11, 11) / line.sum() ** 2
    mean = lambda z: nn.functional.conv2d(z, window, padding=5, groups=x.shape[1])  # noqa: E731
    a, b = mean(x), mean(y)
    spread, shared = mean(x * x) - a * a + mean(y * y) - b * b, mean(x * y) - a * b
    return (2 * a * b + 1e-4) * (2 * shared + 9e-4) / ((a * a + b * b + 1e-4) * (spread + 9e-4))


def test_the_gradient_of_ssim_is_that_of_scikit_images():
    x, y = torch.rand(2, 1, 1, 25, 25, dtype=torch.float64)
    nudge = torch.zeros_like(x)
    nudge[..., 12, 12] = 1e-6  # far enough inside for the padding not to matter
    options = {"data_range": 1, "gaussian_weights": True, "use_sample_covariance": False, "full": True}
    up, down = (
        structural_similarity(z[0, 0].numpy(), y[0, 0].numpy(), **options)[1] for z in (x + nudge, x - nudge)
    )
    assert ssim_gradient(x, y)[0, 0, 12, 12].item() == pytest.approx((up - down).sum() / 2e-6, rel=1e-5)


@pytest.mark.parametrize("noisy_target", [True, False])
@pytest.mark.parametrize("distance", ["mse", "ssim"])
def test_gdmp_shifts_the_mean_as_published(distance, noisy_target):
    t, a, eps = 36, 500, 8 / 255
    image, x = smooth_images(2, 3, 9, 13, dtype=torch.float64), torch.randn(2, 3, 9, 13, dtype=torch.float64)
    step = make_step(x, Nonlinear(), ddpm_sigma(t), ddpm_sigma(t - 1), image)
    now, then = ALPHA_BAR[t], ALPHA_BAR[t - 1]
    state, target = (now.sqrt() * x).requires_grad_(), 2 * image - 1
    if noisy_target:
        target = now.sqrt() * target + (1 - now).sqrt() * step.key.normal(x)
    loss = (state - target).square().mean() if distance == "mse" else -ssim_map(state, target).mean()
    variance, scale = (1 - then) / (1 - now) * (1 - now / then), 3 * a * (1 - now).sqrt() / (2 * eps * now.sqrt())
    expected = -variance * scale * torch.autograd.grad(loss, state)[0] / then.sqrt()
    found = Proximity(distance, 3 * a / (2 * eps * x.numel()), noisy_target)(step)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-12)


def test_gdmp_keeps_the_image_nearer_the_input_at_any_strength():
    images = smooth_images(1, 3, 16, 16)
    purifiers = (load_purifier("gdmp", GaussianDenoiser(), strength=s, noisy_target=False) for s in (0, 300, 1e9))
    free, guided, pinned = ((purifier(images, key=Key(0)) - images).std() for purifier in purifiers)
    assert pinned < guided < 0.7 * free


def test_cgdm_follows_the_contrastive_loss_and_trains_its_head_with_adam():
    sigmas, states = [0.3, 0.25, 0.2, 0.1, 0], 0.3 * torch.randn(4, 1, 3, 6, 6, dtype=torch.float64)
    guide = Contrast(smooth_logits, strength=500)
    displacement, memory = guide(make_step(states[0], Nonlinear(), *sigmas[:2]))
    assert not displacement.any()
    weights = nn.Parameter(memory[0, 4 : 4 + 3 * 3 * 4 * 8].reshape(3, 3, 4, 8).clone())
    optimiser = torch.optim.Adam([weights], 0.01)

    def features(state):
        z = smooth_logits(((state + 1) / 2).clamp(0, 1))[0]
        for gate, up, down in weights:
            z = z + down @ (nn.functional.silu(gate.T @ z) * (up.T @ z))
        return z / z.norm()

    for index in (1, 2, 3):
        sigma, sigma_next = sigmas[index : index + 2]
        state = (states[index] / math.hypot(1, sigma)).requires_grad_()
        positive = (features(state) @ features(states[index - 1] / math.hypot(1, sigmas[index - 1]))).exp()
        optimiser.zero_grad()
        (-(positive / (positive + 2 * math.exp(-1))).log()).backward()
        optimiser.step()
        step = replace(make_step(states[index], Nonlinear(), sigma, sigma_next), index=index, memory=memory)
        displacement, memory = guide(step)
        # The original's Euler step of 0.001, for this change in the noise prediction.
        beta, kept = math.sqrt(0.01 + 39.8 * math.log1p(sigma**2)), 1 / (1 + sigma**2)
        expected = -beta * 1e-3 * 500 * state.grad / math.sqrt(1 - kept) * math.hypot(1, sigma_next)
        torch.testing.assert_close(displacement, expected, rtol=1e-3, atol=1e-7)


def test_cgdm_is_diffpure_until_its_guide_starts():
    images, settings = smooth_images(1, 3, 8, 8), {"steps": 4, "features": smooth_logits}
    plain = load_purifier("diffpure", Nonlinear(), steps=4)(images, key=Key(0))
    assert torch.equal(load_purifier("cgdm", Nonlinear(), start=4, **settings)(images, key=Key(0)), plain)
    assert not torch.equal(load_purifier("cgdm", Nonlinear(), start=3, **settings)(images, key=Key(0)), plain)


def test_cgdm_runs_on_the_bundled_classifier_in_every_grad_mode():
    purifier, images = load_purifier("cgdm", GaussianDenoiser(), steps=3), smooth_images(2, 3, 20, 24)
    tracked = purifier(images.clone().requires_grad_(), key=Key(0))
    tracked.sum().backward()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            found = purifier(images.clone(), key=Key(0))
        assert not found.requires_grad
        torch.testing.assert_close(found, tracked.detach())
    assert purifier.double().rounds[0].guides[0].features.network.dtype == torch.float64


def test_cgdm_loads_in_inference_mode_and_refuses_batch_statistics():
    with torch.inference_mode():
        assert load_purifier("cgdm", GaussianDenoiser(), steps=2)(torch.rand(1, 3, 8, 8)).isfinite().all()
    with pytest.raises(UnperturbError, match="training mode"):
        load_purifier("cgdm", GaussianDenoiser(), features=nn.BatchNorm2d(3))


@pytest.mark.parametrize(
    "spec", ["small_models:brightness", " small_models:brightness ", "small_models:brightness,classes=a"]
)
def test_a_settings_file_cannot_name_code_as_its_features(tmp_path, spec):
    (tmp_path / "a.toml").write_text(f'method = "cgdm"\nfeatures = "{spec}"')
    with pytest.raises(UnperturbError, match="names code to run"):
        load_purifier(tmp_path / "a.toml", GaussianDenoiser())


def test_a_guide_gets_back_its_own_memory_within_a_round():
    seen = []

    def counting(step):
        seen.append((step.index, None if step.memory is None else step.memory.item()))
        return torch.zeros_like(step.x), torch.tensor(10.0 + step.index)

    rounds = [Round([0.3, 0.2, 0.1, 0], guides=[lambda step: 0 * step.x, counting])] * 2
    load_purifier(lambda: rounds, GaussianDenoiser())(torch.rand(1, 1, 2, 2))
    assert seen == [(0, None), (1, 10), (2, 11)] * 2


def test_adp_takes_its_share_of_each_images_newton_step():
    """On Gaussian data Newton's step ends at the mean, whatever the variance."""
    variances = torch.tensor([0.01, 0.1, 5], dtype=torch.float64).reshape(3, 1, 1, 1)
    x = torch.randn(3, 1, 4, 4, dtype=torch.float64)
    step = make_step(x, lambda x, sigma: x * variances / (variances + sigma**2), 0.5, 0.3)
    found = AdaptiveAscent()(step)
    torch.testing.assert_close(found[:2], 0.6 * x[:2])
    torch.testing.assert_close(found[2], step.estimate[2])  # which it may not pass


@pytest.mark.parametrize("factor", [1, 1.1, -1000], ids=["no score", "convex", "too short a step"])
def test_adp_stops(factor):
    x = torch.randn(1, 1, 4, 4, requires_grad=True)
    found = AdaptiveAscent()(make_step(x, lambda x, _: factor * x, 0.5, 0.3))
    assert torch.equal(found, x)
    assert torch.equal(torch.autograd.grad(found.sum(), x)[0], torch.ones_like(x))


def test_adp_ends_where_no_noise_is_left():
    assert load_purifier("adp", Nonlinear(), steps=100, rate=0.9).rounds[0].sigmas[-2] == pytest.approx(5e-4)


def test_only_those_that_see_white_noise_alone_are_certified():
    def noise(method):
        return pixel_sigma(Defended(load_purifier(method, GaussianDenoiser()), Linear()), (3, 8, 8))

    assert (noise("reap"), noise("adp")) == (ddpm_sigma(30) / 2, 0.25)
    for method in ("gdmp", "cgdm"):
        with pytest.raises(UnperturbError, match="guides see the image"):
            noise(method)


def test_each_is_evaluated_like_any_other_method(tmp_path):
    methods = ["reap,steps=1", "gdmp,steps=2,rounds=2", "cgdm,steps=2", "adp,steps=2"]
    methods = [f"{method},sigma=0.01" for method in methods]
    attacks, data = ["pgd-eot", "pgd-surrogate", "bpda-eot"], at_distances([1e-6, 1e-6, 1e-6])
    options = {"denoiser": "small_models:gaussian", "steps": 2, "eot": 1, "draws": 2, "out": tmp_path}
    report = evaluate(data, Linear(), methods, attacks, **options)
    assert [entry["calls"] for entry in report["methods"].values() if "calls" in entry] == [8, 4, 2, 3]
    assert [row["accuracy"] for row in report["results"] if row["attack"] in attacks] == [0] * 15
