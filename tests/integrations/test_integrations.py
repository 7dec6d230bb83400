"""A purifier inside ART, Foolbox and stock AutoAttack, against defences whose robustness is known exactly."""

import foolbox
import numpy as np
import pytest
import torch
from pyautoattack import AutoAttack
from small_models import Nonlinear, smooth_images, smooth_logits
from torch import nn
from toys import SHAPE, Function, Linear, at_distances

from unperturb import Defended, Key, UnperturbError, integrations, load_classifier, load_purifier
from unperturb.parts import GaussianDenoiser

# The first four are within reach and the others are not, by a hundred deviations of the noise.
EPS = 0.02
IMAGES, LABELS = at_distances(torch.tensor([0.5] * 4 + [1.5] * 4) * EPS * 192**0.5)
BROKEN = [True] * 4 + [False] * 4


@pytest.fixture(scope="module")
def art(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # importing it writes ~/.art
        import art
    return art


def turning():
    """Turns an image to its negative, so an attack that does not see the defence goes the wrong way."""
    return load_purifier("one-shot", lambda x, _: -x, sigma=0.002)


def defended():
    return Defended(turning(), Linear(classes=4, gain=-10)).eval()


def bundled():
    return Defended(load_purifier(precision="float32"), load_classifier("cifar10-wrn"))


def assert_breaks_what_can_be(attacked):
    attacked = torch.as_tensor(attacked)
    assert (attacked - IMAGES).abs().max() <= EPS + 1e-6
    assert (defended()(attacked).argmax(1) != LABELS).tolist() == BROKEN


class Spy(nn.Module):
    def __init__(self):
        super().__init__()
        self.purifier, self.keys = load_purifier("ddpm", Nonlinear(), sigma=0.5, steps=2), []

    def forward(self, images, key):
        self.keys.append(key)
        return self.purifier(images, key=key)


def estimator(art, classifier, defence, **options):
    return art.estimators.classification.PyTorchClassifier(
        classifier, nn.CrossEntropyLoss(), SHAPE, 4, preprocessing_defences=defence, device_type="cpu", **options
    )


def test_arts_pgd_goes_through_the_defence(art):
    model = estimator(art, defended().classifier, integrations.ARTPreprocessor(turning()), clip_values=(0, 1))
    assert model.predict(IMAGES.numpy()).argmax(1).tolist() == LABELS.tolist()
    attack = art.attacks.evasion.ProjectedGradientDescent(
        model, eps=EPS, eps_step=EPS / 2, max_iter=3, verbose=False
    )
    assert_breaks_what_can_be(attack.generate(IMAGES.numpy(), LABELS.numpy()))


@pytest.mark.parametrize("through_numpy", [False, True])
def test_arts_gradients_are_those_of_the_draw_that_it_classified(art, through_numpy):
    """Through NumPy, as for an estimator of another framework, ART runs the defence twice for a gradient."""
    spy, images, labels = Spy(), smooth_images(2, *SHAPE), torch.tensor([0, 3])
    plain = art.preprocessing.standardisation_mean_std.StandardisationMeanStd(0.0, 1.0) if through_numpy else None
    model = estimator(art, Function(smooth_logits), integrations.ARTPreprocessor(spy), preprocessing=plain)
    assert model.all_framework_preprocessing != through_numpy

    def logits(x):
        return smooth_logits(spy.purifier(x, key=spy.keys[0]))

    found = model.loss_gradient(images.numpy(), np.eye(4)[labels])
    expected = torch.autograd.functional.jacobian(lambda x: model.loss(logits(x), labels), images)
    torch.testing.assert_close(torch.from_numpy(found), expected)

    first = spy.keys[0]
    spy.keys.clear()
    found = model.class_gradient(images.numpy())
    expected = torch.autograd.functional.jacobian(lambda x: logits(x).sum(0), images).transpose(0, 1)
    torch.testing.assert_close(torch.from_numpy(found).float(), expected)
    assert spy.keys[0] != first


@pytest.mark.usefixtures("art")
def test_the_preprocessor_takes_other_layouts_and_scales():
    halving = load_purifier("one-shot", GaussianDenoiser(), sigma=0.5, copies=2)
    defence = integrations.ARTPreprocessor(halving, clip_values=(0, 255), channels_first=False, batch_size=2)
    pixels = np.random.default_rng(0).integers(256, size=(5, 6, 7, 3), dtype=np.uint8)
    for x in (pixels, pixels.astype(np.float32), pixels.astype(np.float64)):
        purified, labels = defence(x, np.arange(5))
        np.testing.assert_allclose(purified, 127.5 + (pixels - 127.5) / 2, atol=1e-3)
        assert (purified.dtype, labels.tolist()) == (np.result_type(x, np.float32), [0, 1, 2, 3, 4])
    np.testing.assert_allclose(defence.estimate_gradient(x, np.ones_like(x)), 0.5)


@pytest.mark.usefixtures("art")
@pytest.mark.parametrize("method", ["jpeg", "bit-depth", "toys:rounding"])
def test_the_preprocessor_takes_methods_without_diffusion(method):
    purifier, images = load_purifier(method), smooth_images(2, *SHAPE)
    defence = integrations.ARTPreprocessor(purifier)
    np.testing.assert_array_equal(defence(images.numpy())[0], purifier(images))
    gradient = defence.estimate_gradient(images.numpy(), np.ones(images.shape, np.float32))
    np.testing.assert_array_equal(gradient, float(purifier.gradient == "bpda"))


@pytest.mark.usefixtures("art")
def test_a_users_module_repeats_its_noise_for_the_gradient():
    defence = integrations.ARTPreprocessor(Function(lambda images: images * torch.rand_like(images)))
    ones = np.ones((2, *SHAPE), np.float32)
    first, second = defence(ones)[0], defence(ones)[0]
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(defence.estimate_gradient(ones, ones), second)


@pytest.mark.usefixtures("art")
def test_no_two_images_or_calls_share_noise():
    defence, same = integrations.ARTPreprocessor(turning(), batch_size=2), np.full((4, *SHAPE), 0.5, np.float32)
    assert len(np.unique(np.concatenate([defence(same)[0], defence(same)[0]]), axis=0)) == 8


@pytest.mark.usefixtures("art")
@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"purifier": "purify++"}, (1, *SHAPE), "load_purifier"),
        ({"clip_values": (1, 0)}, (1, *SHAPE), "two rising numbers"),
        ({"clip_values": None}, (1, *SHAPE), "two rising numbers"),
        ({"batch_size": 0}, (1, *SHAPE), "batch_size"),
        ({}, (1, 8, 8, 3), "channels_first=False"),
        ({}, (1, 64), "4 axes"),
    ],
)
def test_the_preprocessor_names_mistakes(options, shape, message):
    with pytest.raises(UnperturbError, match=message):
        integrations.ARTPreprocessor(**{"purifier": turning()} | options)(np.zeros(shape, np.float32))


@pytest.mark.parametrize("eot", [False, True])
def test_foolboxs_pgd_goes_through_the_defence(eot):
    model = foolbox.PyTorchModel(defended(), bounds=(0, 1), device="cpu")
    model = foolbox.models.ExpectationOverTransformationWrapper(model, 2) if eot else model
    _, attacked, success = foolbox.attacks.LinfPGD(rel_stepsize=1, steps=3)(model, IMAGES, LABELS, epsilons=EPS)
    assert success.tolist() == BROKEN
    assert_breaks_what_can_be(attacked)


@pytest.mark.filterwarnings("error:.*training mode")
def test_foolbox_lowers_the_bundled_models_confidence():
    model, images = bundled(), smooth_images(2, 3, 32, 32)
    labels, wrapped = model.vote(images, 3), foolbox.PyTorchModel(model, (0, 1), "cpu")
    _, attacked, _ = foolbox.attacks.L2PGD(rel_stepsize=0.1, steps=40)(wrapped, images, labels, epsilons=2)
    before, after = (model(each, key=Key(0)).softmax(1)[[0, 1], labels] for each in (images, attacked))
    assert (after < before / 2).all()


def shortened(attack, steps):
    attack.apgd.n_iter = attack.apgd_targeted.n_iter = attack.fab.n_iter = steps
    attack.apgd.n_restarts = attack.fab.n_restarts = 1
    attack.apgd.eot_iter = min(2, attack.apgd.eot_iter)
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = 1
    attack.square.n_queries = steps
    return attack


@pytest.mark.parametrize("version", ["standard", "rand"])
def test_stock_autoattack_goes_through_the_defence(version, caplog):
    attack = shortened(AutoAttack(defended(), eps=EPS, version=version, seed=0), 5)
    assert_breaks_what_can_be(attack.run_standard_evaluation(IMAGES, LABELS)[0])
    assert "zero gradient" not in caplog.text


def test_autoattacks_seed_does_not_fix_the_noise():
    model, draws = defended(), []
    model.purifier.register_forward_hook(lambda _, __, output: draws.append(output.detach().numpy().tobytes()))
    for _ in range(2):
        shortened(AutoAttack(model, eps=EPS, version="rand", seed=0), 2).run_standard_evaluation(IMAGES, LABELS)
    assert len(set(draws)) == len(draws) > 10


def test_each_of_autoattacks_parts_runs_on_the_bundled_models():
    model, images = bundled(), smooth_images(2, 3, 32, 32)
    labels, attack = model.vote(images, 3), shortened(AutoAttack(model, norm="L2", eps=0.5, seed=0), 2)
    for part in (attack.apgd, attack.apgd_targeted, attack.fab, attack.square):
        assert (part.perturb(images, labels) - images).flatten(1).norm(dim=1).max() <= 0.501
