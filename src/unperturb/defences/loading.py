"""`load_purifier` and `load_defence`."""

from collections.abc import Callable
from typing import Any

import torch

from unperturb.defences.adapter import UsersPreprocessor
from unperturb.defences.base import Defence
from unperturb.defences.building import Builder
from unperturb.defences.defended import as_defence
from unperturb.defences.methods import Method, MethodChoice, parse_method, with_auto_resolved
from unperturb.errors import warn
from unperturb.models.formats.classifiers import load_classifier
from unperturb.models.formats.specs import Spec
from unperturb.purify.preprocessor import Preprocessor
from unperturb.purify.solvers import Denoiser
from unperturb.runtime.modules import ordinary_modes


def load_purifier(
    method: MethodChoice | None = None,
    denoiser: Spec | Denoiser | None = None,
    *,
    precision: str = "auto",
    device: str | torch.device | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Any:
    """Load a module that purifies float NCHW images in [0, 1].

    Args:
        method: "auto" (the default) is whatever suits the denoiser. It may also be a method's name, with any
            settings as in "ddpm,steps=3"; a .toml settings file; or a function of your own that returns rounds,
            given as itself or as `package.module:function`.
        denoiser: A spec, as for `load_denoiser`, or any `(x, sigma)` module. Without one, a method of one step
            takes the bundled "default", and a method of several takes the bundled "diffusion".
        precision: As for `load_denoiser`. "auto" leaves a module of your own as it is.
        device: As for `load_denoiser`. A module of your own stays where it is unless a device is named.
        trust_code: Whether a settings file may name a `package.module:function` to run.
        **settings: They replace the method's own, such as `sigma`, `t`, `steps`, `lam` or `noise="mani"`.

    Returns:
        A `Purifier` for a diffusion method. For "jpeg" and "bit-depth", a module that is called in the same way.
    """
    chosen = parse_method(method, settings, denoiser, trust_code=trust_code)
    return build_preprocessor(chosen, precision, device)


@ordinary_modes()
def build_preprocessor(method: Method, precision: str, device: str | torch.device | None) -> Preprocessor:
    if held := method.purifier:
        warn(f"{method.source} gives a model's answers, not images, so its purifier alone runs, on every image")
    return Builder(precision, device).preprocessor(held or method)


@ordinary_modes()
def load_defence(
    method: MethodChoice | None,
    model: Spec | Callable[..., Any],
    *,
    denoiser: Spec | Denoiser | None = None,
    precision: str = "auto",
    device: str | torch.device | None = None,
    trust_code: bool = False,
    **settings: Any,
) -> Defence:
    """Load a model with a defence around it, as one module from images in [0, 1] to the model's own output.

    Args:
        method: Anything that `load_purifier` takes, "gated", "guarded", "clipure", or "none" for no defence.
        model: A spec, as for `load_classifier`, a module, or a plain function of a batch of images.
        denoiser: As for `load_purifier`.
        precision: The denoiser's.
        device: Where the denoiser runs, and the model too if it is a spec.
        trust_code: Whether a settings file or a model file may run code.
        **settings: They replace the method's own.
    """
    chosen = with_auto_resolved(parse_method(method, settings, denoiser, trust_code=trust_code))
    if not callable(model):
        model = load_classifier(model, device=device, trust_code=trust_code)
    return build_defence(chosen, model, precision, device)


@ordinary_modes()
def build_defence(
    method: Method, model: Callable[..., Any], precision: str, device: str | torch.device | None
) -> Defence:
    made = Builder(precision, device).build(with_auto_resolved(method), model)
    if made is not None and not isinstance(made, Preprocessor | Defence):
        made = UsersPreprocessor(made)
    return as_defence(made, model, None)
