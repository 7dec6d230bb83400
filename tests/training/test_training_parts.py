"""The parts of training, each against an oracle."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from toys import DIRECTION, score

from unperturb import Key, train
from unperturb.attacks.threat import Threat
from unperturb.data.loading import open_data
from unperturb.models.architectures.by_name import build_classifier
from unperturb.models.trained import DenoiserConfig
from unperturb.purify.schedules import VP
from unperturb.purify.tiling import Windowed
from unperturb.training import crops
from unperturb.training.denoising import feature_distance, label_distance, training_level
from unperturb.training.loop import orthogonalised, rate_factor
from unperturb.training.networks import Activations, activations, training_attack


def random_denoiser(widths=(8, 8), preconditioning="edm"):
    config = DenoiserConfig(channels=3, widths=widths, blocks=[1] * len(widths), preconditioning=preconditioning)
    network = config.network()
    for weight in network.parameters():
        nn.init.normal_(weight, std=0.1)
    return config.preconditioned(network).requires_grad_(False)


@pytest.mark.parametrize(
    ("preconditioning", "uniform"),
    [
        ("edm", lambda sigma: stats.norm(-1.2, 1.2).cdf(math.log(sigma))),
        ("ve", lambda sigma: math.log(sigma / 0.02) / math.log(100 / 0.02)),
        ("vp", lambda sigma: VP().time(sigma)),
    ],
)
def test_levels_follow_each_conventions_law(preconditioning, uniform):
    for chance in (0.01, 0.3, 0.99):
        assert uniform(training_level(preconditioning, chance, None)) == pytest.approx(chance, abs=1e-4)
        cut = uniform(training_level(preconditioning, chance, 2)) / uniform(2)
        assert cut == pytest.approx(chance, abs=1e-4)


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_muon_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrix = torch.randn(shape, dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalised(matrix) @ right.T
    assert torch.allclose(core, core.diag().diag(), atol=1e-9)
    assert 0.6 < core.diag().min() < core.diag().max() < 1.25


def test_muons_shortcut_for_wide_matrices_takes_the_same_steps():
    matrix = torch.logspace(0, -4, 32)[:, None] * torch.randn(32, 288)
    assert torch.allclose(orthogonalised(matrix).double(), orthogonalised(matrix.double()), atol=1e-3)


@pytest.mark.parametrize("steps", [2, 7])
def test_the_training_attack_reaches_a_linear_models_optimum(steps):
    images = torch.full((2, 3, 8, 8), 0.5)
    found = training_attack(score, images, Threat("linf", 0.03), steps, Key(0))
    assert torch.allclose(found, images + 0.03 * DIRECTION.sign())


def test_the_features_are_those_of_each_stage_of_a_resnet():
    network = build_classifier("resnet-8", classes=10, channels=3, size=32).eval()
    found = activations(network, network, torch.rand(2, 3, 32, 32))
    assert [each.shape[1:] for each in found.features] == [(16, 32, 32), (32, 16, 16), (64, 8, 8)]
    assert not any(module._forward_hooks for module in network.modules())


def test_the_distances_have_their_closed_forms():
    clean = Activations(torch.randn(3, 5), [torch.randn(3, 2, 4, 4), torch.randn(3, 2, 2, 2)])
    found = Activations(torch.randn(3, 5), [2 * clean.features[0], clean.features[1]])
    assert feature_distance(found, clean).tolist() == pytest.approx([0.5] * 3)
    divergence = stats.entropy(*((each.logits / 2).softmax(1) for each in (clean, found)), axis=1)
    assert label_distance(found.logits, clean.logits).tolist() == pytest.approx(2 * divergence, rel=1e-4)


def first_loss(out, data, **options):
    small = {"images": 1, "widths": [8], "blocks": [1], "precision": "float32", "device": "cpu"}
    return train("denoiser", data, out=out, **small | options)["loss"]


def test_the_loss_is_the_weighted_sum_of_its_terms(tmp_path):
    images, model = torch.rand(20, 3, 8, 8), nn.Sequential(nn.Conv2d(3, 2, 3), nn.Conv2d(2, 4, 6), nn.Flatten())

    def loss(*weights):
        named = dict(zip(("feature_weight", "label_weight", "class_weight"), weights, strict=True))
        return first_loss(tmp_path / str(weights), images, classifier=model, sigma=0.2, **named)

    plain = loss(0, 0, 0)
    terms = np.array([loss(*weights) - plain for weights in (100 * np.eye(3)).tolist()]) / 100
    assert terms.min() > 0
    assert loss(300, 500, 700) == pytest.approx(plain + terms @ [300, 500, 700], rel=1e-3)


@pytest.mark.parametrize(("channels", "size"), [(3, 32), (1, 28), (3, 5)])
def test_airbench_starts_shallow_and_every_weight_gets_a_gradient(channels, size):
    network = build_classifier("airbench", classes=7, channels=channels, size=size)
    for layer in (layer for layer in network.modules() if isinstance(layer, nn.Conv2d)):
        x = torch.randn(1, layer.in_channels, 3, 3)
        assert torch.allclose(layer(x)[:, : layer.in_channels], x, atol=1e-5)
    logits = network(torch.randn(4, channels, size, size))
    assert logits.shape == (4, 7)
    logits.square().sum().backward()
    assert all(weight.grad.abs().max() > 0 for weight in network.parameters())


@pytest.mark.parametrize("channels", [1, 3])
def test_airbench_whitens_in_an_orthonormal_basis_and_keeps_both_signs(channels):
    whitening = build_classifier("airbench", classes=2, channels=channels, size=8).whitening
    basis = whitening.basis.flatten(1)
    assert torch.allclose(basis @ basis.T, torch.eye(4 * channels), atol=1e-6)
    # Neighbouring pixels are alike, as in photos. gelu(z) - gelu(-z) is z.
    positive, negative = whitening(torch.randn(16, channels, 8, 8).cumsum(2).cumsum(3)).chunk(2, 1)
    assert (positive - negative).std((0, 2, 3)).tolist() == pytest.approx([1] * 4 * channels, abs=0.02)


@pytest.mark.parametrize(("name", "millions"), [("wrn-28-10", 36.48), ("wrn-16-8", 10.96), ("resnet-56", 0.85)])
def test_classifiers_have_their_published_sizes(name, millions):
    with torch.device("meta"):
        network = build_classifier(name, classes=10, channels=3, size=32)
    assert sum(weight.numel() for weight in network.parameters()) / 1e6 == pytest.approx(millions, abs=0.01)


@pytest.mark.parametrize("size", [(1, 1), (3, 50), (29, 8)])
def test_the_denoiser_takes_any_size(size):
    x = torch.randn(2, 3, *size)
    assert random_denoiser((8, 8, 8))(x, 0.3).shape == x.shape


def test_windows_agree_with_the_whole_image():
    """Where they start on the network's grid of cells, as here. test_bundled.py has the other case."""
    denoiser, x = random_denoiser((8,)), torch.randn(1, 3, 24, 734)
    whole, windowed = denoiser(x, 0.3), Windowed(denoiser, 384)
    assert windowed.tile_count(3, 24, 734) == 2
    assert (windowed(x, 0.3) - whole).square().mean() < 1e-3 * whole.var()
    assert torch.allclose(windowed(x[..., :384], 0.3), denoiser(x[..., :384], 0.3), atol=1e-5)


@pytest.mark.parametrize("budget", [1 << 30, 400], ids=["whole", "in parts"])
def test_an_epoch_shows_each_image_and_never_a_held_out_one(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(crops, "_MEMORY_BYTES", budget)
    np.savez(tmp_path / "a.npz", images=np.arange(40, dtype=np.uint8)[:, None, None] * np.ones((4, 4), np.uint8))

    def make():
        source = open_data(tmp_path / "a.npz", for_training=True)
        return crops.CropSampler(
            source, size=4, values=16, transform=lambda image: image, batch=4, seed=1, flip=True
        )

    images = make()
    batches = [images.draw(step, range(4)) for step in range(9)]
    shown = [index for _, indices in batches for index in indices]
    assert sorted(shown + images.held_out) == list(range(40))
    assert (255 * torch.cat([drawn for drawn, _ in batches])[:, 0, 0, 0]).round().tolist() == shown
    assert make().draw(7, [1, 3])[1] == batches[7][1][1::2]


def test_half_of_the_crops_are_flipped(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.tile(np.arange(4, dtype=np.uint8), (9, 4, 1)))
    for flip, share in ((False, 0), (True, 0.5)):
        source = open_data(tmp_path / "a.npz")
        images = crops.CropSampler(
            source, size=4, values=16, transform=lambda image: image, batch=400, seed=0, flip=flip
        )
        assert (images.draw(0, range(400))[0][:, 0, 0, 0] > 0).float().mean() == pytest.approx(share, abs=0.08)


def test_the_rate_rises_and_then_falls_in_a_line():
    assert [rate_factor(spent) for spent in (0, 0.02, 0.51, 1)] == pytest.approx([0.05, 1, 0.5, 0])


@pytest.mark.parametrize("preconditioning", ["edm", "vp", "ve"])
def test_each_conventions_weight_makes_the_first_loss_one(tmp_path, preconditioning):
    """The network starts at zero, and its target has unit variance at any level if the data's deviation is ½."""
    pixels = np.random.default_rng(0).choice(np.float32([0.25, 0.75]), size=(40, 16, 16, 3))
    np.savez(tmp_path / "a.npz", images=pixels)
    recipe = tmp_path / "r.toml"
    recipe.write_text('[[data]]\npath = "a.npz"\nbatch = 8\nsize = 8\n[[data]]\npath = "a.npz"\nbatch = 16')
    for sigma in (0.05, 1.5):
        options = {"recipe": recipe, "preconditioning": preconditioning, "sigma": sigma, "focus": 1}
        assert first_loss(tmp_path / str(sigma), None, **options) == pytest.approx(1, abs=0.04)


def test_airbench_averages_over_the_mirror_image_only_once_it_is_trained():
    plain, mirrored = (
        build_classifier(name, classes=3, channels=3, size=8) for name in ("airbench", "airbench-mirror")
    )
    mirrored.load_state_dict(plain.state_dict())
    x = torch.randn(4, 3, 8, 8)
    torch.testing.assert_close(mirrored(x), plain(x))
    torch.testing.assert_close(mirrored.eval()(x), (plain.eval()(x) + plain(x.flip(3))) / 2)
