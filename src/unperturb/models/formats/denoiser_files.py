"""Denoisers that come as one file, recognised by its content. docs/reproducing.md lists them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unperturb.errors import UnperturbError, explained
from unperturb.models.architectures.research_layers import IMPROVED_DDPM
from unperturb.models.architectures.research_unet import ResearchUNet
from unperturb.models.formats.checkpoint_files import PickledModule, read_checkpoint, state_dict_in
from unperturb.models.formats.downloading import fetched
from unperturb.models.formats.edm_pickle import edm_network, edm_preconditioning
from unperturb.models.formats.guided_diffusion import (
    guided_diffusion_denoiser,
    guided_diffusion_network,
    improved_ddpm_denoiser,
    is_guided_diffusion,
)
from unperturb.models.formats.published import CHECKPOINTS
from unperturb.models.formats.request import ModelRequest
from unperturb.models.formats.score_sde import is_score_sde, score_sde_network
from unperturb.purify.denoisers import Preconditioned, VPDenoiser
from unperturb.purify.tiling import Tiled
from unperturb.runtime.precision import Frozen

Preconditioning = Callable[[nn.Module], Preconditioned]

_EXPECTED = "an EDM pickle, a score-SDE checkpoint or a guided-diffusion or Improved DDPM state dict"


def load_denoiser_file(request: ModelRequest[Path]) -> Tiled:
    # Nothing holds the file's content by the time that the weights are cast, so each is freed as it goes.
    return as_denoiser(*recognise(read_checkpoint(request.source, _EXPECTED)), request.dtype, request.device)


def load_published(request: ModelRequest[str]) -> Tiled:
    path = fetched(CHECKPOINTS[request.source])
    with explained(f"read {path}"):
        return load_denoiser_file(ModelRequest(path, {}, request.precision, request.dtype, request.device))


def recognise(content: Any) -> tuple[ResearchUNet, Preconditioning]:
    if isinstance(content, dict) and isinstance(wrapper := content.get("ema"), PickledModule):
        preconditioning = edm_preconditioning(wrapper)
        return edm_network(state_dict_in(wrapper.tensors())), preconditioning
    if is_score_sde(content):
        return score_sde_network(content), VPDenoiser
    if is_guided_diffusion(stored := state_dict_in(content)):
        network = guided_diffusion_network(stored)
        return (
            network,
            improved_ddpm_denoiser if network.config.family == IMPROVED_DDPM else guided_diffusion_denoiser,
        )
    raise UnperturbError(f"expected {_EXPECTED}. For another model, give the folder that has its config.json")


def as_denoiser(
    network: ResearchUNet, preconditioning: Preconditioning, dtype: torch.dtype, device: torch.device
) -> Tiled:
    fast = Frozen(network, dtype, device, channels_last=device.type == "cpu")
    return Tiled(preconditioning(fast), network.config.size, network.config.channels)
