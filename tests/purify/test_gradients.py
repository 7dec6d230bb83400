import gc
import re

import pytest
import torch
from small_models import RECIPES, Nonlinear, cheap_settings, smooth_images
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from unperturb import Key, load_denoiser, load_purifier
from unperturb.runtime.memory import free_memory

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
    few, many = (saved_bytes(load_purifier(method, denoiser, steps=steps), images) for steps in (25, 45))
    assert many - few == 20 * images.nbytes


@pytest.fixture
def set_free_memory(monkeypatch):
    gc.collect()  # the graphs of other tests would take from the budget
    return lambda size: monkeypatch.setattr("unperturb.purify.recompute.free_memory", lambda device: size)


def gradient_through(purify, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(purify(images, Key(0)).square().sum(), images)[0]


class Wide(nn.Module):
    """Each call leaves one large activation for the backward pass, and reads a larger weight."""

    BYTES = 1000 * 3 * 8 * 8 * 4

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(10_000, 1, 3, 8, 8), requires_grad=False)
        self.activations = []

    def forward(self, x, sigma):
        hidden = torch.tanh(x * self.weight[:1000])
        self.activations.append(StorageWeakRef(hidden.untyped_storage()))
        return hidden.mean(0)

    def held(self):
        return sum(not each.expired() for each in self.activations)


@pytest.mark.parametrize(
    ("steps", "room", "held"), [(5, 100, 5), (5, 2.5, 3), (20, 2.5, 3), (5, 0.5, 1), (100, 200, 1)]
)
def test_only_what_does_not_fit_is_recomputed(set_free_memory, steps, room, held):
    """Half of the free memory may be filled. The last step is always held."""
    set_free_memory(2 * room * Wide.BYTES)
    denoiser, images = Wide(), smooth_images(1, 3, 8, 8).requires_grad_()
    purified = load_purifier("ddpm", denoiser, steps=steps)(images)
    assert denoiser.held() == held
    purified.sum().backward()
    assert (len(denoiser.activations), denoiser.held()) == (2 * steps - held, 0)


def test_many_purifications_share_one_budget_and_give_it_back(set_free_memory):
    set_free_memory(2 * 6.5 * Wide.BYTES)
    denoiser, images = Wide(), smooth_images(1, 3, 8, 8).requires_grad_()
    purifier = load_purifier("ddpm", denoiser, steps=5)
    for _ in range(2):
        draws = [purifier(images) for _ in range(4)]
        assert denoiser.held() == 6 + 4
        del draws
        assert denoiser.held() == 0


@pytest.mark.parametrize("method", RECIPES)
def test_free_memory_changes_no_bit_of_a_gradient(set_free_memory, method):
    images, gradients = smooth_images(2, 3, 16, 16), []
    purifier = load_purifier(method, Nonlinear(), **cheap_settings(method))
    for size in (0, 2**30):
        set_free_memory(size)
        gradients.append(gradient_through(purifier, images))
    assert torch.equal(*gradients)


@pytest.mark.parametrize("free", [0, 2**30])
def test_second_derivatives_match_finite_differences(set_free_memory, free):
    set_free_memory(free)
    purifier, images = load_purifier("ddpm", Nonlinear(), steps=3), smooth_images(1, 3, 4, 4, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda x: purifier(x, Key(0)), images.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("images_too", [False, True])
def test_the_weights_of_a_denoiser_get_their_gradient(images_too):
    images = smooth_images(1, 3, 4, 4, dtype=torch.float64).requires_grad_(images_too)

    def purified(weight, x):
        return load_purifier("ddpm", lambda x, sigma: torch.tanh(weight * x), steps=3)(x, Key(0))

    weight = torch.tensor(0.8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(purified, (weight, images), fast_mode=True)


def test_a_denoiser_may_overwrite_what_its_last_call_saved():
    images, buffer = smooth_images(1, 3, 8, 8), torch.empty(1)
    reusing, plain = (
        load_purifier("ddpm", lambda x, sigma, own=own: x * own().fill_(1 / (1 + sigma)), steps=4)
        for own in (lambda: buffer, lambda: torch.empty(1))
    )
    assert torch.equal(gradient_through(reusing, images), gradient_through(plain, images))


def test_a_purifier_can_be_checkpointed_whole():
    purifier, images = load_purifier("ddpm", Nonlinear(), steps=4), smooth_images(1, 3, 8, 8)
    wrapped = gradient_through(lambda *inputs: checkpoint(purifier, *inputs, use_reentrant=False), images)
    assert torch.equal(wrapped, gradient_through(purifier, images))


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        ("0::/", {"memory.max": "max"}, 8192),
        ("0::/", {"memory.max": "5000", "memory.stat": "anon 1000 file 3900"}, 4000),
        ("0::/job/task", {"job/task/memory.max": "max", "job/memory.max": "900", "job/memory.stat": "anon 1"}, 899),
        ("4:memory:/host", {"memory/memory.limit_in_bytes": "700", "memory/memory.stat": "total_rss 200"}, 500),
    ],
)
def test_free_memory_is_within_a_containers_limit(tmp_path, groups, files, free):
    assert free_memory(torch.device("cpu"), tmp_path) is None
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups, "proc/meminfo": "MemAvailable: 8 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_memory(torch.device("cpu"), tmp_path) == free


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
