"""From a `Method` to the purifier or the defence that runs it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from unperturb._util.choices import imported
from unperturb.data.classes import prompt_names
from unperturb.defences.adapter import UsersPreprocessor, as_module
from unperturb.defences.base import Defence, Defended
from unperturb.defences.methods import Method, MethodChoice, parse_method, with_auto_resolved
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError, explained, warn
from unperturb.models.architectures.int8 import in_int8
from unperturb.models.classifier import class_names
from unperturb.models.loading import load_classifier, load_denoiser, placed, suited_settings
from unperturb.models.specs import Spec, needs_classes
from unperturb.purify.denoisers import Denoiser
from unperturb.purify.preprocessor import Preprocessor
from unperturb.purify.purifier import Purifier
from unperturb.purify.rounds import Round
from unperturb.purify.settings import call_with_settings
from unperturb.purify.solvers import AdaptiveAscent
from unperturb.runtime.devices import choose_device
from unperturb.runtime.modules import ordinary_modes
from unperturb.runtime.precision import float_twin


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
        **settings: They replace the method's own. For "guarded", `max_loss=0.03, clean=images` sets the bonus.
    """
    chosen = parse_method(method, settings, denoiser, trust_code=trust_code)
    if not callable(model):
        model = load_classifier(model, device=device, trust_code=trust_code)
    return build_defence(chosen, model, precision, device)


@ordinary_modes()
def build_defence(
    method: Method, model: Callable[..., Any], precision: str, device: str | torch.device | None
) -> Defence:
    if (made := Builder(precision, device).build(method, model)) is None:
        return Defence(model)
    return made if isinstance(made, Defence) else Defended(_in_front(made), model)


@dataclass
class Builder:
    """Builds methods in one precision on one device. Those with the same denoiser share it."""

    precision: str = "auto"
    device: str | torch.device | None = None
    _denoisers: dict[str, nn.Module] = field(default_factory=dict)

    def build(self, method: Method, model: Callable[..., Any] | None = None) -> nn.Module | None:
        """A purifier, another module from images to images, or a defence around `model`. None for no defence."""
        method = with_auto_resolved(method)
        if method.source == BARE:
            return None
        device = None if self.device is None else choose_device(self.device)
        if callable(method.source) and _takes_images(method.source, method.settings):
            module = as_module(method.source)
            return module if device is None else module.to(device)
        # Settings first: a mistake in them should not wait for the weights to download.
        made = self.parts(method, model)
        if isinstance(made, list):
            return self._purifier(method, made, device)
        if method.screened and isinstance(made, Defence) and made.preprocessor is not None:
            method.screened.check_purifier(made.preprocessor.describe().get("precision"))
            method.screened.check_model(made)
        return made

    def parts(self, method: Method, model: Callable[..., Any] | None = None) -> list[Round] | nn.Module:
        """What the method's function makes of its settings. No denoiser is loaded, but that of a held purifier."""
        if callable(method.source):
            return call_with_settings(method.source, method.settings)
        if (entry := method.entry) is None:
            with explained(f"build {method.source}"), imported(method.source) as function:
                made = call_with_settings(function, method.settings)
            if isinstance(made, list):
                return made
            return placed(made.eval().requires_grad_(False), self.precision, choose_device(self.device))
        if entry.wraps_model and model is None:
            raise UnperturbError(
                f"{method.source} gives labels, not images: it is a method of evaluate, attack and load_defence"
            )
        given: list[Any] = [model] if entry.wraps_model else []
        if entry.purifier:
            with explained(
                f"build the purifier of {method.source} (whose own settings are {', '.join(entry.own)})"
            ):
                given.append(method.purifier and self.preprocessor(method.purifier))
        models = {
            name: self._classifier(method.settings.get(name) or usual, method, model if entry.wraps_model else None)
            for name, usual in entry.models.items()
        }
        return call_with_settings(
            entry.load(), (method.kept_settings if entry.purifier else {}) | method.own_settings | models, *given
        )

    def preprocessor(self, method: Method) -> Preprocessor:
        made = self.build(method)
        if made is None or isinstance(made, Defence):
            raise UnperturbError(f"{method.source} does not turn images into images, so it is no purifier")
        return _in_front(made)

    def _purifier(self, method: Method, rounds: list[Round], device: torch.device | None) -> Purifier:
        spec = method.denoiser_for(rounds)
        if not callable(spec) and spec not in self._denoisers:
            self._denoisers[spec] = load_denoiser(spec, precision=self.precision, device=device)
        denoiser = placed(spec, self.precision, device) if callable(spec) else self._denoisers[spec]
        # ADP's finite difference is smaller than the rounding of int8.
        needs_floats = any(isinstance(each.solver, AdaptiveAscent) for each in rounds)
        if method.defaults.narrow_int8 and not callable(spec):
            denoiser = _with_narrow_int8(denoiser, self.precision)
        elif needs_floats and self.precision == "auto" and isinstance(denoiser, nn.Module):
            denoiser = float_twin(denoiser)
        purifier = Purifier(denoiser, rounds)
        return purifier if callable(spec) else purifier.eval()  # the user's module keeps its mode

    def _classifier(self, spec: Any, method: Method, model: Callable[..., Any] | None) -> Any:
        """One that a setting names. A CLIP takes the classes of the `model` that it stands beside."""
        if spec is None or callable(spec):
            return spec
        prompts = {name: method.settings.get(name) for name in ("classes", "templates")}
        if model is not None and prompts["classes"] is None and needs_classes(spec, method.trust_code):
            prompts["classes"] = prompt_names(class_names(as_module(model)))
        # A guide takes its second derivatives, which are too fine for half precision.
        exact = "float64" if self.precision == "float64" else "float32"
        return load_classifier(spec, precision=exact, device=self.device, trust_code=method.trust_code, **prompts)


def _in_front(made: nn.Module) -> Preprocessor:
    """`as_preprocessor` would look through the wrapper that gives a user's purifier its precision."""
    return made if isinstance(made, Preprocessor) else UsersPreprocessor(made)


def _with_narrow_int8(denoiser: nn.Module, precision: str) -> nn.Module:
    """One of several steps then ran in int8 only if it was ours and was asked to, on ranges around sigma 0.25."""
    if suited_settings(denoiser):
        return denoiser
    floats, is_ours = float_twin(denoiser), hasattr(denoiser, "suited_settings")
    return in_int8(floats, sigma=0.25) if precision == "int8" and is_ours else floats


def _takes_images(function: Callable[..., Any], settings: Mapping[str, Any]) -> bool:
    """A recipe's first parameter is a setting, so it is optional or among the `settings`. Torch's own show none."""
    if isinstance(function, nn.Module):
        return True
    try:
        first = next(iter(inspect.signature(function).parameters.values()), None)
    except ValueError:
        return True
    is_required = first and first.default is first.empty and first.kind <= first.POSITIONAL_OR_KEYWORD
    return bool(first and is_required and first.name not in settings)
