import numpy as np
import pytest
from small_runs import SPREAD


@pytest.fixture
def gaussian_images(scratch_folder):
    pixels = 0.5 + SPREAD / 2 * np.random.default_rng(0).normal(size=(2000, 8, 8, 3))
    np.savez("data.npz", images=(255 * pixels.clip(0, 1)).round().astype(np.uint8))


@pytest.fixture
def few_images(scratch_folder):
    np.savez("data.npz", images=np.random.default_rng(0).integers(96, 160, size=(40, 8, 8, 3), dtype=np.uint8))


@pytest.fixture(autouse=True)
def _little_scoring(request, monkeypatch):
    """Scoring at each tenth, and drawing samples.png, would take longer than most of these trainings."""
    monkeypatch.setattr("unperturb.training.denoising._MOST_SCORED", 8)
    if "with_samples" not in request.fixturenames:
        monkeypatch.setattr("unperturb.training.job.write_samples", lambda *_: None)


@pytest.fixture
def with_samples():
    """Asks for samples.png to be drawn."""


@pytest.fixture
def bright_images(few_images):
    np.savez("data.npz", images=np.load("data.npz")["images"] + 90)
