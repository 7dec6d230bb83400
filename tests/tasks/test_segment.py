"""A model that classes each pixel by its own brightness, so that every share is known exactly."""

import csv
import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from unperturb import Key, UnperturbError, attack, evaluate, screen
from unperturb.evaluation.statistics import always_right
from unperturb.tasks.segment import Segment

# Three of these eight levels are within 0.1 of the boundary at a half.
LEVELS = torch.tensor([0.1, 0.3, 0.45, 0.47, 0.56, 0.7, 0.8, 0.9])
IMAGES = torch.stack([LEVELS.roll(n).repeat_interleave(2).expand(3, 16, 16) for n in range(3)])
BUDGET = {"eps": 0.1, "draws": 1}


def logit(images):
    return 20 * (images.mean(1, keepdim=True) - 0.5)


def logits(images):
    return torch.cat([-logit(images), logit(images), 0 * logit(images) - 9], 1)


def accuracies(report):
    return [row["accuracy"] for row in report["results"]]


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (logits, "segment"),
        (lambda x: logits(x).softmax(1), "segment"),
        (lambda x: logits(x).permute(0, 2, 3, 1), "segment"),
        (lambda x: logits(x).softmax(1).permute(0, 2, 3, 1), "segment"),
        (logit, "segment"),
        (lambda x: logit(x).sigmoid(), "segment"),
        (lambda x: logit(x).sigmoid()[:, 0], "segment"),
        (lambda x: {"aux": -logits(x), "out": logits(x)}, None),
        (lambda x: {"logits": functional.avg_pool2d(logits(x), 2)}, None),
    ],
)
def test_the_figure_is_the_share_of_pixels_out_of_reach(model, task):
    report = evaluate(IMAGES, model, [], ["pgd-eot,steps=8"], task=task, **BUDGET)
    assert (report["task"], accuracies(report)) == ("segment", [1, 5 / 8, 5 / 8])
    assert [each for each in report["warnings"] if each["code"] != "still-rising"] == []
    assert "share of an image's pixels" in report["verdict"]


def test_images_of_several_sizes_count_alike_and_the_run_grows(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number, (height, repeats) in enumerate([(9, 2), (16, 1), (12, 3), (20, 5)]):
        pixels = (255 * LEVELS).round().byte().repeat(height, repeats)
        Image.fromarray(pixels.numpy()).save(folder / f"{number}.png")
    options = {"task": "segment", "size": "native", "out": tmp_path / "run", **BUDGET}
    for count in (2, 4):
        report = evaluate(str(folder), logits, [], ["pgd-eot,steps=8"], count=count, **options)
        assert accuracies(report) == [1, 5 / 8, 5 / 8]
    with (tmp_path / "run" / "predictions.csv").open(encoding="utf-8") as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["reference"], last["predictions"]) == ("0:50%+1:50%", "1:63%+0:37%")


@pytest.mark.parametrize("name", ["log-odds", "ce", "margin"])
def test_the_loss_leaves_won_pixels_alone_and_rises_with_each_win(name):
    task, reference = Segment(), torch.zeros(1, 1, 3, dtype=torch.int8)
    losses = []
    for won in range(4):
        outputs = torch.zeros(1, 4, 1, 3)
        outputs[0, 0, 0] = 0.1 - 0.2 * (torch.arange(3) < won)
        losses.append(task.loss(name, outputs.requires_grad_(), reference))
        if won < 3:
            moved = torch.autograd.grad(losses[-1], outputs)[0].any(1).flatten()
            assert moved.tolist() == [pixel >= won for pixel in range(3)]
    assert all(before < after for before, after in itertools.pairwise(losses))
    assert name != "margin" or [bool(loss > 0) for loss in losses] == [False, False, False, True]


@pytest.mark.parametrize("name", ["pgd-eot,steps=8", "apgd-eot,steps=8", "square,steps=1000"])
def test_an_attack_does_not_stop_at_half_of_the_pixels(name):
    report = evaluate(torch.full((1, 1, 4, 4), 0.55), logits, [], [name], task="segment", **BUDGET)
    assert accuracies(report) == [1, 0, 0]


def test_attack_takes_a_segmenter():
    moved = attack("pgd-eot", logits, IMAGES, task="segment", eps=0.1, steps=8, key=Key(0))
    assert ((logit(moved) > 0) == (logit(IMAGES) > 0)).float().mean() == 5 / 8


@pytest.mark.parametrize("model", [logits, lambda x: logits(x).softmax(1), lambda x: logit(x).sigmoid()])
def test_a_users_method_may_be_a_purifier_or_a_whole_segmenter(model):
    methods = {"purifier": lambda x: x - 0.08, "whole": lambda x: model(x - 0.08)}
    methods["larger"] = lambda x: functional.interpolate(x - 0.08, scale_factor=2)
    report = evaluate(IMAGES, model, methods, ["none"], task="segment", draws=1)
    assert accuracies(report) == [1, 7 / 8, 7 / 8, 7 / 8]


def test_under_noise_each_pixel_votes_and_the_worst_draw_counts():
    methods = {"noise": lambda x: x + 0.1 * torch.randn_like(x)}
    row = evaluate(IMAGES, logits, methods, ["none"], task="segment", draws=20)["results"][-1]
    expected = torch.special.ndtr((LEVELS - 0.5).abs() / (0.1 / 3**0.5)).mean().item()
    assert row["accuracy"] == pytest.approx(expected, abs=0.01)
    assert 0.8 < row["worst_of"]["accuracy"] < row["accuracy"] < 0.98 < row["majority_vote"]["accuracy"]


@pytest.mark.parametrize("tries", [1, 2, 5])
def test_the_worst_of_several_shares_is_the_mean_over_all_choices(tries):
    shares = np.array([0.9, 0.2, 0.5, 0.5, 1])
    expected = np.mean([min(chosen) for chosen in itertools.combinations(shares, tries)])
    assert always_right(shares[None], tries) == pytest.approx([expected])


def test_a_segmenter_is_screened():
    images = torch.rand(24, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    options = {"task": "segment", "denoiser": "small_models:gaussian", "false_alarms": 0.2}
    assert len(screen(IMAGES, logits, clean=images, **options).flagged) == len(IMAGES)


@pytest.mark.parametrize(
    ("model", "task", "cause"),
    [
        (logits, None, "name the task"),
        (lambda x: logits(x).argmax(1), "segment", "argmax"),
        (lambda x: logits(x).mean((2, 3)), "segment", "height, width"),
        (lambda x: logit(x).repeat(1, 2, 1, 1).sub(3).sigmoid(), "segment", "a sigmoid for each class"),
        (lambda x: {"masks": logits(x), "classes": x[:, :2, 0]}, "segment", "one tensor"),
    ],
)
def test_other_outputs_are_refused(model, task, cause):
    with pytest.raises(UnperturbError, match=cause):
        evaluate(IMAGES, model, [], ["none"], task=task)
