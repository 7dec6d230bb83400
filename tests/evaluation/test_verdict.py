"""What a report says in words, and how it shows in a notebook."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from toys import Function, Linear, at_distances, save_data

from unperturb import UnperturbError, evaluate
from unperturb.cli.app import run
from unperturb.evaluation.reports.verdict import verdict

pytestmark = pytest.mark.usefixtures("scratch_folder")
PLAIN = at_distances([0.1, 0.1, 0.1, 1])


def test_the_verdict_gives_the_reports_own_figures_and_opens_the_page(capsys):
    save_data()
    command = "evaluate --data data.npz --classifier toys:linear --method toys:noise --out out --steps 8 --eot 1"
    assert run([*command.split(), "--attack", "pgd-transfer", "--attack", "pgd-eot"]) == 0
    report = json.loads(Path("out/report.json").read_text())
    _, clean, unaware, aware = (f"{row['accuracy']:.0%}" for row in report["results"][3:7])
    verdict, page = report["verdict"], Path("out/report.html").read_text("utf-8")
    assert (
        "The model is vulnerable: without a defence, attacks take its accuracy from 100% to 67% (47 to 82%)"
        in verdict
    )
    assert re.search(rf"is {unaware} \(.*?\) against an attacker who does not know of it, and {aware} ", verdict)
    assert re.search(rf"costs {100 - int(clean[:-1])} points .* about [\d.]+ ms here, against [\d.]+ ms", verdict)
    assert verdict.replace("\n", "\n\n") in capsys.readouterr().out
    assert (
        page.index("The model is vulnerable")
        < page.index("<figure>")
        < page.index("<h2>Images")
        < page.index("<h2>Every")
    )


@pytest.mark.parametrize(
    ("model", "methods", "attacks", "eps", "advice"),
    [
        (Linear(), [], [], None, "No attack ran"),
        (Linear(gain=-1), [], ["pgd-eot"], None, "not working even before any attack"),
        (Linear(), [], ["pgd-eot"], "1/255", "no proof of safety"),
        (Linear(), [], ["pgd-eot"], None, "see what a defence recovers"),
        (Linear(), ["toys:not_a_number"], ["pgd-eot"], None, "these figures are too high"),
        (Linear(), ["toys:noise,deviation=0.001"], ["pgd-transfer"], None, "recovers little"),
    ],
)
def test_the_advice_follows_from_the_results(model, methods, attacks, eps, advice):
    assert advice in evaluate(PLAIN, model, methods, attacks, eps=eps, steps=8, eot=1, draws=2)["verdict"]


@pytest.mark.parametrize(
    ("attacks", "advice"),
    [(["pgd-transfer"], "add --attack pgd-eot"), (["pgd-transfer", "pgd-eot"], "helps only where")],
)
def test_a_defence_that_stops_only_an_unaware_attacker_is_not_called_safe(attacks, advice):
    """The defended model reads the mirrored image, which the attack on the bare one does not disturb."""
    pattern = toys.DIRECTION + toys.DIRECTION.flip(2)
    images = 0.5 + 0.2 * (2 * PLAIN[1] - 1)[:, None, None, None] * pattern
    methods = {"mirror": lambda x: x.flip(3)}
    assert advice in evaluate((images, PLAIN[1]), Linear(), methods, attacks, steps=8, draws=1)["verdict"]


def test_a_model_without_a_gradient_gets_the_attacks_that_need_none():
    model = Function(lambda images: Linear()(images.detach()))
    report = evaluate(PLAIN, model, [], preset="quick")
    assert (list(report["attacks"]), report["results"][-1]["accuracy"]) == (["square-transfer", "square"], 0.25)
    assert ("Only attacks without gradients ran" in report["verdict"], report["classifier"]["differentiable"]) == (
        True,
        False,
    )


def test_in_a_notebook_it_needs_no_folder_and_shows_progress_and_a_table(capsys):
    report = evaluate(PLAIN[0], Linear(), {"<i>": toys.noise()}, ["pgd-transfer"], progress=True)
    assert (" left" in capsys.readouterr().err, list(Path().iterdir())) == (True, [])
    assert json.loads(json.dumps(report)) == report == pickle.loads(pickle.dumps(report))
    frame, html = report.to_dataframe(), report._repr_html_()
    assert frame["agreement"].tolist() == [row["accuracy"] for row in report["results"]]
    assert (html.count("<tr>"), "<i>" in html, "&lt;i&gt;" in html) == (1 + len(frame), False, True)


def test_attack_says_what_its_pngs_lost(capsys):
    """At 1.9 grey levels the floats cross the boundary from 1.5 levels away, and whole levels do not."""
    images, labels = at_distances([1.5 / 255 * 192**0.5] * 4)
    np.savez("data.npz", images=(255 * images).round().byte().numpy(), labels=labels.numpy())
    assert (
        run(
            [
                "attack",
                "--data",
                "data.npz",
                "--classifier",
                "toys:linear",
                "--eps",
                "0.0075",
                "--steps",
                "5",
                "--out",
                "out",
            ]
        )
        == 0
    )
    said = capsys.readouterr().out
    assert "the PNG files leave 100% (51 to 100%) accuracy, where the exact floats leave 0%" in said


def test_an_attacker_who_knows_the_defence_does_at_least_as_well_as_one_who_does_not():
    report = evaluate(
        at_distances([0.3, 0.3, 0.3, 1]),
        Linear(),
        ["toys:shattered"],
        ["pgd-transfer", "pgd-eot"],
        steps=8,
        draws=1,
    )
    assert report["results"][-2]["accuracy"] > 0.25
    assert "and 25% (5 to 70%) against one who knows it" in report["verdict"]


def test_a_few_queries_do_not_stand_for_knowing_the_defence():
    images = 0.5 + 0.2 * (2 * PLAIN[1] - 1)[:, None, None, None] * (toys.DIRECTION + toys.DIRECTION.flip(2))
    report = evaluate(
        (images, PLAIN[1]), Linear(), {"mirror": lambda x: x.flip(3)}, ["pgd-transfer", "square,steps=2"]
    )
    assert ("who can only query it" in report["verdict"], "add --attack pgd-eot" in report["verdict"]) == (
        True,
        True,
    )


def test_a_report_is_stored_as_a_plain_mapping_is():
    report = evaluate(PLAIN, Linear(), [], [])
    torch.save(report, "report.pt")
    assert torch.load("report.pt") == report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": None}, "seed"),
        ({"seed": 1.5}, "seed"),
        ({"methods": None}, "a list"),
        ({"data": (PLAIN[0], list("abab"))}, "labels"),
    ],
)
def test_a_value_of_the_wrong_type_is_explained(arguments, message):
    with pytest.raises(UnperturbError, match=message):
        evaluate(**{"data": PLAIN, "classifier": Linear()} | arguments)


def test_a_defence_that_only_bpda_can_attack_is_never_said_to_have_held_up():
    report = evaluate(PLAIN, Linear(), ["bit-depth"], ["pgd-eot"], steps=8)
    verdicts = {view: verdict(with_view(report, view)) for view in ("bpda", "exact")}
    assert ["held up" in " ".join(each) for each in verdicts.values()] == [False, True]


def with_view(report, view):
    """The report as if its defence had kept every image, under attacks of that view."""
    defended = [row | {"accuracy": 1, "view": row["view"] and view} for row in report["results"][3:]]
    return report | {"results": [*report["results"][:3], *defended], "warnings": []}
