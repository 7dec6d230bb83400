"""A diffusers `UNet2DModel` and its scheduler's training settings, as a denoiser."""

import math
from functools import partial
from types import FunctionType
from typing import Any, get_args

import torch
from diffusers import DDPMScheduler, HeunDiscreteScheduler, UNet2DModel
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.downsampling import downsample_2d
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D, upsample_2d
from torch import Tensor, nn
from torch.nn import functional

from unperturb.errors import UnperturbError, explained, foreign_code, warn
from unperturb.models.architectures.research_layers import SMALL_MAP
from unperturb.models.formats.pretrained import without_provenance
from unperturb.models.formats.request import ModelRequest
from unperturb.models.formats.specs import Repository, require_all_weights
from unperturb.purify.denoisers import DiscreteDenoiser, EDMDenoiser, Prediction, ScoreDenoiser
from unperturb.purify.tiling import Tiled
from unperturb.runtime.precision import Frozen

_SCHEDULER_FILES = (
    "scheduler_config.json",
    "scheduler/scheduler_config.json",
    "../scheduler/scheduler_config.json",
)
_BETA_SETTINGS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
)
_FIR_TAPS = (1, 3, 3, 1)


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


class _FourierFeatures(nn.Module):
    """As diffusers' own, but no cast reaches `frequencies`: half precision would scramble hundreds of radians."""

    def __init__(self, frequencies: Tensor) -> None:
        super().__init__()
        self.set_extra_state(frequencies)

    def get_extra_state(self) -> Tensor:
        return self.frequencies

    def set_extra_state(self, state: Tensor) -> None:
        self.frequencies = state.detach().to("cpu", copy=True)

    def forward(self, sigma: Tensor) -> Tensor:
        angles = sigma.log()[:, None] * self.frequencies.to(sigma.device) * math.tau
        return torch.cat([angles.sin(), angles.cos()], 1)


def load_diffusers_unet(request: ModelRequest[Repository]) -> Tiled:
    repository = request.source
    _check_architecture(repository)
    scheduler = repository.config(*_SCHEDULER_FILES)
    if scheduler is None:
        warn(
            f"{repository.name} has no scheduler_config.json: assuming that it predicts the noise "
            "on DDPM's linear schedule. Save its scheduler in the same folder if not."
        )
    subfolder = "unet" if repository.config("unet/config.json") else None
    with foreign_code():
        unet, loading_info = UNet2DModel.from_pretrained(
            repository.name, subfolder=subfolder, output_loading_info=True
        )
    require_all_weights(loading_info)
    denoiser = _denoiser(
        _fast(unet, request.dtype, request.device), scheduler or {}, unet.config.time_embedding_type
    )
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


def _fast(unet: UNet2DModel, dtype: torch.dtype, device: torch.device) -> Frozen:
    rewrite(unet)
    _make_picklable(unet)
    if unet.config.time_embedding_type == "fourier":
        unet.time_proj = _FourierFeatures(unet.time_proj.weight)
    return Frozen(_UNet(unet), dtype, device, channels_last=device.type == "cpu")


def _make_picklable(unet: UNet2DModel) -> None:
    """NCSN++'s blocks hold their resampling as lambdas."""
    for block in unet.modules():
        for name, resample in (("upsample", upsample_2d), ("downsample", downsample_2d)):
            if isinstance(block, ResnetBlock2D) and isinstance(getattr(block, name), FunctionType):
                setattr(block, name, partial(resample, kernel=_FIR_TAPS))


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


# Cheaper ways to compute exactly what two layers of a diffusers UNet compute.


# Which taps of a 3-wide kernel land on one source pixel after doubling, for each of 4 output offsets.
_MERGED_TAPS = ((0, 0, 1), (0, 1, 1), (1, 1, 0), (1, 0, 0))


def rewrite(unet: nn.Module) -> None:
    for module in list(unet.modules()):
        if isinstance(module, Upsample2D) and module.use_conv and module.interpolate and module.name == "conv":
            module.conv, module.interpolate = _doubling_convolution(module.conv), False
        elif isinstance(module, Attention) and type(module.processor) is AttnProcessor2_0:
            module.set_processor(_SelfAttention())


def _doubling_convolution(conv: nn.Conv2d) -> nn.ConvTranspose2d:
    """Repeating each pixel 2×2 and then convolving 3×3 is one transposed convolution, with 4/9 of the work."""
    merged = nn.ConvTranspose2d(conv.in_channels, conv.out_channels, 4, stride=2, padding=1, device="meta")
    taps = conv.weight.new_tensor(_MERGED_TAPS)
    merged.weight = nn.Parameter((taps @ conv.weight @ taps.T).transpose(0, 1).contiguous())
    merged.bias = conv.bias
    return merged


class _SelfAttention:
    """Attention over a map's pixels that stays channels-last, where diffusers' own transposes twice."""

    def __call__(
        self,
        layer: Any,
        x: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: None = None,
        temb: Any = None,
    ) -> Tensor:
        tokens = (x if layer.group_norm is None else layer.group_norm(x)).flatten(2).mT.contiguous()
        query, key, value = (
            project(tokens).unflatten(2, (layer.heads, -1)).transpose(1, 2)
            for project in (layer.to_q, layer.to_k, layer.to_v)
        )
        if x.is_cpu and layer.heads == 1 and tokens.shape[1] <= SMALL_MAP:
            mixed = torch.softmax(query @ key.mT * layer.scale, dim=-1) @ value
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value)
        output = layer.to_out[0](mixed.transpose(1, 2).flatten(2)).mT.unflatten(2, x.shape[2:])
        return (x + output if layer.residual_connection else output) / layer.rescale_output_factor
