"""Each task's answer, agreement and margin, and an evaluation of each on a model whose weak points are known."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import DIRECTION, at_distances, score

from unperturb import Key, UnperturbError, attack, evaluate, tune
from unperturb.tasks.classify import Binary, Classify
from unperturb.tasks.detect import Detect
from unperturb.tasks.embed import Embed
from unperturb.tasks.multilabel import Multilabel
from unperturb.tasks.outputs import choose_task

# In ℓ2, a budget of 0.5 crosses the boundary from exactly the first two.
IMAGES = at_distances([0.3, 0.4, 0.7, 0.9])[0]
BOX = [0.0, 0, 4, 4]


def binary(images):
    return 10 * score(images)


def multilabel(images):
    return {"logits": torch.stack([10 * score(images), 0 * score(images) + 3, 0 * score(images) - 3], 1)}


def detector(images):
    """As torchvision's: one box, whose confidence falls to a half at the boundary, and whose class is its side."""
    return [
        {
            "boxes": torch.tensor([BOX]),
            "labels": (level > 0).long()[None],
            "scores": (10 * level.abs()).sigmoid()[None],
        }
        for level in score(images)
    ]


@pytest.mark.parametrize(
    ("model", "task", "found"),
    [(binary, None, "binary"), (multilabel, "multilabel", "multilabel"), (detector, None, "detect")],
)
def test_the_attack_wins_exactly_the_images_within_its_reach(model, task, found, tmp_path):
    attacks = ["pgd-eot,step_size=0.006,steps=8,random_start=false", "autoattack-transfer,steps=2"]
    report = evaluate(IMAGES, model, [], attacks, task=task, norm="l2", eps=0.5, draws=1, out=tmp_path)
    assert (report["task"], report["reference"]) == (found, "clean-answers")
    assert [row["accuracy"] for row in report["results"] if row["attack"] in ("none", "worst")] == [1, 0.5]
    left_out = [each["message"] for each in report["warnings"] if each["code"] == "not-applicable"]
    assert [f"does not apply to the task {found}" in each for each in left_out] == [True] * (found != "binary")
    assert "Agreement in percent" in (tmp_path / "report.html").read_text("utf-8")


def embedding(images):
    """A point on a circle, at an angle that is the image's place along one direction."""
    angle = score(images)
    return {"pooler_output": torch.stack([angle.cos(), angle.sin()], 1)}


def test_an_embedding_is_lost_once_it_passes_half_way_to_its_neighbour():
    images = 0.5 + torch.tensor([-1.5, -0.1, 0.1, 1.5])[:, None, None, None] * DIRECTION
    report = evaluate(images, embedding, [], ["pgd-eot"], norm="l2", eps=0.3, steps=10, draws=1)
    assert (report["task"], [row["accuracy"] for row in report["results"]]) == ("embed", [1, 0.5, 0.5])
    moved = score(attack("pgd-eot", embedding, images, norm="l2", eps=0.3, steps=10, key=Key(0)))
    assert (moved[1] > 0, moved[2] < 0) == (True, True)


@pytest.mark.parametrize(
    ("model", "task"), [(binary, None), (multilabel, "multilabel"), (embedding, None), (detector, None)]
)
def test_every_task_is_tuned(model, task):
    images = at_distances(torch.linspace(0.5, 1.5, 8))[0]
    options = {"denoiser": "small_models:gaussian", "task": task, "eps": "1/255", "steps": 2, "max_drop": 1}
    assert tune(images, model, "one-shot", tries=["sigma=0.01,20"], **options)["chosen"] == "sigma=0.01"


def test_an_attack_that_does_not_apply_says_so():
    with pytest.raises(UnperturbError, match="does not apply to the task detect"):
        evaluate(IMAGES, detector, [], ["autoattack"])
    with pytest.raises(UnperturbError, match="does not apply to the task multilabel"):
        attack("autoattack", multilabel, IMAGES, task="multilabel")


@pytest.mark.parametrize(
    "task", [Classify(), Binary(), Multilabel(), Embed(), Detect()], ids=lambda task: task.name
)
@given(st.integers(0, 999))
def test_the_margin_is_positive_exactly_where_the_answer_is_wrong(task, seed):
    def outputs(noise):
        if task.name != "detect":
            return task.read(noise[:, 0, : 1 if task.name == "binary" else 6], 8)
        corners = noise[..., :2].abs() / 4
        return task.read(torch.cat([corners, corners + 1, (noise[..., 4:5] > 0).float(), 3 * noise[..., 5:]], 2), 8)

    noise, change = (Key(seed).fold(n).normal(torch.empty(8, 2, 6)) for n in range(2))
    clean, attacked = outputs(noise), outputs(noise + change / 2)
    task = task.fitted([clean])
    reference = task.reference(clean)
    assert task.agrees(task.answers(clean), reference).all()
    assert torch.equal(
        task.loss("margin", attacked, reference) > 0, ~task.agrees(task.answers(attacked), reference)
    )


@pytest.mark.parametrize(
    ("found", "right"),
    [
        ([[0, 0, 4, 3, 1, 2]], True),
        ([[0, 0, 4, 1.9, 1, 2]], False),
        ([[*BOX, 2, 2]], False),
        ([[*BOX, 1, -0.1]], False),
        ([[*BOX, 1, 0.1], [9, 9, 10, 10, 3, 5]], True),
    ],
)
def test_a_box_is_found_by_its_overlap_its_class_and_its_confidence(found, right):
    task = Detect()
    reference = task.reference(task.read(torch.tensor([[[*BOX, 1, 2]]]), 1))
    assert task.agrees(task.read(torch.tensor([found]).float(), 1), reference).item() == right


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (torch.zeros(1, 5), "classify"),
        (torch.zeros(1), "binary"),
        ((torch.zeros(1, 5), torch.zeros(1, 8, 2, 2)), "classify"),
        ({"logits": torch.zeros(1, 5), "features": torch.zeros(1, 8)}, "classify"),
        ({"pred": torch.zeros(1, 5), "features": torch.zeros(1, 8)}, "classify"),
        ({"image_embeds": torch.zeros(1, 5)}, "embed"),
        ({"logits": torch.zeros(1, 9, 5), "pred_boxes": torch.zeros(1, 9, 4)}, "detect"),
    ],
)
def test_the_task_is_guessed_from_the_output(returned, expected):
    assert choose_task(None, None, returned).name == expected


def test_two_outputs_that_could_each_be_the_answer_are_refused():
    with pytest.raises(UnperturbError, match="several outputs"):
        choose_task(None, None, {"a": torch.zeros(1, 5), "b": torch.zeros(1, 8)})


@pytest.mark.parametrize(("first", "expected"), [(torch.zeros(1), "binary"), (torch.zeros(1, 5), "classify")])
def test_the_first_of_a_tuples_outputs_is_the_answer(first, expected):
    with pytest.warns(UserWarning, match="the first is taken"):
        assert choose_task(None, None, (first, torch.zeros(1, 8))).name == expected


def test_a_detector_that_finds_nothing_is_not_called_safe():
    with pytest.raises(UnperturbError, match="finds nothing with confidence"):
        evaluate(at_distances([0.001] * 2)[0], detector, [], ["pgd-eot"], eps=0.001, steps=1)


def test_an_attack_on_a_detector_goes_on_after_the_first_box_is_gone():
    """One of two boxes has changed its class. The other is still to be lowered, and the wrong one raised."""
    task, far = Detect(), [9, 9, 12, 12]
    reference = task.reference(task.read(torch.tensor([[[*BOX, 1, 2], [*far, 1, 2]]]), 1))
    found = torch.tensor([[[*BOX, 2, 1], [*far, 1, 2]]], requires_grad=True)
    loss = task.loss("log-odds", task.read(found, 1), reference)
    assert loss > task.loss("log-odds", reference, reference)
    assert torch.autograd.grad(loss, found)[0][0, :, 5].tolist() == pytest.approx([1, -1])
