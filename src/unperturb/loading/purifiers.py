"""`load_purifier`."""

from typing import Any

import torch

from unperturb.diffusion.step import Denoiser
from unperturb.loading.denoisers import load_denoiser
from unperturb.loading.methods import AUTO, find_recipe, load_rounds, suit
from unperturb.loading.modes import ordinary_modes
from unperturb.loading.settings_files import is_settings_file, overridden, read_settings
from unperturb.loading.specs import Spec
from unperturb.loading.user_modules import placed
from unperturb.networks.precision import choose_device
from unperturb.purification.purifier import Purifier
from unperturb.purification.recipes import Recipe


@ordinary_modes()
def load_purifier(
    method: Spec | Recipe | None = None,
    denoiser: Spec | Denoiser | None = None,
    *,
    precision: str = "auto",
    device: str | torch.device | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Purifier:
    """Load a module that purifies float NCHW images in [0, 1].

    Args:
        method: "auto" (the default), which is what suits the denoiser; "purify++", "mani-pure", "freqpure",
            "diffpure", "ddpm", "one-shot", "reap", "gdmp", "cgdm" or "adp"; a recipe of your own, as a function
            or as `package.module:function`; or a .toml settings file.
        denoiser: A spec, as for `load_denoiser`, or any `(x, sigma)` module.
        precision: As for `load_denoiser`. "auto" leaves a module of your own as it is.
        device: As for `load_denoiser`. A module of your own stays where it is unless one is named.
        trust_code: Whether a settings file may name a `package.module:function` to run.
        **settings: Override the method's own, such as `sigma`, `t`, `steps`, `lam` or `noise="mani"`.
            docs/methods.md lists them.
    """
    if method is not None and not callable(method) and is_settings_file(method):
        file = read_settings(method, denoiser_given=denoiser is not None, trust_code=trust_code)
        method, settings = file.method, overridden(file.settings, settings)
        denoiser = file.denoiser if denoiser is None else denoiser
    # Settings first: a mistake in them should not wait for the weights to download.
    recipe, settings = suit(AUTO if method is None else method, settings, denoiser)
    rounds = load_rounds(find_recipe(recipe), settings, precision, device)
    if callable(denoiser):
        return Purifier(placed(denoiser, precision, None if device is None else choose_device(device)), rounds)
    return Purifier(load_denoiser(denoiser, precision=precision, device=device), rounds).eval()
