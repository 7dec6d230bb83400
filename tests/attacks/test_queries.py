"""RayS and HopSkipJump, on linear models whose least perturbation is known."""

import pytest
import torch
from toys import Linear, at_distances, noise, score

from unperturb import Defended, Key, UnperturbError, attack, evaluate

BOTH = pytest.mark.parametrize(("name", "norm"), [("rays", "linf"), ("hop-skip-jump", "l2")])
EPS = {"linf": 0.02, "l2": 0.02 * 192**0.5}  # either moves the toys' score by at most REACH
REACH = EPS["l2"]


def right(images, labels):
    return (score(images) > 0) == labels


def size(x, images, norm):
    return (x - images).flatten(1).norm(torch.inf if norm == "linf" else 2, dim=1)


class Counting(Linear):
    asked = 0

    def forward(self, images):
        self.asked += len(images)
        return super().forward(images)


@BOTH
def test_it_wins_what_the_budget_allows_and_returns_its_best_attempt_elsewhere(name, norm):
    images, labels = at_distances([share * REACH for share in (-0.5, 0.2, 0.4, 0.6, 1.05, 1.5)])
    x = attack(name, Linear(), images, labels, norm=norm, eps=EPS[norm], key=Key(0))
    assert right(x, labels).tolist() == [False] * 4 + [True] * 2
    assert torch.equal(x[0], images[0])
    assert size(x, images, norm)[1:].tolist() == pytest.approx([EPS[norm]] * 5, rel=1e-4)
    assert ((score(images).abs() - score(x).abs())[4:] > 0.6 * REACH).all()


@BOTH
def test_it_learns_nothing_from_scores_or_from_its_batch_and_repeats_nothing_without_noise(name, norm):
    def votes(images):
        return 3.0 * torch.eye(2)[(score(images) > 0).long()] - 1

    images, labels = at_distances([0.3 * REACH, 0.1 * REACH, 2 * REACH])
    options = {"norm": norm, "eps": EPS[norm], "steps": 120}
    x = attack(name, Linear(), images, labels, key=Key(0), **options)
    assert torch.equal(x, attack(name, votes, images, labels, key=Key(0), repeats=3, batch_size=2, **options))
    assert torch.equal(x[2:], attack(name, Linear(), images[2:], labels[2:], key=Key(0, [2]), **options))
    assert not torch.equal(x, attack(name, Linear(), images, labels, key=Key(1), **options))


@BOTH
@pytest.mark.parametrize("random", [False, True])
def test_steps_is_the_number_of_queries_and_a_won_image_costs_no_more(name, norm, random):
    def cost(distance, steps):
        model = Counting()
        whole = Defended(noise(0.002), model) if random else model
        attack(name, whole, *at_distances([distance]), norm=norm, eps=EPS[norm], steps=steps, repeats=2, key=Key(0))
        return model.asked

    assert cost(2 * REACH, 150) - cost(2 * REACH, 1) == 149
    assert cost(0.05 * REACH, 300) == cost(0.05 * REACH, 1000)


def test_each_refuses_the_other_norm_and_a_target():
    data = Linear(3), *at_distances([1])
    with pytest.raises(UnperturbError, match="hop-skip-jump"):
        attack("rays", *data, norm="l2")
    with pytest.raises(UnperturbError, match="rays"):
        attack("hop-skip-jump", *data)
    with pytest.raises(UnperturbError, match="takes no target"):
        attack("rays", *data, target=2)


def test_it_starts_from_another_image_where_all_noise_has_one_class():
    def calm(images):
        is_calm = (images - 0.5).abs().amax((1, 2, 3)) < 0.3
        return torch.stack([0 * score(images), torch.where(is_calm, score(images), -1)], 1)

    images, labels = at_distances([0.3 * REACH, 0.3 * REACH])
    x = attack("hop-skip-jump", calm, images, labels, norm="l2", eps=REACH, steps=100, key=Key(0))
    assert calm(x).argmax(1)[0] == 1 != labels[0]


def curve_and_score(report, method):
    (curve,) = (each for each in report["progress"] if each["method"] == method)
    (row,) = (each for each in report["results"] if (each["method"], each["attack"]) == (method, "rays"))
    return curve, row["accuracy"]


def test_the_curve_gives_the_accuracy_after_each_number_of_queries():
    data = at_distances(torch.linspace(-0.05, 0.6, 12) * REACH)
    whole, short = (evaluate(data, Linear(), (), {"rays": f"rays,steps={n}"}, eps=0.02) for n in (199, 101))
    curve, accuracy = curve_and_score(whole, "none")
    at = dict(zip(curve["steps"], curve["accuracy"], strict=True))
    assert at[0] == pytest.approx(11 / 12)
    assert at[0] > at[100] > at[198] == pytest.approx(accuracy)
    assert at[100] == pytest.approx(curve_and_score(short, "none")[1])


def test_a_lucky_draw_is_no_win():
    """A fifth of the answers are wrong whatever the image, so within 100 queries every image has had one."""

    def fickle(images, key):
        return torch.where(key.normal(images)[:, :1, :1, :1] > 0.84, 1 - images, images)

    data = at_distances([4 * REACH] * 60)
    report = evaluate(data, Linear(), {"fickle": fickle}, "rays", steps=100, eps=0.02, draws=10)
    curve, accuracy = curve_and_score(report, "fickle")
    assert accuracy == pytest.approx(0.8, abs=0.06)
    assert curve["accuracy"][-1] == pytest.approx(0.8, abs=0.15)


def test_repeats_see_through_answers_that_are_sometimes_wrong():
    signs = torch.tensor([1, -1, -1, 1, 1, 1, -1, 1]).repeat_interleave(24).view(3, 8, 8)

    def blocks(images):
        level = ((images - 0.5) * signs).mean((1, 2, 3))
        return torch.stack([-level, level], 1)

    def fickle(images, key):
        return torch.where(key.normal(images)[:, :1, :1, :1] > 1, 1 - images, images)

    images, model = (0.5 + 0.012 * signs).repeat(10, 1, 1, 1), Defended(fickle, blocks)
    once, voted = (attack("rays", model, images, eps=0.02, steps=600, repeats=n, key=Key(0)) for n in (1, 10))
    assert blocks(voted).argmax(1).sum() < blocks(once).argmax(1).sum() / 2
