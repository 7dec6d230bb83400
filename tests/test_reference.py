"""The generated pages describe all that there is, and the papers' tables are files that `reproduce` writes."""

import ast
import json
import re
import runpy
import shlex
from functools import cache
from pathlib import Path

import pytest
from manual import save_files
from toys import save_data

import unperturb
from unperturb.attacks.attack import make_attack
from unperturb.attacks.registry import ATTACKS
from unperturb.cli.app import app, run
from unperturb.defences.registry import METHODS
from unperturb.deploy.server import _LOGGED
from unperturb.evaluation.experiments.files import read_experiment
from unperturb.parts import GaussianDenoiser

ROOT = Path(__file__).parents[1]
HOOK = runpy.run_path(str(ROOT / "docs" / "hook.py"))
RESULTS = sorted((ROOT / "docs" / "results").glob("*/*.json"))
TOYS = "--data data.npz --classifier toys:linear --denoiser small_models:gaussian --count 4"
ATTACK = "--attack pgd-transfer,steps=2,target=random"
pytestmark = pytest.mark.usefixtures("scratch_folder")


@cache
def page(name):
    return HOOK["render"]((ROOT / "docs" / "reference" / f"{name}.md").read_text(encoding="utf-8"))


def names_in(text):
    return set(re.findall(r"`([^`]+)`", text))


def section(name, heading):
    return re.search(rf"(?ms)^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", page(name))[1]


def written(command):
    save_data()
    assert run([*shlex.split(command), "--out", "out"]) == 0
    return json.loads(Path("out/report.json").read_text(encoding="utf-8"))


def test_every_flag_has_a_meaning():
    rows = re.findall(r"(?m)^\| `(--[^|]*)` \|[^|]*\| (.*) \|$", page("commands"))
    assert {"--fail-under", "--remover-gain"} <= {flag for flag, _ in rows}
    assert [flag for flag, meaning in rows if not meaning.endswith(".")] == []


@pytest.mark.parametrize("name", [name for name, entry in METHODS.items() if entry.denoises])
def test_every_setting_that_a_recipe_accepts_is_described(name):
    with pytest.raises(unperturb.UnperturbError, match="it has") as refusal:
        unperturb.load_purifier(name, GaussianDenoiser(), nonsense=1)
    accepted = str(refusal.value).partition("it has ")[2].split(", ")
    assert set(accepted) <= names_in(section("methods", "Diffusion methods") + section("methods", name))


@pytest.mark.parametrize("name", METHODS)
def test_every_method_is_described(name):
    text = section("methods", name).strip()
    assert text[0].isupper()
    assert set(METHODS[name].own) <= names_in(text)


@pytest.mark.parametrize("name", ATTACKS)
def test_every_setting_of_an_attack_is_described(name):
    attack = make_attack(name)
    text = section("attacks", type(attack.algorithm).__name__) + section("attacks", "Settings of every attack")
    assert {name, *attack.settings} <= names_in(text)


def test_the_warnings_are_those_that_the_source_raises():
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "src").rglob("*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    raised = {call.args[0].value for call in calls if ast.unparse(call.func).endswith("Finding")}
    assert raised == set(re.findall(r"(?m)^- `([^`]+)`:", page("warnings")))


def test_the_server_is_described():
    assert {*_LOGGED, "X-Request-ID", "confidence", "unperturb_flagged_images_total"} <= names_in(page("routes"))
    assert re.findall(r"(?m)^### (.*)", page("routes")) == [
        "POST /purify",
        "POST /classify",
        "GET /health",
        "GET /metrics",
    ]


@pytest.mark.parametrize(
    ("command", "heading"),
    [
        (f"evaluate {TOYS} {ATTACK} --method one-shot --attack fmn-transfer,steps=2 --eps 2/255,4/255", None),
        (f"attack {TOYS} {ATTACK} --method one-shot", "What attack adds"),
        (
            f"tune {TOYS} {ATTACK} --method one-shot --try sigma=0.1,0.2 --eps 0.1/255 --max-drop 1",
            "What tune adds",
        ),
        (f"certify {TOYS} --draws 10 --guess-draws 2", "What certify writes"),
        (f"reproduce findings/steps {TOYS} --max-attack-steps 1 --max-eot 1", "What reproduce writes"),
    ],
    ids=["evaluate", "attack", "tune", "certify", "reproduce"],
)
def test_every_file_and_key_of_a_run_is_described(command, heading):
    report = written(command)
    found = {*report, *(key for row in report["results"] for key in row), *(x.name for x in Path("out").iterdir())}
    common = section("report", "What evaluate writes") + section("report", "The keys of report.json")
    own = section("report", heading) if heading else common
    assert {name for name in found if not name.startswith(".")} <= names_in(common + own)
    listed = set(re.findall(r"(?m)^- `([^`]+)`", own))
    assert listed - found <= {"flagged", "own_budget", "figure.png"}  # which only some runs have


def test_a_new_runs_report_can_replace_a_table():
    save_files(ROOT / "docs" / "papers.md")
    report = written(f"reproduce recombination.toml {TOYS} --max-attack-steps 1 --max-eot 1")
    table = [line for line in Path("out/report.md").read_text(encoding="utf-8").splitlines() if "| With" in line]
    assert len(table) == 2
    assert all(line in HOOK["result"](report) for line in table)
    assert len(HOOK["_plot"](report).axes[0].patches) == len(report["results"])


@pytest.mark.parametrize("path", RESULTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_table_is_one_of_its_experiment(path):
    report = json.loads(path.read_text(encoding="utf-8"))
    experiment = read_experiment(f"{path.parent.name}/{path.stem.removesuffix('-diffusion')}")
    cells = {(row.label, column.label) for row in experiment.rows for column in experiment.columns}
    assert {(each["row"], each["column"]) for each in report["results"]} <= cells
    assert report["results"] or report["claims"]
    if (words := shlex.split(report["command"]))[0] == "unperturb":
        app.parse_args(words[1:], exit_on_error=False)
