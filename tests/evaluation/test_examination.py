"""A model that would be misread is corrected or refused before any attack, and a sound one is left alone."""

import pytest
import torch
from small_models import smooth_images
from torch import nn
from torch.nn import functional

import unperturb
from unperturb import Key, UnperturbError

pytestmark = pytest.mark.usefixtures("scratch_folder")
IMAGENET = [torch.tensor(each)[:, None, None] for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]


class Then(nn.Module):
    def __init__(self, *functions):
        super().__init__()
        self.functions = functions

    def forward(self, x):
        for function in self.functions:
            x = function(x)
        return x


def pictures(count=32):
    torch.manual_seed(1)
    return smooth_images(count, 3, 16, 16)


def linear(classes=4, gain=40.0):
    """It answers by the picture's colours, and has no favourite class."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(48, classes)).eval().requires_grad_(False)
    net[2].weight *= gain
    net[2].bias -= net(pictures()).mean(0)
    return net


def figures(model, data=None, methods=(), attacks=("pgd-eot",), **options):
    options = {"steps": 10, "eps": "4/255", "draws": 1} | options
    report = unperturb.evaluate(pictures() if data is None else data, model, methods, attacks, **options)
    return [
        (row["method"], row["attack"], row["view"], row["accuracy"], row["warnings"]) for row in report["results"]
    ]


def scripted(*layers):
    return torch.jit.trace(nn.Sequential(*layers), pictures(2))


ENDINGS = {
    "softmax": lambda net: Then(net, lambda z: z.softmax(1)),
    "percent": lambda net: Then(net, lambda z: 100 * z.softmax(1)),
    "log of softmax": lambda net: Then(net, lambda z: z.softmax(1).log()),
    "log-softmax": lambda net: Then(net, nn.LogSoftmax(1)),
    "a sigmoid for each class": lambda net: Then(net, torch.sigmoid),
    "in a dict": lambda net: Then(net, lambda z: {"scores": z.softmax(1)}),
    "one image at a time": lambda net: lambda x: torch.cat([net(part).softmax(1) for part in x.split(1)]),
    "TorchScript": lambda net: scripted(net, nn.Softmax(1)),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_probabilities_that_round_to_0_and_1_get_the_figures_of_their_logits(ending):
    net = linear(gain=2000)
    assert (net(pictures()).softmax(1) == 0).any()
    expected = figures(net, eps="1/255")
    assert 0 < expected[1][3] < 1
    assert figures(ENDINGS[ending](net), eps="1/255") == expected


@pytest.mark.parametrize(
    ("ending", "gain"),
    [
        (torch.sigmoid, 2000),
        (functional.logsigmoid, 200),
        (lambda z: z.sigmoid()[:, 0], 2000),
        (lambda z: 1 / (1 + (-z).exp()), 10),
        (lambda z: torch.cat([0 * z, z], 1).softmax(1)[:, 1:], 10),
    ],
)
def test_one_probability_means_class_1_above_a_half(ending, gain):
    net = linear(1, gain)
    data = pictures(), (net(pictures())[:, 0] > 0).long()
    assert figures(Then(net, ending), data) == figures(net, data)


def test_sigmoids_for_several_labels():
    net = linear(3, 400)
    assert figures(Then(net, torch.sigmoid), task="multilabel") == figures(net, task="multilabel")


def test_small_logits_are_not_taken_for_probabilities():
    net = linear(1, gain=0.2)
    labels = (net(pictures())[:, 0] > 0).long()
    assert figures(net, (pictures(), labels))[0][3] == 1


def test_a_gate_compares_logits_and_returns_the_models_own_kind():
    net, x = linear(), pictures(8)
    settings = {"max_collapse": 2, "purifier": "bit-depth", "bits": 2}
    plain, soft = (unperturb.load_defence("gated", each, **settings) for each in (net, ENDINGS["softmax"](net)))
    expected, found = plain.decide(x, Key(0)), soft.decide(x, Key(0))
    assert 0 < expected.flagged.sum() < len(x)
    torch.testing.assert_close((found.score, found.outputs), (expected.score, expected.outputs.softmax(1)))


def test_a_vote_reads_one_probability():
    net = linear(1)
    model = unperturb.Defended(nn.Identity(), Then(net, torch.sigmoid))
    assert model.vote(pictures(), 2).tolist() == (net(pictures())[:, 0] > 0).long().tolist()


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)])
@pytest.mark.parametrize("count", [1, 8])
def test_a_model_for_pixels_up_to_255_is_refused_without_labels(ending, count):
    with pytest.raises(UnperturbError, match=r"0 to 255.*std=1/255"):
        figures(Then(lambda x: x / 255, linear(gain=10), ending), pictures(count))


def test_a_model_that_ignores_the_image_is_not_called_robust():
    with pytest.raises(UnperturbError, match="same outputs for every picture"):
        figures(Then(torch.zeros_like, linear()), attacks=None, preset="quick")


def test_copies_of_one_picture_do_not_make_a_sound_model_look_deaf():
    alike = (pictures(1) + 0.002 * torch.randn(8, 3, 16, 16)).clamp(0, 1)
    assert figures(linear(), alike)[0][3] == figures(linear(1), alike)[0][3] == 1


@pytest.mark.parametrize(
    ("undo", "options"),
    [
        (lambda x: x.flip(1), "channels=bgr"),
        (lambda x: x * IMAGENET[1] + IMAGENET[0], "mean=imagenet"),
        (lambda x: (x + 1) / 2, "mean=0.5,std=0.5"),
        (lambda x: x.flip(1) / 255, "std=1/255"),
    ],
)
def test_a_convention_that_fits_the_labels_far_better_is_named(undo, options):
    net = linear(10)
    with pytest.raises(UnperturbError, match=options):
        figures(Then(undo, net), (pictures(), net(pictures()).argmax(1)))


def test_a_weak_model_is_not_refused_but_one_that_guesses_is():
    net = linear(10)
    labels = net(pictures()).argmax(1)
    assert figures(net, (pictures(), (labels + 3 * (torch.arange(32) % 2)) % 10))[0][3] == 0.5
    with pytest.raises(UnperturbError, match=r"near chance.*--ignore-labels"):
        figures(net, (pictures(), (labels + 5) % 10))


def test_labels_from_one_are_refused_even_if_they_all_fit_the_models_classes():
    net = linear(10)
    labels = net(pictures()).argmax(1)
    data = pictures()[labels < 9], labels[labels < 9] + 1
    with pytest.raises(UnperturbError, match="--first-label=1"):
        figures(net, data)
    assert figures(net, data, first_label=1)[0][3] == 1


MASKS = {
    "round": lambda x: (255 * x).round() / 255,
    "detach": lambda x: x.detach(),
    "NumPy": lambda x: torch.from_numpy(x.numpy()),
    "a gradient that points elsewhere": lambda x: x.detach() + (x - x.detach()).roll(7, 3).flip(1),
    "a gradient through the scale alone": lambda x: (255 * x / x.amax()).round() * x.amax() / 255,
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_gradient_that_leads_nowhere_is_never_called_exact(mask):
    model = Then(MASKS[mask], linear())
    with pytest.raises(UnperturbError, match="no gradient that an attack can follow"):
        figures(model)
    rows = figures(model, attacks=None, preset="quick", eps="32/255", steps=200, count=8)
    assert {view for _, _, view, _, _ in rows} == {None, "transfer", "black box"}
    assert rows[-1][3] < 0.5


@pytest.mark.parametrize("mask", ["round", "detach", "NumPy"])
def test_a_purifier_without_a_gradient_is_attacked_through_bpda(mask):
    rows = figures(linear(), methods={"mine": MASKS[mask]}, eps="32/255")
    assert ("mine", "pgd-eot", "bpda", 0) in [row[:4] for row in rows]
