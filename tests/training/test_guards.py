"""`unperturb train guard`."""

import numpy as np
import pytest
import torch
import toys
from small_runs import ON_CPU, card, refusal, stored

import unperturb
from unperturb.cli.app import run
from unperturb.models.classifier import Classifier, Preprocessing
from unperturb.training.classifying import GuardObjective

pytestmark = pytest.mark.usefixtures("scratch_folder")
QUICK = {"architecture": "resnet-8", "batch": 16, "shift": 0, "precision": "float32", "device": "cpu"}


def dark_and_bright():
    """Brightness gives the class, and so does a faint pattern, which an attack of 8/255 can reverse."""
    labels = torch.arange(200) % 2
    signs = (2.0 * labels - 1)[:, None, None, None]
    return 0.5 + signs * (0.2 + 2 / 255 * toys.DIRECTION.sign()) + 0.01 * torch.randn(200, 3, 8, 8), labels


def test_without_labels_it_learns_the_models_answers_in_the_models_order():
    images, labels = dark_and_bright()
    record = unperturb.train("guard", images, out="guard", classifier="small_runs:light_meter", images=480, **QUICK)
    assert min(record["scores"].values()) == 100
    assert torch.equal(unperturb.load_classifier("guard")(images).argmax(1), 1 - labels)
    assert "guarded,guard=" in card("guard")


def test_named_labels_take_the_models_order_and_its_other_classes():
    images, labels = dark_and_bright()
    np.savez("data.npz", images=(255 * images).byte().numpy(), labels=np.array(["dark", "bright"])[labels])
    model = toys.Linear(classes=3)
    model.labels = ["other", "dark", "bright"]
    unperturb.train("guard", "data.npz", out="guard", classifier=model, images=480, **QUICK)
    assert stored("guard", "config.json")["labels"] == model.labels
    assert torch.equal(unperturb.load_classifier("guard")(images).argmax(1), 1 + labels)


def test_the_usual_network_takes_odd_sizes_and_needs_labels_or_a_model(capsys):
    pixels = np.random.default_rng(0).integers(256, size=(20, 9, 9), dtype=np.uint8)
    np.savez("data.npz", images=pixels)
    arguments = f"train guard --data data.npz --out guard --images 4 --batch 4 {ON_CPU}".split()
    assert "--classifier" in refusal(arguments, capsys)
    np.savez("data.npz", images=pixels, labels=np.arange(20) % 2)
    assert run(arguments) == 0
    assert unperturb.load_classifier("guard")(torch.rand(2, 1, 9, 9)).shape == (2, 2)


def test_a_guard_that_resists_only_one_step_is_reported(monkeypatch):
    monkeypatch.setattr(GuardObjective, "_one_step", lambda _self, _model, images, *_: images)
    with pytest.warns(UserWarning, match="collapsed"):
        unperturb.train("guard", dark_and_bright(), out="guard", images=320, eps=0.5, **QUICK)


def test_a_guard_of_another_width_is_trained_and_loads():
    options = QUICK | {"architecture": "guard-16", "images": 16}
    unperturb.train("guard", dark_and_bright(), out="guard", **options)
    first = next(unperturb.load_classifier("guard").parameters())
    assert first.shape == (16, 12, 3, 3)


def test_a_guard_is_no_larger_than_its_model_sees():
    model = Classifier(toys.Linear(), Preprocessing(size=(8, 8), resize=8, mean=(0, 0, 0), std=(1, 1, 1)), None)
    unperturb.train("guard", torch.rand(40, 3, 16, 16), out="guard", classifier=model, images=16, **QUICK)
    assert unperturb.load_defence("guarded", model, guard="guard")(torch.rand(2, 3, 8, 8)).shape == (2, 2)
