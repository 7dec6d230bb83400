"""The five attackers: what each runs, in which deliveries, and on how many images."""

import io
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from small_models import smooth_images
from toys import SHAPE, Function, Linear, at_distances, save_data

from unperturb import Key, UnperturbError, attack, evaluate
from unperturb.attacks import registry
from unperturb.cli.app import run

pytestmark = pytest.mark.usefixtures("scratch_folder")
PHOTOS = (255 * smooth_images(3, *SHAPE)).round() / 255


def through_pillow(images, change):
    pictures = (Image.fromarray((255 * each).round().byte().permute(1, 2, 0).numpy()) for each in images)
    return torch.from_numpy(np.stack([np.array(change(each)) for each in pictures])).permute(0, 3, 1, 2) / 255


def saved(picture, quality):
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def accuracies(report):
    return {(row["method"], row["attack"]): row["accuracy"] for row in report["results"]}


def test_the_honest_conditions_are_what_a_camera_does():
    def made(name, images=PHOTOS):
        return attack(name, Linear(), images, key=Key(0))

    torch.testing.assert_close(made("recompression"), through_pillow(PHOTOS, lambda each: saved(each, 75)))
    sharp = through_pillow(PHOTOS, lambda each: ImageEnhance.Sharpness(each).enhance(2))
    torch.testing.assert_close(made("sharpening"), sharp, atol=1.01 / 255, rtol=0)
    torch.testing.assert_close(made("low-light"), 0.4 * PHOTOS, atol=0.51 / 255, rtol=0)
    assert 255 * made("sensor-noise", torch.full((50, *SHAPE), 0.4)).std() == pytest.approx(2.02, abs=0.05)


def test_an_attack_saved_as_a_jpeg_is_judged_as_it_is_read_again():
    images, labels = at_distances([0.05, 0.1, 0.2, 0.3, 0.4] * 2)
    plain = attack("pgd-transfer", Linear(), images, labels, key=Key(0))
    delivered = through_pillow(plain, lambda each: saved(each, 60))
    torch.testing.assert_close(attack("pgd-transfer,jpeg=60", Linear(), images, labels, key=Key(0)), delivered)
    expected = float((Linear()(delivered).argmax(1) == labels).double().mean())
    assert expected > 0
    for others in ([], ["pgd-transfer"]):
        report = evaluate((images, labels), Linear(), [], {**{n: n for n in others}, "it": "pgd-transfer,jpeg=60"})
        assert accuracies(report)["none", "it"] == expected


def test_both_deliveries_cost_one_attack():
    def gradients(attacks):
        report = evaluate(at_distances([1, 1]), Linear(), ["toys:noise"], attacks, steps=5, eot=1, draws=1)
        return report["cost"]["with_gradient"]

    assert gradients(["mi-di-transfer", "mi-di-transfer,jpeg=85"]) == gradients(["mi-di-transfer"])


@pytest.mark.parametrize(("method", "searches"), [("jpeg", 2), ("toys:noise", 3)])
def test_queries_are_repeated_only_against_noise(method, searches):
    """One search is that on the bare model."""

    def calls(steps):
        attacks = ["rays", "rays,repeats=10", "rays,jpeg=85", "rays,repeats=10,jpeg=85"]
        report = evaluate(at_distances([1]), Linear(), [method], attacks, steps=steps, draws=1)
        assert len(report["results"]) == 2 * (len(attacks) + 2)
        return report["cost"]["network_calls"]

    assert calls(20) - calls(10) == 10 * searches


@pytest.mark.parametrize(("norm", "eps", "scale"), [("linf", 0.1, 192**-0.5), ("l2", 1.5, 1)])
def test_the_budget_at_which_an_image_falls_is_its_distance_from_the_boundary(norm, eps, scale):
    distances = [0.05, 0.2, 0.5, 1, 2.5]
    found = evaluate(at_distances(distances), Linear(), [], ["fmn-transfer"], norm=norm, eps=eps)["falls_at"]
    assert found["images"] == [*(pytest.approx(scale * each, rel=0.05) for each in distances[:4]), None]
    assert found["median"] == pytest.approx(scale * 0.5, rel=0.05)


def test_an_informed_attacker_goes_through_the_defence_and_never_asks_the_model():
    """The defence mirrors the image, so an attack that was made without it points the wrong way."""
    gradients = []
    model = Function(lambda x: gradients.append(x.requires_grad) or Linear()(x))
    images, labels = at_distances([0.2] * 4)
    mirror = {"mirror": lambda x: x.flip(3)}
    options = {"transfer_from": Linear(gain=3), "draws": 1}
    evaluate((images.flip(3), labels), model, mirror, [], draws=1)
    examined = sum(gradients)
    attacks = ["mi-di-other-model,chance=0", "mi-di-informed,chance=0"]
    found = accuracies(evaluate((images.flip(3), labels), model, mirror, attacks, **options))
    assert found["mirror", "mi-di-informed"] == 0 < found["mirror", "mi-di-other-model"]
    assert sum(gradients) == 2 * examined


def test_a_model_with_other_classes_is_attacked_in_its_features():
    other = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 16), torch.nn.Linear(16, 5))
    report = evaluate(at_distances([1, 1]), Linear(), [], ["mi-di-informed"], transfer_from=other)
    (curve,) = report["progress"]
    assert report["transfer_from"]["features"]
    assert curve["loss"][-1] > curve["loss"][0]


def test_the_public_model_is_never_the_users_own():
    images = smooth_images(2, 3, 32, 32)
    reports = (
        evaluate(images, each, [], ["mi-di-informed,steps=1"]) for each in ("cifar10-wrn", "cifar10-airbench")
    )
    assert [each["transfer_from"]["name"] for each in reports] == ["cifar10-airbench@1", "cifar10-wrn@1"]


def test_the_default_runs_all_five_and_gives_each_their_lowest_row():
    report = evaluate(at_distances([0.1, 0.3, 1, 2]), Linear(), ["toys:noise,deviation=0.01"], steps=8)
    assert [row["attacker"] for row in report["attackers"]] == [*registry.ATTACKERS] * 2
    for row in report["attackers"]:
        rows = [each for each in report["results"] if each["method"] == row["method"]]
        own = [each for each in rows if each["attacker"] == row["attacker"]]
        assert row["accuracy"] <= min(each["accuracy"] for each in own)
        assert row["accuracy"] == pytest.approx(np.mean(row["images"]), abs=1e-4)
        assert any("jpeg=85" in each["attack"] for each in own) == (row["attacker"] != "honest")


def test_an_audit_takes_the_images_that_fit_its_time_and_keeps_that_count():
    def count(seconds, *more):
        audit = replace(registry.AUDIT, seconds=seconds)
        with mock.patch("unperturb.evaluation.options.AUDIT", audit):
            command = "evaluate --data data.npz --classifier toys:linear --method none --attacker your-model"
            assert run([*command.split(), *more]) == 0
        return json.loads(Path(more[1], "report.json").read_text())["data"]["count"]

    save_data()
    assert [count(1e-9, "--out", "a"), count(1e9, "--out", "a"), count(1e9, "--out", "b")] == [4, 4, 24]
    assert [count(1, "--out", "a", "--count", "12"), count(1e9, "--out", "a")] == [12, 12]


def test_a_budget_is_printed_as_it_was_typed():
    assert evaluate(at_distances([1]), Linear(), [], [], eps="0.5/255")["threat"]["eps"] == "0.5/255"


def test_an_attacker_who_was_named_and_cannot_run_is_never_passed_over():
    def service(images):
        return Linear()(images).argmax(1)

    for name in ("insider", "your-model"):
        with pytest.raises(UnperturbError, match="Leave out --attacker to"):
            evaluate(at_distances([1, 1]), service, [], attacker=name)
    report = evaluate(at_distances([1, 1]), service, [], attacker=["honest", "insider"])
    assert any("insider has no attack" in each["message"] for each in report["warnings"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attacker": "thief"}, "no attacker 'thief'"),
        ({"attacker": "honest", "preset": "quick"}, "no attack by honest"),
        ({"attacks": "pgd-eot,jpeg=0"}, "quality from 1 to 100"),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(UnperturbError, match=cause):
        evaluate(at_distances([1]), Linear(), **options)
