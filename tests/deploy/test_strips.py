"""Large pictures in strips, and file work beside the network."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image
from small_models import smooth_images

from unperturb import Key, load_purifier
from unperturb.data.folders import make_plan
from unperturb.deploy import folder
from unperturb.deploy.folder import FolderJob
from unperturb.purify.denoisers import GaussianDenoiser


@pytest.fixture(autouse=True)
def _small_is_large(monkeypatch):
    monkeypatch.setattr(folder, "_MOST_WHOLE_PIXELS", 1000)


def joined(purifier, images, rows):
    parts = folder.purified_strips(purifier, lambda each: images[:, :, each.start : each.stop], rows, Key(0))
    return torch.cat([part for _, part in parts], 2)


def test_the_result_does_not_depend_on_where_the_strips_meet():
    """This denoiser treats each pixel alone, so any difference in the noise or the blend would show."""
    purifier = load_purifier("one-shot", GaussianDenoiser(), sigma=0.1)
    images = 0.4 + 0.2 * smooth_images(1, 3, 1001, 20)
    rows = folder.strips(purifier, 1001, 20)
    assert len(rows) == 3
    found = joined(purifier, images, rows)
    torch.testing.assert_close(found, joined(purifier, images, [range(105), range(73, 1001)]))
    noise = ((2 * found - 1) * (0.25 + 0.01) / 0.25 - (2 * images - 1))[0] / 0.1
    assert noise.std().item() == pytest.approx(1, abs=0.02)
    assert len(noise.transpose(0, 1).flatten(1).round(decimals=2).unique(dim=0)) == 1001


@pytest.mark.parametrize(("found", "factor"), [(0.5, 0.5), (1.5, 2)])
def test_an_adaptive_sigma_is_the_same_in_every_strip(found, factor):
    """The remover finds something in the first strip alone, and that passes the alarm there."""
    denoiser, images = GaussianDenoiser(), torch.full((1, 3, 1001, 20), 0.45)
    images[:, :, :300] = 0.55
    denoiser.remover, denoiser.sigma_factors = lambda x: found / 127.5 * (x > 0), lambda _: (0.5, 2)
    adaptive = load_purifier("one-shot,remover=1,adaptive=true", denoiser, sigma=0.1)
    fixed = load_purifier("one-shot,remover=1", denoiser, sigma=0.1 * factor)
    rows = folder.strips(adaptive, 1001, 20)
    assert len(rows) == 3
    torch.testing.assert_close(joined(adaptive, images, rows), joined(fixed, images, rows))


def test_every_strip_has_the_exposure_of_the_whole_picture():
    images = torch.full((1, 3, 1001, 20), 0.2)
    images[:, :, :300] = 0.5
    metered, plain = (load_purifier("one-shot", GaussianDenoiser(), by_exposure=each) for each in (True, False))
    rows = folder.strips(metered, 1001, 20)
    found, expected = joined(metered, images, rows), joined(plain, 2 * images, rows) / 2
    torch.testing.assert_close(found[:, :, 300:].clamp_max(0.5), expected[:, :, 300:])


@pytest.mark.parametrize("lines", [np.s_[..., 3::16], np.s_[..., 3::16, :]], ids=["upright", "level"])
def test_fine_bright_lines_count_for_the_exposure_as_they_do_in_a_small_picture(lines):
    images = torch.full((1, 3, 1001, 32), 0.1)
    images[lines] = 1
    metered, plain = (load_purifier("one-shot", GaussianDenoiser(), by_exposure=each) for each in (True, False))
    rows = folder.strips(metered, 1001, 32)
    torch.testing.assert_close(joined(metered, images, rows), joined(plain, images, rows))


@pytest.mark.parametrize("method", ["ddpm,steps=2", "one-shot,noise=mani", "one-shot,resize=64", "jpeg"])
def test_a_method_that_needs_the_whole_picture_gets_it(method):
    purifier = load_purifier(method, None if method == "jpeg" else GaussianDenoiser())
    assert folder.strips(purifier, 1001, 20) == [range(1001)]


def test_strips_are_written_in_their_places_and_counted(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(800, 9, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "tall.png")
    planned = make_plan([tmp_path / "tall.png"], tmp_path / "out").pictures
    job, counts = FolderJob(load_purifier("one-shot", sigma=1e-4, device="cpu"), None, tmp_path / "out"), []
    with job.counting_calls(counts.append):
        (result,) = job.run(planned)
    assert np.array_equal(Image.open(result.target), pixels)
    assert sum(counts) == job.cost(planned[0]) == 3


def test_the_next_picture_is_read_while_this_one_is_purified(tmp_path, monkeypatch):
    for side in (4, 5):
        Image.new("RGB", (side, side)).save(tmp_path / f"{side}.png")
    second_is_read, read = threading.Event(), folder.read_shrunk

    def noting(path, size):
        if path.stem == "5":
            second_is_read.set()
        return read(path, size)

    def waiting(x, sigma):
        assert second_is_read.wait(60)
        return x

    monkeypatch.setattr(folder, "read_shrunk", noting)
    job = FolderJob(load_purifier("one-shot", waiting), None, tmp_path / "out")
    outcomes = job.run(make_plan([tmp_path], tmp_path / "out").pictures)
    assert [each.target.name for each in outcomes] == ["4.png", "5.png"]
