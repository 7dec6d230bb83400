import io
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoint_writers import (
    Call,
    PlainSongUNet,
    adm_state_dict,
    diffusers_adm,
    diffusers_improved_ddpm,
    edm_installed,
    edm_pickle,
    score_sde_checkpoint,
)
from diffusers import DDPMScheduler

from unperturb import Key, UnperturbError, load_classifier, load_denoiser, load_purifier
from unperturb.models.architectures import research_unet
from unperturb.models.architectures.research_unet import DDPM_PP
from unperturb.models.paper_classifiers import recognise
from unperturb.models.paper_denoisers import (
    DEEP_CIFAR10,
    IMAGENET_256,
    IMPROVED_CIFAR10,
    edm_network,
    guided_diffusion_network,
    score_sde_network,
)
from unperturb.models.torch_files import state_dict_in

FIXTURES = Path(__file__).parents[3] / "shared" / "checkpoints"
needs_fixtures = pytest.mark.skipif(not FIXTURES.is_dir(), reason="needs the tiny files in ../shared/checkpoints")
pytestmark = pytest.mark.filterwarnings("ignore:this .* checkpoint is not the public")

SIGMA = torch.tensor([0.2, 0.9]).reshape(2, 1, 1, 1)
VP_TIME = 999 * ((0.01 + 39.8 * SIGMA.double().square().log1p()).sqrt() - 0.1).float() / 19.9
# c_skip, c_out, c_in and time, from Table 1 of Karras et al. 2022. The files' sigma_data is 0.4.
SCALINGS = {
    "VPPrecond": (1, -SIGMA, (1 + SIGMA**2).rsqrt(), VP_TIME),
    "VEPrecond": (1, SIGMA, 1, (SIGMA / 2).log()),
    "EDMPrecond": (
        0.16 / (SIGMA**2 + 0.16),
        0.4 * SIGMA / (SIGMA**2 + 0.16).sqrt(),
        (SIGMA**2 + 0.16).rsqrt(),
        SIGMA.log() / 4,
    ),
}


def seeded(build, **options):
    torch.manual_seed(0)
    return build(**options)


@pytest.fixture(scope="module")
def ddpm():
    return seeded(PlainSongUNet, ncsn=False)


@pytest.fixture(scope="module")
def ncsn():
    return seeded(PlainSongUNet, ncsn=True)


@pytest.fixture(scope="module")
def adm():
    return seeded(diffusers_adm)


def archive(content, **options):
    torch.save(content, stream := io.BytesIO(), **options)
    return stream.getvalue()


@pytest.fixture(scope="module")
def files(ddpm, ncsn, adm):
    return {
        "edm": edm_pickle(ncsn.tensors),
        "score-sde": archive(score_sde_checkpoint(ddpm.tensors, np.float64(2e-4))),
        "adm": archive(adm_state_dict(adm)),
    }


@pytest.fixture
def load(tmp_path):
    """Under a name that says nothing of the format."""

    def load(content, precision="float32"):
        (tmp_path / "model.dat").write_bytes(content)
        return load_denoiser(tmp_path / "model.dat", precision=precision, device="cpu")

    return load


def refused(message):
    return pytest.raises(UnperturbError, match=rf"cannot load the denoiser .*model\.dat: .*{message}")


def estimate(network, wrapper, x):
    c_skip, c_out, c_in, time = SCALINGS[wrapper]
    return c_skip * x + c_out * network(c_in * x, time.flatten())


@needs_fixtures
@pytest.mark.parametrize("name", ["edm-tiny.pkl", "score-sde-tiny.pth", "adm-tiny.pt"])
def test_a_denoiser_matches_its_original_code(name):
    expected = safetensors.torch.load_file((FIXTURES / name).with_suffix(".expected.safetensors"))
    found = load_denoiser(FIXTURES / name, precision="float32", device="cpu")(expected["x"], expected["sigma"])
    torch.testing.assert_close(found, expected["denoised"], atol=3e-4, rtol=0)


@needs_fixtures
def test_the_wide_resnet_matches_its_original_code():
    expected = safetensors.torch.load_file(FIXTURES / "wrn-tiny.expected.safetensors")
    found = load_classifier(FIXTURES / "wrn-tiny.pt", device="cpu")(expected["x"])
    torch.testing.assert_close(found, expected["logits"], atol=3e-4, rtol=0)


def real_shapes(name):
    """In float16, so that a weight which was not filled from them stands out."""
    shapes = json.loads((FIXTURES / "real-shapes.json").read_text())[name]
    return {
        key: torch.full(shape, 0.25) if "filter" in key else torch.empty(shape, dtype=torch.half, device="meta")
        for key, shape in shapes.items()
    }


def assert_filled(network, parameters):
    assert {weight.dtype for weight in network.parameters()} == {torch.half}
    assert sum(weight.numel() for weight in network.parameters()) == parameters


@needs_fixtures
@pytest.mark.filterwarnings("error:this .* checkpoint is not the public")
class TestRealShapes:
    def test_edm(self):
        network = edm_network(state_dict_in(real_shapes("edm-cifar10-32x32-uncond-vp.pkl")))
        assert_filled(network, 55_733_891 - 128 * 9)  # less the augmentation's embedding
        config = network.config
        assert (config.size, config.widths, config.blocks, config.attended) == (32, (256, 256, 256), 4, (1,))

    def test_score_sde(self):
        model = real_shapes("checkpoint_8.pth")
        network = score_sde_network({"model": model, "ema": {"shadow_params": list(model.values())[1:]}})
        assert_filled(network, 106_632_579)
        assert network.config == DEEP_CIFAR10

    def test_guided_diffusion(self):
        network = guided_diffusion_network(real_shapes("256x256_diffusion_uncond.pt"))
        assert_filled(network, 552_814_086)
        assert network.config == IMAGENET_256

    def test_wide_resnet(self):
        assert_filled(recognise(real_shapes("Standard.pt"), Path("Standard.pt")).network, 36_479_194)


def test_groups_are_as_the_fixtures_cannot_show():
    norms = [DDPM_PP.norm(384), DDPM_PP.norm(64), IMAGENET_256.family.norm(64)]
    assert [(norm.num_groups, norm.eps) for norm in norms] == [(32, 1e-6), (16, 1e-6), (32, 1e-5)]


@pytest.mark.parametrize(
    ("family", "wrapper"), [*(("ddpm", name) for name in SCALINGS), ("ncsn", "VEPrecond"), ("ncsn", "EDMPrecond")]
)
def test_edm_networks_and_preconditionings(request, load, family, wrapper):
    network, x = request.getfixturevalue(family), torch.randn(2, 3, 8, 8)
    found = load(edm_pickle(network.tensors, wrapper))(x, SIGMA)
    torch.testing.assert_close(found, estimate(network, wrapper, x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_score_sde_uses_the_averaged_weights(load, ddpm, zipped):
    content = archive(score_sde_checkpoint(ddpm.tensors, np.float64(2e-4)), _use_new_zipfile_serialization=zipped)
    with pytest.warns(UserWarning, match="assuming the continuous VP SDE on 32-pixel"):
        denoiser = load(content)
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(denoiser(x, SIGMA), estimate(ddpm, "VPPrecond", x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["edm", "score-sde"])
def test_numpy_1_numbers_are_read(load, ddpm, name):
    if name == "edm":
        content = edm_pickle(ddpm.tensors, skip_scale=np.float64(0.7))
    else:
        content = archive(score_sde_checkpoint(ddpm.tensors, np.float64(1)), _use_new_zipfile_serialization=False)
    older, x = content.replace(b"numpy._core", b"numpy.core"), torch.randn(1, 3, 8, 8)
    assert older != content
    assert torch.equal(load(older)(x, 0.2), load(content)(x, 0.2))


def test_adm_is_diffusers_network(load, files, adm):
    with pytest.warns(UserWarning, match="assuming 32-pixel images, attention heads of 64"):
        denoiser = load(files["adm"])
    x, sigma = torch.randn(1, 3, 32, 32), (1 / DDPMScheduler().alphas_cumprod[99].item() - 1) ** 0.5
    noise = adm(x / (1 + sigma**2) ** 0.5, 99).sample[:, :3]
    torch.testing.assert_close(denoiser(x, sigma), x - sigma * noise, atol=2e-5, rtol=0)


@pytest.mark.parametrize("step", [120, 600, 3000])
def test_improved_ddpm_is_diffusers_network_on_4000_cosine_steps(load, step):
    network, x = seeded(diffusers_improved_ddpm), torch.randn(1, 3, 32, 32)
    with pytest.warns(UserWarning, match="assuming 32-pixel images, 4 attention heads"):
        denoiser = load(archive(adm_state_dict(network)))
    betas = DDPMScheduler(4000, beta_schedule="squaredcos_cap_v2").betas.double()
    sigma = (1 / (1 - betas).cumprod(0)[step].item() - 1) ** 0.5
    noise = network(x / (1 + sigma**2) ** 0.5, step // 4).sample[:, :3]
    torch.testing.assert_close(denoiser(x, sigma), x - sigma * noise, atol=1e-4, rtol=0)


def test_the_public_improved_ddpm_has_the_size_that_its_code_gives_it():
    with torch.device("meta"):
        assert sum(each.numel() for each in research_unet.ResearchUNet(IMPROVED_CIFAR10).parameters()) == 52_546_438


@pytest.mark.parametrize("name", ["edm", "score-sde", "adm"])
def test_gradients_through_a_purifier_match_finite_differences(load, files, name):
    purifier = load_purifier("ddpm", load(files[name], "float64"), sigma=0.1, steps=2)
    images = (0.4 + 0.2 * torch.rand(1, 3, 7, 11, dtype=torch.float64)).requires_grad_()  # no network's own size
    weights, direction = torch.randn(2, *images.shape, dtype=torch.float64)
    loss = lambda x: (purifier(x, key=Key(0)) * weights).sum()  # noqa: E731
    (gradient,) = torch.autograd.grad(loss(images), images)
    with torch.no_grad():
        slope = (loss(images + 1e-7 * direction) - loss(images - 1e-7 * direction)) / 2e-7
    assert abs(slope) > 0.1
    assert (gradient * direction).sum().item() == pytest.approx(slope.item(), rel=1e-5)


@pytest.mark.parametrize("name", ["edm", "score-sde", "adm"])
def test_the_fast_path_stays_close_in_value_and_gradient(load, files, name):
    results = []
    for precision in ("float32", "bfloat16"):
        denoiser = load(files[name], precision)
        x = seeded(torch.randn, size=(1, 3, *denoiser.size)).requires_grad_()
        output = denoiser(x, 0.9)
        # What the network adds to a multiple of x, which both precisions compute alike.
        added = output - (0.16 / (0.81 + 0.16) if name == "edm" else 1) * x
        results.append((added, *torch.autograd.grad(added, x, x.detach())))
    for exact, fast in zip(*results, strict=True):
        assert 1e-4 < (fast - exact).norm() / exact.norm() < 0.06


def test_large_maps_are_recomputed_and_give_the_same_gradient(load, files, monkeypatch):
    denoiser, x = load(files["adm"]), torch.randn(1, 3, 32, 32, requires_grad=True)

    def gradient_and_memory():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: kept.append(saved) or saved, lambda saved: saved
        ):
            loss = denoiser(x, 0.3).square().sum()
        return torch.autograd.grad(loss, x), sum(saved.numel() for saved in kept if saved.requires_grad)

    plain, whole = gradient_and_memory()
    monkeypatch.setattr(research_unet, "_LARGE_MAP", 16 * 16)
    recomputed, less = gradient_and_memory()
    torch.testing.assert_close(recomputed, plain)
    assert less < whole / 2


def test_the_source_in_an_edm_pickle_is_not_run(load, ddpm, tmp_path):
    mark = tmp_path / "ran"
    content = edm_pickle(ddpm.tensors, source=f"open({str(mark)!r}, 'w').close()")
    with edm_installed():
        load(content)
        assert not mark.exists()
        pickle.loads(content)
        assert mark.exists()


@pytest.mark.parametrize(
    "write",
    [
        lambda trap: pickle.dumps({"ema": trap}),
        lambda trap: archive({"model": trap}),
        lambda trap: archive({"model": trap}, _use_new_zipfile_serialization=False),
        lambda trap: pickle.dumps(
            Call(torch.storage._load_from_bytes, archive(trap, _use_new_zipfile_serialization=False))
        ),
    ],
    ids=["pickle", "archive", "legacy", "inside a storage"],
)
def test_a_call_in_a_file_is_not_made(load, tmp_path, write):
    with refused("never run; expected an EDM pickle"):
        load(write(Call(os.mkdir, str(tmp_path / "ran"))))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.9999])
@pytest.mark.parametrize("name", ["edm", "score-sde"])
def test_a_truncated_file(load, files, name, share):
    with refused(
        "(not a whole|cut short) .*; expected an EDM pickle, a score-SDE checkpoint or a guided-diffusion"
    ):
        load(files[name][: int(share * len(files[name]))])


@pytest.mark.parametrize(
    "content",
    [b"<html>Not found</html>", pickle.dumps([1]), archive(torch.ones(1)), archive({"fc.bias": torch.ones(1)})],
    ids=["page", "list", "tensor", "classifier"],
)
def test_a_file_of_something_else(load, content):
    with refused("expected an EDM pickle"):
        load(content)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"label_dim": 10}, "class label"),
        ({}, {"network": "DhariwalUNet"}, "found DhariwalUNet"),
        ({}, {"wrapper": "iDDPMPrecond"}, "found iDDPMPrecond"),
        ({}, {"wrapper": "VPPrecond", "beta_d": 10.0}, "beta_d = 19.9, not 10"),
        ({}, {"sigma_data": 0}, "sigma_data"),
        ({"dec.4x4_up.conv1.bias": None}, {}, r"expected EDM's .* lacks the tensor dec\.4x4_up\.conv1\.bias"),
        ({"dec.4x4_up.conv1.bias": torch.ones(3)}, {}, r"conv1\.bias has shape \(3,\), not \(20,\)"),
        ({"enc.4x4_aux_skip.weight": torch.ones(3)}, {}, r"left over, such as enc\.4x4_aux_skip"),
        ({"dec.4x4_up.conv0.resample_filter": None}, {}, r"lacks the tensor dec\.4x4_up\.conv0\.resample_filter"),
        ({"enc.4x4_down.skip.resample_filter": torch.eye(2)[None, None]}, {}, "does not resample with"),
    ],
)
def test_an_edm_pickle_of_another_model(load, ddpm, changes, options, message):
    tensors = {name: value for name, value in (ddpm.tensors | changes).items() if value is not None}
    with refused(message):
        load(edm_pickle(tensors, **options))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content.pop("ema"), "averaged weights in its ema, and found 0"),
        (lambda content: content["ema"]["shadow_params"].pop(), "averaged weights in its ema"),
        (lambda content: content["model"].update({"module.all_modules.0.W": torch.ones(4)}), "NCSN"),
    ],
)
def test_a_score_sde_checkpoint_of_another_model(load, ddpm, spoil, message):
    spoil(content := score_sde_checkpoint(ddpm.tensors, 2e-4))
    with refused(message):
        load(archive(content))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("label_emb.weight", "class label"),
        ("input_blocks.2.0.op.weight", "expected Improved DDPM's network, but"),
        ("output_blocks.6.0.in_layers.2.weight", "7 output blocks do not make 3 levels"),
        ("out.3.weight", "left over"),
    ],
)
def test_a_guided_diffusion_file_of_another_model(load, adm, extra, message):
    with refused(message):
        load(archive(adm_state_dict(adm) | {extra: torch.ones(1)}))
