"""`reproduce`: every bundled experiment on tiny models, and its figures against `evaluate` and closed forms."""

import json
import runpy
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from diffusers import DDPMScheduler
from PIL import Image
from safetensors.torch import save_file
from toys import save_data

from unperturb import evaluate
from unperturb.cli.app import run
from unperturb.evaluation.experiments.figures import measure_spectrum
from unperturb.evaluation.experiments.files import read_experiment, with_papers_models
from unperturb.evaluation.folder import Store
from unperturb.evaluation.options import ReproduceConfig, experiment_names
from unperturb.evaluation.statistics import FAILS, HOLDS, UNDECIDED, judge_claim
from unperturb.models.loading import suited_settings
from unperturb.models.specs import LATEST

pytestmark = pytest.mark.usefixtures("scratch_folder")
TOYS = "--data data.npz --classifier toys:linear --denoiser small_models:gaussian"
CHEAP = "--count 2 --draws 1 --max-attack-steps 1 --max-eot 1 --max-method-steps 2"
MINE = """
title = "Mine"
draws = 3
columns = [
    { label = "Clean" },
    { label = "Transferred", attack = "pgd-transfer,steps=5" },
    { label = "Exact", attack = "pgd-eot,steps=5,eot=2" },
]
rows = [
    { label = "Bare", method = "none", paper = [100, "-", 12.5] },
    { label = "Noisy", method = "ddpm,steps=2" },
]
claims = [{ text = "Attacks hurt", first = ["Bare", "Clean"], second = ["Bare", "Exact"] }]
"""


def reproduce(arguments, out="out"):
    assert run(["reproduce", *shlex.split(arguments), "--out", out]) == 0
    return json.loads(Path(out, "report.json").read_text())


def mine(text=MINE, options="", out="out"):
    save_data()
    Path("mine.toml").write_text(text, encoding="utf-8")
    return reproduce(f"mine.toml {TOYS} {options}", out)


def cells(report):
    return {(result["row"], result["column"]): result for result in report["results"]}


def units(store="out/store"):
    return {path.name: path.stat().st_mtime_ns for path in Path(store, "shards").iterdir()}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    config = {
        "embed_dim": 12,
        "vision_cfg": {"image_size": 8, "layers": 1, "width": 8, "head_width": 8, "patch_size": 4},
        "text_cfg": {"context_length": 16, "width": 8, "heads": 2, "layers": 1},
    }
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"{folder},classes=cifar10"


def test_the_list_has_both_papers(capsys):
    assert run(["reproduce", "--list"]) == 0
    tables = [f"purify++/table-{number}" for number in (*range(1, 9), *range(10, 14))]
    tables += [f"mani-pure/table-{number}" for number in (1, 5, 7, 8, 9, 10)]
    figures = ["purify++/figure-2", "purify++/figure-3", "purify++/figure-4", "mani-pure/figure-6"]
    assert {*tables, *figures} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "name",
    # Its CGDM takes features from a ResNet-18.
    [pytest.param(name, marks=[pytest.mark.hub] * (name == "mani-pure/table-9")) for name in experiment_names()],
)
def test_every_experiment_runs_whole(name, store, request):
    experiment = read_experiment(name)
    if experiment.shape[0] == 1:
        np.savez(
            "data.npz",
            images=np.random.default_rng(0).integers(256, size=(2, 1, 28, 28), dtype=np.uint8),
            labels=[0, 1],
        )
        models = "--data data.npz --classifier mnist-lenet"
    else:
        save_data()
        has_clipure = any(row.method == "clipure" for row in experiment.rows)
        models = TOYS.replace("toys:linear", request.getfixturevalue("clip")) if has_clipure else TOYS
    fillers = {"classifier": "toys:linear", "method": "toys:noise"}
    for role, model in experiment.models.items():
        if not (model.default or model.like):
            models += f" --model {role}={fillers[model.kind]}"
    report = reproduce(f"{name} {models} {CHEAP} --store {store}")

    measured = [column.label for column in experiment.columns if not column.quoted]
    assert list(cells(report)) == [(row.label, column) for row in experiment.rows for column in measured]
    assert report["claims"] or not experiment.claims or report["notes"][0].startswith("Not tested")
    if experiment.source and experiment.count > 8:
        assert f"2 images, not {experiment.count:,}." in report["departures"]
    for page in ("report.html", "report.md", "report.tex"):
        assert "95" in Path("out", page).read_text(encoding="utf-8")
    assert Path("out/report.tex").read_text(encoding="utf-8").isascii()
    assert Path("out/figure.png").exists() == bool(experiment.figure)
    if experiment.figure:
        assert np.asarray(Image.open("out/figure.png")).std() > 5


def test_cells_are_what_evaluate_measures():
    ours = cells(mine())
    attacks = {"Clean": "none", "Transferred": "pgd-transfer,steps=5", "Exact": "pgd-eot,steps=5,eot=2"}
    methods = {"Bare": "none", "Noisy": "ddpm,steps=2"}
    report = evaluate(
        "data.npz",
        "toys:linear",
        [methods["Noisy"]],
        [*attacks.values()],
        denoiser="small_models:gaussian",
        draws=3,
        out="e",
    )
    theirs = {(row["method"], row["attack"]): row for row in report["results"]}
    for (row, column), result in ours.items():
        expected = theirs[methods[row], attacks[column].partition(",")[0]]
        assert all(result[name] == expected[name] for name in ("accuracy", "interval", "count", "psnr"))
    assert ours["Bare", "Exact"]["accuracy"] == 16 / 24  # by construction of the data


def test_the_papers_figures_stand_beside_ours(capsys):
    report = mine()
    assert [cells(report)["Bare", column]["paper"] for column in report["columns"]] == [100, None, 12.5]
    row = r"| Bare |  | 100.0 (86–100) [100] | 66.7 (47–82) (!) | 66.7 (47–82) (!) [12.5] |"
    assert row in Path("out/report.md").read_text(encoding="utf-8")
    assert "66.7 (47--82) (!) {[}12.5{]} \\\\" in Path("out/report.tex").read_text()
    assert (report["claims"][0]["verdict"], report["claims"][0]["difference"]) == (HOLDS, pytest.approx(1 / 3))
    assert "Attacks hurt: holds, +33.3" in capsys.readouterr().out


def test_work_is_resumed_and_shared():
    first = mine()
    before = units()
    lost = min(before)
    Path("out/store/shards", lost).unlink()
    assert mine() == first
    assert {name for name, time in units().items() if before[name] != time} == {lost}

    before = units()
    other = MINE.replace("ddpm,steps=2", "one-shot").replace('"Exact", attack = "pgd-eot,steps=5,eot=2"', '"Exact"')
    mine(other, "--store out/store", out="other")
    assert before.items() < units().items()
    assert len(units()) - len(before) == 2 * 2  # one method's two scorings of two shards, and no attack


@pytest.mark.parametrize(
    "change",
    [
        "--seed 1",
        "--count 20",
        "--draws 2",
        "--max-eot 1",
        "--classifier gate_toys:fragile --ignore-labels",
        "--denoiser default",
    ],
)
def test_nothing_is_shared_with_other_settings(change):
    mine()
    flag = change.split()[0]
    models = " ".join(f"{a} {b}" for a, b in zip(*[iter(TOYS.split())] * 2, strict=True) if a != flag)
    shared = reproduce(f"mine.toml {models} {change} --store out/store", "shared")
    assert shared == reproduce(f"mine.toml {models} {change}", "alone")


@pytest.mark.usefixtures("fork_server")
def test_workers_give_the_same_report():
    assert mine(options="--workers 1", out="dask") == mine()


def test_caps_keep_the_noise_and_are_listed():
    save_data()
    report = reproduce(f"purify++/table-8 {TOYS} {CHEAP} --skip 'T = 200'")
    assert report["claims"] == []  # which would compare equal step counts
    sigmas = [round(result["sigma"], 4) for result in report["results"] if result["column"] == "Robust"]
    assert (sigmas, {result["calls"] for result in report["results"]}) == ([0.2877, 0.3425, 0.2922], {3})
    for text in ("takes 2 steps a round, not 30", "steps 1, not 40", "T = 200, t* = 60 was not run"):
        assert any(text in departure for departure in report["departures"])


def test_a_model_of_the_papers_size_is_no_departure():
    model = '\n[models.classifier]\nkind = "classifier"\npaper = "theirs"\nparameters = {}\n'
    np.savez("digits.npz", images=np.zeros((2, 1, 28, 28), np.uint8), labels=[0, 1])
    clean = 'title = "T"\ncolumns = [{ label = "Clean" }]\nrows = [{ label = "Bare", method = "none" }]'
    lenet = 32 * 26 + 64 * (32 * 25 + 1) + 256 * (64 * 49 + 1) + 10 * 257
    for size, departures in ((lenet, []), (2 * lenet, ["mnist-lenet stands in for theirs."])):
        Path("mine.toml").write_text(clean + model.format(size))
        assert reproduce("mine.toml --data digits.npz --classifier mnist-lenet")["departures"] == departures


def test_quoted_rows_wait_for_a_model(capsys):
    save_data()
    report = reproduce(f"purify++/table-13 {TOYS} {CHEAP}")
    assert {result["row"] for result in report["results"]} == {"WRN-28-10"}
    assert "| ResNet-50 |  | [96.04] | [93.12] | [90.82] |" in Path("out/report.md").read_text(encoding="utf-8")
    errors = capsys.readouterr().err
    assert errors.index("NVlabs/DiffPure on GitHub links to) as --model resnet-50=SPEC") < errors.index("Cost")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="it needs LaTeX")
@pytest.mark.parametrize("paper", ["paper.tex", "out/paper.tex"])
def test_the_latex_compiles_with_its_figure_from_any_folder(paper):
    mine(MINE.replace('"Noisy"', r"'λ = 50% & \x_#'").replace("draws = 3", 'figure = "grid"'))
    paper = Path(paper)
    report = Path("out/report.tex").relative_to(paper.parent).as_posix()
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    paper.write_text(rf"{preamble}\begin{{document}}\input{{{report}}}\end{{document}}")
    subprocess.run(["pdflatex", "-interaction=batchmode", paper.name], cwd=paper.parent, check=True)
    assert b"/Subtype /Image" in paper.with_suffix(".pdf").read_bytes()


def test_users_text_stays_text():
    label = r"<b>|*x*| \input{a} 50% & $y$_#"
    mine(MINE.replace('"Noisy"', f"'{label}'").replace("draws = 3", 'figure = "grid"'))
    assert "&lt;b&gt;|*x*|" in Path("out/report.html").read_text(encoding="utf-8")
    assert r"\<b\>\|\*x\*\| \\input{a} 50% \& \$y\$\_\#" in Path("out/report.md").read_text(encoding="utf-8")
    assert r"\textbackslash{}input\{a\} 50\% \& \$y\$\_\#" in Path("out/report.tex").read_text()


def test_a_file_can_start_from_a_bundled_experiment():
    text = 'based_on = "purify++/table-12"\nrows = [{ label = "Mine", method = "one-shot" }]'
    report = mine(text, "--draws 1")
    bare = mine(text.replace("one-shot", "none"), "--draws 1")
    assert [result["accuracy"] for result in bare["results"]] == [(24 - eps) / 24 for eps in (2, 4, 8, 16)]
    assert (report["source"], report["results"][0]["method"]) == ("Purify++, Table 12", "one-shot")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (MINE.replace("attack =", "atack =", 1), "", "columns 2.atack: there is no such key"),
        (MINE.replace('"Noisy"', '"Bare"'), "", "'Bare' is used twice"),
        (MINE.replace(", 12.5", ""), "", "for each of 3 columns"),
        (MINE.replace('"Bare", "Exact"', '"Bare", "Exakt"'), "", "a claim names"),
        (MINE.replace("ddpm,", "ddpn,"), "", "there is no method 'ddpn'"),
        (MINE.replace("pgd-eot", "pgd"), "", "set up Bare, Exact: there is no attack 'pgd'"),
        (MINE.replace("pgd-eot", "absent:attack"), "", "it names code to run"),
        (MINE.replace("pgd-eot", "low-frequency,distance=absent:function"), "", "it names code to run"),
        (MINE.replace("pgd-eot", "absent:attack"), "--trust-code", "runs in evaluate only"),
        (MINE.replace("pgd-eot", "pgd-other-model"), "", "runs in evaluate only"),
        (MINE.replace("pgd-eot", "gate-evade"), "", "is for another kind of defence"),
        (MINE + '[models.x]\nkind = "denoiser"\ndownload = "toys:noise"', "", "it names code to run"),
        (MINE.replace("ddpm,steps=2", "toys:noise"), "", "it names code to run"),
        (MINE.replace("ddpm,steps=2", "cgdm,features=toys:linear"), "", "it names code to run"),
        (MINE.replace('"ddpm,steps=2"', '"cgdm", set = { features = "toys:linear" }'), "", "it names code to run"),
        (MINE + '[models.x]\nkind = "method"\ndefault = "toys:noise"', "", "it names code to run"),
        (MINE.replace('method = "none"', 'model = "x"'), "", "'x' is not under [models]"),
        (MINE.replace("draws = 3", 'figure = "curves"'), "", "curves need an x"),
        (MINE.replace("draws = 3", "format_version = 2"), "", "format_version is 2"),
        ('based_on = "mine.toml"', "", "go in a circle"),
        (MINE.replace("draws = 3", 'figure = "noise-map"'), "--skip Noisy", "a noise map needs"),
        (MINE, "--store data.npz", "--store must be a folder"),
        (MINE, "--model madry=toys:linear", "has no model 'madry'"),
        (MINE, "--model madry", "takes NAME=SPEC"),
        (MINE, "--skip Squre", "no label has 'Squre'"),
        (MINE, "--max-eot 0", "max eot must be at least 1"),
        (MINE, "--draws 0", "draws must be at least 1"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(text, options, message, capsys):
    save_data()
    Path("mine.toml").write_text(text)
    assert run(shlex.split(f"reproduce mine.toml {TOYS} {options} --out out")) == 2
    assert (message in capsys.readouterr().err, Path("out").exists()) == (True, False)


def test_a_missing_model_is_named_with_its_source(capsys):
    save_data()
    for arguments, message in [
        ("purify++/table-4 --denoiser edm.pkl", "from NVlabs/edm) as --denoiser SPEC"),
        ("purify++/table-9", "there is no experiment"),
    ]:
        assert run(shlex.split(f"reproduce {arguments} --data data.npz --out out")) == 2
        assert (message in capsys.readouterr().err, Path("out").exists()) == (True, False)


def test_another_experiments_folder_is_left_alone(capsys):
    save_data()
    reproduce(f"purify++/table-10 {TOYS} {CHEAP}")
    assert run(shlex.split(f"reproduce mani-pure/table-10 {TOYS} --out out")) == 2
    assert "experiment was purify++/table-10" in capsys.readouterr().err


def test_equal_weights_under_another_config_share_nothing(unet_folder):
    save_data()
    Path("mine.toml").write_text(MINE.replace("pgd-eot", "bpda-eot"))
    shutil.copytree(unet_folder, "unet")
    arguments = "mine.toml --data data.npz --classifier toys:linear --denoiser unet --count 4"
    first = reproduce(arguments)
    DDPMScheduler(prediction_type="sample").save_pretrained("unet")
    assert first != reproduce(arguments) == reproduce(arguments, "alone")


def test_a_cap_that_erases_a_difference_leaves_its_claim_untested():
    save_data()
    report = reproduce(f"purify++/table-10 {TOYS} --count 2 --max-attack-steps 20 --max-method-steps 1")
    assert (report["claims"], report["notes"][0].startswith("Not tested by this run: 10 transferred")) == ([], True)


def test_a_cap_on_both_sides_of_a_claim_leaves_it_tested():
    save_data()
    others = "--skip Pure --skip Bare --skip '2 steps' --skip '5 steps' --skip '20 steps'"
    report = reproduce(f"mani-pure/figure-6 {TOYS} --count 2 --max-eot 1 --max-method-steps 1 {others}")
    assert [claim["text"] for claim in report["claims"]] == ["On DDPM++, 10 steps are within 2 points of 50"]


def test_an_attack_can_be_made_on_another_method():
    rows = '{ label = "Bare", method = "none" }, { label = "B", method = "toys:detaching", attack_on = "none" }'
    rows += ', { label = "Own", method = "toys:detaching" }'
    column = '{ label = "A", attack = "pgd-eot,steps=9,random_start=false" }'
    report = mine(f'title = "T"\ncolumns = [{column}]\nrows = [{rows}]', "--trust-code")
    scores = [(result["accuracy"], result["warnings"]) for result in report["results"]]
    assert scores == [(16 / 24, []), (16 / 24, []), (16 / 24, [])]
    assert [result["view"] for result in report["results"]] == ["exact", "surrogate", "bpda"]


def test_later_conditions_win():
    text = """
    title = "T"
    defaults = { set = { steps = 4, t = 50 } }
    columns = [{ label = "A", attack = "pgd-transfer,steps=1", norm = "linf" }]
    rows = [{ label = "B", method = "ddpm,steps=2,sigma=0.2", eps = "2/255" }, { label = "C", method = "ddpm" }]
    """
    own, usual = mine(text)["results"]
    assert (own["calls"], own["sigma"], own["threat"]["eps"], usual["calls"]) == (2, 0.2, "2/255", 4)


def test_a_settings_file_keeps_its_denoiser():
    save_data()
    Path("files").mkdir()
    Path("files/tuned.toml").write_text('method = "one-shot"\ndenoiser = "robust"')
    Path("files/e.toml").write_text(
        'title = "T"\ncolumns = [{label = "A"}]\nrows = [{label = "B", method = "tuned.toml"}]'
    )
    report = reproduce("files/e.toml --data data.npz --classifier toys:linear --count 2")
    assert report["results"][0]["denoiser"] == "robust@1"


@pytest.mark.parametrize(
    ("wins", "losses", "count", "within", "verdict"),
    [
        (30, 5, 100, None, HOLDS),
        (5, 30, 100, None, FAILS),
        (6, 5, 100, None, UNDECIDED),
        (0, 0, 1000, 1, HOLDS),
        (0, 0, 10, 1, UNDECIDED),
        (5, 30, 100, 2, FAILS),
        (30, 5, 100, 2, FAILS),
    ],
)
def test_verdicts(wins, losses, count, within, verdict):
    first, second = np.zeros(count), np.zeros(count)
    first[:wins], second[wins : wins + losses] = 1, 1
    assert judge_claim("", first, second, within)["verdict"] == verdict


@pytest.mark.parametrize(("cycles", "band", "verdict"), [(1, 0, FAILS), (15, 7, HOLDS)])
def test_a_wave_has_its_energy_in_one_band(cycles, band, verdict):
    places = torch.arange(32.0)
    wave = 0.01 * torch.cos(2 * torch.pi * cycles * (places[:, None] + places) / 32)
    clean = torch.rand(40, 3, 32, 32).double()
    spectrum, claims = measure_spectrum("", [(clean, clean + wave)])
    assert spectrum["share"] == pytest.approx(np.eye(8)[band], abs=1e-6)
    assert spectrum["white_share"] == pytest.approx(np.array([21, 76, 128, 176, 220, 246, 120, 37]) / 1024)
    assert claims[0]["verdict"] == verdict
    assert measure_spectrum("", [(clean, clean)]) is None


def test_a_size_may_be_written_as_a_number():
    Path("mine.toml").write_text('format_version = 1\nbased_on = "findings/steps"\nsize = 224\n')
    assert read_experiment("mine.toml").size == "224"


@pytest.mark.parametrize(("features", "chosen"), [({"avx512_bf16": True}, "bfloat16"), ({}, "float32")])
def test_the_report_names_the_precision_that_auto_chose(features, chosen, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    save_data()
    Path("mine.toml").write_text(MINE, encoding="utf-8")
    models = "--data data.npz --classifier toys:linear --denoiser default --device cpu"
    report = reproduce(f"mine.toml {models} {CHEAP} --skip Exact --skip Transferred")
    assert [result["precision"] for result in report["results"]] == [None, chosen]
    assert f"On cpu, denoising in {chosen}, with" in Path("out/report.html").read_text(encoding="utf-8")


def test_a_spectrums_interval_is_as_narrow_as_its_images_agree():
    """Shares of energy vary by a point here. An interval made for accuracies would span twenty."""
    clean = torch.rand(16, 3, 32, 32)
    noise = torch.randn_like(clean)
    _, claims = measure_spectrum("sharp", [(clean, clean + noise - 0.05 * noise.roll(1, 2))])
    low, high = claims[0]["interval"]
    assert (claims[0]["verdict"], high - low < 0.02) == (HOLDS, True)


def test_no_experiment_defaults_to_a_denoiser_for_one_step():
    roles = [role for name in experiment_names() for role in read_experiment(name).models.values()]
    defaults = {role.default for role in roles if role.kind == "denoiser"} - {None, "google/ddpm-cifar10-32"}
    assert {spec: suited_settings(spec) for spec in defaults} == {spec: {} for spec in defaults} != {}


def test_without_a_denoiser_each_method_takes_the_one_that_suits_it():
    save_data()
    rows = '{ label = "One", method = "one-shot" }, { label = "Two", method = "ddpm,steps=2" }'
    Path("mine.toml").write_text(f'title = "T"\ncolumns = [{{ label = "A" }}]\nrows = [{rows}]')
    report = reproduce("mine.toml --data data.npz --classifier toys:linear --count 2")
    assert [result["denoiser"] for result in report["results"]] == [LATEST["default"], LATEST["diffusion"]]


def test_a_folder_of_format_1_keeps_the_models_that_it_began_with():
    np.savez("data.npz", images=np.zeros((2, 3, 32, 32), np.uint8), labels=[0, 1])
    for folder, settings in (
        ("out", {"job": "reproduce", "experiment": "purify++/table-10"}),
        ("out/store", {"job": "store"}),
    ):
        Path(folder).mkdir()
        Path(folder, "run.json").write_text(json.dumps({"format_version": 1, "settings": settings}))
    report = reproduce(f"purify++/table-10 --data data.npz {CHEAP}")
    assert {(each["classifier"], each["denoiser"]) for each in report["results"]} == {("cifar10-wrn", "default@1")}


def test_a_method_is_shared_however_it_is_spelled():
    text = 'title = "T"\ncolumns = [{{ label = "A" }}]\nrows = [{{ label = "B", method = "{}" }}]'
    counts = []
    for method in (
        "purify++",
        "purify++,sigma=0.23,steps=3,lam=0.75",
        "purify++,solver=exponential",
        "purify++,lam=1",
    ):
        mine(text.format(method), "--count 2")
        counts.append(len(units()))
    assert counts == [1, 1, 2, 3]


class Recording(torch.nn.Module):
    size, seen = (12, 12), []

    def forward(self, x, sigma):
        self.seen.append(x)
        return x


@pytest.mark.parametrize(("side", "given"), [(12, 12), (16, 8)])
def test_images_are_resized_before_the_noise_for_a_denoiser_of_the_papers_size(side, given):
    save_data()
    Recording.seen.clear()
    text = 'title = "T"\ncolumns = [{ label = "A" }]\nrows = [{ label = "B", method = "one-shot,sigma=2" }]'
    Path("mine.toml").write_text(f'{text}\n[models.denoiser]\nkind = "denoiser"\nresize = {side}')
    reproduce(f"mine.toml --data data.npz --classifier toys:linear --denoiser {__name__}:Recording")
    x = Recording.seen[-1]
    assert x.shape[2:] == (given, given)
    assert x.diff(dim=3).std() == pytest.approx(2 * 2**0.5, rel=0.1)  # resized noise would be far smoother


def test_the_papers_models_fill_the_roles_that_the_user_leaves():
    config = ReproduceConfig(data="data.npz", out=None, classifier="mine.pt", papers_models=True)
    filled = with_papers_models(read_experiment("mani-pure/table-9"), config)
    assert filled.specs == {"classifier": "mine.pt", "denoiser": "guided-diffusion-imagenet"}
    assert "--model denoiser=guided-diffusion-imagenet" in filled.command_line()


def test_a_group_shares_a_store_and_goes_on_after_a_failure(capsys):
    np.savez("digits.npz", images=np.zeros((2, 1, 28, 28), np.uint8), labels=[0, 1])
    Path("out/purify++/figure-2").mkdir(parents=True)
    Path("out/purify++/figure-2/report.md").write_text("mine")
    models = "--classifier mnist-lenet --denoiser small_models:gaussian"
    assert run(shlex.split(f"reproduce papers --data mnist=digits.npz {models} {CHEAP} --skip 0. --out out")) == 2
    errors = capsys.readouterr().err
    assert "mani-pure/table-9" in errors.partition("Experiment 1 of 4")[0]
    assert "these did not finish: purify++/figure-2." in errors
    assert {path.parent.name for path in Path("out").glob("*/*/report.json")} == {"figure-3", "table-2", "table-11"}
    assert [path.parent for path in Path("out").rglob("shards")] == [Path("out/store")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("papers --data data.npz", "--data names each set"),
        ("papers --data svhn=data.npz", "--data names each set"),
        ("papers --data cifar10=data.npz,mnist=absent.npz", "absent.npz"),
        ("papers --data cifar10=data.npz,mnist=data.npz --denoiser diffusion", "a model suits one data set"),
        ("mani-pure --data mnist=data.npz", "no experiment of mani-pure is on mnist"),
        ("findings --data mnist=data.npz --model madry=toys:linear", "has the model 'madry'"),
        ("findings --data mnist=data.npz --skip Squre", "has 'Squre' in it"),
    ],
)
def test_a_groups_mistakes_are_named_before_anything_is_written(options, message, capsys):
    save_data()
    assert run(shlex.split(f"reproduce {options} --out out")) == 2
    assert (message in capsys.readouterr().err, Path("out").exists()) == (True, False)


def test_the_script_tunes_on_training_images_and_uses_that_sigma(monkeypatch):
    save_data()
    with np.load("data.npz") as data:
        images, labels = data["images"], data["labels"]
    np.savez("both.npz", x_train=images[::-1], y_train=labels[::-1], x_test=images, y_test=labels)
    models = TOYS.replace("data.npz", "both.npz")
    monkeypatch.setattr(sys, "argv", f"papers.py {models} --out out --stage other-denoiser".split())
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "papers.py"), run_name="__main__")
    tuning, report = (
        json.loads(Path("out", name, "report.json").read_text()) for name in ("tune", "other-denoiser/tuned/losses")
    )
    assert (tuning["data"]["name"], report["data"]["name"]) == ("both.npz#train", "both.npz")
    assert {result["sigma"] for result in report["results"]} == {None, tuning["settings"]["sigma"]}


def test_the_script_carries_on_past_a_failed_experiment(monkeypatch):
    save_data()
    options = f"{TOYS} {CHEAP} --out out --stage mani-pure --skip Reading"  # a label that only the second has
    monkeypatch.setattr(sys, "argv", f"papers.py {options}".split())
    with pytest.raises(SystemExit, match=r"did not finish: mani-pure/findings/parts\."):
        runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "papers.py"), run_name="__main__")
    assert Path("out/mani-pure/findings/readings/report.json").exists()


def test_a_cell_has_the_view_that_evaluate_gives_it():
    text = 'title = "T"\ncolumns = [{ label = "A", attack = "pgd-eot,steps=1,eot=1" }]\nrows = [%s]'
    rows = '{ label = "B", method = "jpeg" }, { label = "C", method = "one-shot" }'
    assert [each["view"] for each in mine(text % rows, "--count 2")["results"]] == ["bpda", "exact"]


def test_processes_that_start_together_never_give_two_models_one_name():
    """Each chooses its name before any has claimed one, and the odd ones answer otherwise."""
    stores = [Store(Path("store")) for _ in range(8)]
    names = [store.name("same", [[1.0 + number % 2]]) for number, store in enumerate(stores)]
    assert len(set(names)) == 1
    with ThreadPoolExecutor(8) as pool:
        errors = [each.exception() for each in [pool.submit(store.start) for store in stores]]
    lost = [number for number, error in enumerate(errors) if error]
    assert lost in ([0, 2, 4, 6], [1, 3, 5, 7])
    assert "run this command again" in str(errors[lost[0]])
    assert Store(Path("store")).name("same", [[1.0 + lost[0] % 2]]) != names[0]
