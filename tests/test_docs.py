"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import unperturb

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "example"})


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
