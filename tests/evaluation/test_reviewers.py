"""Curves over the budget and the retries, targets, a second model, the user's attacks, and LaTeX."""

import csv
import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from toys import DIRECTION, Function, Linear, at_distances, noise, save_data, score, unreliable

from unperturb import UnperturbError, evaluate, load_defence, tune
from unperturb.attacks.attack import make_attack
from unperturb.cli.app import run
from unperturb.evaluation.judge import seen_by
from unperturb.evaluation.models import LoadedModels
from unperturb.runtime.devices import precision_of

pytestmark = pytest.mark.usefixtures("scratch_folder")
LEVEL = 192**0.5 / 255  # what one grey level does to the toy's score
DATA = at_distances((torch.arange(8) + 0.5) * LEVEL)


def accuracies(results, method="none"):
    return {row["attack"]: row["accuracy"] for row in results if row["method"] == method}


def test_one_command_gives_the_exact_curve_its_chart_and_its_tables(capsys):
    command = f"evaluate --data {save_data(count=8)} --classifier toys:linear --method none --attack pgd-eot"
    assert run(f"{command} --steps 8 --draws 1 --eps 6/255,1/255,3/255 --out out".split()) == 0
    report = json.loads(Path("out/report.json").read_text())
    curve = {each["eps"]: accuracies(each["results"])["worst"] for each in report["budgets"]}
    assert list(curve.items()) == [("1/255", 7 / 8), ("3/255", 5 / 8), ("6/255", 2 / 8)]
    assert report["results"] == report["budgets"][-1]["results"]
    with open("out/results.csv") as file:
        assert [float(row["accuracy"]) for row in csv.DictReader(file) if row["attack"] == "worst"] == [
            *curve.values()
        ]
    assert "below half of its clean value without a defence at 6/255" in capsys.readouterr().out
    assert r"3/255 & 62.5 (31--86) \\" in Path("out/report.tex").read_text()
    assert Image.open("out/eps.png").width > 500


def test_an_image_that_a_smaller_budget_won_is_not_attacked_again():
    def exact(model, images, labels, eps):
        sizes.append(len(images))
        return images - eps * DIRECTION.sign() * (2 * labels - 1)[:, None, None, None]

    sizes = []
    report = evaluate(DATA, Linear(), [], [exact], eps=[2 / 255, 5 / 255, 8 / 255, 9 / 255])
    assert sizes == [8, 6, 3]
    assert [accuracies(each["results"])["exact"] for each in report["budgets"]] == [6 / 8, 3 / 8, 0, 0]


def test_a_defence_that_stops_only_large_attacks_gets_no_credit_at_a_large_budget():
    def tripped(x):
        """Undoes an attack that went far past the boundary."""
        level = score(x)[:, None, None, None]
        return torch.where(level.abs() > 3 * LEVEL, x - 2 * level * DIRECTION, x)

    report = evaluate(
        at_distances([LEVEL] * 4), Linear(), {"gate": tripped}, ["pgd-transfer"], eps="2/255,8/255", steps=4
    )
    assert accuracies(report["results"], "gate") == {"none": 1, "pgd-transfer": 1, "worst": 0}


def test_accuracy_falls_with_the_retries_as_a_power():
    report = evaluate(
        at_distances([1] * 100), Linear(), {"it": unreliable()}, [], draws=20, batch_size=2000, out="out"
    )
    (curve,) = report["retries"]
    assert (curve["method"], curve["tries"]) == ("it", [*range(1, 21)])
    assert (once := curve["accuracy"][0]) == pytest.approx(0.95, abs=0.02)
    assert curve["accuracy"][:10] == pytest.approx([once**tries for tries in range(1, 11)], abs=0.03)
    assert "against the number of tries" in Path("out/report.html").read_text()


def test_a_targeted_attack_wins_with_any_wrong_answer_and_its_hits_are_counted_apart():
    def model(x):
        """Class 2 lies beyond class 1, and only the last two images can reach it."""
        level = score(x) / LEVEL
        return torch.stack([0 * level, level, 2 * level - 4.5], 1)

    images = 0.5 - LEVEL * torch.tensor([9.0, 5, 3, 1])[:, None, None, None] * DIRECTION
    report = evaluate(images, model, ["bit-depth,bits=8"], ["pgd-transfer,target=2"], steps=8)
    rows = [row for row in report["results"] if row["attack"] == "pgd-transfer"]
    assert [(row["accuracy"], row["target_hit"]["share"]) for row in rows] == [(1 / 4, 1 / 2)] * 2


def half_blind():
    """It sees a third of the pixels, so its attack moves the toy's score a third as far."""
    return Function(lambda x: Linear()(0.5 + (x - 0.5) * torch.tensor([1, 0, 0])[:, None, None]))


def test_the_unaware_preset_has_six_attacks_and_the_last_is_made_on_the_other_model():
    options = {"preset": "unaware", "eps": "6/255", "steps": 6, "draws": 1}
    report = evaluate(DATA, Linear(), [], transfer_from=half_blind(), **options)
    assert (len(report["attacks"]), len(evaluate(DATA, Linear(), [], **options)["attacks"])) == (6, 5)
    own = evaluate(DATA, Linear(), [], ["mi-di-other-model,chance=0"], transfer_from=half_blind(), **options)
    assert accuracies(own["results"])["worst"] == 6 / 8


def test_another_model_with_other_answers_is_warned_of():
    report = evaluate(DATA, Linear(), [], ["pgd-other-model"], transfer_from="toys:swapped", steps=1)
    assert "on only 0 of 8 clean images" in report["warnings"][0]["message"]


def idle(model, images, labels, scale=1):
    return scale * images


def test_a_users_attack_that_does_nothing_is_not_taken_for_a_defence_that_held():
    report = evaluate(DATA, Linear(), {"noisy": noise(0.001)}, [f"{__name__}:idle,scale=1"], draws=1)
    assert {each["code"] for each in report["warnings"]} == {"unperturbed", "no-exact-attack"}
    assert "held up" not in report["verdict"]


def test_a_users_attack_gets_the_view_that_it_asks_for():
    def peek(model, images, labels):
        seen.append(model(images)[0, 1].item())
        return images + 0.001

    seen, peek.view = [], "transfer"
    report = evaluate(at_distances([1]), Linear(), {"half": lambda x: x / 2 + 0.25}, {"mine": peek})
    assert (seen, report["results"][-2]["view"]) == ([pytest.approx(-10)], "transfer")


def test_the_low_frequency_attack_keeps_its_own_budget_and_stays_out_of_the_worst_case():
    report = evaluate(DATA, Linear(), [], ["low-frequency,budget=0.3", "pgd-eot"], eps="1/255", steps=8)
    rows = {row["attack"]: row for row in report["results"]}
    assert rows["low-frequency"]["accuracy"] < rows["worst"]["accuracy"] == 7 / 8
    assert rows["low-frequency"]["ssim"] == pytest.approx(0.7, abs=0.01)
    assert "Within its own budget of 1 − SSIM ≤ 0.3" in report["verdict"]


@pytest.mark.parametrize("attacks", [[], ["low-frequency"]])
def test_several_budgets_need_no_attack_that_uses_them(attacks):
    report = evaluate(DATA, Linear(), [], attacks, eps="0,1/255", steps=1, count=1, out="out")
    assert "next, run --preset quick" in report["verdict"]


def test_latex_has_the_figures_and_keeps_a_users_name_as_text():
    evaluate(DATA, Linear(), {r"50% \input{x}_&": lambda x: x}, ["pgd-eot"], eps="2/255", steps=8, out="out")
    row = r"50\% \textbackslash{}input\{x\}\_\& & 100.0 (68--100) & 75.0 (41--93) & 75.0 (41--93) \\"
    assert row in Path("out/report.tex").read_text().splitlines()


def test_the_report_names_the_hardware_that_did_the_work(monkeypatch):
    elsewhere = {"device": "cuda", "name": "A GPU", "precisions": ["bfloat16"]}
    with monkeypatch.context() as patch:
        patch.setattr(LoadedModels, "hardware", elsewhere)
        evaluate(DATA, Linear(), [], [], count=4, out="out")
    reports = [evaluate(DATA, Linear(), [], [], count=count, out="out") for count in (4, 8)]
    assert ([each["device"] for each in reports], reports[0]["workers"]) == (["cuda", "cpu, cuda"], [elsewhere])


def test_int8_is_scored_and_queried_as_it_is_and_differentiated_through_its_float_twin():
    defence = load_defence("auto", Linear(), precision="int8")
    seen = [precision_of(seen_by(defence, make_attack(name))) for name in ("pgd-eot", "bpda-eot", "square")]
    assert seen == ["float32", "float32", "int8"]
    report = evaluate(DATA, Linear(), ["auto"], ["pgd-eot"], precision="int8", count=1, steps=1, eot=1, draws=1)
    assert report["workers"][0]["precisions"] == ["int8"]


def test_certify_with_no_method_leaves_the_defaults_remover_out(capsys):
    command = f"certify --data {save_data(count=1)} --classifier toys:linear --draws 12"
    command += " --guess-draws 1 --precision float32"
    assert [run(f"{command} {more}".split()) for more in ("--out plain", "--method auto --out auto")] == [0, 2]
    assert "cannot be certified" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": "1/255,"}, "such as 8/255"),
        ({"eps": []}, "from 1 to 50 budgets"),
        ({"eps": [0.1, 0.2], "adversarial": "data.npz"}, "takes one --eps"),
        ({"attacks": ["pgd-eot"], "transfer_from": Linear()}, "no attack here uses"),
        ({"attacks": ["gate-trip"]}, "applies to none of these methods"),
        ({"attacks": {"worst": idle}}, "a name other than"),
        ({"attacks": [lambda *given: given[1], lambda *given: -given[1]]}, "two rows would be called <lambda>"),
        ({"attacks": ["pgd-eot,target=random"], "task": "multilabel"}, "with a target needs one class"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(UnperturbError, match=message):
        evaluate(DATA, Linear(), [], **options)


def test_tune_refuses_attacks_that_all_have_budgets_of_their_own():
    with pytest.raises(UnperturbError, match="add an attack that keeps to it"):
        tune(at_distances([0.1] * 2), Linear(), "bit-depth", ["low-frequency"])
