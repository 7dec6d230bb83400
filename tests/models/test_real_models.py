"""The whole product on the hub's models."""

import pytest
import skimage.data
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from unperturb import Key, load_classifier, load_denoiser, load_purifier
from unperturb.cli.app import run
from unperturb.deploy.models import predict

pytestmark = pytest.mark.hub
HUB = "google/ddpm-cifar10-32"
CAT = to_tensor(skimage.data.chelsea())[None]


def psnr(estimate, clean):
    return -10 * (estimate - clean).square().mean().log10().item()


@pytest.fixture(scope="module")
def denoiser():
    return load_denoiser(HUB)


def test_the_fast_path_denoises_as_well_as_float32():
    clean = CAT[..., ::3, ::3][..., 20:52, 30:86]
    exact, fast = (
        load_purifier("one-shot", HUB, precision=precision)(clean, key=Key(0))
        for precision in ("float32", "bfloat16")
    )
    assert psnr(exact, clean) > 26  # the noisy image has 18 dB
    assert psnr(fast, clean) == pytest.approx(psnr(exact, clean), abs=0.05)
    assert (fast - exact).abs().max() < 2 / 255


def test_tile_edges_leave_no_seams():
    """Seams show most on a plain wall. Tiles that merely abut do leave them, so the measure can see one."""
    denoiser = load_denoiser(HUB, precision="float32")  # the grain of int8 would hide a faint seam
    wall = torch.full((2, 3, 80, 80), 0.2)
    noisy = wall + 0.3 * Key(0).normal(wall)

    def jumps(estimate):
        """The typical step between each two columns. A median, since the network invents specks."""
        return estimate.diff(dim=3).abs().flatten(0, 2).median(0).values[4:-4]

    abutting = jumps(torch.cat([denoiser(noisy[..., start : start + 32], 0.3) for start in (0, 32)], dim=3))
    assert jumps(denoiser(noisy, 0.3)).max() < 2 * abutting.median() < abutting.max() / 2


@pytest.mark.parametrize("method", ["purify++", "mani-pure"])
def test_the_methods_return_the_picture(denoiser, method):
    clean = torch.nn.functional.interpolate(CAT, (32, 32), mode="area")
    assert psnr(load_purifier(method, denoiser)(clean, key=Key(0)), clean) > 23


@pytest.mark.parametrize("spec", ["timm/resnet18.a1_in1k", "microsoft/resnet-50"])
def test_hub_classifiers_name_the_photo(spec):
    assert predict(load_classifier(spec), to_tensor(skimage.data.coffee())[None])[0].label == "espresso"


def test_demo(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("unperturb.deploy.demo.PHOTOS", ("coffee",))
    assert run(["demo", "--out", str(tmp_path), "--classifier", "timm/resnet18.a1_in1k"]) == 0
    printed = capsys.readouterr().out
    assert "clean: espresso" in printed
    assert "attacked: espresso" not in printed
    assert all(f"{method}: espresso" in printed for method in ("purify++", "mani-pure", "auto"))
    assert "did not know of the defence" in printed
    assert Image.open(tmp_path / "demo.png").width == 1500
