"""The manual's examples run, its commands parse, and its links lead somewhere."""

import itertools
import re
import shutil
import sys
from pathlib import Path

import pytest
import skimage.data
import torch
from manual import FENCED, commands, run_python, save_files
from model_kinds import CLASSIFIERS, DENOISERS
from PIL import Image

import unperturb
from unperturb import integrations, tasks
from unperturb._util.choices import parse_choice
from unperturb.attacks.attack import make_attack
from unperturb.cli.app import app, run
from unperturb.defences.registry import METHODS
from unperturb.evaluation.options import GROUPS, experiment_names
from unperturb.tasks.registry import TASKS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


@pytest.fixture(params=["today", "1025ef6"])
def docs(request, scratch_folder, tmp_path_factory):
    """A folder of pages. A release's programs must run as today's do."""
    folder = tmp_path_factory.mktemp("pages")
    if request.param == "today":
        for page in PAGES:
            shutil.copy(page, folder)
        return folder
    shutil.unpack_archive(ROOT / "tests" / "release" / f"{request.param}.zip", folder)
    return folder / "manual"


def in_manuals(today, release):
    """The same test on these pages of each manual."""
    pairs = [("today", page) for page in today] + [("1025ef6", page) for page in release]
    return pytest.mark.parametrize(("docs", "page"), pairs, indirect=["docs"])


@pytest.fixture
def photos(scratch_folder):
    Path("photos").mkdir()
    cat = skimage.data.chelsea()
    for number in range(16):
        Image.fromarray(cat[8 * number :, 16 * number :]).resize((32, 32)).save(f"photos/{number}.png")


@in_manuals(
    ["README.md", "methods.md", "auditing.md", "training.md", "contributing.md"],
    ["README.md", "models.md", "methods.md", "evaluating.md", "tuning.md", "training.md", "screening.md"],
)
def test_python_examples_run(docs, page):
    assert "unperturb" in run_python(docs / page)


def test_the_examples_of_deploying_run(docs):
    assert run(next(words for words in commands(docs / "deploying.md") if "defended.onnx" in words)) == 0
    assert run_python(docs / "deploying.md")["logits"].shape == (4, 10)


@in_manuals(["papers.md"], ["reproducing.md"])
def test_the_example_of_checkpoints_runs(docs, page, tmp_path):
    Path(DENOISERS["edm"](tmp_path)).rename("edm-cifar10-32x32-uncond-vp.pkl")
    Path(CLASSIFIERS["wide-resnet"](tmp_path)).rename("Standard.pt")
    assert run_python(docs / page)["model"](torch.rand(1, 3, 8, 8)).shape == (1, 10)


@pytest.mark.usefixtures("photos")
@pytest.mark.parametrize("page", ["README.md", "auditing.md", "deploying.md"])
def test_the_commands_on_photos_run(page):
    """Those that sample many images are only priced."""
    path = next(each for each in PAGES if each.name == page)
    found = [words for words in commands(path) if words[0] == "purify" or {"photos/", "cifar10-wrn"} <= set(words)]
    assert found
    for words in found:
        is_long = words[0] in ("evaluate", "tune") and not {"--adversarial", "quick"} & set(words)
        assert run([*words, *["--dry-run"] * is_long]) == 0, words


@pytest.mark.usefixtures("photos")
def test_the_engineers_tutorial_runs(docs):
    for words in commands(docs / "tutorial-engineer.md"):
        if words[0] not in ("serve", "export"):  # one never returns, and the other is run above
            assert run(words) == 0, words
    assert "agreement" in run_python(docs / "tutorial-engineer.md")["report"]["verdict"]


@pytest.mark.usefixtures("photos")
def test_the_researchers_tutorial_loads_and_prices_its_runs(docs, tmp_path, monkeypatch):
    page = docs / "tutorial-researcher.md"
    save_files(page)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        for words in (words for words in commands(page) if "--config" in words):
            assert run(words if "--dry-run" in words else [*words, "--dry-run"]) == 0, words
        run_python(page)
    finally:
        sys.modules.pop("my_methods", None)


@pytest.mark.usefixtures("photos")
@pytest.mark.parametrize("docs", ["1025ef6"], indirect=True)
def test_the_example_of_a_config_file_is_read(docs):
    save_files(docs / "index.md")
    assert run([*next(words for words in commands(docs / "index.md") if "--config" in words), "--dry-run"]) == 0


@pytest.mark.usefixtures("scratch_folder")
def test_the_example_of_a_settings_file_is_read():
    save_files(ROOT / "docs" / "auditing.md")
    assert unperturb.load_purifier("settings.toml").calls == 7  # four steps of second order


def test_commands_parse(docs, monkeypatch):
    monkeypatch.setattr(app, "config", [])
    found = [(page, words) for page in docs.iterdir() for words in commands(page) if "--config" not in words]
    assert found
    for page, words in found:
        # The pages of figures say once that each command also takes --out.
        is_figures = page.stem in ("measurements", "results", "papers")
        out = ["--out", "DIR"] if is_figures and not {"--out", "--list"} & set(words) else []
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
        if anchor and "{{" not in text_of(target):  # the strict build checks generated headings
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(target)), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


def test_every_task_is_described():
    assert [name for name in TASKS if f"`{name}`" not in tasks.__doc__] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []


@pytest.mark.parametrize("module", [unperturb, integrations])
def test_every_public_name_imports_and_is_in_the_reference(module):
    for name in module.__all__:
        assert getattr(module, name).__name__ == name
        assert f"::: {module.__name__}.{name}\n" in text_of("reference/api.md")
