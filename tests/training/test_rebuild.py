"""recipes/rebuild.py."""

import runpy
import tomllib
from pathlib import Path

import pytest
import toys
from small_runs import ON_CPU, stored

from unperturb.models.specs import LATEST

RECIPES = Path(__file__).parents[2] / "recipes"
REBUILD = runpy.run_path(str(RECIPES / "rebuild.py"))


def test_every_bundled_model_is_built_and_after_the_stages_that_it_starts_from():
    recipes = {path.stem: tomllib.loads(path.read_text(encoding="utf-8")) for path in RECIPES.glob("*.toml")}
    order = REBUILD["in_order"](recipes, list(LATEST))
    assert sorted(order) == sorted({*LATEST, "base", "guided", "small-first"} - {"default"})
    assert order.index("base") < order.index("guided") < order.index("robust")
    with pytest.raises(SystemExit, match="no recipe best"):
        REBUILD["in_order"](recipes, ["best"])


@pytest.mark.usefixtures("scratch_folder")
def test_it_builds_in_order_goes_on_after_a_failure_and_keeps_what_is_finished(capsys):
    toys.save_data()
    data = '\nimages = 4\n[[data]]\npath = "data.npz"\nbatch = 4\n'
    for name, recipe in {
        "a-tuned": f'init = "out/c-base"{data}',
        "b-lost": data.replace("data.npz", "missing"),
        "c-base": f"widths = [4]\nblocks = [1]{data}",
        "d-classifier": f'architecture = "resnet-8"{data}',
    }.items():
        Path(f"{name}.toml").write_text(recipe)
    assert REBUILD["main"](ON_CPU.split(), Path()) == 1
    assert "not built: b-lost." in capsys.readouterr().err
    kinds = {folder.name: stored(folder, "config.json")["kind"] for folder in Path("out").iterdir()}
    assert kinds == {"a-tuned": "denoiser", "c-base": "denoiser", "d-classifier": "classifier"}
    assert REBUILD["main"](["a-tuned", *ON_CPU.split()], Path()) == 0
    assert capsys.readouterr().err.count("already holds this model") == 2
    assert REBUILD["main"](["c-base", "--images", "8"], Path()) == 1
    assert "other settings" in capsys.readouterr().err
