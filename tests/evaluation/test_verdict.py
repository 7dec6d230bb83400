"""What a report says in words, and how it shows in a notebook."""

import json
import pickle
import re
from pathlib import Path

import gate_toys
import numpy as np
import pytest
import torch
import toys
from PIL import Image
from toys import Function, Linear, at_distances, save_data

from unperturb import UnperturbError, evaluate, load_defence
from unperturb.cli.app import run

pytestmark = pytest.mark.usefixtures("scratch_folder")
PLAIN = at_distances([0.1, 0.1, 0.1, 1])


def mirrored(count):
    """Images that `mirror` leaves right, and that an attack on the bare model does not disturb behind it."""
    labels = torch.arange(count) % 2
    return 0.5 + 0.2 * (2 * labels - 1)[:, None, None, None] * (toys.DIRECTION + toys.DIRECTION.flip(2)), labels


def mirror(images):
    return images.flip(3)


def line(report, start):
    (found,) = (each for each in report["verdict"].splitlines() if each.startswith(start))
    return found


def test_the_table_of_attackers_opens_the_verdict_the_page_and_the_latex(capsys):
    save_data()
    command = "evaluate --data data.npz --classifier toys:linear --method toys:noise --out out --steps 8 --eot 1"
    assert run([*command.split(), "--attack", "pgd-transfer", "--attack", "pgd-eot", "--attack", "rays"]) == 0
    report = json.loads(Path("out/report.json").read_text())
    table, paragraphs = report["verdict"].split("\n\n")
    _, headings, bare, defended = (re.split(r"  +", each) for each in table.splitlines())
    assert headings == ["", "clean", "queries", "your-model", "insider", "latency"]
    assert [bare[0], bare[1], bare[3]] == ["no defence", "100 (86–100)", "67 (47–82) (!)"]
    own = [f"{100 * row['accuracy']:.0f}" for row in report["attackers"] if row["method"] == "toys:noise"]
    assert ([cell.split()[0] for cell in defended[2:5]], defended[5][-3:]) == (own, " ms")
    assert "without a defence, attacks take its accuracy from 100% to 67% (47 to 82%)" in paragraphs
    assert re.findall(r"^Against ([\w-]+),", paragraphs, re.MULTILINE) == headings[2:5]
    assert "\n\n".join([table, *paragraphs.splitlines()]) in capsys.readouterr().out
    page, latex = (Path("out", name).read_text("utf-8") for name in ("report.html", "report.tex"))
    parts = ("<table", "The model is vulnerable", "the number of queries", "<h2>By class", "<h2>Every")
    assert sorted(parts, key=page.index) == list(parts)
    assert all("for each image of a batch" in text for text in (page, latex))
    assert latex.index("no defence & 100 (86--100)") < latex.index("pgd")


def test_a_presets_many_rows_stay_out_of_the_terminal(capsys):
    command = f"evaluate --data {save_data(count=8)} --classifier toys:linear --method jpeg --steps 8 --out out"
    assert run(f"{command} --attacker honest --attacker your-model".split()) == 0
    said = capsys.readouterr().out
    assert ["mi-di" in said, "no-exact-attack" in said, "No insider was tried" in said] == [False, False, True]


@pytest.mark.parametrize(
    ("model", "methods", "attacks", "eps", "advice"),
    [
        (Linear(), [], [], None, "No attack ran"),
        (Linear(gain=-1), [], ["pgd-eot"], None, "not working even before any attack"),
        (Linear(), [], ["pgd-eot"], "1/255", "no proof of safety"),
        (Linear(), [], ["pgd-eot"], None, "see what a defence recovers"),
        (Linear(), ["toys:not_a_number"], ["pgd-eot"], None, "these figures are too high"),
        (Linear(), ["toys:noise,deviation=0.001"], ["pgd-transfer"], None, "No insider was tried"),
    ],
)
def test_the_advice_follows_from_the_results(model, methods, attacks, eps, advice):
    assert advice in evaluate(PLAIN, model, methods, attacks, eps=eps, steps=8, eot=1, draws=2)["verdict"]


def test_each_attacker_gets_a_recommendation_of_their_own():
    methods = {"idle": lambda x: x, "mirror": mirror}
    report = evaluate(mirrored(48), Linear(), methods, ["pgd-transfer", "pgd-eot"], steps=20, draws=1)
    assert "use mirror: it keeps 100%, which is 100 points" in line(report, "Against your-model")
    assert "none of these helps" in line(report, "Against insider")


@pytest.mark.parametrize(("saved", "defences", "advised"), [(2, 1, False), (6, 1, True), (6, 12, False)])
def test_a_gain_that_may_be_luck_recommends_nothing(saved, defences, advised):
    """Of 32 images, the mirror saves the first few. The best of many defences needs more evidence than one."""
    images, labels = mirrored(32)
    images[saved:] = at_distances([2] * 32)[0][saved:] + images[saved:] - 0.5
    methods = {"mirror": mirror} | {f"idle{number}": lambda x: x for number in range(defences - 1)}

    def attack(model, x, labels):
        return x - 8 / 255 * (2 * labels - 1)[:, None, None, None] * toys.DIRECTION.sign()

    attack.view = "transfer"
    report = evaluate((images.clamp(0, 1), labels), Linear(), methods, {"exact": attack}, draws=1)
    assert [row["accuracy"] for row in report["attackers"][:2]] == [1 - saved / 32, 1]
    said = line(report, "Against your-model")
    assert ("use mirror" in said, "none of these is shown to help" in said) == (advised, not advised)


def flattened(images):
    return images.mean((2, 3), keepdim=True).expand_as(images)


@pytest.mark.parametrize(
    ("method", "attack", "doubt"),
    [
        (flattened, "pgd-eot,steps=10", "the attack had only 10 steps"),
        (flattened, "pgd-eot,steps=2", "see the warning"),
        (flattened, "bpda-eot,steps=20", "add --attack pgd-eot"),
        ("bit-depth,bits=1", "pgd-eot,steps=20", "has no gradient to follow"),
        (flattened, "rays,steps=400", "the attack had only 400 steps"),
    ],
)
def test_a_weak_attack_is_no_ground_for_a_recommendation(method, attack, doubt):
    report = evaluate(gate_toys.honest(16), gate_toys.Fragile(), {"it": method}, [attack], draws=1, eps="20/255")
    assert (doubt in line(report, "Against"), "use it" in report["verdict"]) == (True, False)


@pytest.mark.parametrize("steps", [None, 20])
def test_a_quick_insiders_figure_is_marked_even_where_nothing_is_recommended(steps):
    report = evaluate(PLAIN, Linear(), {"it": toys.noise(0.001)}, preset="quick", steps=steps, out="out")
    assert re.split(r"  +", line(report, "it "))[3] == "25 (5–70) (!)"
    for text in (report["verdict"], Path("out/report.html").read_text("utf-8").partition("</table>")[0]):
        assert text.count("so leave out --preset quick") == 1
    assert "No attack was saved as a JPEG" in report["verdict"]


def test_a_long_attack_with_a_weaker_view_does_not_vouch_for_a_short_exact_one():
    report = evaluate(PLAIN, Linear(), {"it": toys.noise(0.001)}, ["bpda-eot,steps=20", "pgd-eot,steps=8"], eot=1)
    assert re.split(r"  +", line(report, "it "))[2] == "25 (5–70) (!)"


@pytest.mark.parametrize(("steps", "settled"), [(8, False), (20, True)])
def test_a_short_attack_does_not_show_that_the_bare_model_needs_no_defence(steps, settled):
    report = evaluate(at_distances([2] * 32), Linear(), {"idle": lambda x: x}, ["pgd-transfer"], steps=steps)
    assert ("the bare model keeps 100%" in report["verdict"], "(!)" in report["verdict"]) == (settled, not settled)


@pytest.mark.parametrize("min_cosine", [None, 0.5])
def test_a_small_gallery_puts_an_embeddings_figures_in_doubt(min_cosine):
    options = {"task": "embed", "min_cosine": min_cosine, "eps": "1/255", "steps": 20}
    report = evaluate(torch.rand(4, *toys.SHAPE), torch.nn.Flatten(), [], ["pgd-transfer"], **options)
    assert ("easily told from 3 others" in report["verdict"]) == (min_cosine is None)


def test_a_services_lack_of_a_gradient_is_no_doubt_about_those_who_never_have_one():
    report = evaluate(PLAIN, lambda x: Linear()(x).argmax(1), [], ["low-light", "rays"])
    assert "no-gradient" in report["results"][1]["warnings"]
    assert re.split(r"  +", line(report, "no defence"))[2] == "75 (30–95)"


def test_honest_users_are_told_what_a_defence_loses_under_each_condition():
    def blind_in_the_dark(x):
        return torch.where(x.mean((1, 2, 3), keepdim=True) < 0.3, 1 - x, x)

    report = evaluate(at_distances([2] * 16), Linear(), {"it": blind_in_the_dark}, attacker="honest", draws=1)
    assert "none of these" in line(report, "For honest users")
    assert re.search(r"it costs 0 points .*, and 100 points \(.*\) under low-light", report["verdict"])


def test_a_gates_false_alarms_are_given_for_each_honest_condition():
    model = gate_toys.Fragile()
    gate = load_defence("gated", model, denoiser=gate_toys.WithRemover(), max_correction=8, max_collapse=100)
    report = evaluate(gate_toys.honest(8), model, {"gate": gate}, ["sensor-noise,deviation=0.2", "low-light"])
    noisy = next(row for row in report["results"] if (row["method"], row["attack"]) == ("gate", "sensor-noise"))
    assert (share := noisy["flagged"]["share"]) > 0
    assert (
        f"It flags 0% (0 to 32%) of them, {share:.0%} under sensor-noise, 0% under low-light" in report["verdict"]
    )


@pytest.mark.parametrize(
    ("rivals", "advice"),
    [({}, "only a gate"), ({"always": flattened}, "use always"), ({"idle": lambda x: x}, "only a gate")],
)
def test_a_gate_is_never_the_defence_to_use(rivals, advice):
    model = gate_toys.Fragile()
    gate = load_defence("gated", model, denoiser=gate_toys.WithRemover(), max_correction=4, max_collapse=100)
    report = evaluate(gate_toys.honest(16), model, {"gate": gate, **rivals}, ["pgd-transfer"], steps=20, draws=1)
    assert f"{advice}: it keeps 100%" in line(report, "Against your-model")
    assert "most harmful images, it flags 100% for your-model" in report["verdict"]
    assert "The usual defence is auto, so compare it with --method auto." in report["verdict"]


def test_a_defence_that_is_always_on_is_recommended_before_a_gate_that_keeps_more():
    model = gate_toys.Fragile()
    gate = load_defence("gated", model, denoiser=gate_toys.WithRemover(), max_correction=4, max_collapse=100)

    def partly(x):
        return torch.where(torch.rand(len(x), 1, 1, 1) < 0.6, flattened(x), x)

    report = evaluate(gate_toys.honest(32), model, {"gate": gate, "partly": partly}, ["pgd-transfer"], steps=20)
    kept = {row["method"]: row["accuracy"] for row in report["attackers"]}
    assert kept["gate"] > kept["partly"] + 0.3
    said = line(report, "Against your-model")
    assert ("use partly" in said, "gate" in said) == (True, False)


def test_the_table_is_turned_to_fit_a_narrow_terminal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "45")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    command = f"evaluate --data {save_data(count=4)} --classifier toys:linear --method none --steps 8 --out out"
    assert run(f"{command} --attack pgd-transfer --attack pgd-eot".split()) == 0
    assert re.search(r"\nyour-model +0 \(0–49\)\ninsider ", capsys.readouterr().out)


@pytest.mark.parametrize(("eps", "median"), [("16/255", "5.5/255"), ("0.0625", "0.021"), ("3/255", "over 3/255")])
def test_the_median_budget_is_in_the_units_that_the_user_typed(eps, median):
    data = at_distances((torch.arange(11) + 0.45) / 255 * 192**0.5)
    report = evaluate(data, Linear(), [], ["fmn-transfer,steps=60"], eps=eps)
    assert f"at which an image falls is {median} (" in report["verdict"]


def test_the_median_budget_claims_no_more_than_the_other_attacks_leave():
    stood = evaluate(at_distances([2] * 8), Linear(), [], ["fmn-transfer"])
    assert "an image falls is over 8/255." in stood["verdict"]
    missed = evaluate(at_distances([0.3] * 8), Linear(), [], ["fmn-transfer,steps=2", "pgd-transfer"])
    assert (missed["falls_at"]["median"], "median" in missed["verdict"]) == (None, False)


def test_images_that_fell_at_a_smaller_budget_count_towards_the_median():
    data = at_distances((torch.arange(11) + 0.5) / 255 * 192**0.5)
    falls = evaluate(data, Linear(), [], ["fmn-transfer"], eps="4/255,16/255")["falls_at"]
    assert (falls["count"], 255 * falls["median"]) == (11, pytest.approx(5.5, 0.05))


def test_results_by_class():
    report = evaluate(at_distances([0.1, 1] * 3), Linear(), [], ["pgd-transfer"], steps=8)
    found = {(row["group"], row["attacker"]): (row["count"], row["accuracy"]) for row in report["by_group"]}
    assert found == {
        ("0", "clean"): (3, 1),
        ("1", "clean"): (3, 1),
        ("0", "your-model"): (3, 0),
        ("1", "your-model"): (3, 1),
    }


def test_of_many_folders_the_page_shows_the_weakest_as_text():
    for number, image in enumerate(at_distances([1] * 29 + [0.1])[0]):
        Path(folder := f"photos/<i>{number:02}").mkdir(parents=True)
        Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy()).save(f"{folder}/a.png")
    report = evaluate("photos", Linear(), [], ["pgd-transfer"], steps=8, ignore_labels=True, out="out")
    page = Path("out/report.html").read_text("utf-8")
    shown = re.findall(r"&lt;i&gt;(\d+)", page.partition("<h2>By folder")[2])
    assert (len(report["by_group"]), shown[0], len(shown), "<i>29" in page) == (60, "29", 12, False)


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
    assert (html.count("<tr>"), "<i>" in html, "&lt;i&gt;" in html) == (3 + 1 + len(frame), False, True)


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
    assert line(report, "toys:shattered").count("25 (5–70)") == 2


def test_a_few_queries_do_not_stand_for_knowing_the_defence():
    report = evaluate(mirrored(4), Linear(), {"mirror": mirror}, ["pgd-transfer", "square,steps=2"])
    assert ("Against insider" in report["verdict"], "No insider was tried" in report["verdict"]) == (False, True)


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
