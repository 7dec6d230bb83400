import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, norm
from toys import Function, Linear, at_distances, noise

from unperturb import Defended, Key, UnperturbError, certify, load_purifier
from unperturb.cli.app import run
from unperturb.evaluation.smoothing import Smoothing


def identity(x, sigma):
    return x


def smoothed(classifier=None, denoiser=identity, method="one-shot", **settings):
    return Defended(load_purifier(method, denoiser, **{"sigma": 0.2} | settings), classifier or Linear())


def test_the_radius_approaches_a_linear_models_distance():
    images, labels = at_distances([0.05, 0.15])
    few, many = (certify(smoothed(), images, draws=draws, key=Key(0), batch_size=4096) for draws in (300, 20_000))
    assert many.classes.tolist() == labels.tolist()
    assert (few.radii < many.radii).all()
    assert many.radii.tolist() == pytest.approx([0.0465, 0.1455], abs=0.0035)


def test_the_radius_exceeds_the_distance_at_about_alpha():
    images, _ = at_distances([0.08] * 300)
    radii = certify(smoothed(), images, draws=100, guess_draws=9, alpha=0.1, key=Key(0), batch_size=4096).radii
    assert 0.02 < (radii > 0.08).double().mean() <= 0.1


def test_a_grey_images_noise_averages_out_over_the_denoisers_channels():
    denoiser = Function(None)
    denoiser.forward, denoiser.channels = identity, 3
    brightness = Function(lambda x: (x - 0.5).sum((1, 2, 3))[:, None] * torch.tensor([-1, 1]))
    image = torch.full((1, 1, 4, 4), 0.5 + 0.08 / 4)
    radius = certify(smoothed(brightness, denoiser), image, draws=5000, key=Key(0), batch_size=4096).radii.item()
    assert 0.07 < radius <= 0.08


def test_the_bound_is_clopper_pearsons_and_the_boundary_abstains():
    bound = binomtest(930, 1000, alternative="greater").proportion_ci(0.999).low
    assert Smoothing(draws=1000).radius(930, 0.25) == pytest.approx(0.25 * norm.ppf(bound))
    assert [values.item() for values in certify(smoothed(), at_distances([0])[0], key=Key(0))] == [-1, 0]


@pytest.mark.parametrize(
    "model",
    [
        smoothed(method="mani-pure"),
        smoothed(method="freqpure"),
        smoothed(noise="mani"),
        smoothed(method="ddpm", guides=[lambda step: step.reference - step.estimate]),
        smoothed(solver=lambda step: step.reference),
        Defended(noise(), Linear()),
        Linear(),
    ],
)
def test_a_method_outside_the_proof_is_refused(model):
    with pytest.raises(UnperturbError, match="cannot be certified"):
        certify(model, at_distances([1])[0])


@pytest.mark.usefixtures("scratch_folder")
def test_the_command(capsys):
    images, labels = at_distances([0, 0.2, 0.2, 2, -2])
    np.savez("data.npz", images=images, labels=labels)
    command = "certify --data data.npz --classifier toys:linear --denoiser small_models:gaussian --batch-size 512"
    assert run(f"{command} --method purify++ --lam 0 --sigma 0.5 --out out".split()) == 0
    report = json.loads(Path("out/report.json").read_text())
    assert {row["radius"]: row["accuracy"] for row in report["results"]} == {
        0: 0.6,
        0.125: 0.6,
        0.25: 0.2,
        0.5: 0.2,
        0.75: 0,
        1: 0,
    }
    assert (report["pixel_sigma"], report["abstained"]) == (0.25, 0.2)
    assert report["largest_radius"] == pytest.approx(0.25 * norm.ppf(0.001**0.001))
    with open("out/certificates.csv", encoding="utf-8-sig") as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == ["abstain", "1", "0", "1", "1"]
    assert Path("out/certified.png").exists()
    for options, message in [("--method mani-pure", "cannot be certified"), ("--draws 9", "fewer than 10 draws")]:
        assert run(f"{command} {options} --out other".split()) == 2
        assert message in capsys.readouterr().err
