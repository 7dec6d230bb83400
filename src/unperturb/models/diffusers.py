"""A diffusers `UNet2DModel` and its scheduler's training settings, as a denoiser."""

from typing import Any, get_args

import torch
from diffusers import DDPMScheduler, HeunDiscreteScheduler, UNet2DModel
from torch import Tensor, nn

from unperturb.errors import UnperturbError, explained, foreign_code, warn
from unperturb.models.architectures.diffusers_unet import rewrite
from unperturb.models.specs import Repository
from unperturb.models.transformers import require_all_weights, without_provenance
from unperturb.purify.denoisers import DiscreteDenoiser, EDMDenoiser, Prediction, ScoreDenoiser
from unperturb.purify.tiling import Tiled
from unperturb.runtime.precision import Frozen

_SCHEDULERS = ("scheduler_config.json", "scheduler/scheduler_config.json", "../scheduler/scheduler_config.json")
_BETA_SETTINGS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
)


class _UNet(nn.Module):
    """`(x, time) -> tensor`, without the half of the output that is a learned variance."""

    def __init__(self, unet: UNet2DModel) -> None:
        super().__init__()
        self.unet = unet
        self.whole_times = unet.config.time_embedding_type == "learned"

    def fingerprint_settings(self) -> dict[str, Any]:
        return without_provenance(self.unet.config)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.unet(x, time.round().long() if self.whole_times else time).sample[:, : x.shape[1]]


def load_diffusers(repository: Repository, dtype: torch.dtype, device: torch.device) -> Tiled:
    _check_architecture(repository)
    scheduler = repository.config(*_SCHEDULERS)
    if scheduler is None:
        warn(
            f"{repository.name} has no scheduler_config.json: assuming that it predicts the noise "
            "on DDPM's linear schedule. Save its scheduler in the same folder if not."
        )
    subfolder = "unet" if repository.config("unet/config.json") else None
    with foreign_code():
        unet, loading = UNet2DModel.from_pretrained(repository.name, subfolder=subfolder, output_loading_info=True)
    require_all_weights(loading["missing_keys"])
    rewrite(unet)
    network = Frozen(_UNet(unet), dtype, device, channels_last=device.type == "cpu")
    denoiser = _denoiser(network, scheduler or {}, unet.config.time_embedding_type)
    return Tiled(denoiser, _tile_size(unet.config), unet.config.in_channels)


def _check_architecture(repository: Repository) -> None:
    config = repository.config("unet/config.json", "config.json")
    if config is None or config.get("_class_name") != "UNet2DModel":
        found = (config or {}).get("_class_name", "none")
        raise UnperturbError(f"expected the config.json of a diffusers UNet2DModel, and found {found}")
    if {"vae", "vqvae"} & {*(repository.config("model_index.json", "../model_index.json") or ())}:
        raise UnperturbError("it is a latent diffusion model; purification needs one that works on pixels")
    if config.get("num_class_embeds") or config.get("class_embed_type"):
        raise UnperturbError("it needs a class label, which a purifier lacks; use an unconditional model")
    inputs, outputs = config.get("in_channels", 3), config.get("out_channels", 3)
    if type(inputs) is not int or outputs not in (inputs, 2 * inputs):
        raise UnperturbError(f"it turns {inputs} channels into {outputs}, so it is not a plain denoiser")


def _denoiser(network: Frozen, scheduler: dict[str, Any], time_embedding: str) -> nn.Module:
    name = str(scheduler.get("_class_name", ""))
    if name.startswith("ScoreSdeVe") and time_embedding == "fourier":
        return ScoreDenoiser(network)
    if time_embedding == "fourier" and not name.startswith("EDM"):
        raise UnperturbError("it is told sigma, not a step, so it needs its ScoreSdeVe scheduler_config.json")
    prediction = scheduler.get("prediction_type", "epsilon")
    if prediction == "original_sample":  # an older name, which the Euler scheduler still takes
        prediction = "sample"
    if prediction not in get_args(Prediction):
        raise UnperturbError(f"its scheduler's prediction_type, {prediction!r}, is not supported")
    if name.startswith("EDM") and prediction != "sample":
        sigma_data = scheduler.get("sigma_data", 0.5)
        if not (isinstance(sigma_data, int | float) and 0 < sigma_data < 1e9):
            raise UnperturbError(f"its scheduler's sigma_data must be a positive number, not {sigma_data!r}")
        return EDMDenoiser(network, sigma_data, prediction)
    if scheduler.get("timestep_type") == "continuous" and prediction == "v_prediction":
        # The Euler scheduler then tells the network log(sigma) / 4. With another prediction it ignores the setting.
        return EDMDenoiser(network, 1.0, prediction)
    return _on_betas(network, scheduler, prediction)


def _on_betas(network: Frozen, scheduler: dict[str, Any], prediction: Prediction) -> DiscreteDenoiser:
    betas = {setting: scheduler[setting] for setting in _BETA_SETTINGS if setting in scheduler}
    # Some schedulers of other families have these keys too, and do not use them.
    has_betas = (betas.get("beta_schedule") or betas.get("trained_betas")) and not scheduler.get("use_flow_sigmas")
    if scheduler and not has_betas:
        name = scheduler.get("_class_name", "")
        raise UnperturbError(f"its scheduler, {name}, is not of the DDPM, EDM or score-SDE (VE) family")
    with explained("read its scheduler's config"), foreign_code():
        # DDPM's scheduler has every other scheduler's betas, but not this one of Heun's.
        schedule = (HeunDiscreteScheduler if betas.get("beta_schedule") == "exp" else DDPMScheduler)(**betas)
    alphas_cumprod = (1 - schedule.betas.double()).cumprod(0)
    sigmas = (1 / alphas_cumprod[alphas_cumprod > 0] - 1).sqrt()
    if not len(sigmas) or sigmas.isnan().any():
        raise UnperturbError("its scheduler's betas must lie between 0 and 1")
    return DiscreteDenoiser(
        network, sigmas.tolist(), prediction, {key: schedule.config.get(key) for key in _BETA_SETTINGS}
    )


def _tile_size(config: Any) -> tuple[int, int]:
    """The size that it was trained at; if none is recorded, one that leaves 8 pixels at the coarsest level."""
    size = config.sample_size or max(32, 4 * 2 ** len(config.block_out_channels))
    sides = size if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise UnperturbError(f"its sample_size must be a side, or a height and width, not {size!r}")
    return sides[0], sides[1]
