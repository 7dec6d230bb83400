import json
import shutil

import pytest
import safetensors.torch
import torch
from diffusers import (
    DDPMPipeline,
    DDPMScheduler,
    EDMEulerScheduler,
    EulerDiscreteScheduler,
    HeunDiscreteScheduler,
    ScoreSdeVeScheduler,
)
from small_models import tiny_unet

from unperturb import UnperturbError, load_denoiser, load_purifier
from unperturb.runtime.precision import choose_dtype

WEIGHTS = "diffusion_pytorch_model.safetensors"
NCSN = {
    "time_embedding_type": "fourier",
    "center_input_sample": True,
    "down_block_types": ("SkipDownBlock2D", "AttnSkipDownBlock2D"),
    "up_block_types": ("AttnSkipUpBlock2D", "SkipUpBlock2D"),
    "block_out_channels": (32, 32),
}


def saved(folder, unet, scheduler, precision="float32"):
    DDPMPipeline(unet=unet, scheduler=scheduler).save_pretrained(folder)
    return load_denoiser(folder, precision=precision)


@pytest.mark.parametrize(
    ("unet", "scheduler"),
    [
        ({}, {}),
        ({"attention_head_dim": None, "mid_block_scale_factor": 2}, {}),
        ({"upsample_type": "resnet", "downsample_type": "resnet", "resnet_time_scale_shift": "scale_shift"}, {}),
        ({}, {"prediction_type": "v_prediction", "beta_schedule": "squaredcos_cap_v2"}),
        ({}, {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}),
        ({}, {"prediction_type": "sample", "beta_schedule": "scaled_linear", "num_train_timesteps": 400}),
        ({"out_channels": 6}, {"variance_type": "learned_range"}),
        ({"in_channels": 1, "out_channels": 1, "sample_size": (8, 12)}, {}),
        ({"time_embedding_type": "learned", "num_train_timesteps": 1000}, {}),
    ],
    ids=str,
)
def test_the_estimate_is_the_schedulers(tmp_path, unet, scheduler):
    unet, scheduler = tiny_unet(**unet), DDPMScheduler(clip_sample=False, **scheduler)
    denoiser = saved(tmp_path, unet, scheduler)
    x, indices = torch.randn(2, unet.config.in_channels, *denoiser.size), [20, 300]
    expected = [
        scheduler.step(unet(image[None], index).sample, index, image[None]).pred_original_sample
        for image, index in zip(x, indices, strict=True)
    ]
    alphas = scheduler.alphas_cumprod[indices]
    found = denoiser(x / alphas.sqrt().reshape(-1, 1, 1, 1), (1 / alphas - 1).sqrt())
    torch.testing.assert_close(found, torch.cat(expected), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (EulerDiscreteScheduler, {"timestep_type": "continuous", "prediction_type": "v_prediction"}),
        (EulerDiscreteScheduler, {"timestep_type": "continuous"}),
        (EulerDiscreteScheduler, {"prediction_type": "original_sample"}),
        (HeunDiscreteScheduler, {"beta_schedule": "exp"}),
    ],
    ids=str,
)
def test_the_estimate_is_that_of_a_scheduler_in_sigmas(tmp_path, kind, settings):
    unet, scheduler, x = tiny_unet(), kind(**settings), torch.randn(1, 3, 8, 8)
    denoiser = saved(tmp_path, unet, scheduler)
    scheduler.set_timesteps(1000)
    scheduler.set_begin_index(place := len(scheduler.timesteps) - 101)
    time = scheduler.timesteps[place]
    output = unet(scheduler.scale_model_input(x, time), time).sample
    expected = scheduler.step(output, time, x).pred_original_sample
    torch.testing.assert_close(denoiser(x, scheduler.sigmas[place]), expected, atol=2e-4, rtol=1e-4)


def test_time_between_two_steps_is_not_truncated(unet_folder):
    sigmas = (1 / DDPMScheduler().alphas_cumprod.double() - 1).sqrt()
    x, sigma = torch.randn(1, 3, 8, 8), (sigmas[50] * sigmas[51]).sqrt().item()
    noise = tiny_unet()(x / (1 + sigma**2) ** 0.5, torch.tensor([50.5])).sample
    found = load_denoiser(unet_folder, precision="float32")(x, sigma)
    torch.testing.assert_close(found, x - sigma * noise, atol=1e-4, rtol=0)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_edm_preconditioning(tmp_path, prediction):
    unet, scheduler = tiny_unet(), EDMEulerScheduler(prediction_type=prediction, sigma_data=0.4)
    x, sigma = torch.randn(2, 3, 8, 8), torch.tensor(0.3)
    output = unet(scheduler.precondition_inputs(x, sigma), scheduler.precondition_noise(sigma)).sample
    expected = scheduler.precondition_outputs(x, output, sigma)
    torch.testing.assert_close(saved(tmp_path, unet, scheduler)(x, sigma), expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_a_score_network_gives_tweedies_estimate(tmp_path, precision, tolerance):
    unet, x = tiny_unet(**NCSN), torch.rand(2, 3, 8, 8)
    expected = 0.1**2 * unet(x, torch.full((2,), 0.1)).sample
    found = (saved(tmp_path, unet, ScoreSdeVeScheduler(), precision)(2 * x - 1, 0.2) + 1) / 2 - x
    assert (found - expected).norm() < tolerance * expected.norm()


def test_the_unet_folder_of_a_pipeline_finds_its_scheduler(tmp_path):
    whole, x = saved(tmp_path, tiny_unet(), DDPMScheduler(prediction_type="sample")), torch.randn(1, 3, 8, 8)
    assert torch.equal(load_denoiser(tmp_path / "unet", precision="float32")(x, 0.2), whole(x, 0.2))


def test_a_unet_without_a_scheduler_states_its_assumption(tmp_path, unet_folder):
    tiny_unet().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="assuming"):
        denoiser = load_denoiser(tmp_path)
    x = torch.randn(1, 3, 8, 8)
    assert torch.equal(denoiser(x, 0.2), load_denoiser(unet_folder)(x, 0.2))


def test_training_mode_does_not_turn_dropout_on(tmp_path):
    denoiser, x = saved(tmp_path, tiny_unet(dropout=0.5), DDPMScheduler()).train(), torch.randn(1, 3, 8, 8)
    assert torch.equal(denoiser(x, 0.2), denoiser(x, 0.2))


def rewrite(name, **changes):
    def spoil(folder):
        old = json.loads((folder / name).read_text()) if name == "config.json" else {}
        (folder / name).write_text(json.dumps(old | changes))

    return spoil


def drop_a_tensor(folder):
    weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    del weights["conv_in.bias"]
    safetensors.torch.save_file(weights, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "expected the config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Expecting"),
        (lambda folder: (folder / WEIGHTS).unlink(), "no file named"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:20000]), "weights"),
        (drop_a_tensor, "conv_in.bias"),
        (rewrite("config.json", _class_name="UNet2DConditionModel"), "found UNet2DConditionModel"),
        (rewrite("config.json", num_class_embeds=10), "class label"),
        (rewrite("config.json", in_channels=6), "not a plain denoiser"),
        (rewrite("model_index.json", vqvae=[]), "latent"),
        (rewrite("scheduler_config.json", _class_name="CMStochasticIterativeScheduler"), "CMStochastic"),
        (rewrite("scheduler_config.json", prediction_type="flow_prediction"), "flow_prediction"),
        (rewrite("scheduler_config.json", _class_name="IPNDMScheduler", trained_betas=None), "IPNDM"),
        (rewrite("scheduler_config.json", beta_schedule="linear", use_flow_sigmas=True), "not of the DDPM"),
    ],
)
def test_unusable_folders_are_named_with_the_cause(tmp_path, unet_folder, spoil, message):
    spoil(shutil.copytree(unet_folder, tmp_path / "model"))
    with pytest.raises(UnperturbError, match=f"cannot load the denoiser .*model: .*{message}"):
        load_denoiser(tmp_path / "model")


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("./absent", {}, "no such file or folder"),
        ("weights/absent.pt", {}, "no such file or folder"),
        (__file__, {}, "expected an EDM pickle"),
        ("absent:build", {}, "No module named 'absent'"),
        ("small_models:two_rounds", {}, "must return a torch.nn.Module"),
        ("small_models:gaussian", {"precision": "half"}, "precision must be"),
        ("small_models:gaussian", {"device": "gpu"}, "device must be"),
        ("small_models:gaussian", {"device": "cuda:99"}, "no device cuda:99"),
    ],
)
def test_bad_specs(spec, options, message):
    with pytest.raises(UnperturbError, match=message):
        load_denoiser(spec, **options)


def test_a_factory_in_the_working_folder(tmp_path, monkeypatch):
    source = "from unperturb.parts import GaussianDenoiser\ndef build(): return GaussianDenoiser(std=1)"
    (tmp_path / "my_denoiser.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    assert load_denoiser("my_denoiser:build")(torch.ones(1, 1, 1, 1), 1.0).item() == 0.5


def test_a_users_module_is_left_as_it_is(unet_folder):
    denoiser = load_denoiser(unet_folder, precision="float32")
    assert load_purifier("ddpm", denoiser).denoiser is denoiser
    assert {weight.dtype for weight in denoiser.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("features", "dtype"),
    [
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"amx_bf16": True}, torch.bfloat16),
        ({"avx512_f": True}, torch.float32),
    ],
)
def test_auto_precision_on_a_cpu(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert choose_dtype("auto", torch.device("cpu")) == dtype


@pytest.mark.parametrize(("capability", "dtype"), [(6, torch.float32), (7, torch.float16), (9, torch.bfloat16)])
def test_auto_precision_on_cuda(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    assert choose_dtype("auto", torch.device("cuda")) == dtype
