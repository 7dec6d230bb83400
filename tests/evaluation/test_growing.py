"""A finished run takes more images, methods, attacks and budgets, and redoes nothing."""

import json
from pathlib import Path

import pytest
import torch
from toys import Function, Linear, at_distances, noise, save_data, untimed

from unperturb import UnperturbError, evaluate
from unperturb.cli.app import run

pytestmark = pytest.mark.usefixtures("scratch_folder")
FIRST = {"methods": ["one-shot"], "attacks": ["pgd-transfer"], "count": 6}
OPTIONS = {"denoiser": "small_models:gaussian", "steps": 3, "eot": 1, "draws": 2, "batch_size": 4}


def attempt(out, **options):
    return evaluate(save_data(), Linear(), **{**OPTIONS, **FIRST, **options}, out=out)


def units():
    return {path: path.stat().st_mtime_ns for path in Path("out/shards").iterdir()}


def predictions(out):
    return sorted(Path(out, "predictions.csv").read_text().splitlines())


@pytest.mark.parametrize(
    "more",
    [
        {"count": 11},
        {"methods": ["bit-depth", "one-shot"]},
        {"attacks": ["pgd-eot", "pgd-transfer,loss=margin", "pgd-transfer"]},
        {"eps": "4/255,8/255"},
    ],
    ids=lambda more: next(iter(more)),
)
def test_a_grown_run_gives_the_predictions_of_a_whole_one_and_keeps_its_work(more):
    attempt("out")
    before = units()
    grown, whole = attempt("out", **more), attempt("whole", **more)
    assert before.items() < (after := units()).items()
    assert predictions("out") == predictions("whole")
    assert [row["accuracy"] for row in grown["results"]] == [row["accuracy"] for row in whole["results"]]
    # No unit of the first run was left unused, and the grown run resumes in its turn.
    for path in before:
        path.unlink()
    assert untimed(attempt("out", **more)) == untimed(grown)
    assert units().keys() == after.keys()
    with pytest.raises(UnperturbError, match="a run can only grow"):
        attempt("out")


def test_a_new_method_is_scored_on_the_stored_transferred_images():
    gradients = []
    model = Function(lambda x: gradients.append(len(x) * x.requires_grad) or Linear()(x))

    def taken(methods):
        gradients.clear()
        evaluate(at_distances([0.1] * 4), model, methods, ["pgd-transfer"], steps=10, out="out")
        return sum(gradients)

    assert [taken(["jpeg"]), taken(["jpeg", "bit-depth"])] == [8 + 40, 8]  # 8 for the examination and the probes


def test_an_attack_that_stopped_at_the_boundary_is_not_transferred_to_a_later_method():
    attempt("out", methods=[], attacks=["pgd-transfer,step_size=0.004"], steps=8)
    for out in ("out", "whole"):
        attempt(out, attacks=["pgd-transfer,step_size=0.004"], steps=8)
    assert predictions("out") == predictions("whole")


def test_more_images_are_refused_where_each_answer_depends_on_them_all():
    images, options = torch.rand(6, 3, 8, 8), {"task": "embed", "out": "out"}
    evaluate(images, torch.nn.Flatten(), [], [], count=3, **options)
    with pytest.raises(UnperturbError, match="more images would change"):
        evaluate(images, torch.nn.Flatten(), [], [], count=6, **options)


def test_saved_attacks_and_certificates_grow_too():
    models = f"--data {save_data()} --classifier toys:linear --batch-size 4"
    commands = {
        "adv": "attack --steps 3 --draws 1",
        "out": "evaluate --method none --draws 1 --adversarial adv/adversarial.npz",
        "proof": "certify --denoiser small_models:gaussian --draws 20 --guess-draws 4",
    }
    for out, command in commands.items():
        assert [run(f"{command} {models} --count {count} --out {out}".split()) for count in (3, 7)] == [0, 0]
    made, scored = (json.loads(Path(out, "report.json").read_text())["results"] for out in ("adv", "out"))
    assert [(row["count"], row["accuracy"]) for row in scored] == [(7, row["accuracy"]) for row in made]
    assert len(list(Path("proof/shards").iterdir())) == 7


def test_an_edited_attack_is_another_attack():
    def shifting(size):
        return {"mine": lambda model, images, labels: images + size}

    for _ in range(2):
        attempt("out", methods={"noisy": noise()}, attacks=shifting(0.01))
    with pytest.raises(UnperturbError, match="attacks mine code changed"):
        attempt("out", methods={"noisy": noise()}, attacks=shifting(0.02))
