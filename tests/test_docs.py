"""The manual's examples run, its commands parse, its links lead somewhere, and it names all that there is."""

import itertools
import re
import shlex
import sys
from pathlib import Path

import pytest
import skimage.data
import torch
from model_kinds import CLASSIFIERS, DENOISERS
from PIL import Image

import unperturb
from unperturb import integrations
from unperturb._util.choices import parse_choice
from unperturb.attacks.attack import make_attack
from unperturb.attacks.presets import PRESETS
from unperturb.attacks.registry import ATTACKS
from unperturb.cli.app import app, run
from unperturb.defences.registry import METHODS
from unperturb.evaluation.experiments.names import GROUPS, experiment_names
from unperturb.models.formats.bundled import LATEST
from unperturb.tasks.registry import TASKS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# What the tests put in place of the manual's download and shell variables.
STAND_INS = {
    "timm/resnet18.a1_in1k": "cifar10-wrn",
    "$CIFAR": "--data cifar10/ --classifier resnet56.safetensors",
    "$BUNDLED": "--data cifar10/ --denoiser diffusion",
    "$HUB": "--denoiser google/ddpm-cifar10-32",
    "--sigma S": "--sigma 0.5",
}


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def blocks(page, *languages):
    found = "\0".join(code for language, code in FENCED.findall(text_of(page)) if language in languages)
    for name, stand_in in STAND_INS.items():
        found = found.replace(name, stand_in)
    return found.split("\0")


def commands(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("unperturb ")]


def run_python(page):
    names = {"__name__": "example"}
    exec("\n".join(blocks(page, "python")), names)
    return names


@pytest.fixture
def photos(scratch_folder):
    Path("photos").mkdir()
    cat = skimage.data.chelsea()
    for number in range(16):
        Image.fromarray(cat[8 * number :, 16 * number :]).resize((32, 32)).save(f"photos/{number}.png")


def save_files(page):
    """A block whose first line is a comment such as `# common.toml` is a file for the reader to save."""
    for code in blocks(page, "python", "toml"):
        if named := re.match(r"# (\w+\.\w+)\n", code):
            Path(named[1]).write_text(code, encoding="utf-8")


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize(
    "page", ["../README.md", "models.md", "methods.md", "evaluating.md", "tuning.md", "training.md", "screening.md"]
)
def test_python_examples_run(page):
    assert "unperturb" in run_python(page)


@pytest.mark.usefixtures("scratch_folder")
def test_the_examples_of_deploying_run():
    assert run(next(words for words in commands("deploying.md") if "defended.onnx" in words)) == 0
    assert run_python("deploying.md")["logits"].shape == (4, 10)


@pytest.mark.usefixtures("scratch_folder")
def test_the_example_of_checkpoints_runs(tmp_path):
    Path(DENOISERS["edm"](tmp_path)).rename("edm-cifar10-32x32-uncond-vp.pkl")
    Path(CLASSIFIERS["wide-resnet"](tmp_path)).rename("Standard.pt")
    assert run_python("reproducing.md")["model"](torch.rand(1, 3, 8, 8)).shape == (1, 10)


@pytest.mark.usefixtures("photos")
def test_the_engineers_tutorial_runs():
    for words in commands("tutorial-engineer.md"):
        if words[0] not in ("serve", "export"):  # one never returns, and the other is run above
            assert run(words) == 0, words
    assert "agreement" in run_python("tutorial-engineer.md")["report"]["verdict"]


@pytest.mark.usefixtures("photos")
def test_the_researchers_tutorial_loads_and_prices_its_runs(tmp_path, monkeypatch):
    page = "tutorial-researcher.md"
    save_files(page)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        for words in (words for words in commands(page) if "--config" in words):
            assert run(words if "--dry-run" in words else [*words, "--dry-run"]) == 0, words
        run_python(page)
    finally:
        sys.modules.pop("my_methods", None)


@pytest.mark.usefixtures("photos")
def test_the_example_of_a_config_file_is_read():
    save_files("index.md")
    assert run([*next(words for words in commands("index.md") if "--config" in words), "--dry-run"]) == 0


@each_page
def test_commands_parse(page, monkeypatch):
    monkeypatch.setattr(app, "config", [])
    for words in (words for words in commands(page) if "--config" not in words):
        # The pages of figures say once that each command also takes --out.
        out = ["--out", "DIR"] if page.stem in ("measurements", "papers") and "--out" not in words else []
        app.parse_args([*words, *out], exit_on_error=False)
        if words[0] == "reproduce":
            assert words[1] in ("--list", *GROUPS, *experiment_names())
        for flag, value in itertools.pairwise(words):
            if flag == "--attack":
                make_attack(value)
            if flag == "--method" and not re.search(r":|\.toml|METHOD", value):
                assert parse_choice(value)[0] in ("auto", "none", *METHODS)


def test_every_flag_in_the_prose_exists():
    known = {"--config", "--debug", "--help", "--install-completion", "--shell", "--output"}
    for command in (group[name] for group in (app, app["train"]) for name in group if name.isalpha()):
        if command.default_command:
            known |= {name for argument in command.assemble_argument_collection() for name in argument.names}
    for page in PAGES:
        assert set(re.findall(r"`(--[a-z-]+)", text_of(page))) <= known, page


@each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCED.sub("", text_of(page))):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(target)), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


@pytest.mark.parametrize(
    ("page", "names"),
    [("methods.md", METHODS), ("evaluating.md", [*ATTACKS, *PRESETS]), ("models.md", [*TASKS, *LATEST])],
)
def test_every_registered_name_is_described(page, names):
    assert [name for name in names if f"`{name}`" not in text_of(page)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []


@pytest.mark.parametrize("module", [unperturb, integrations])
def test_every_public_name_imports_and_is_in_the_reference(module):
    for name in module.__all__:
        assert getattr(module, name).__name__ == name
        assert f"::: {module.__name__}.{name}\n" in text_of("api.md")
