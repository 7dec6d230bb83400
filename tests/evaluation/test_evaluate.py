import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from PIL import Image
from scipy.stats import norm
from toys import Function, Linear, at_distances, save_data

from unperturb import Defended, UnperturbError, evaluate, load_purifier
from unperturb.attacks.attack import choose_attacks
from unperturb.attacks.registry import PRESETS
from unperturb.cli.app import run
from unperturb.evaluation.evaluate import Evaluation
from unperturb.evaluation.options import EvaluateConfig
from unperturb.parts import GaussianDenoiser

pytestmark = pytest.mark.usefixtures("scratch_folder")
BASE = "evaluate --data data.npz --classifier toys:linear --denoiser small_models:gaussian --out out"


def rows(report):
    return {(row["method"], row["attack"]): row for row in report["results"]}


def codes(report, method):
    return {warning["code"] for warning in report["warnings"] if warning["method"] == method}


def command(options, base=BASE):
    assert run(shlex.split(f"{base} {options}")) == 0
    return json.loads(Path("out/report.json").read_text())


def test_the_report_has_the_accuracies_that_theory_gives(capsys):
    save_data()
    report = command(
        "--method one-shot,sigma=0.4 --attack pgd-eot --attack pgd-transfer "
        "--steps 12 --eot 1 --draws 200 --batch-size 1024"
    )
    results, distances = rows(report), (np.arange(24) + 0.5) / 255 * 192**0.5
    assert (results["none", "none"]["accuracy"], results["none", "worst"]["accuracy"]) == (1, 16 / 24)
    for attack, shift in [("none", 0), ("pgd-eot", 8), ("pgd-transfer", 8), ("worst", 8)]:
        row = results["one-shot,sigma=0.4", attack]
        expected = norm.cdf((distances - shift / 255 * 192**0.5) / 0.2).mean()
        assert row["accuracy"] == pytest.approx(expected, abs=0.012)
        assert (row["count"], row["interval"][0] < expected < row["interval"][1]) == (24, True)
    assert results["none", "pgd-eot"]["psnr"] == pytest.approx(20 * np.log10(255 / 8))
    assert (report["format_version"], report["warnings"], report["threat"]["eps"]) == (1, [], "8/255")
    assert report["methods"]["one-shot,sigma=0.4"]["sigma"] == 0.4
    printed = capsys.readouterr()
    assert re.search(r"none +pgd-eot +exact +66\.7 \(47–82\)", printed.out)
    assert f"Cost: up to {report['cost']['network_calls']:,} network calls" in printed.err

    with open("out/results.csv", encoding="utf-8-sig") as file:
        assert [float(row["accuracy"]) for row in csv.DictReader(file)] == [
            row["accuracy"] for row in results.values()
        ]
    with open("out/predictions.csv", encoding="utf-8-sig") as file:
        kept = [
            row for row in csv.DictReader(file) if (row["method"], row["attack"]) == ("one-shot,sigma=0.4", "worst")
        ]
    right = np.mean([row["predictions"].split().count(row["label"]) / 200 for row in kept])
    assert right == pytest.approx(results["one-shot,sigma=0.4", "worst"]["accuracy"])


def test_the_stated_cost_is_the_calls_made():
    calls = []
    denoiser = GaussianDenoiser()
    denoiser.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    attacks, data = ["bpda-eot", "pgd-transfer", "pgd-surrogate,surrogate_steps=1"], at_distances([1] * 5)
    methods = {"ddpm": load_purifier("ddpm", denoiser)}

    def stated(methods):
        return evaluate(data, Linear(), methods, attacks, steps=3, eot=2, draws=3)["cost"]["network_calls"]

    most = stated(methods) - stated({})
    assert 0 <= most - sum(calls) <= 4 * 20, "only the unbounded check may stop early"


@pytest.mark.parametrize("attack", ["pgd-eot", "square", "apgd-eot"])
def test_luck_is_not_counted_as_an_attack(attack):
    data, methods = at_distances([1] * 200), ["toys:unreliable"]
    settings = {"eps": 0, "steps": 100, "eot": 1, "draws": 40, "batch_size": 4096, "out": "out"}
    results = rows(evaluate(data, Linear(), methods, [attack, "pgd-transfer,steps=1"], **settings))
    for name in ("none", attack, "worst"):
        row = results["toys:unreliable", name]
        assert row["accuracy"] == pytest.approx(0.95, abs=0.01)
        assert (row["worst_of"]["tries"], row["worst_of"]["accuracy"]) == (10, pytest.approx(0.6, abs=0.05))
        assert row["majority_vote"]["accuracy"] == 1


def test_a_model_that_draws_once_for_a_batch_still_gets_independent_draws():
    report = evaluate(
        at_distances([1] * 100), Linear(), ["toys:unreliable_by_batch"], ["none"], draws=20, out="out"
    )
    assert report["results"][1]["worst_of"]["accuracy"] == pytest.approx(0.6, abs=0.1)


def test_an_unlucky_draw_does_not_make_the_clean_image_the_worst():
    options = {"steps": 2, "eot": 15, "draws": 2, "batch_size": 4096, "out": "out"}
    report = evaluate(
        at_distances([0.1] * 300), Linear(), ["toys:unreliable"], ["pgd-transfer", "pgd-eot"], **options
    )
    assert report["results"][-1]["accuracy"] == report["results"][-2]["accuracy"] < 0.1


def test_a_subclass_of_defended_is_judged_by_its_own_forward():
    class Contrary(Defended):
        def forward(self, images):
            return -super().forward(images)

    report = evaluate(save_data(), Linear(), {"it": Contrary(toys.noise(0), Linear())}, ["none"], out="out")
    assert [row["accuracy"] for row in report["results"]] == [1, 0]


def test_the_worst_attack_is_not_chosen_on_the_scoring_draws():
    """A coin that depends on the exact pixels: the lowest of six scores would be far under a half."""
    coin = Function(lambda x: Linear()(x) * torch.sin(1e3 * x.sum((1, 2, 3)) + 7 * torch.rand(len(x)))[:, None])
    attacks = [f"spsa,samples=1,steps={steps}" for steps in range(1, 7)]
    report = evaluate(
        at_distances([2] * 250), Linear(), {"coin": coin}, attacks, draws=2, batch_size=512, out="out"
    )
    assert rows(report)["coin", "worst"]["accuracy"] == pytest.approx(0.5, abs=0.07)


def test_the_worst_case_is_per_image():
    images, labels = at_distances([0.1] * 4)
    attacked = at_distances([-0.1] * 4)[0]
    for name, part in (("a", [0]), ("b", [1, 2])):
        np.save(name, images.index_copy(0, torch.tensor(part), attacked[part]))
    results = rows(evaluate((images, labels), Linear(), [], adversarial=["a.npy", "b.npy"], out="out"))
    assert [row["accuracy"] for row in results.values()] == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("defence", "code"),
    [
        ("rounding_once_attacked", "zero-gradient"),
        ("not_a_number", "non-finite-gradient"),
        ("shattered", None),
    ],
)
def test_masked_gradients_are_caught(defence, code):
    name = f"toys:{defence}"
    report = evaluate(save_data(), Linear(), [name], ["pgd-eot", "bpda-eot"], eps="24/255", steps=10, out="out")
    results = rows(report)
    assert results[name, "pgd-eot"]["accuracy"] > 0.5
    assert {"weaker-view-wins", code or "unbounded"} <= set(results[name, "pgd-eot"]["warnings"])
    assert (results[name, "worst"]["accuracy"], codes(report, "none")) == (0, set())


@pytest.mark.parametrize(
    ("classifier", "methods", "attack", "settings", "code"),
    [
        ("swapped", [], "none", {"count": 8}, "near-chance"),
        ("linear", ["toys:swapped"], "none", {}, "near-chance"),
        ("linear", [], "pgd-eot,step_size=0.0001", {}, "still-rising"),
        ("linear", [], "pgd-transfer,step_size=0.0001", {}, "still-rising"),
        ("linear", ["toys:noise"], "pgd-transfer", {}, "no-exact-attack"),
        ("linear", ["toys:noise"], "autoattack-standard,steps=1", {}, "one-draw"),
        ("linear", [], "none", {"eps": "0.5/255"}, "under-one-level"),
        ("linear", [], "none", {"count": 99}, "input"),
    ],
)
def test_the_run_checks_itself(classifier, methods, attack, settings, code):
    report = evaluate(save_data(), f"toys:{classifier}", methods, [attack], out="out", **settings)
    assert [warning["code"] for warning in report["warnings"]] == [code]
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert page.index(report["warnings"][0]["message"][:12]) < page.index("<h2>Every result")


def classified_before_running(classifier, count):
    """How many images the classifier has seen by the time that the cost is known, and the warnings."""
    seen = []
    counting = Function(lambda images: seen.append(len(images)) or classifier(images))
    images, labels = at_distances(torch.ones(count))
    order = labels.argsort()
    np.savez("sorted.npz", images=(255 * images[order]).round().byte().numpy(), labels=labels[order].numpy())
    job = Evaluation(
        EvaluateConfig(data="sorted.npz", classifier=counting, method=(), count=count, out=Path("out"))
    )
    return sum(seen), [finding.message for finding in job.findings]


def test_a_sound_classifier_is_checked_on_as_few_images_in_a_large_sample_as_in_a_small_one():
    assert classified_before_running(Linear(), 400) == classified_before_running(Linear(), 40)


def test_a_classifier_that_is_right_only_on_the_first_class_is_refused():
    with pytest.raises(UnperturbError, match=r"only 50% of its answers on 400 clean images"):
        classified_before_running(Function(lambda images: Linear()(images * 0 + 0.5)), 400)


def test_methods_are_compared_on_the_same_images_and_noise():
    purifier = load_purifier("one-shot", GaussianDenoiser())
    methods = {"a": purifier, "b": Defended(purifier, Linear()), "c": toys.noise(3)}
    report = evaluate(save_data(), Linear(), methods, ["none"], out="out")
    same, different, _ = report["comparisons"]
    assert (same["difference"], different["interval"][0] > 0) == (0, True)


def test_the_sample_is_seeded_and_spread_over_the_classes():
    def sampled(count, seed):
        evaluate("data", Linear(), [], ["none"], count=count, seed=seed, out=f"{count}-{seed}")
        with open(f"{count}-{seed}/predictions.csv", encoding="utf-8-sig") as file:
            return {row["id"] for row in csv.DictReader(file)}

    for number in range(60):
        Path(f"data/{number // 30}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(f"data/{number // 30}/{number}.png")
    assert {name[0] for name in sampled(10, 0)} == {"0", "1"}
    assert sampled(10, 1) != sampled(10, 0) < sampled(20, 0)


@pytest.mark.parametrize(("size", "shapes"), [("auto", [[3, 9, 9], [3, 12, 20]]), ("8", [[3, 8, 8]])])
def test_images_of_several_shapes(size, shapes):
    for label, mode, sides in [(0, "L", (9, 9)), (1, "RGB", (20, 12))]:
        Path(f"data/{label}").mkdir(parents=True)
        Image.new("L", sides, 120 + 40 * label).convert(mode).save(f"data/{label}/a.png")
    report = evaluate("data", "small_models:brightness", [], ["pgd-eot"], size=size, out="out")
    assert (report["data"]["shapes"], [row["accuracy"] for row in report["results"]]) == (shapes, [1, 0.5, 0.5])


def test_users_text_stays_text():
    images, labels = at_distances([1, 1])
    np.savez("data.npz", images=images, labels=labels, ids=["=1+1", "@x"])
    model, name = Linear(), "=<script>$\\x$"
    model.labels = ["<b>a", "<b>b"]
    evaluate("data.npz", model, {name: toys.noise()}, ["pgd-eot"], steps=2, out="out")
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert (
        "<script" in page,
        "<b>a" in page,
        "&lt;script&gt;" in page,
        "http" in re.sub('"data:.*?"', "", page).replace("http-equiv", ""),
    ) == (False, False, True, False)
    for table in ("results", "predictions"):
        with open(f"out/{table}.csv", encoding="utf-8-sig") as file:
            assert not [cell for row in csv.reader(file) for cell in row if cell[:1] in ("=", "@")]


def test_the_reports_command_repeats_it():
    save_data("my data.npz")
    options = "--method ddpm --t 50 --set steps=2 --preset quick --norm l2 --eps 0.3 --seed -3 --steps 2"
    first = command(options, BASE.replace("data.npz", "'my data.npz'"))
    assert run(shlex.split(first["command"])[1:]) == 0
    assert toys.untimed(json.loads(Path("DIR/report.json").read_text())) == toys.untimed(first)
    assert first["methods"]["ddpm"]["sigma"] == pytest.approx(0.173, abs=0.001)


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "audit"])
def test_each_preset_runs_with_its_own_settings(preset):
    report = evaluate(
        save_data(count=2), Linear(4), ["ddpm"], denoiser="small_models:gaussian", preset=preset, steps=1, out="out"
    )
    assert list(report["attacks"]) == list(PRESETS[preset].attacks)
    for name, settings in PRESETS[preset].attacks.items():
        assert report["attacks"][name].items() >= (settings | {"steps": 1}).items()


def test_spsa_has_the_settings_of_table_9():
    spsa = choose_attacks(["spsa"], PRESETS["purify++"], {})["spsa"]
    assert spsa.settings == {"steps": 100, "samples": 128, "delta": 0.01, "step_size": 0.01, "paired": False}


def test_a_dry_run_states_the_cost_and_writes_nothing(capsys):
    save_data()
    assert run([*BASE.split(), "--count", "24", "--dry-run"]) == 0
    assert re.search(r"Cost: up to [\d,]+ network calls on 24 images.* About \d+", capsys.readouterr().err)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--eps 8", "pass 8/255"),
        ("--norm l2 --eps 128", "divide by 255"),
        ("--attack pgd", "no attack 'pgd'"),
        ("--attack square,queries=3", "no setting 'queries'"),
        ("--preset best", "no preset"),
        ("--method best", "no method"),
        ("--method toys:noise --sigma 0.1", "no setting 'sigma'"),
        ("--method small_models:broken", "cannot run small_models:broken"),
        ("--count 0", "at least 1"),
        ("--draws 0", "draws must be"),
        ("--eot 0", "eot must be at least 1"),
        ("--size big", "auto, native"),
        ("--workers 0", "workers must be"),
        ("--workers 2 --scheduler tcp://127.0.0.1:1", "not both"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(capsys, options, message):
    save_data()
    assert run(f"{BASE} {options}".split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
