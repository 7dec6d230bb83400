"""`load_denoiser`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unperturb._util.user_code import is_function
from unperturb.errors import explained
from unperturb.models.formats.pairs import by_size
from unperturb.models.formats.request import ModelRequest, load_model
from unperturb.models.formats.specs import Repository, Spec, locate
from unperturb.models.formats.trained import DenoiserConfig, is_trained, load_trained_denoiser, read_config
from unperturb.purify.tiling import BySize

DEFAULT_DENOISER = "default"


def load_denoiser(
    spec: Spec | None = None, *, precision: str = "auto", device: str | torch.device | None = None
) -> nn.Module:
    """Load a module `denoiser(x, sigma)`: the unclipped estimate of clean from x = clean + sigma * noise.

    Clean pixels are in [-1, 1], and `sigma` is a float or one value an image.

    Args:
        spec: A bundled model, such as "default" or "robust"; a folder from `unperturb train`; the hub id or
            folder of a diffusers pixel-space UNet; a checkpoint file of EDM, score-SDE or guided-diffusion;
            or `package.module:function` for a factory of such a module.
        precision: "auto" is the fastest that suits the model and the hardware. The others are "int8", "float32",
            "bfloat16", "float16" and "float64".
        device: By default CUDA, then MPS, then the CPU: the first that works.
    """
    return load_model(DEFAULT_DENOISER if spec is None else spec, "denoiser", precision, device)


def load_trained(request: ModelRequest[Repository]) -> nn.Module:
    is_trained(request.source)  # which refuses a model whose training has not finished
    if pair := by_size(request.source):
        small, large = (load_trained(replace(request, source=each)) for each in (pair.small, pair.large))
        return BySize(small, large, pair.largest_small, pair.settings)
    return load_trained_denoiser(request.source, request.dtype, request.device)


def suited_settings(denoiser: object) -> dict[str, Any]:
    """The settings of `one-shot` that a spec or a loaded denoiser was trained for. Most have none."""
    spec = DEFAULT_DENOISER if denoiser is None else denoiser
    if not isinstance(spec, str | os.PathLike) or is_function(spec):
        return dict(getattr(spec, "suited_settings", {}))
    with explained(f"load the denoiser {spec}"):
        found = locate(spec)
        if isinstance(found, Path) or not is_trained(found):
            return {}
        if pair := by_size(found):
            return pair.settings
        return read_config(found.folder, DenoiserConfig).suited_settings()
