"""A stored result is reused only if it would come out the same, and a run leaves its host as it found it."""

import json
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from PIL import Image
from toys import Function, Linear, at_distances

from unperturb import Defended, UnperturbError, evaluate, load_classifier, load_purifier
from unperturb.models.specs import FOLDER, LATEST

pytestmark = pytest.mark.usefixtures("scratch_folder")
DATA = at_distances([0.1, 0.2, 1, 1])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("other", "where"), [(Reversed.apply, "defence"), (lambda x: 2 * x - x.detach(), "classifier")]
)
def test_another_backward_pass_is_another_model(other, where):
    def attempt(function):
        part = Function(lambda x: function(x))
        model, methods = (
            (Linear(), {"it": part}) if where == "defence" else (torch.nn.Sequential(part, Linear()), [])
        )
        return evaluate(DATA, model, methods, ["pgd-eot"], steps=2, out="out")

    assert attempt(lambda x: x + 0) == attempt(lambda x: x * 1)
    with pytest.raises(UnperturbError, match="had another gradient"):
        attempt(other)


def numpy_noise(deviation, draw=np.random.standard_normal):
    return lambda x: x + deviation * torch.from_numpy(draw(x.shape)).to(x)


def last_of_twenty(sign):
    return lambda x: torch.cat([Linear(19)(x), sign * Linear()(x)[:, :1]], 1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (numpy_noise(0.01), numpy_noise(5)),
        (last_of_twenty(1), last_of_twenty(-1)),
        (load_purifier("bit-depth,bits=8"), load_purifier("bit-depth,bits=7")),
        (lambda x: x, lambda x: x.clamp(0.4, 0.6)),
    ],
    ids=["NumPy's noise", "a late output", "a setting", "away from the first image"],
)
def test_a_change_that_one_answer_would_miss_is_refused(first, second):
    for _ in range(2):
        evaluate(DATA, Linear(), {"it": first}, [], out="out")
    with pytest.raises(UnperturbError, match="choose another --out"):
        evaluate(DATA, Linear(), {"it": second}, [], out="out")


def test_a_resumed_run_says_when_it_could_not_check_a_method():
    methods = {"it": numpy_noise(0.05, np.random.default_rng(0).standard_normal)}
    reports = [evaluate(DATA, Linear(), methods, [], out="out") for _ in range(2)]
    assert [[each["code"] for each in report["warnings"]] for report in reports] == [[], ["unchecked-resume"]]


def test_the_same_weights_under_another_config_are_another_denoiser():
    shutil.copytree(FOLDER / "mnist-vp@1", "denoiser")
    data = (DATA[0][:, :1], DATA[1])
    evaluate(data, Linear(), ["one-shot"], [], denoiser="./denoiser", draws=1, out="out")
    config = Path("denoiser/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"preconditioning": "ve"}))
    with pytest.raises(UnperturbError, match="one-shot weights changed"):
        evaluate(data, Linear(), ["one-shot"], [], denoiser="./denoiser", draws=1, out="out")


def test_a_run_keeps_the_bundled_models_that_it_started_with(monkeypatch):
    def denoiser(out):
        return evaluate(DATA, Linear(), ["auto"], [], draws=1, out=out)["methods"]["auto"]["denoiser"]

    first = denoiser("out")
    monkeypatch.setitem(LATEST, "default", "robust@1")  # as a later release would
    assert (denoiser("out"), denoiser("new")) == (first, "robust@1")


@pytest.mark.parametrize("name", ["apgd-eot", "square", "autoattack-standard"])
def test_threads_give_what_one_gives_and_leave_the_host_alone(name):
    def state():
        return Image.MAX_IMAGE_PIXELS, torch.get_rng_state().tolist(), list(warnings.filters)

    def attempt(_):
        methods = {"ours": "one-shot", "torch's noise": toys.noise()}
        report = evaluate(
            DATA, Linear(), methods, [name], denoiser="small_models:gaussian", steps=2, eot=1, draws=2
        )
        return report["results"]

    attempt(0)  # libraries add warning filters of their own when they are first imported
    before, alone = state(), attempt(0)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(attempt, range(3))) == [alone] * 3
    assert state() == before


class Push:
    """Along the sign of the gradient, over a share of the budget that it keeps to itself."""

    __slots__ = ("__dict__", "_slot")

    def __init__(self, share, place):
        self._slot, self._private, self._set = (
            share if place == each else 1 for each in ("slot", "private", "set")
        )
        self._set = {self._set}

    def __call__(self, model, images, labels, eps):
        share = self._slot * self._private * max(self._set)
        return images - share * eps * (2 * labels - 1)[:, None, None, None] * toys.DIRECTION.sign()


def accuracies(report, method="none"):
    return {row["attack"]: row["accuracy"] for row in report["results"] if row["method"] == method}


@pytest.mark.parametrize("place", ["private", "slot", "set"])
def test_an_attack_with_other_hidden_state_is_another_attack(place):
    evaluate(DATA, Linear(), [], {"mine": Push(0.001, place)}, eps=0.3, out="out")
    evaluate(DATA, Linear(), [], {"mine": Push(0.001, place)}, eps=0.3, out="out")
    with pytest.raises(UnperturbError, match="attacks mine code changed"):
        evaluate(DATA, Linear(), [], {"mine": Push(1, place)}, eps=0.3, out="out")


def test_two_attacks_of_one_run_never_share_a_result():
    """These differ only inside another module's objects, where no digest looks."""

    def pushing(share):
        holder = iter([share] * 99)
        return lambda model, images, labels, eps: Push(next(holder), "slot")(model, images, labels, eps)

    found = accuracies(evaluate(DATA, Linear(), [], {"weak": pushing(0.001), "strong": pushing(1)}, eps=0.3))
    assert (found["weak"], found["strong"]) == (1, 0)


def overriding(name):
    def inverted(self, images, key=None):
        return getattr(Defended, name)(self, 1 - images, key)

    return type("Inverting", (Defended,), {name: inverted})(torch.nn.Identity(), Linear())


def hooked():
    defence = Defended(torch.nn.Identity(), Linear())
    defence.register_forward_hook(lambda _module, _images, logits: -logits)
    return defence


@pytest.mark.parametrize(
    "make", [*(partial(overriding, name) for name in ("forward", "decide", "model_input")), hooked]
)
def test_a_defended_model_that_was_altered_is_scored_as_it_answers(make):
    assert (make()(DATA[0]).argmax(1) != DATA[1]).all()
    assert accuracies(evaluate(DATA, Linear(), {"mine": make()}, ["none"]), "mine") == {"none": 0}


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_factory_leaves_the_import_path_as_it_was(monkeypatch, is_listed):
    if is_listed:
        monkeypatch.syspath_prepend(Path.cwd())
    before = list(sys.path)
    load_classifier("toys:linear")
    assert sys.path == before
