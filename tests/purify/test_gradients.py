import re

import pytest
import torch
from small_models import RECIPES, Nonlinear, cheap_settings, smooth_images

from unperturb import Key, load_denoiser, load_purifier

VARIANTS = [
    *((method, cheap_settings(method)) for method in RECIPES),
    *((method, cheap_settings(method) | {"noise": "mani"}) for method in RECIPES if method != "mani-pure"),
    *(("mani-pure", {"reading": reading}) for reading in ("A'", "B", "C")),
    ("mani-pure", {"gamma": 0.5, "phase_radius": 8}),
    ("purify++", {"solver": "euler", "process": "vp"}),
    ("gdmp", {"steps": 3, "distance": "ssim", "noisy_target": False, "strength": 0.2}),
]
NAMES = [re.sub(r" at 0x\w+", "", str(variant)) for variant in VARIANTS]


def assert_matches_finite_differences(purifier, images):
    weights = torch.randn_like(images)
    loss = lambda x: (purifier(x, key=Key(0)) * weights).sum()  # noqa: E731
    (gradient,) = torch.autograd.grad(loss(images.requires_grad_()), images)
    for direction in torch.randn(2, *images.shape, dtype=torch.float64):
        with torch.no_grad():
            slope = (loss(images + 1e-8 * direction) - loss(images - 1e-8 * direction)) / 2e-8
        assert abs(slope) > 1e-3
        assert (gradient * direction).sum().item() == pytest.approx(slope.item(), rel=1e-5, abs=1e-5)


@pytest.mark.parametrize(("method", "settings"), VARIANTS, ids=NAMES)
def test_gradient_matches_finite_differences(method, settings):
    images = smooth_images(2, 3, 32, 27, dtype=torch.float64)
    assert_matches_finite_differences(load_purifier(method, Nonlinear(), **settings), images)


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 5, 19)])
@pytest.mark.parametrize("method", ["purify++", "mani-pure"])
def test_gradient_through_a_tiled_unet(unet_folder, method, shape):
    purifier = load_purifier(method, unet_folder, precision="float64", steps=2)
    assert_matches_finite_differences(purifier, smooth_images(2, *shape, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("method", "settings"), VARIANTS, ids=NAMES)
def test_gradient_is_finite_on_constant_and_striped_images(method, settings, dtype):
    images = torch.tensor([0, 0.5, 0.7, 1, 0], dtype=dtype).reshape(5, 1, 1, 1).repeat(1, 3, 32, 30)
    images[4, :, ::2] = 1
    purified = load_purifier(method, Nonlinear(), **settings)(images.requires_grad_(), key=Key(0))
    (gradient,) = torch.autograd.grad(purified.square().sum(), images)
    assert gradient.abs().max() < 1e4
    assert gradient.flatten(1).any(1).all()


def saved_bytes(module, *inputs):
    """The memory that a forward pass leaves for the backward pass."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        module(*inputs)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("method", ["purify++", "mani-pure"])
def test_memory_grows_by_one_image_a_step(unet_folder, method):
    images, denoiser = smooth_images(2, 3, 8, 8).requires_grad_(), load_denoiser(unet_folder, device="cpu")
    few, many = (saved_bytes(load_purifier(method, denoiser, steps=steps), images) for steps in (5, 25))
    assert many - few == 20 * images.nbytes


def test_a_photos_tiles_do_not_keep_their_activations(unet_folder):
    x = torch.randn(1, 3, 64, 64, requires_grad=True)
    assert saved_bytes(load_denoiser(unet_folder, device="cpu"), x, 0.3) < 12 * x.nbytes


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_small_gradients_survive_half_precision(unet_folder, precision):
    x, weights = torch.randn(2, 2, 3, 8, 8)

    def network_gradient(precision):
        source = x.clone().requires_grad_()
        residual = load_denoiser(unet_folder, precision=precision)(source, 0.3) - source
        return 1e9 * torch.autograd.grad((residual * weights).sum() * 1e-9, source)[0]

    exact = network_gradient("float32")
    assert (network_gradient(precision) - exact).norm() < 0.05 * exact.norm()
