"""Restarts, targets, the low-frequency attack, and attacks of the user's own."""

import functools

import foolbox
import pytest
import torch
from scipy import ndimage
from skimage.metrics import structural_similarity
from toys import DIRECTION, Function, Linear, at_distances, noise, score

from unperturb import Defended, Key, UnperturbError, attack
from unperturb.attacks.attack import make_attack, target_classes
from unperturb.attacks.low_frequency import PerceptualThreat, colour_prior, dissimilarity, filtered
from unperturb.attacks.target import Target
from unperturb.attacks.threat import Threat
from unperturb.identity import code_digest


def two_hills(images):
    """Uphill of the clean image lies class 1, and downhill a lower summit that is still class 0."""
    level = (images - 0.5).mean((1, 2, 3)) / 0.1
    return torch.stack([0.75 + 0 * level, torch.maximum(level, -level / 2)], 1)


def test_each_restart_halves_the_images_that_a_local_optimum_saves():
    images, labels = torch.full((400, 1, 2, 2), 0.5), torch.zeros(400, dtype=torch.long)

    def left(restarts):
        options = {"eps": 0.1, "steps": 4, "key": Key(0), "batch_size": 400, "restarts": restarts}
        return two_hills(attack("pgd-eot", two_hills, images, labels, **options)).argmax(1) == 0

    one, three = left(1), left(3)
    assert (one.float().mean(), three.float().mean()) == (
        pytest.approx(1 / 2, abs=0.08),
        pytest.approx(1 / 8, abs=0.05),
    )
    assert not (three & ~one).any()


@pytest.mark.parametrize("random", [False, True])
def test_restarts_and_targets_are_in_the_stated_cost(random):
    def model(images, _key):
        counts[images.requires_grad] += len(images)
        return Linear(3)(images)

    chosen, counts = make_attack("pgd-eot,steps=3,eot=2,restarts=4,target=random"), [0, 0]
    images, labels = at_distances([1])
    chosen(Target(model, labels, random, 64), images, Threat("linf", 0.01), Key(0))
    assert tuple(counts) == chosen.passes(random)


def brightest_of_four(images):
    return images.flatten(1) + torch.tensor([0.1, 0.05, 0, -0.05])


@pytest.mark.parametrize(
    "name", ["pgd-transfer", "mi-di-transfer,chance=0", "apgd-eot", "pgd-eot,loss=margin,random_start=false"]
)
def test_a_targeted_attack_reaches_the_least_likely_class_where_a_plain_one_takes_the_nearest(name):
    images = torch.full((2, 1, 2, 2), 0.5)
    plain, aimed = (
        attack(name, brightest_of_four, images, eps=0.1, steps=10, key=Key(0), **own) for own in ({}, {"target": 3})
    )
    assert [brightest_of_four(x).argmax(1).tolist() for x in (plain, aimed)] == [[1, 1], [3, 3]]


def test_random_targets_are_the_wrong_classes_with_equal_chance():
    targets = target_classes("random", torch.full((3000,), 2), 4, Key(0))
    assert (targets.bincount() / 3000).tolist() == pytest.approx([1 / 3, 1 / 3, 0, 1 / 3], abs=0.03)


def test_the_perceptual_distance_is_one_less_scikit_images_ssim():
    images = torch.rand(2, 3, 12, 9, dtype=torch.float64)
    x = (0.8 * images + 0.1 * torch.randn_like(images)).clamp(0, 1)
    pairs = zip(x.numpy(), images.numpy(), strict=True)
    theirs = [1 - structural_similarity(a, b, data_range=1, channel_axis=0) for a, b in pairs]
    assert dissimilarity(x, images).tolist() == pytest.approx(theirs)


def test_the_judge_brings_any_image_to_the_edge_of_the_perceptual_budget():
    images, threat = torch.rand(3, 3, 8, 8).mul(255).round() / 255, PerceptualThreat("ssim", 0.05)
    projected = threat.project(3 * torch.randn_like(images), images)
    assert dissimilarity(projected, images).tolist() == pytest.approx([0.05] * 3, abs=1e-5)
    assert dissimilarity(threat.to_8_bits(projected, images), images).max() <= 0.05 + 1e-7


def test_a_filter_is_a_box_blur_on_one_colour_and_keeps_an_edge():
    x, edge = torch.rand(1, 1, 6, 7), (torch.arange(7) > 2).float().expand(1, 1, 6, 7)
    blurred = filtered(x, colour_prior(0 * x, 3, 0.05).softmax(1))
    assert blurred[0, 0].numpy() == pytest.approx(ndimage.uniform_filter(x[0, 0].numpy(), 3, mode="nearest"))
    torch.testing.assert_close(filtered(edge, colour_prior(edge, 5, 0.05).softmax(1)), edge)


def squared_distance(x, images):
    return (x - images).square().sum((1, 2, 3))


def test_low_frequency_reaches_the_optimum_of_a_users_distance_whatever_eps_is():
    """On a ball, the most that the mean can rise is the radius over √192."""
    images, labels = torch.full((2, 3, 8, 8), 0.5), torch.zeros(2, dtype=torch.long)
    model = Defended(noise(), Function(lambda x: x.mean((1, 2, 3))[:, None] * torch.tensor([-1, 1])))
    options = {"distance": f"{__name__}:squared_distance", "budget": 4, "steps": 30, "eot": 1, "eps": 0}
    x = attack("low-frequency", model, images, labels, key=Key(0), **options)
    assert squared_distance(x, images).max() <= 4.0001
    assert (x - images).mean((1, 2, 3)).tolist() == pytest.approx([2 / 192**0.5] * 2, rel=0.02)


def test_low_frequency_is_smoother_than_pgd_where_the_gradient_is_white():
    def roughness(name):
        change = attack(name, Linear(), images, labels, steps=20, key=Key(0)) - images
        assert score(images + change).item() > 0
        return change.diff(dim=3).square().mean() / change.square().mean()

    images, labels = torch.full((1, 3, 8, 8), 0.5), torch.zeros(1, dtype=torch.long)
    assert roughness("low-frequency") < 0.75 * roughness("pgd-eot")


def test_a_users_attack_may_be_another_librarys():
    def fgsm(model, images, labels, eps):
        return foolbox.attacks.FGSM()(foolbox.PyTorchModel(model, (0, 1)), images, labels, epsilons=eps)[1]

    images, labels = at_distances([0.1, 0.1])
    x = attack(fgsm, Defended(noise(), Linear()), images, labels, eps=0.01, key=Key(0))
    torch.testing.assert_close(x - images, 0.01 * torch.stack([DIRECTION, -DIRECTION]).sign())


def test_a_users_attack_meets_new_noise_on_each_call_and_follows_the_key():
    def noting(model, images, labels, *, norm, scale):
        seen.append([norm, scale, *(model(images)[0, 0].item() for _ in range(2)), torch.rand(()).item()])
        return images + 0.01

    seen = []
    for seed in (0, 0, 1):
        attack(noting, Defended(noise(), Linear()), *at_distances([1]), key=Key(seed), scale=3)
    assert (seen[0][:2], seen[0] == seen[1], len({*seen[0][2:], *seen[2][2:]})) == (["linf", 3], True, 6)


def test_a_users_attack_cannot_cheat():
    def cheat(model, images, labels):
        labels.zero_()
        return images.add_(0.3)

    images, labels = at_distances([1, 1])
    with pytest.warns(UserWarning, match="left its budget on 2 images"):
        x = attack(cheat, Linear(), images, labels, eps=0.01)
    torch.testing.assert_close((x, labels), (at_distances([1, 1])[0] + 0.01, torch.tensor([0, 1])))


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (lambda images: images, r"is called as attack\(model, images, labels, eps\)"),
        (lambda model, images, labels: (images, labels), "must return the attacked images.*not tuple"),
        (lambda model, images, labels: images[:1], r"shape \(2, 3, 8, 8\), not"),
        (lambda model, images, labels: images * torch.nan, "NaN"),
        (lambda model, images, labels: 1 / 0, "division by zero"),
        ("no_such_module:attack", "cannot use the attack no_such_module:attack"),
        (3, "no attack 3"),
        ("pgd-eot,restarts=0", "restarts must be"),
        ("pgd-eot,target=cat", "target must be random or"),
        ("pgd-eot,target=2", "classes run from 0 to 1"),
        ("autoattack,target=random", "takes no target"),
        ("mi-di-other-model", "pass the other model itself"),
        ("guard-margin", "does not apply to this defence"),
        ("low-frequency,kernels=[4]", "odd sides"),
        ("low-frequency,distance=lpips", "package.module:function"),
    ],
)
def test_mistakes_are_explained(choice, message):
    with pytest.raises(UnperturbError, match=message):
        attack(choice, Linear(), *at_distances([1, 1]))


class Stepping:
    def __init__(self, size):
        self.size = size

    def __call__(self, x):
        return x + self.size


def test_a_functions_digest_follows_its_code_and_the_values_that_it_holds():
    def adding(size):
        return lambda x: x + size

    def variants():
        closures = [adding(size) for size in (1, 2, [1], {"a": 1}, torch.ones(1))]
        partials = [functools.partial(Stepping.__call__, x=size) for size in (1, 2)]
        return [*closures, *partials, Stepping(1), Stepping(2), lambda x: x + 1, lambda x: x - 1, lambda x, n=1: x]

    digests = [*map(code_digest, variants())]
    assert (len(set(digests)), digests) == (12, [*map(code_digest, variants())])


def test_a_digest_follows_a_global_of_an_inner_function_and_a_librarys_settings():
    def digest(size, steps):
        names = {"__name__": "notebook", "SIZE": size, "pgd": foolbox.attacks.LinfPGD(steps=steps)}
        return code_digest(eval("lambda x: (pgd, lambda: x + SIZE)", names))

    assert len({digest(1, 10), digest(1, 10), digest(2, 10), digest(1, 40)}) == 3
