"""`Defended` behaves as any module does, with each method and each kind of denoiser and classifier."""

import copy
import io
import pickle
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import pytest
import torch
from model_kinds import CLASSIFIERS, DENOISERS
from small_models import RECIPES, EmbeddingPrior, smooth_images
from torch.nn import functional
from toys import Linear

from unperturb import Defended, Key, load_classifier, load_denoiser, load_purifier
from unperturb.parts import CosineCLIPure, GaussianDenoiser, PriorCLIPure

pytestmark = pytest.mark.filterwarnings("ignore:this .* checkpoint is not the public")

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    IMAGES = smooth_images(2, 3, 8, 8)
ERRORS = {torch.float16: 0.02, torch.bfloat16: 0.1}
SIDES = {"torchvision": 32, "resnet-50": 8, "cifar10-wrn": 16}
CLIPURES = {
    "clipure-cosine": partial(CosineCLIPure, steps=2, step_size=0.1),
    "clipure-prior": partial(PriorCLIPure, prior=EmbeddingPrior(), steps=2, step_size=0.1),
}


class Result(NamedTuple):
    logits: torch.Tensor
    gradient: torch.Tensor


def attacked(model, dtype=torch.float32, context=nullcontext, loss_scale=1):
    images = IMAGES.to(dtype, copy=True).requires_grad_()
    with context():
        logits = logits_of(model, images)
    (gradient,) = torch.autograd.grad(loss_scale * (logits[:, 0] - logits[:, 1]).sum(), images)
    return Result(logits.detach(), gradient)


def logits_of(model, images=IMAGES):
    return model(images) if isinstance(model, CosineCLIPure) else model(images, key=Key(0))


def assert_same(found, expected):
    assert torch.equal(found.logits, expected.logits)
    assert torch.equal(found.gradient, expected.gradient)


def assert_near(found, expected, error):
    """Rounding flips some ReLUs, so gradients are compared by direction."""
    assert (found.logits - expected.logits).abs().max() <= error * expected.logits.abs().max().clamp_min(1)
    gradients = [functional.normalize(each.gradient.double().flatten(), dim=0) for each in (found, expected)]
    assert gradients[0] @ gradients[1] > 1 - 2 * error


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    @cache
    def spec(name):
        torch.manual_seed(0)
        return (DENOISERS | CLASSIFIERS)[name](tmp_path_factory.mktemp(name))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(tmp_path_factory.mktemp("torch")))
        yield spec


def shrunk(classifier, side):
    """At their own size, the larger networks take seconds in a CPU's emulated float16."""
    if side:
        classifier.preprocessing = replace(classifier.preprocessing, size=(side, side), resize=side)
    return classifier


class Case:
    def __init__(self, name, spec):
        self.name, self.spec = name, spec
        self._model = self.load()
        self.expected = attacked(self._model)
        assert self.expected.gradient.any()

    def load(self, precision="float32"):
        name, options = self.name, {"precision": precision, "device": "cpu"}
        if name in CLIPURES:
            return CLIPURES[name](load_classifier(self.spec("clip-vit"), **options))
        if name in CLASSIFIERS:
            purifier = load_purifier("one-shot", GaussianDenoiser(), sigma=0.1)
            return Defended(purifier, shrunk(load_classifier(self.spec(name), **options), SIDES.get(name)))
        if name in DENOISERS:
            return Defended(load_purifier("one-shot", self.spec(name), **options), Linear().eval())
        settings = {"one-shot": {}, "reap": {"steps": 1}, "gdmp": {"steps": 2, "rounds": 2}}.get(name, {"steps": 3})
        purifier = load_purifier(name, "mnist-edm", **options, **settings)
        for features in purifier.guide_models:
            shrunk(features, 8)
        return Defended(purifier, Linear().eval())

    def model(self):
        return copy.deepcopy(self._model)

    def check_rounded(self, found, dtype):
        if self.name == "adp":  # its steps hang on a finite difference and a threshold, which rounding flips
            assert all(each.isfinite().all() and each.any() for each in found)
        else:  # cgdm's guide is a gradient, and rounding flips the ReLUs of its classifier
            assert_near(found, self.expected, 0.1 if self.name == "cgdm" else ERRORS[dtype])


@pytest.fixture(scope="module", params=[*RECIPES, *CLIPURES, *DENOISERS, *CLASSIFIERS])
def case(request, spec):
    return Case(request.param, spec)


def zeroed(model):
    for tensor in model.state_dict().values():
        tensor.zero_()
    return model


def test_copies_are_equal_and_independent(case):
    model = case.model()
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    zeroed(model)
    for twin in twins:
        assert_same(attacked(twin), case.expected)


def test_the_state_dict_holds_the_weights(case):
    torch.save(case.model().state_dict(), file := io.BytesIO())
    model = zeroed(case.model())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(attacked(model), case.expected)


def test_to_reaches_every_weight(case):
    model = case.model().to("meta")
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"meta"}
    assert_near(attacked(case.model().to(memory_format=torch.channels_last)), case.expected, 1e-3)


def test_double(case):
    model = case.model().double()
    found = attacked(model, torch.float64)
    assert found.logits.dtype == torch.float64
    assert_near(found, case.expected, 1e-3)
    assert_same(attacked(model.float()), case.expected)


def test_half(case):
    case.check_rounded(attacked(case.model().half(), torch.float16), torch.float16)


def test_autocast(case):
    case.check_rounded(attacked(case.model(), context=partial(torch.autocast, "cpu")), torch.bfloat16)


def test_loaded_in_one_half_precision_under_autocast_to_the_other(case):
    model = case.load("bfloat16")
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        logits = logits_of(model)
    case.check_rounded(Result(logits, case.expected.gradient), torch.bfloat16)


def test_training_mode_changes_nothing_in_a_loaded_network(case):
    model = case.model()
    assert not model.training
    assert model.train().training
    if case.name == "own-classifier":
        assert model.classifier[1].training
        model.eval()
    assert_same(attacked(model), case.expected)


def test_loaded_and_first_called_in_inference_mode_and_autocast_then_attacked(case):
    with torch.inference_mode():
        with torch.autocast("cpu"):
            model = case.load()
        torch.testing.assert_close(logits_of(model, IMAGES.clone()), case.expected.logits)
    assert_same(attacked(model), case.expected)


@pytest.mark.parametrize("name", ["default", "diffusers-ddpm", "edm", "own-denoiser"])
def test_a_denoiser_loaded_by_itself(spec, name):
    with torch.inference_mode():
        denoiser = load_denoiser(spec(name))
    assert not any(module.training for module in denoiser.modules())
    assert not any(weight.is_inference() for weight in denoiser.parameters())


def test_half_leaves_fourier_frequencies_exact(spec):
    cast, loaded = (load_denoiser(spec("diffusers-ncsn"), precision=each) for each in ("float32", "float16"))
    weights = [each.state_dict() for each in (cast.half(), loaded)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert [name for name, value in weights[0].items() if value.dtype == torch.float32] == [
        "denoiser.network.network.unet.time_proj._extra_state"
    ]


def test_small_gradients_survive_float16_autocast(spec):
    case = Case("mnist-lenet", spec)
    found = attacked(case.model(), context=partial(torch.autocast, "cpu", torch.float16), loss_scale=1e-9)
    assert_near(found, case.expected, 0.02)


@pytest.mark.parametrize("precision", ["bfloat16", "float64"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_a_factorys_model_in_a_named_precision_can_be_cast(spec, precision, dtype):
    for case in (Case(name, spec) for name in ("own-denoiser", "own-classifier")):
        assert_near(attacked(case.load(precision).to(dtype), dtype), case.expected, 0.1)
