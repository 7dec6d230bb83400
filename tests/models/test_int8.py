"""The precision int8: its layers against integer arithmetic, and its networks against float32."""

import copy
import pickle

import pytest
import skimage.data
import torch
from diffusers import DDPMScheduler, ScoreSdeVeScheduler
from small_models import Nonlinear, smooth_images, tiny_unet
from torch.nn import functional
from torch.testing import assert_close

from unperturb import Key, load_classifier, load_denoiser, load_purifier
from unperturb.errors import UnperturbError
from unperturb.identity import fingerprint
from unperturb.models.architectures.int8_layers import Int8Conv, Quantiser, kernels_work
from unperturb.models.trained import DenoiserConfig, save_trained
from unperturb.runtime.devices import precision_of
from unperturb.runtime.precision import choose_dtype, float_twin, has_int8

pytestmark = pytest.mark.skipif(not has_int8(), reason="int8 needs an x86 CPU")


def test_torchs_private_kernels_still_do_what_we_call_them_for():
    assert kernels_work(), "torch.ops.onednn has changed, so `auto` has fallen back to floats"


@pytest.mark.parametrize("change", ["signature", "result"])
def test_changed_kernels_are_not_used(monkeypatch, change):
    real = torch.ops.onednn.qconv_pointwise
    changed = {"signature": lambda *given: real(*given[1:]), "result": lambda *given: real(*given) + 2}
    monkeypatch.setattr(torch.ops.onednn, "qconv_pointwise", changed[change])
    kernels_work.cache_clear()
    try:
        assert precision_of(load_denoiser("small")) != "int8"
        with pytest.raises(UnperturbError, match="int8 does not work with torch"):
            load_denoiser("small", precision="int8")
    finally:
        kernels_work.cache_clear()


def grid(low, high, channels):
    return Quantiser(torch.full((channels,), float(low)), torch.full((channels,), float(high)))


@pytest.mark.parametrize("low", [0, -100])
@pytest.mark.parametrize(
    ("kernel", "stride", "size"), [(3, 1, (5, 9)), (3, 1, (1, 1)), (2, 2, (4, 6)), (1, 1, (1, 3))]
)
def test_a_convolution_is_exact_on_its_grids(low, kernel, stride, size):
    """The first image and filter are as large as can be, which overflows 8-bit weights on a CPU without VNNI."""
    torch.manual_seed(0)
    weight = torch.randint(-64, 65, (5, 12, kernel, kernel)).float()
    weight[0], weight[:, 0, 0, 0] = 64, -64
    x, bias = torch.randint(256, (2, 12, *size), dtype=torch.uint8), torch.randint(-999, 999, (5,)).float()
    x[0] = 255
    source, target = grid(low, low + 255, 12), grid(-128 * 512, 127 * 512, 5)
    expected = functional.conv2d(x.double() + low, weight.double(), bias.double(), stride, (kernel - 1) // 2)
    assert torch.equal(Int8Conv(weight, bias, source, None, stride)(x).double(), expected)

    layer, total = Int8Conv(weight, bias, source, target, stride), torch.randint(256, expected.shape).byte()
    assert (layer(x) - (expected / 512 + 128).clamp(0, 255)).abs().max() <= 0.5
    assert (layer.add_to(total.clone(), x) - (expected / 512 + total).clamp(0, 255)).abs().max() <= 0.5


@pytest.fixture(scope="module", params=[("unet", 3, "vp"), ("light", 1, "edm")], ids=lambda each: each[0])
def trained(request, tmp_path_factory):
    architecture, channels, convention = request.param
    sizes = {"widths": (16, 16), "blocks": (2, 1), "remover": (16, 16), "channels": channels}
    config = DenoiserConfig(architecture=architecture, preconditioning=convention, sigma=0.2, **sizes)
    torch.manual_seed(0)
    network = config.network()
    for weight in network.parameters():
        if not weight.any():  # which would hide the layers before it
            torch.nn.init.normal_(weight, std=0.05)
    save_trained(folder := tmp_path_factory.mktemp("trained"), config, network)
    return folder


def both(folder):
    return [load_purifier(denoiser=folder, precision=each, device="cpu") for each in ("int8", "float32")]


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("size", [(32, 32), (7, 45), (1, 2)])
def test_it_is_near_float32(trained, size):
    rounded, exact = (each.denoiser for each in both(trained))
    x, sigma = 2 * smooth_images(4, exact.channels, *size) - 1, torch.tensor([0.1, 0.2, 0.2, 0.4])
    noisy = x + sigma[:, None, None, None] * Key(0).normal(x)
    assert 0 < relative_error(rounded(noisy, sigma) - noisy, exact(noisy, sigma) - noisy) < 0.1
    assert 0 < relative_error(rounded.remover(x), exact.remover(x)) < 0.15


def test_a_result_does_not_depend_on_the_batch(trained):
    purifier, images = both(trained)[0], smooth_images(5, 3, 24, 24)
    alone = [purifier(image[None], Key(0, [number])) for number, image in enumerate(images)]
    assert torch.equal(purifier(images, Key(0)), torch.cat(alone))
    x, sigma = images[:, : purifier.denoiser.channels], torch.tensor([0.3, 0.1, 0.3, 0.2, 0.1])
    alone = [*map(purifier.denoiser, x.split(1), sigma.split(1))]
    assert torch.equal(purifier.denoiser(x, sigma), torch.cat(alone))


def test_gradients_and_the_twin_are_float32(trained):
    (rounded, exact), images = both(trained), smooth_images(2, 3, 8, 8)
    twin = float_twin(rounded)
    assert [each.describe()["precision"] for each in (rounded, twin)] == ["int8", "float32"]
    assert float_twin(twin) is twin
    assert fingerprint(rounded) == fingerprint(exact)
    assert torch.equal(twin(images, Key(0)), exact(images, Key(0)))
    images.requires_grad_()
    assert torch.equal(*(torch.autograd.grad(each(images, Key(0)).sum(), images)[0] for each in (rounded, exact)))


def test_it_follows_copies_new_weights_and_casts(trained):
    purifier, images = both(trained)[0], smooth_images(2, 3, 8, 8)
    with torch.inference_mode():
        before = purifier(images, Key(0))
    for other in (copy.deepcopy(purifier), pickle.loads(pickle.dumps(purifier))):
        assert torch.equal(other(images, Key(0)), before)
    purifier.load_state_dict({name: value / 2 for name, value in purifier.state_dict().items()})
    after = purifier(images, Key(0))
    assert 10 * relative_error(after, float_twin(purifier)(images, Key(0))) < relative_error(after, before)
    assert purifier.double().describe()["precision"] == "float64"


def test_a_loaded_denoiser_takes_the_precision_asked_for(trained):
    for loaded, asked in (("int8", "float32"), ("float32", "int8")):
        denoiser = load_denoiser(trained, precision=loaded, device="cpu")
        assert load_purifier(denoiser=denoiser, precision=asked).describe()["precision"] == asked
        assert load_purifier(denoiser=denoiser).describe()["precision"] == loaded


def test_auto_takes_it_only_for_the_models_made_for_it(trained):
    names = ("default", "diffusion", "default@1", "robust@1", trained)
    found = [load_purifier(denoiser=each, device="cpu").describe()["precision"] == "int8" for each in names]
    assert found == [True, True, False, False, False]


def test_auto_keeps_a_finite_difference_in_floats():
    for denoiser in (None, load_denoiser("diffusion", device="cpu")):
        assert load_purifier("adp", denoiser, device="cpu").describe()["precision"] != "int8"


def test_the_transforms_of_torch_func_pass_through_a_fresh_denoiser():
    rounded, exact = (load_denoiser("diffusion", precision=each, device="cpu") for each in ("auto", "float32"))
    x = smooth_images(1, 3, 8, 8)
    assert_close(*(torch.func.grad(lambda x, each=each: each(x, 0.2).sum())(x) for each in (rounded, exact)))


def test_a_gradient_through_several_steps_is_that_of_the_floats_that_ran():
    """Taking the early steps in int8 and recomputing them in floats would give neither one's gradient."""
    purifier, images = load_purifier("purify++", device="cpu"), smooth_images(1, 3, 8, 8).requires_grad_()
    floats = load_purifier("purify++", device="cpu", precision=float_twin(purifier).describe()["precision"])
    assert floats.denoiser.denoiser.network.dtype == choose_dtype("auto", torch.device("cpu"))
    ours, theirs = (each(images, Key(0)) for each in (purifier, floats))
    assert torch.equal(ours, theirs)
    assert torch.equal(*(torch.autograd.grad(each.sum(), images)[0] for each in (ours, theirs)))


@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.parametrize("method", ["purify++", "mani-pure"])
def test_the_last_steps_leave_black_and_white_smooth(method, level):
    purified = load_purifier(method, precision="int8", device="cpu")(
        torch.full((1, 3, 72, 72), float(level)), Key(0)
    )
    assert 255 * purified.diff(dim=3).std() < 1.5


_SKIPS = {"down_block_types": ("SkipDownBlock2D", "AttnSkipDownBlock2D")}
_SKIPS |= {"up_block_types": ("AttnSkipUpBlock2D", "SkipUpBlock2D"), "time_embedding_type": "fourier"}
UNETS = {
    "ddpm": {"attention_head_dim": None, "downsample_padding": 0},
    "many heads": {"attention_head_dim": 4, "sample_size": (8, 12)},
    "adm": {"resnet_time_scale_shift": "scale_shift", "upsample_type": "resnet", "downsample_type": "resnet"},
    "grey, with a variance": {"in_channels": 1, "out_channels": 2, "act_fn": "gelu", "mid_block_scale_factor": 2},
    "ncsn++": {**_SKIPS, "block_out_channels": (32, 32)},
}


@pytest.mark.parametrize("kind", UNETS)
def test_a_diffusers_unet_is_near_float32_in_any_batch(kind, tmp_path):
    tiny_unet(**{"block_out_channels": (16, 32)} | UNETS[kind]).save_pretrained(tmp_path)
    (ScoreSdeVeScheduler() if kind == "ncsn++" else DDPMScheduler()).save_pretrained(tmp_path)
    rounded, exact = (load_denoiser(tmp_path, precision=each, device="cpu") for each in ("int8", "float32"))
    x = 2 * smooth_images(5, exact.channels, *exact.size) - 1
    noisy, sigma = x + 0.2 * Key(0).normal(x), torch.tensor([0.1, 0.2, 0.2, 0.2, 0.4])
    assert 0 < relative_error(rounded(noisy, sigma) - noisy, exact(noisy, sigma) - noisy) < 0.1
    assert_close(rounded(noisy[1:2], 0.2), rounded(noisy, sigma)[1:2], atol=0.01, rtol=0)
    assert torch.equal(pickle.loads(pickle.dumps(rounded))(noisy, sigma), rounded(noisy, sigma))


@pytest.mark.hub
def test_the_hub_model_loses_under_a_quarter_of_a_decibel():
    cat = functional.interpolate(
        torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1)[None] / 255, (32, 64), mode="area"
    )
    images = torch.cat(cat.chunk(2, 3))
    rounded, exact = (
        load_purifier("purify++", "google/ddpm-cifar10-32", precision=each, device="cpu")
        for each in ("auto", "float32")
    )
    assert rounded.describe()["precision"] == "int8"
    errors = [(each(images, Key(0)) - images).square().mean() for each in (rounded, exact)]
    assert 10 * (errors[0] / errors[1]).log10() < 0.25


def test_what_cannot_run_in_int8_says_so():
    with pytest.warns(UserWarning, match="runs in float32"):
        load_classifier("mnist-lenet", precision="int8", device="cpu")
    with pytest.warns(UserWarning, match="runs in float32"):
        load_purifier("one-shot", Nonlinear(), precision="int8")
    with pytest.raises(UnperturbError, match="only on a CPU"):
        choose_dtype("int8", torch.device("cuda"))
