"""`load_denoiser`."""

from pathlib import Path

import torch
from torch import nn

from unperturb.errors import UnperturbError
from unperturb.loading.specs import Spec, explained, is_function, locate
from unperturb.loading.trained import is_trained, load_trained_denoiser
from unperturb.loading.user_modules import from_factory
from unperturb.networks.precision import choose_device, choose_dtype

DEFAULT_DENOISER = "google/ddpm-cifar10-32"


def load_denoiser(
    spec: Spec | None = None, *, precision: str = "auto", device: str | torch.device | None = None
) -> nn.Module:
    """Load a module `denoiser(x, sigma)`: the unclipped estimate of clean from x = clean + sigma * noise.

    Clean pixels are in [-1, 1], and `sigma` is a float or one value an image.

    Args:
        spec: The hub id or folder of a diffusers pixel-space UNet, or `package.module:function` for a
            factory that returns such a module. By default, `google/ddpm-cifar10-32`.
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
            raise UnperturbError("it is a lone file; give the diffusers folder that has its config.json")
        if is_trained(found):
            return load_trained_denoiser(found.folder, dtype, target)
        from unperturb.loading.diffusers_unet import load_diffusers_unet

        return load_diffusers_unet(found, dtype, target)
