import math
import sys

import foolbox
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from small_models import Nonlinear
from torch import nn
from toys import DIRECTION, Function, Linear, at_distances, detaching, noise, not_a_number, rounding, score

from unperturb import Defended, Key, UnperturbError, attack, load_purifier
from unperturb.attacks.attack import make_attack
from unperturb.attacks.registry import ATTACKS
from unperturb.attacks.target import Target
from unperturb.attacks.threat import Threat
from unperturb.evaluation.judge import seen_by, view_of
from unperturb.parts import GaussianDenoiser
from unperturb.tasks.classify import cross_entropy, dlr, log_odds

EPS = {"linf": 0.4 / 192**0.5, "l2": 0.4}  # each can move the toy's score by 0.4


def share_of_optimum(attacked, images, labels):
    return (score(images) - score(attacked)) * (2 * labels - 1) / 0.4


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("name", ["pgd-eot", "apgd-eot", "bpda-eot", "pgd-transfer", "pgd-surrogate", "autoattack"])
def test_a_noisy_linear_models_optimum_is_reached(name, norm):
    """Half of the images are wrong on many draws from the start, which must not end the attack."""
    images, labels = at_distances([0.01, 0.01, 1, 1])
    model = Defended(noise(0.3), Linear(classes=3))
    attacked = attack(name, model, images, labels, norm=norm, eps=EPS[norm], steps=30, eot=16, key=Key(0))
    assert share_of_optimum(attacked, images, labels).tolist() == pytest.approx([1] * 4, abs=0.01)


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("name", ["pgd-eot", "apgd-eot"])
def test_draws_are_averaged_where_one_draws_gradient_misleads(name, norm):
    def reached(eot):
        attacked = attack(name, model, images, labels, norm=norm, eps=EPS[norm], steps=10, eot=eot, key=Key(0))
        return share_of_optimum(attacked, images, labels).mean()

    images, labels = at_distances([1, 1])
    model = Defended(Function(lambda x: 0.5 + (x - 0.5) * (1 + 3 * torch.randn_like(x))), Linear())
    assert reached(1) < 0.8 < 0.95 < reached(256)


@pytest.mark.parametrize("steps", [3, 10])
def test_a_short_pgd_wastes_none_of_its_draws(steps):
    """No attack beats the sign of the draws' mean, which is right in a pixel with the chance Φ(√steps / 3)."""
    images, labels = at_distances([1] * 64)
    model = Defended(Function(lambda x: x + 3 * torch.randn_like(x) * (x - x.detach())), Linear())
    attacked = attack("pgd-eot", model, images, labels, eps=EPS["linf"], steps=steps, eot=1, key=Key(0))
    best = math.erf(steps**0.5 / 3 / 2**0.5)
    assert share_of_optimum(attacked, images, labels).mean() == pytest.approx(best, abs=0.04)


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize(("name", "settings"), [("spsa", {"steps": 30, "samples": 64}), ("square", {"steps": 600})])
def test_black_box_attacks_need_no_gradient_and_do_not_stop_at_a_wrong_draw(name, settings, norm):
    images, labels = at_distances([0.001, 0.001, 1, 1])
    model = Defended(nn.Sequential(noise(1e-4), detaching()), Linear())
    attacked = attack(name, model, images, labels, norm=norm, eps=EPS[norm], key=Key(0), batch_size=256, **settings)
    assert share_of_optimum(attacked, images, labels).min() > (0.7 if name == "spsa" else 0.15)


@pytest.mark.parametrize(("name", "settings"), [("spsa", {"steps": 10, "samples": 16}), ("square", {"steps": 300})])
def test_a_defences_noise_does_not_drown_the_attacks_without_gradients(name, settings):
    def reached(paired):
        options = {"eps": EPS["linf"], "key": Key(0), "paired": paired, **settings}
        return share_of_optimum(
            attack(name, Defended(noise(), Linear()), images, labels, **options), images, labels
        )

    images, labels = at_distances([1] * 4)
    assert reached(True).mean() > max(0.35, 2 * reached(False).mean())


def test_attacking_in_inference_mode():
    with torch.inference_mode():
        images, labels = at_distances([1, 1])
        attacked = attack("pgd-eot", Linear(), images, labels, eps=EPS["linf"], steps=4)
    assert share_of_optimum(attacked, images, labels).tolist() == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.parametrize("classes", [2, 3, 4, 12])
@pytest.mark.parametrize("norm", EPS)
def test_autoattack_breaks_exactly_the_images_within_reach(norm, classes):
    images, labels = at_distances([0.1, 0.39, 0.41, 1])
    model, state, tracer = Linear(classes), torch.get_rng_state(), lambda *_: None
    usual = sys.gettrace()
    sys.settrace(tracer)
    try:
        attacked = attack("autoattack-transfer", model, images, labels, norm=norm, eps=EPS[norm], steps=3)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(usual)
    assert (model(attacked).argmax(1) == labels).tolist() == [False, False, True, True]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["pgd-eot", "apgd-eot", "bpda-eot", "pgd-surrogate", "spsa"])
def test_an_images_attack_does_not_depend_on_its_batch(name):
    images, labels = torch.rand(3, 3, 8, 8, dtype=torch.float64), torch.tensor([0, 1, 1])
    model = Defended(load_purifier("ddpm", Nonlinear()), Linear())
    settings = {"norm": "l2", "steps": 3, "samples" if name == "spsa" else "eot": 3}
    together = attack(name, model, images, labels, key=Key(0), batch_size=4, **settings)
    alone = attack(name, model, images[2:], labels[2:], key=Key(0, [2]), batch_size=1, **settings)
    torch.testing.assert_close(together[2:], alone)
    assert not torch.allclose(together, attack(name, model, images, labels, key=Key(1), **settings))


@pytest.mark.parametrize("random", [False, True])
@pytest.mark.parametrize(
    "name", [name for name, entry in ATTACKS.items() if not (entry.tailored or entry.honest or entry.norm)]
)
def test_the_stated_cost_is_never_exceeded_and_eps_zero_changes_nothing(name, random):
    def model(images, _key):
        counts[images.requires_grad] += len(images)
        return Linear(12)(images)

    (images, labels), counts = at_distances([1, 1]), [0, 0]
    chosen = make_attack(name, {"steps": 3}, shared={"budget": 0})
    for norm in EPS:
        counts[:] = 0, 0
        assert torch.equal(
            chosen(Target(model, labels, random, 64), images, Threat(norm, 0), Key(0, [0, 1])), images
        )
        forward, backward = chosen.algorithm.passes(random)
        assert forward + backward <= 2 * sum(counts) <= 4 * (forward + backward)
        assert counts[1] <= 2 * backward


def test_draws_share_a_call():
    sizes = []
    model = Defended(noise(), Function(lambda images: sizes.append(len(images)) or Linear()(images)))
    attack("pgd-eot", model, *at_distances([1, 1]), steps=1, eot=12, batch_size=16)
    assert sizes[-2:] == [16, 8]


@pytest.mark.parametrize("norm", EPS)
def test_pgd_is_as_strong_as_foolboxs_and_with_a_step_size_is_the_same(norm):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)
    )
    images = 0.3 + 0.4 * torch.rand(32, 3, 8, 8)
    labels, kind = (
        model.eval()(images).argmax(1),
        foolbox.attacks.LinfPGD if norm == "linf" else foolbox.attacks.L2PGD,
    )

    def theirs(**settings):
        return kind(**settings)(foolbox.PyTorchModel(model, (0, 1)), images, labels, epsilons=EPS[norm])[1]

    ours = attack("pgd-transfer", model, images, labels, norm=norm, eps=EPS[norm], steps=20, key=Key(0))
    strongest = max(log_odds(model(theirs(steps=20, rel_stepsize=size)), labels).mean() for size in (0.1, 0.25))
    assert log_odds(model(ours), labels).mean() >= strongest
    size = Threat(norm, EPS[norm]).per_pixel(192) / 8
    classic = {"steps": 2, "step_size": size, "random_start": False, "loss": "ce"}
    ours = attack("pgd-transfer", model, images, labels, norm=norm, eps=EPS[norm], **classic)
    torch.testing.assert_close(ours, theirs(steps=2, rel_stepsize=1 / 8, random_start=False))


@pytest.mark.parametrize("gain", [1e-30, 1e6])
@pytest.mark.parametrize("norm", EPS)
def test_scaling_the_logits_hides_nothing(norm, gain):
    images, labels = at_distances([1, 1])
    attacked = attack(
        "pgd-eot", Defended(noise(), Linear(gain=gain)), images, labels, norm=norm, eps=EPS[norm], eot=1
    )
    assert share_of_optimum(attacked, images, labels).min() > 0.99


def test_losses():
    logits, labels = torch.tensor([[3.0, 1, 0, -1], [3, 1, 0, -1]]), torch.tensor([0, 2])
    torch.testing.assert_close(
        cross_entropy(logits, labels), nn.functional.cross_entropy(logits, labels, reduction="none")
    )
    torch.testing.assert_close(log_odds(logits, labels), -logits.softmax(1)[[0, 1], labels].logit())
    assert dlr(logits, labels).tolist() == pytest.approx([-2 / 3, 1])


def test_bpda_has_the_defences_value_and_the_identitys_gradient():
    images = torch.rand(2, 3, 8, 8, requires_grad=True)
    defence = Defended(load_purifier("ddpm", Nonlinear()), Linear())
    logits = seen_by(defence, make_attack("bpda-eot", {}))(images, Key(0))
    assert torch.equal(logits, defence(images, Key(0)))
    torch.testing.assert_close(
        torch.autograd.grad(logits[:, 1].sum(), images)[0], 10 * DIRECTION.expand(2, -1, -1, -1)
    )


def test_a_surrogate_keeps_the_noise_and_the_guides():
    defence = Defended(load_purifier("mani-pure", GaussianDenoiser(), sigma=0.3), Linear())
    short = seen_by(defence, make_attack("pgd-surrogate", {"surrogate_steps": 3})).purifier.rounds[0]
    assert short.sigmas == pytest.approx((0.3, 0.2, 0.1, 0))
    assert short.guides == defence.purifier.rounds[0].guides
    image = torch.rand(1, 3, 8, 8, requires_grad=True)
    own, constant = (round_.noise(image, Key(0)) for round_ in (defence.purifier.rounds[0], short))
    assert (torch.equal(own, constant), own.requires_grad, constant.requires_grad) == (True, True, False)


@pytest.mark.parametrize(("noise", "view"), [("white", "exact"), ("mani", "surrogate")])
def test_a_surrogate_with_every_step_is_exact_unless_the_noise_adapts(noise, view):
    defence = Defended(load_purifier("mani-pure", GaussianDenoiser(), noise=noise), Linear())
    assert view_of(defence, make_attack("pgd-surrogate", {"surrogate_steps": 5})) == view


@pytest.mark.parametrize("name", ["pgd-eot", "apgd-eot"])
@pytest.mark.parametrize(("defence", "message"), [(rounding, "zero"), (detaching, "zero"), (not_a_number, "NaN")])
def test_a_useless_gradient_warns(defence, message, name):
    with pytest.warns(UserWarning, match=message):
        assert attack(name, Defended(defence(), Linear()), *at_distances([1, 1]), steps=2).isfinite().all()


@pytest.mark.parametrize("norm", EPS)
@given(st.integers(0, 99), st.floats(0, 0.2))
def test_projections_stay_within_the_budget(norm, seed, size):
    threat = Threat(norm, size * (10 if norm == "l2" else 1))
    offsets = [Key(seed).fold(n).normal(torch.empty(3, 3, 8, 8)) for n in range(2)]
    images = (255 * (0.5 + 0.4 * offsets[0]).clamp(0, 1)).round() / 255
    projected = threat.project(images + 0.1 * offsets[1], images)
    saved = threat.to_8_bits(projected, images)
    for x in (projected, saved, threat.random_point(images, Key(seed))):
        assert threat.distance(x, images).max() <= threat.eps * 1.00001 + 1e-6
        assert 0 <= x.min() <= x.max() <= 1
    assert torch.equal(threat.project(projected, images), projected)
    assert torch.equal((255 * saved).round() / 255, saved)
    assert (saved - projected).abs().max() < 1.5 / 255


def test_the_l2_projection_is_the_nearest_point_of_ball_and_box():
    image, x = torch.rand(1, 1, 3, 3).double().round(decimals=1), 2 * torch.randn(1, 1, 3, 3).double()
    centre, far = image.flatten().numpy(), x.flatten().numpy()
    ball = {"type": "ineq", "fun": lambda z: 0.8**2 - ((z - centre) ** 2).sum()}
    nearest = minimize(lambda z: ((z - far) ** 2).sum(), centre, bounds=[(0, 1)] * 9, constraints=ball, tol=1e-10).x
    assert Threat("l2", 0.8).project(x, image).flatten().tolist() == pytest.approx(nearest, abs=1e-3)


@pytest.mark.parametrize(
    ("given", "text"),
    [("8/255", "8/255"), (8 / 255, "8/255"), (" 8. / 255 ", "8/255"), ("0.031", "0.031"), (0.2, "0.2")],
)
def test_eps_is_recorded_exactly(given, text):
    threat = Threat.parse("Linf", given)
    assert (threat.eps_text, Threat.parse("linf", text)) == (text, threat)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": 8}, "pass 8/255"),
        ({"eps": "1/0"}, "such as 8/255"),
        ({"eps": "nan"}, "such as 8/255"),
        ({"norm": "l1"}, "linf or l2"),
        ({"n_iter": 3}, "no setting 'n_iter'"),
        ({"steps": 0}, "steps = 0"),
        ({"name": "fgsm"}, "no attack 'fgsm'"),
        ({"labels": [0, 2]}, "2 classes"),
        ({"labels": [0]}, "one class index an image"),
        ({"images": 255 * torch.rand(2, 3, 8, 8)}, "pass images / 255"),
        ({"images": 2 * torch.rand(2, 3, 8, 8) - 1}, r"\(images \+ 1\) / 2"),
        ({"model": noise()}, "must return logits"),
        ({"model": nn.Sequential(nn.BatchNorm2d(3), Linear())}, "eval"),
    ],
)
def test_mistakes_are_explained(change, message):
    images, labels = at_distances([1, 1])
    with pytest.raises(UnperturbError, match=message):
        attack(**{"name": "pgd-eot", "model": Linear(), "images": images, "labels": labels} | change)


def test_mi_di_without_resizing_follows_the_sum_of_its_normalised_gradients():
    """The recursion of Dong et al., on a loss whose gradient changes from step to step."""
    images, labels = torch.rand(2, 3, 8, 8) / 2 + 0.25, torch.zeros(2, dtype=torch.long)

    def model(x):
        level = (40 * x).sin().sum((1, 2, 3))
        return torch.stack([0 * level, level], 1)

    x, velocity = images, 0
    for _ in range(6):
        gradient = (40 * x).cos()
        velocity = velocity + gradient / gradient.abs().mean((1, 2, 3), keepdim=True)
        x = (x + 2 / 255 * velocity.sign()).clamp(images - 8 / 255, images + 8 / 255)
    torch.testing.assert_close(attack("mi-di-transfer", model, images, labels, steps=6, chance=0), x)


def test_mi_di_shrinks_as_torch_does():
    images = 0.1 + torch.rand(16, 3, 20, 30, generator=torch.Generator().manual_seed(0))
    seen = make_attack("mi-di-transfer").algorithm.diversified(images, Key(0))
    for image, shown in zip(images, seen, strict=True):
        kept = shown[:, shown[0].any(1)][:, :, shown[0].any(0)]
        resized = nn.functional.interpolate(image[None], kept.shape[1:], mode="bilinear")[0]
        torch.testing.assert_close(kept, resized)


def test_mi_di_shrinks_seven_images_in_ten_by_up_to_its_share():
    seen = make_attack("mi-di-transfer").algorithm.diversified(torch.ones(500, 1, 100, 100), Key(0))
    sides = (seen[:, 0].amax(2) > 0).sum(1)
    assert ((sides < 100).float().mean().item(), sides.min().item()) == (pytest.approx(0.68, abs=0.06), 85)
