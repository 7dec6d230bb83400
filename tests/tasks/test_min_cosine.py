"""An embedding on a circle, which an ℓ2 budget turns by exactly that angle."""

import math

import pytest
import torch
from toys import at_distances, score

from unperturb import Key, UnperturbError, attack, evaluate

IMAGES = at_distances([0.5, 1.5, 2.0])[0]
BUDGET = {"norm": "l2", "eps": 0.3, "draws": 1}


def embedding(images):
    return 3 * torch.stack([score(images).cos(), score(images).sin()], 1)


@pytest.mark.parametrize("name", ["pgd-eot", "pgd-eot,random_start=false"])
@pytest.mark.parametrize(("angle", "left"), [(0.28, 0), (0.32, 1)])
def test_one_image_is_lost_exactly_if_the_budget_reaches_the_cosine(name, angle, left):
    report = evaluate(IMAGES[:1], embedding, [], [name], min_cosine=math.cos(angle), steps=10, **BUDGET)
    assert (report["task"], [row["accuracy"] for row in report["results"]]) == ("embed", [1, left, left])
    assert "gallery" not in report["verdict"]


def test_such_a_run_grows_and_lists_each_cosine(tmp_path):
    for count in (1, 3):
        evaluate(IMAGES, embedding, [], ["pgd-eot"], min_cosine=0.5, count=count, steps=10, out=tmp_path, **BUDGET)
    assert (tmp_path / "predictions.csv").read_text("utf-8").count(f"cosine={math.cos(0.3):.3f}") == 6


def test_attack_takes_it():
    moved = attack("pgd-eot", embedding, IMAGES[:1], min_cosine=0.9, norm="l2", eps=0.3, steps=10, key=Key(0))
    assert (score(moved) - score(IMAGES[:1])).abs() == pytest.approx(0.3, abs=1e-3)
    with pytest.raises(UnperturbError, match="below 1"):
        attack("pgd-eot", embedding, IMAGES, min_cosine=80)


def test_another_task_refuses_it():
    with pytest.raises(UnperturbError, match="--min-cosine is for the task embed"):
        evaluate(IMAGES, embedding, [], ["none"], task="classify", min_cosine=0.8)


def test_a_gallerys_verdict_names_the_option():
    verdict = evaluate(IMAGES, embedding, [], ["none"], task="embed")["verdict"]
    assert "small gallery flatters" in verdict
    assert "--min-cosine" in verdict
