"""`load_defence`, the defences that are no diffusion, and models as people write them."""

import inspect
import io
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from small_models import smooth_images
from torch import nn
from toys import DIRECTION, Linear, at_distances, score

from unperturb import Defended, Key, UnperturbError, attack, certify, evaluate, load_defence, load_purifier
from unperturb.defences.registry import METHODS
from unperturb.parts import GaussianDenoiser
from unperturb.purify.guides import ssim_gradient
from unperturb.tasks.classify import Classify


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_is_what_pillow_writes_and_reads(channels):
    levels = (255 * smooth_images(1, channels, 20, 28)).round().byte()
    Image.fromarray(levels[0].permute(1, 2, 0).squeeze(2).numpy()).save(file := io.BytesIO(), "JPEG", quality=20)
    expected = np.atleast_3d(Image.open(file)).transpose(2, 0, 1)
    assert (255 * load_purifier("jpeg", quality=20)(levels / 255)[0]).round().tolist() == expected.tolist()


def test_bit_depth_rounds_to_even_levels():
    ramp = torch.tensor([0, 0.16, 0.17, 0.6, 1]).reshape(1, 1, 1, 5)
    assert load_purifier("bit-depth,bits=2")(ramp).flatten().tolist() == pytest.approx([0, 0, 1 / 3, 2 / 3, 1])


@pytest.mark.parametrize("method", ["jpeg,quality=100", "bit-depth,bits=8"])
def test_a_defence_without_a_gradient_is_attacked_by_bpda_and_not_certified(method):
    images, labels = at_distances([0.1, 0.1, 3, 3])
    defence = load_defence(method, Linear())
    (gradient,) = torch.autograd.grad(defence(images.requires_grad_())[:, 1].sum(), images)
    torch.testing.assert_close(gradient, 10 * DIRECTION.expand(4, -1, -1, -1))
    report = evaluate((images, labels), Linear(), [method], ["pgd-eot", "pgd-surrogate"], steps=8)
    rows = [(row["view"], row["accuracy"]) for row in report["results"] if row["method"] == method]
    assert (rows[1:3], report["warnings"]) == ([("bpda", 0.5)] * 2, [])
    with pytest.raises(UnperturbError, match="cannot be certified"):
        certify(defence, images.detach())


@pytest.mark.parametrize(
    ("method", "message"),
    [("jpeg,quality=0", "quality = 0"), ("bit-depth,sigma=1", "no setting 'sigma'; it has bits")],
)
def test_a_wrong_setting_is_explained(method, message):
    with pytest.raises(UnperturbError, match=message):
        load_purifier(method)


def test_a_word_keywords_and_a_file_resolve_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(tmp_path, "a.toml").write_text('method = "ddpm"\nsteps = 3')
    choices = [("ddpm,steps=3", {}), ("ddpm", {"steps": 3}), ("~/a.toml", {}), ("ddpm,steps=3", {"steps": 9})]
    images, denoiser = at_distances([1, 1])[0], GaussianDenoiser()
    expected = Linear()(load_purifier("ddpm", denoiser, steps=3)(images, Key(0)))
    for method, settings in choices:
        assert torch.equal(
            load_defence(method, "toys:linear", denoiser=denoiser, **settings)(images, Key(0)), expected
        )


Outputs = namedtuple("Outputs", ["logits", "features"])


class Half(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.stack([-DIRECTION, DIRECTION]).flatten(1).half())

    def forward(self, images):
        return 10 * (images - 0.5).flatten(1) @ self.weight.T


MODELS = {
    "function": lambda x: Linear()(x),
    "one logit": lambda x: 20 * score(x)[:, None],
    "squeezed logit": lambda x: 20 * score(x).squeeze(),
    "dict": lambda x: {"features": x, "logits": Linear()(x)},
    "tuple": lambda x: (Linear()(x), x),
    "named tuple": lambda x: Outputs(Linear()(x), x.flatten(1)),
    "in place": lambda x: Linear()(x.sub_(0.5).mul_(2).add_(0.5)),
    "half": Half(),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_as_people_write_it_is_defended_attacked_and_judged(kind):
    model, (images, labels) = MODELS[kind], at_distances([0.2, 0.2, 1, 1])
    before, defence = images.clone(), load_defence("one-shot,sigma=0.01", model, denoiser=GaussianDenoiser())
    assert defence.vote(images, 3, Key(0)).tolist() == labels.tolist()
    assert type(defence(images)) is type(model(images.clone().half() if kind == "half" else images.clone()))
    for name in ("pgd-eot", "square"):
        attacked = attack(name, model, images, labels, steps=5, key=Key(0))
        assert (attacked - before).abs().max() <= 8 / 255 + 1e-6
    report = evaluate((images, labels), model, {"it": defence}, ["pgd-eot"], steps=5, eot=1, draws=1)
    assert [row["accuracy"] for row in report["results"]] == [1, 0.5, 0.5] * 2
    assert load_defence("none", model).vote(images, 1).tolist() == labels.tolist()
    assert torch.equal(images, before)


def test_a_plain_function_may_be_the_purifier():
    images, labels = at_distances([1, 1])
    assert Defended(lambda x: 1 - x, Linear()).vote(images, 1, Key(0)).tolist() == (1 - labels).tolist()


def test_ssim_is_not_rounded_under_autocast():
    x, y = smooth_images(2, 1, 16, 16).split(1)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = ssim_gradient(x, y)
    assert torch.equal(under_autocast, ssim_gradient(x, y))


def test_a_function_gets_images_in_the_callers_precision():
    half, (images, labels) = Half(), at_distances([0.2, 1])
    report = evaluate((images.half(), labels), lambda x: half(x), {"abs": torch.Tensor.abs}, ["pgd-eot"], steps=3)
    assert [row["accuracy"] for row in report["results"]] == [1, 0.5, 0.5] * 2
    attacked = attack("pgd-eot", lambda x: half(x), images.half(), steps=3, key=Key(0))
    assert Linear()(attacked.float()).argmax(1).tolist() == [1, 1]


def test_a_subclass_may_have_methods_of_the_obvious_names():
    class Mine(Defended):
        def purify(self, images):
            return self.purifier(images)

        def predict(self, images):
            return self(images).argmax(1)

    images, labels = at_distances([1, 1])
    assert Mine(load_purifier("bit-depth,bits=8"), Linear()).predict(images).tolist() == labels.tolist()


@pytest.mark.filterwarnings("ignore:gated has no thresholds")
@pytest.mark.parametrize("same_classes", [False, True])
@pytest.mark.parametrize("method", ["none", "ddpm", "gated,purifier=ddpm", "guarded", "guarded,purifier=ddpm"])
def test_an_attacker_puts_the_published_defence_around_another_model(method, same_classes):
    images, other = at_distances([0.2, 1])[0], Linear(gain=-3)
    settings = {"denoiser": GaussianDenoiser(), **({"guard": Linear(gain=2)} if "guarded" in method else {})}

    def adapted(method, model, **settings):
        return load_defence(method, model, **settings).adapted(images[:1], Classify())

    built = adapted(method, Linear(), **settings).bpda().around(adapted("none", other), same_classes=same_classes)
    if same_classes and "guarded" in method:
        expected = adapted(method, other, **settings).bpda()
    else:
        expected = adapted("ddpm" if "ddpm" in method else "none", other, denoiser=GaussianDenoiser()).bpda()
    assert torch.equal(built(images, Key(0)), expected(images, Key(0)))
    assert built.gradient == ("bpda" if "ddpm" in method else "exact")


@pytest.mark.parametrize("name", [name for name, entry in METHODS.items() if entry.purifier])
def test_the_registry_lists_the_settings_of_a_method_that_holds_a_purifier(name):
    """Any that it left out would go to the purifier."""
    _model, _purifier, *settings = inspect.signature(METHODS[name].load()).parameters
    assert METHODS[name].own == tuple(settings)
