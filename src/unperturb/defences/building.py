"""From a method to a module."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from unperturb._util.checked import call_checked
from unperturb._util.choices import imported
from unperturb.defences.adapter import UsersPreprocessor, as_module
from unperturb.defences.base import Defence, as_defence
from unperturb.defences.methods import Method, MethodChoice, parse_method, with_auto_resolved
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError, explained, warn
from unperturb.models.architectures.int8 import in_int8
from unperturb.models.loading import load_classifier, load_denoiser, placed, suited_settings
from unperturb.models.specs import Spec
from unperturb.purify.denoisers import Denoiser
from unperturb.purify.preprocessor import Preprocessor
from unperturb.purify.purifier import Purifier
from unperturb.purify.rounds import Round
from unperturb.purify.settings import with_settings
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


@dataclass
class Builder:
    """Builds methods in one precision on one device. Those with the same denoiser share it."""

    precision: str = "auto"
    device: str | torch.device | None = None
    _denoisers: dict[str, nn.Module] = field(default_factory=dict)

    def build(self, method: Method, model: Callable[..., Any] | None = None) -> nn.Module | None:
        """A purifier, another module from images to images, or a defence around `model`. None for no defence."""
        if callable(method.source) and _takes_images(method.source, method.settings):
            method = replace(method, source=as_module(method.source))
        if isinstance(method.source, nn.Module):
            return method.source if self.device is None else method.source.to(choose_device(self.device))
        # Settings first: a mistake in them should not wait for the weights to download.
        made = None if method.source == BARE else self.parts(method, model)
        if method.screened and isinstance(made, Defence) and made.preprocessor is not None:
            method.screened.check_purifier(made.preprocessor.describe().get("precision"))
        if not isinstance(made, list):
            return made
        denoiser = method.denoiser_for(made)
        if callable(denoiser):
            device = None if self.device is None else choose_device(self.device)
            return Purifier(self._fit_for(made, placed(denoiser, self.precision, device)), made)
        if denoiser not in self._denoisers:
            self._denoisers[denoiser] = load_denoiser(denoiser, precision=self.precision, device=self.device)
        loaded = self._denoisers[denoiser]
        loaded = (
            _with_narrow_int8(loaded, self.precision)
            if method.defaults.narrow_int8
            else self._fit_for(made, loaded)
        )
        return Purifier(loaded, made).eval()

    def _fit_for(self, rounds: list[Round], denoiser: Any) -> Any:
        """ADP's finite difference is smaller than the rounding of int8."""
        is_fine = any(isinstance(each.solver, AdaptiveAscent) for each in rounds)
        return (
            float_twin(denoiser)
            if is_fine and self.precision == "auto" and isinstance(denoiser, nn.Module)
            else denoiser
        )

    def parts(self, method: Method, model: Callable[..., Any] | None = None) -> list[Round] | nn.Module:
        """What the method's function makes of its settings. No denoiser is loaded, but that of a held purifier."""
        if callable(method.source):
            return _made(method.source, method.settings)
        if (entry := method.entry) is None:
            with explained(f"build {method.source}"), imported(method.source) as function:
                made = _made(function, method.settings)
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
        helpers = {
            name: self._helper(method.settings.get(name) or usual, method.trust_code)
            for name, usual in entry.models.items()
        }
        own = method.own_settings if entry.purifier else method.settings_today
        return _made(entry.load(), {**own, **helpers}, *given)

    def preprocessor(self, method: Method) -> Preprocessor:
        made = self.build(with_auto_resolved(method))
        if made is None or isinstance(made, Defence):
            raise UnperturbError(f"{method.source} does not turn images into images, so it is no purifier")
        return made if isinstance(made, Preprocessor) else UsersPreprocessor(made)

    def _helper(self, spec: Any, trust_code: bool) -> Any:
        """A guide takes second derivatives of its classifier, which are too fine for half precision."""
        exact = "float64" if self.precision == "float64" else "float32"
        if spec is None or callable(spec):
            return spec
        return load_classifier(spec, precision=exact, device=self.device, trust_code=trust_code)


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


def _made(function: Callable[..., Any], settings: Mapping[str, Any], *given: Any) -> list[Round] | nn.Module:
    """The function takes the settings that it names. The others go to the parts of its rounds."""
    parameters = list(inspect.signature(function).parameters.values())[len(given) :]
    named = {parameter.name for parameter in parameters}
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    own = {name: value for name, value in settings.items() if takes_all or name in named}
    rest = {name: value for name, value in settings.items() if name not in named and value is not None}
    made = call_checked(function, *given, **own)
    if not isinstance(made, nn.Module):
        return with_settings(made, rest, known=named | own.keys())
    if unknown := sorted(rest.keys() - own.keys()):
        has = f"; it has {', '.join(sorted(named))}" if named else ""
        raise UnperturbError(f"this method has no setting {unknown[0]!r}{has}")
    return made
