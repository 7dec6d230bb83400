"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
from model_kinds import CLASSIFIERS, DENOISERS

import unperturb
from unperturb.cli.app import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    names = {"__name__": "example"}
    exec("\n".join(blocks), names)
    return names


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize(
    "page",
    [
        "docs/extending.md",
        "docs/attacks.md",
        "docs/baselines.md",
        "docs/evaluating.md",
        "docs/certifying.md",
        "docs/choosing.md",
        "docs/integrations.md",
        pytest.param("docs/models.md", marks=pytest.mark.hub),
        pytest.param("README.md", marks=pytest.mark.hub),
    ],
)
def test_examples_run(page):
    run_examples(page)


@pytest.mark.usefixtures("scratch_folder")
def test_the_example_of_an_export_runs():
    assert run(["export", "--out", "model.onnx", "--method=one-shot", "--classifier=cifar10-wrn"]) == 0
    assert run_examples("docs/exporting.md")["logits"].shape == (4, 10)


@pytest.mark.usefixtures("scratch_folder")
def test_the_example_of_checkpoints_runs(tmp_path):
    Path(DENOISERS["edm"](tmp_path)).rename("edm-cifar10-32x32-uncond-vp.pkl")
    Path(CLASSIFIERS["wide-resnet"](tmp_path)).rename("Standard.pt")
    assert run_examples("docs/checkpoints.md")["model"](torch.rand(1, 3, 8, 8)).shape == (1, 10)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


def test_every_public_name_imports():
    assert [getattr(unperturb, name).__name__ for name in unperturb.__all__] == unperturb.__all__
