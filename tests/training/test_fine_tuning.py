"""Training a denoiser for one's own classifier, from the command line and from Python."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from PIL import Image
from small_runs import (
    ON_CPU,
    card,
    command,
    largest_difference,
    narrow_teacher,
    refusal,
    settings_for,
    stored,
    train,
    weights,
)
from torch import nn

import unperturb
from unperturb.cli.app import run
from unperturb.data.loading import open_data
from unperturb.models.specs import FOLDER, LATEST
from unperturb.training.crops import CropSampler

pytestmark = pytest.mark.usefixtures("few_images")
SMALL = {"widths": [16], "blocks": [1], "batch": 16, "images": 32, "precision": "float32", "device": "cpu"}
GUIDED = {"sigma": 0.3, "attack": "transfer", **SMALL}
DEFAULT = stored(FOLDER / LATEST["small"], "config.json")


@pytest.mark.usefixtures("bright_images")
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_photos_and_a_classifier_alone_fine_tune_the_bundled_model(mode, capsys):
    Path("photos").mkdir()
    for number, pixels in enumerate(np.load("data.npz")["images"][:12]):
        Image.fromarray(pixels).convert(mode).save(f"photos/{number}.png")
    options = f"--data photos --classifier toys:linear --out model --images 2 --batch 2 {ON_CPU}"
    assert run(f"train denoiser {options}".split()) == 0
    assert DEFAULT.items() <= stored("model", "config.json").items()
    assert 0 < largest_difference(weights("model"), weights(FOLDER / LATEST["small"])) < 1e-3
    printed = capsys.readouterr().out
    for text in (printed, card("model")):
        assert "Agreement in % on 2 held-out images, with 95% intervals" in text
        assert "pgd-transfer with 10 steps, at ℓ∞ 8/255" in text
        for row in ("before training", "after training"):
            assert re.search(rf"{row}([ |]+\d+\.\d \(\d+–\d+\)){{2}}", text)


def test_flags_replace_what_the_first_model_gives():
    resolved = partial(settings_for, (8, 8))
    usual = resolved()
    assert (usual.init, usual.sigma, usual.attack) == (LATEST["small"], DEFAULT["sigma"], "transfer")
    changed = resolved(sigma=0.4, attack="none", learning_rate=0.5)
    assert (changed.init, changed.sigma, changed.attack, changed.learning_rate) == (usual.init, 0.4, None, 0.5)
    for own in ({"init": "none"}, {"blocks": "1,1,1"}, {"preconditioning": "vp"}, {"widths": "8,8,8"}):
        settings = resolved(sigma=0.3, **own)
        assert (settings.init, settings.attack, settings.copies) == (None, None, 1)
    plain = resolved(classifier=None)
    assert plain.init is None
    assert resolved(init="none", sigma=0.2, attack="transfer", remover="16,16").learning_rate == 0.008
    assert plain.learning_rate == 0.015
    assert resolved(init="robust@1").sigma == 0.3
    unguided = resolved(classifier=None, init="mnist-vp", data=torch.zeros(2, 1, 8, 8))
    assert (unguided.widths, unguided.preconditioning) == ((32, 64, 96), "vp")
    assert resolved(classifier=None, init="robust@1").sigma is None


def test_the_comparison_is_of_the_two_models_on_the_held_out_images():
    """The labels are right on the held-out images alone. The second model learns to answer with one class."""
    train("--images 16 --learning-rate 1e-9", "base")
    sampler = CropSampler(open_data("data.npz"), size=8, values=1, transform=None, batch=1, seed=0, flip=False)
    labels = torch.zeros(40, dtype=torch.long).index_fill(0, torch.tensor(sampler.held_out), 1)
    options = SMALL | {"init": "base", "sigma": 0.3, "eps": 0.2, "images": 320, "learning_rate": 0.1}
    options |= {"teacher": "small_runs:bright_teacher", "feature_weight": 0, "label_weight": 0}
    dark = torch.full((40, 3, 8, 8), 0.45)
    record = unperturb.train(
        "denoiser", (dark, labels), out="model", classifier="small_runs:light_meter", **options
    )
    found = record["comparison"]
    assert (found["measure"], found["count"], found["threat"]) == ("accuracy", 4, "ℓ∞ 0.2")
    assert {name: each["accuracy"] for name, each in found["clean"].items()} == {"bare": 1, "before": 1, "after": 0}
    assert [found["attacked"][name]["accuracy"] for name in ("bare", "before")] == [0, 0]


def test_labels_that_the_classifier_does_not_know_give_agreement(capsys):
    train("--images 16", "base")
    np.savez("data.npz", images=np.load("data.npz")["images"], labels=np.array(["oak", "elm"] * 20))
    train("--images 16 --init base --sigma 0.3 --classifier toys:linear")
    assert stored("model")["comparison"]["measure"] == "agreement"
    assert "labels do not fit" in capsys.readouterr().err


def test_python_trains_what_the_command_does_and_returns_its_record():
    expected = train(
        "--images 32 --sigma 0.3 --attack transfer --classifier toys:linear --teacher small_runs:narrow_teacher"
    )
    images = torch.from_numpy(np.load("data.npz")["images"]).permute(0, 3, 1, 2) / 255
    with torch.inference_mode():
        record = unperturb.train(
            "denoiser", images, out=Path("python"), classifier=toys.Linear(), teacher=narrow_teacher(), **GUIDED
        )
    assert largest_difference(weights("python"), expected) < 1e-3
    assert record == stored("python")
    assert (record["images"], record["finished"]) == (32, True)


def test_python_names_its_mistakes():
    with pytest.raises(unperturb.UnperturbError, match="kind must be"):
        unperturb.train("purifier", "data.npz", out="model")
    with pytest.raises(unperturb.UnperturbError, match="data must be"):
        unperturb.train("denoiser", 3, out="model")
    with pytest.raises(unperturb.UnperturbError, match="must be a spec"):
        unperturb.train("denoiser", "data.npz", out="model", classifier=3)
    with pytest.raises(TypeError, match="widths"):
        unperturb.train("classifier", "data.npz", out="model", widths=[8])
    assert not Path("model").exists()


def in_place(images):
    logits = toys.Linear()(images.clone())
    images.zero_()
    return logits


def test_a_classifier_guides_alike_in_whatever_form_it_answers():
    linear = toys.Linear()
    forms = {
        "tensor": lambda x: linear(x),
        "dict": lambda x: {"extra": x.mean((2, 3)), "logits": linear(x)},
        "tuple": lambda x: (linear(x), x),
        "one-logit": lambda x: 2 * linear(x)[:, 1],
        "in-place": in_place,
    }
    unperturb.train("denoiser", "data.npz", out="unguided", sigma=0.3, **SMALL)
    for name, classifier in forms.items():
        unperturb.train("denoiser", "data.npz", out=name, classifier=classifier, **GUIDED)
        assert largest_difference(weights(name), weights("tensor")) < 1e-3, name
    assert largest_difference(weights("unguided"), weights("tensor")) > 2e-3


def test_a_users_module_is_left_without_gradients():
    classifier = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())
    unperturb.train("denoiser", "data.npz", out="model", classifier=classifier, **GUIDED)
    assert [weight.grad for weight in classifier.parameters()] == [None, None]


def test_a_torchscript_classifier_guides_only_if_it_is_trusted(capsys):
    torch.jit.trace(nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten()).eval(), torch.rand(1, 3, 8, 8)).save(
        "script.pt"
    )
    options = "--images 32 --sigma 0.3 --classifier script.pt --label-weight 100"
    assert "--trust-code" in refusal(command(options), capsys)
    assert largest_difference(train(f"{options} --trust-code"), train("--images 32 --sigma 0.3", "plain")) > 0
