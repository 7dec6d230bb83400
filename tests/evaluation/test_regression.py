"""`--fail-under` and `--baseline`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import DIRECTION, Function, Linear, at_distances, save_data

from unperturb import UnperturbError, evaluate
from unperturb.cli.app import run
from unperturb.evaluation.regression import Baseline

pytestmark = pytest.mark.usefixtures("scratch_folder")
COMMAND = "evaluate --data data.npz --classifier toys:linear --attack pgd-transfer --steps 8"
OPTIONS = {"methods": [], "attacks": ["pgd-transfer,steps=8"]}


@pytest.mark.parametrize(("floor", "status"), [("75", 0), ("75.1%", 3)])
def test_a_floor_sets_the_exit_status_and_names_the_row(floor, status, capsys):
    save_data(count=32)
    assert run(f"{COMMAND} --method none --fail-under your-model={floor} --out out".split()) == status
    named = "the bare model against your-model (pgd-transfer): accuracy is 75.0%, under 75.1%"
    assert [named in text for text in (capsys.readouterr().err, Path("out/report.html").read_text("utf-8"))] == [
        status == 3
    ] * 2


@pytest.mark.parametrize("floor", [{"your-model": 60}, "your-model=60", ["your-model=60", "your-model=0"]])
def test_a_floor_holds_for_every_defence_and_not_for_the_bare_model(floor):
    images, labels = at_distances([0.2] * 4)
    methods = {"mirror": lambda x: x.flip(3), "idle": lambda x: x}
    data = images + images.flip(3) - 0.5, labels
    (failure,) = evaluate(data, Linear(), methods, ["pgd-transfer"], fail_under=floor)["failures"]
    assert [failure[name] for name in ("method", "attacker", "value", "limit")] == ["idle", "your-model", 0, 0.6]


@pytest.mark.parametrize(
    ("floor", "message"),
    [
        ("60", "ATTACKER=PERCENT"),
        ("your-model=nan", "ATTACKER=PERCENT"),
        ("your-model=101", "from 0 to 100"),
        ("your-model=0.6", "write 60"),
        ("thief=60", "no attacker 'thief'"),
        ("insider=10", "this run tries your-model"),
        ("honest=10", "this run tries your-model"),
    ],
)
def test_a_floor_that_could_not_fail_is_refused_before_the_work(floor, message, capsys):
    save_data()
    assert run(f"{COMMAND} --method none --fail-under {floor} --out out".split()) == 2
    assert (message in capsys.readouterr().err, Path("out").exists()) == (True, False)


@pytest.mark.parametrize(
    ("steps", "floor", "caveat"), [(8, 10, "Do not rely on that yet"), (20, 70, "That may be luck"), (20, 10, "\n")]
)
def test_a_pass_says_if_the_attack_or_the_interval_cannot_show_it(steps, floor, caveat):
    data = at_distances([0.1, 2, 2, 2] * 4)
    report = evaluate(data, Linear(), [], ["pgd-transfer"], steps=steps, fail_under={"your-model": floor})
    assert report["verdict"].partition(f"passed for your-model={floor}.")[2].lstrip(" ").startswith(caveat)


@pytest.mark.parametrize(("count", "shows"), [(4, False), (8, True)])
def test_a_baseline_that_is_too_small_to_fail_is_not_said_to_pass(count, shows):
    data = at_distances(torch.linspace(0.1, 2, count))
    evaluate(data, Linear(), **OPTIONS, out="old")
    verdict = evaluate(data, Linear(), **OPTIONS, baseline="old")["verdict"]
    assert ("none is clearly worse" in verdict, "shows nothing" in verdict) == (shows, not shows)


def touchy():
    """It gives the clean answers of `Linear`, and an attack moves it three times as far."""
    across = DIRECTION * torch.tensor([1, -1]).repeat(4)
    return Function(lambda x: Linear()(x + 3 * ((x - 0.5) * across).sum((1, 2, 3), keepdim=True) * DIRECTION))


def test_a_worse_model_fails_against_its_baseline_on_the_baselines_images(capsys):
    save_data(count=80)
    assert run(f"{COMMAND} --method none --count 60 --out old".split()) == 0
    command = COMMAND.replace("toys:linear", f"{__name__}:touchy")
    assert run(f"{command} --method none --baseline old/report.json --out new".split()) == 3
    assert "Failed --baseline: the bare model against your-model (pgd-transfer)" in capsys.readouterr().err
    report = json.loads(Path("new/report.json").read_text())
    assert report["data"]["count"] == 60
    assert report["baseline"] == {"images": 60, "figures": 3, "largest_drop": pytest.approx(10 / 60)}


def test_a_large_drop_that_may_be_luck_is_named():
    save_data(count=80)
    assert run(f"{COMMAND} --method none --count 16 --out old".split()) == 0
    command = COMMAND.replace("toys:linear", f"{__name__}:touchy")
    assert run(f"{command} --method none --baseline old/report.json --out new".split()) == 0
    assert "But one fell by" in json.loads(Path("new/report.json").read_text())["verdict"]


def test_the_baseline_may_be_the_report_that_the_run_replaces_as_it_grows():
    evaluate(save_data(), Linear(), count=12, out="out", **OPTIONS)
    more = OPTIONS | {"methods": ["jpeg"], "count": 20}
    report = evaluate("data.npz", Linear(), out="out", baseline="out/report.json", **more)
    assert (report["failures"], report["baseline"]["images"]) == ([], 12)
    assert "not compared: jpeg." in report["warnings"][0]["message"]


def test_images_are_paired_by_their_content_and_not_by_their_place():
    images, labels = at_distances(torch.linspace(0.1, 0.8, 40))
    evaluate((images, labels), Linear(), out="old", **OPTIONS)
    report = evaluate((images[:16].flip(0), labels[:16].flip(0)), Linear(), baseline="old", **OPTIONS)
    assert (report["results"][-1]["accuracy"], report["failures"], report["baseline"]["images"]) == (0, [], 16)


def test_a_model_that_scores_zero_either_way_fails_if_its_images_fall_sooner():
    data = at_distances(torch.linspace(0.1, 0.3, 16))
    options = {"methods": [], "attacks": ["fmn-transfer"]}
    evaluate(data, Linear(), out="old", **options)
    (failure,) = evaluate(data, touchy(), baseline="old", **options)["failures"]
    assert (failure["attack"], failure["value"] / failure["limit"]) == ("falls_at", pytest.approx(1 / 3, 0.1))


def without_scores(report):
    return {name: value for name, value in report.items() if name != "images"}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"baseline": "missing.json"}, "cannot use missing.json"),
        (None, {"baseline": "data.npz"}, "cannot use data.npz"),
        (None, {"baseline": "old/run.json"}, "cannot use"),
        (lambda report: [], {}, "damaged"),
        (lambda report: report | {"images": report["images"] | {"fingerprints": ["a"]}}, {}, "damaged"),
        (without_scores, {}, "too old"),
        (None, {"eps": "4/255"}, "it was ℓ∞ 8/255, and is now ℓ∞ 4/255"),
        (None, {"ignore_labels": True}, "another reference"),
        (None, {"data": at_distances([1, 2])}, "none of these images"),
        (None, {"attacks": ["pgd-transfer,steps=9"]}, "none of these attacks"),
    ],
)
def test_a_baseline_that_says_nothing_is_refused_before_the_work(change, options, message):
    old = evaluate(save_data(count=4), Linear(), out="old", **OPTIONS)
    Path("old.json").write_text(json.dumps(change(old) if change else old))
    with pytest.raises(UnperturbError, match=message):
        evaluate(
            **{"data": "data.npz", "classifier": Linear(), "baseline": "old.json", "out": "new"} | OPTIONS | options
        )
    assert not Path("new").exists()


def simulated(random, chances, draws, least):
    """A report in which each draw of each row and image is right by its chance."""
    scores = random.binomial(draws, chances) / draws
    return {
        "reference": "labels",
        "threat": {"norm": "linf", "eps": "8/255", "eps_value": 8 / 255},
        "attacks": {},
        "results": [{"method": "it", "attack": str(row), "attacker": None} for row in range(len(scores))],
        "falls_at": {"images": least * random.lognormal(0, 0.3, len(least))},
        "images": {
            "fingerprints": range(len(least)),
            "scores": {"it": {str(n): own for n, own in enumerate(scores)}},
        },
    }


def alarms(runs, rows, count, draws, chances, drop=0):
    """For each run, the rows that fail. Only the first row is truly worse, by `drop`."""
    random = np.random.default_rng(0)
    for _ in range(runs):
        before, least = random.uniform(*chances, (rows, count)), random.lognormal(-6, 1, count)
        after = before - drop * (np.arange(rows) == 0)[:, None]
        old, new = simulated(random, before, draws[0], least), simulated(random, after, draws[1], least)
        yield [failure["attack"] for failure in Baseline.of(old).compare(new)[1]]


@pytest.mark.parametrize(
    ("rows", "count", "draws", "chances"),
    [
        (1, 500, (1, 1), (0.5, 0.5)),
        (10, 300, (1, 1), (0.5, 0.5)),
        (5, 32, (4, 4), (0, 1)),
        (3, 24, (1, 100), (0.95, 0.95)),
    ],
)
def test_at_most_one_run_in_twenty_raises_a_false_alarm(rows, count, draws, chances):
    assert sum(map(bool, alarms(1000, rows, count, draws, chances))) <= 50


def test_a_drop_of_ten_points_in_one_row_of_thirty_is_caught():
    assert sum("0" in failed for failed in alarms(100, 30, 500, (4, 4), (0.85, 1), drop=0.1)) >= 90
