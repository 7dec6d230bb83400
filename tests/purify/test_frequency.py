"""MANI's noise and FreqPure's recombination, against NumPy on the full spectrum."""

import numpy as np
import pytest
import torch
from small_models import make_step, smooth_images

from unperturb import Key
from unperturb.parts import ManiNoise, Recombination
from unperturb.purify.noise import Rings

READINGS = ["A", "A'", "B", "C"]
SHAPES = [(32, 32), (17, 23), (9, 40)]


def radius(shape):
    u, v = (np.rint(np.fft.fftfreq(length) * shape[0] * shape[1]) for length in shape)
    return np.sqrt(u[:, None] ** 2 + v**2) / (shape[0] * shape[1])


def rms(values):
    return np.sqrt(np.mean(values**2))


def test_ring_sizes_at_32_pixels():
    assert Rings(32, 32, 8, torch.device("cpu")).sizes.tolist() == [21, 76, 128, 176, 220, 246, 120, 37]


def mani(plane, white, reading, bands, gamma):
    r, spectrum = radius(plane.shape), np.fft.fft2(plane)
    ring = np.minimum(np.floor(bands * r / r.max()), bands - 1)
    omega = np.zeros(plane.shape)
    for index in np.unique(ring):
        omega[ring == index] = 1 / (np.abs(spectrum[ring == index]).mean() ** gamma + 1e-8)
    g = np.fft.ifft2(omega * spectrum).real
    m = (g - g.min()) / (g.max() - g.min())
    return {
        "A": white * m / rms(m),
        "A'": white * m,
        "B": white * np.abs(g) / rms(g),
        "C": np.fft.ifft2(omega * np.fft.fft2(white)).real / rms(omega),
    }[reading]


@pytest.mark.parametrize(("bands", "gamma"), [(8, 1.8), (64, 0.5)])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("reading", READINGS)
def test_mani_noise_follows_its_formulas(reading, shape, bands, gamma):
    images = smooth_images(2, 3, *shape, dtype=torch.float64)
    planes = zip(images.flatten(0, 1).numpy(), Key(0).normal(images).flatten(0, 1).numpy(), strict=True)
    expected = [mani(plane, white, reading, bands, gamma) for plane, white in planes]
    found = ManiNoise(reading, bands, gamma)(2 * images - 1, Key(0))
    np.testing.assert_allclose(found.flatten(0, 1), expected, atol=1e-8)


@pytest.mark.parametrize("reading", ["A", "B", "C"])
def test_mani_noise_has_unit_power_at_photo_size(reading):
    noise = ManiNoise(reading)(2 * smooth_images(1, 3, 600, 800) - 1, Key(0))
    assert noise.square().mean().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("shape", [*SHAPES, (1, 1)])
@pytest.mark.parametrize("reading", READINGS)
def test_a_constant_image_gets_white_noise(reading, shape):
    image = torch.full((1, 3, *shape), 0.3)
    torch.testing.assert_close(ManiNoise(reading)(image, Key(0)), Key(0).normal(image))


def edit(guide, estimate, reference):
    """The edited estimate, on the [0, 1] scale."""
    step = make_step(2 * estimate - 1, lambda x, sigma: x, 0.3, 0.2, image=reference)
    return estimate + guide(step) / 2


@pytest.mark.parametrize("settings", [(3, 2, 0.2), (5, 8, 0), (30, 30, 1)])
@pytest.mark.parametrize("shape", SHAPES)
def test_recombination_follows_its_formulas(shape, settings):
    estimate, reference = torch.rand(2, 2, 3, *shape, dtype=torch.float64)
    amplitude_radius, phase_radius, delta = settings
    r, ours, theirs = 32 * radius(shape) - 1e-9, np.fft.fft2(estimate), np.fft.fft2(reference)
    amplitude = np.where(r <= amplitude_radius, np.abs(theirs), np.abs(ours))
    drift = (np.angle(ours) - np.angle(theirs) + np.pi) % (2 * np.pi) - np.pi
    phase = np.where(r <= phase_radius, np.angle(theirs) + drift.clip(-delta, delta), np.angle(ours))
    expected = np.fft.ifft2(amplitude * np.exp(1j * phase)).real
    np.testing.assert_allclose(edit(Recombination(*settings), estimate, reference), expected, atol=1e-10)


@pytest.mark.parametrize(("bins", "count"), [(2, 13), (3, 29), (5, 81), (8, 197), (10, 317)])
def test_disc_sizes_at_32_pixels(bins, count):
    estimate, reference = torch.rand(2, 1, 1, 32, 32, dtype=torch.float64)
    change = edit(Recombination(bins, bins, 0), estimate, reference) - estimate
    assert (torch.fft.fft2(change).abs() > 1e-9).sum() == count


@pytest.mark.parametrize(("side", "count"), [(32, 29), (224, 81)])
def test_radii_that_follow_the_size_are_three_bins_of_a_thumbnail_and_five_of_a_photo(side, count):
    estimate, reference = torch.rand(2, 1, 1, side, side, dtype=torch.float64)
    change = edit(Recombination(None, None, 0), estimate, reference) - estimate
    assert (torch.fft.fft2(change).abs() > 1e-9).sum() == count


@pytest.mark.parametrize("shape", [(32, 32), (224, 224), (64, 4000)])
@pytest.mark.parametrize("axis", [2, 3])
def test_the_same_detail_is_kept_at_any_size(shape, axis):
    """A wave of 16 pixels passes from the input to the estimate, and one of 8 does not."""
    position = torch.arange(shape[axis - 2], dtype=torch.float64).reshape(-1, *[1] * (3 - axis))
    coarse, fine = (0.2 * torch.cos(2 * torch.pi * position / period).expand(1, 1, *shape) for period in (16, 8))
    grey = torch.full_like(coarse, 0.5)
    torch.testing.assert_close(edit(Recombination(), grey, grey + coarse + fine), grey + coarse)


@pytest.mark.parametrize("reading", ["A", "B", "C"])
def test_empty_rings_do_not_magnify_rounding_error(reading):
    wave = torch.cos(torch.arange(32, dtype=torch.float64) * torch.pi / 4).expand(1, 1, 32, 32) / 2
    single, double = (ManiNoise(reading)(image, Key(0)) for image in (wave.float(), wave))
    torch.testing.assert_close(single, double.float(), atol=1e-3, rtol=0)
