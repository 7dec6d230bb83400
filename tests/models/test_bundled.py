"""The models in the package: their size, their recipes, and that each does its job with no network."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import skimage.data
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms.functional import to_tensor

from unperturb import Key, load_denoiser, load_purifier
from unperturb.cli.app import run
from unperturb.migrate import defaults_of
from unperturb.models.specs import FOLDER, LATEST, is_bundled, pinned

RECIPES = Path(__file__).parents[2] / "recipes"
CAT = to_tensor(skimage.data.chelsea())[None]


def psnr(estimate, clean):
    return -10 * (estimate - clean).square().mean().log10().item()


def test_they_fit_their_budget():
    sizes = {folder.name: sum(file.stat().st_size for file in folder.iterdir()) for folder in FOLDER.iterdir()}
    assert {name.partition("@")[0] for name in sizes} == set(LATEST)
    assert max(sizes.values()) <= 10e6
    assert sum(sizes.values()) <= 43e6


@pytest.mark.parametrize("name", [*sorted(LATEST.keys() - {"default"}), "default@1"])
def test_the_card_shows_that_the_committed_recipe_made_the_model(name):
    recipe = tomllib.loads((RECIPES / f"{name}.toml").read_text(encoding="utf-8"))
    prose, settings = (FOLDER / pinned(name) / "README.md").read_text(encoding="utf-8").split("## Settings")
    used = tomllib.loads(settings.replace('"./', '"'))
    assert recipe.pop("notes").strip() in prose
    del recipe["format_version"]
    if "minutes" in used:  # the recipe asks for the images that those minutes bought
        used["images"] = int(re.search(r"([\d,]+) images in", prose)[1].replace(",", ""))
    for asked, given in zip(recipe.pop("data"), used["data"], strict=True):
        given["classifiers"] = [pinned(spec, defaults_of(1).bundled) for spec in given["classifiers"]]
        assert asked.items() <= given.items()
    assert {name: used.get(name, "none") for name in recipe} == recipe


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.toml")), ids=lambda path: path.stem)
def test_a_recipe_counts_images_and_pins_the_bundled_models_that_it_uses(path):
    recipe = tomllib.loads(path.read_text(encoding="utf-8"))
    assert "images" in recipe
    assert "minutes" not in recipe
    models = [recipe.get("init"), recipe.get("teacher")]
    models += [spec for data in recipe["data"] for spec in data.get("classifiers", ())]
    assert [spec for spec in models if is_bundled(spec) and "@" not in spec] == []


def test_a_card_says_so_if_training_is_unfinished_and_names_no_absolute_path():
    for folder in FOLDER.iterdir():
        record, card = folder / "training.json", (folder / "README.md").read_text(encoding="utf-8")
        is_snapshot = record.exists() and not json.loads(record.read_bytes())["finished"]
        assert ("training is unfinished" in card) == is_snapshot
        assert not re.search(r'["`] ?/\w', card + (record.read_text() if record.exists() else ""))


def test_the_default_purifier_returns_a_photo_of_any_size():
    assert psnr(load_purifier()(CAT, key=Key(0)), CAT) > 28


def test_a_photo_of_224_pixels_takes_under_10_gflop():
    purifier = load_purifier(precision="float32", device="cpu")
    with FlopCounterMode(display=False) as counter:
        purifier(CAT[..., :224, :224])
    assert 1e9 < counter.get_total_flops() < 10e9


def grid_peak(residual):
    """The power at the frequencies of the networks' cells of 2, 4 and 8 pixels, against that just beside them."""
    power = torch.fft.fft2(residual[..., :288, :448]).abs().square().mean((0, 1))
    around = sum(power.roll(shift, (0, 1)) for shift in [(3, 3), (-3, 3), (3, -3), (-3, -3)]) / 4
    on_grid, beside = (each[:: 288 // 8, :: 448 // 8].flatten()[1:] for each in (power, around))
    return float(on_grid.sum() / beside.sum())


def test_the_grid_in_purified_photos_is_far_fainter_than_the_first_releases():
    def peak(**options):
        return grid_peak(load_purifier(**options)(CAT, Key(0)) - CAT)

    assert peak(precision="float32") < 7
    assert peak() < 9  # the rounding of int8 adds to it
    assert peak(denoiser="default@1") > 60


def test_tiles_denoise_as_well_as_the_whole_image():
    denoiser, clean = load_denoiser("default@1", precision="float32"), 2 * CAT[..., :96, :] - 1
    noisy = clean + 0.22 * Key(0).normal(clean)
    assert denoiser.tile_count(*clean.shape[1:]) == 2
    assert psnr(denoiser(noisy, 0.22), clean) == pytest.approx(psnr(denoiser.denoiser(noisy, 0.22), clean), abs=0.1)


def test_robust_returns_a_small_picture():
    small = torch.nn.functional.interpolate(CAT, (32, 32), mode="area")
    assert psnr(load_purifier(denoiser="robust")(small, key=Key(0)), small) > 21


@pytest.mark.parametrize("name", ["mnist-vp", "mnist-ve", "mnist-edm"])
def test_the_mnist_denoisers_restore_a_stroke(name):
    one = -torch.ones(4, 1, 28, 28)
    one[..., 5:23, 13:16] = 1
    noisy = one + 0.5 * Key(0).normal(one)
    assert psnr(load_denoiser(name)(noisy, 0.5), one) > psnr(noisy, one) + 10


def test_the_offline_demo_needs_no_network(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    assert run(["demo", "--offline", "--out", str(tmp_path)]) == 0
    cat = capsys.readouterr().out.splitlines()[0]
    assert "clean: cat" in cat
    assert "attacked: cat" not in cat
    assert "auto: cat" in cat
    assert Image.open(tmp_path / "demo.png").width == 1500
