"""`load_denoiser`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unperturb.errors import explained
from unperturb.loading.denoiser_files import load_denoiser_file
from unperturb.loading.modes import ordinary_modes
from unperturb.loading.specs import Spec, locate
from unperturb.loading.trained import DenoiserConfig, is_trained, load_trained_denoiser, read_config
from unperturb.loading.user_modules import from_factory
from unperturb.networks.precision import choose_device, choose_dtype
from unperturb.user_code import is_function

DEFAULT_DENOISER = "default"


@ordinary_modes()
def load_denoiser(
    spec: Spec | None = None, *, precision: str = "auto", device: str | torch.device | None = None
) -> nn.Module:
    """Load a module `denoiser(x, sigma)`: the unclipped estimate of clean from x = clean + sigma * noise.

    Clean pixels are in [-1, 1], and `sigma` is a float or one value an image.

    Args:
        spec: A bundled model, such as "default" or "robust"; a folder from `unperturb train`; the hub id or
            folder of a diffusers pixel-space UNet; a checkpoint file of EDM, score-SDE or guided-diffusion;
            or `package.module:function` for a factory of such a module.
        precision: "auto" is the fastest that the hardware has; or "float32", "bfloat16", "float16", "float64".
        device: By default CUDA where there is one, otherwise the CPU.
    """
    spec = DEFAULT_DENOISER if spec is None else spec
    target = choose_device(device)
    dtype = choose_dtype(precision, target)
    with explained(f"load the denoiser {spec}"):
        if is_function(spec):
            return from_factory(str(spec), precision, target)
        found = locate(spec)
        if isinstance(found, Path):
            return load_denoiser_file(found, dtype, target).eval()
        if is_trained(found):
            return load_trained_denoiser(found, dtype, target).eval()
        from unperturb.loading.diffusers_unet import load_diffusers_unet

        return load_diffusers_unet(found, dtype, target).eval()


def suited_settings(denoiser: object) -> dict[str, Any]:
    """The settings of `one-shot` that a spec or a loaded denoiser was trained for. Most have none."""
    spec = DEFAULT_DENOISER if denoiser is None else denoiser
    if not isinstance(spec, str | os.PathLike) or is_function(spec):
        return dict(getattr(spec, "suited_settings", {}))
    with explained(f"load the denoiser {spec}"):
        found = locate(spec)
        if isinstance(found, Path) or not is_trained(found):
            return {}
        return read_config(found.folder, DenoiserConfig).suited_settings()
