"""What a method's name means, which for `auto` depends on the denoiser."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from unperturb.errors import UnperturbError, explained
from unperturb.loading.classifiers import load_classifier
from unperturb.loading.denoisers import suited_settings
from unperturb.loading.settings_files import overridden
from unperturb.loading.specs import Spec
from unperturb.loading.user_modules import from_factory
from unperturb.notices import warn
from unperturb.purification.clipure import CosineCLIPure, PriorCLIPure
from unperturb.purification.purifier import Round
from unperturb.purification.recipes import RECIPES, Recipe, cgdm
from unperturb.purification.settings import build_rounds
from unperturb.user_code import imported, is_function

AUTO, CLIPURE = "auto", "clipure"
_FEATURES = "cifar10-wrn"
Choice = TypeVar("Choice")


def suit(method: Choice, settings: Mapping[str, Any], denoiser: object) -> tuple[Choice | str, dict[str, Any]]:
    """A denoiser trained for one level gives `auto` its settings, and `one-shot` its sigma. `settings` win."""
    name = method.lower() if isinstance(method, str) else None
    if name not in (AUTO, "one-shot"):
        return method, dict(settings)
    suited = suited_settings(denoiser)
    if name == AUTO and not suited:
        return "ddpm", dict(settings)
    if name == AUTO and (stepped := sorted(settings.keys() & {"steps", "total_steps", "lam", "solver"})):
        raise UnperturbError(
            f"{stepped[0]} is for a method of several steps, and this denoiser's own takes one: "
            "name a method too, such as purify++"
        )
    usual = {setting: value for setting, value in suited.items() if name == AUTO or setting == "sigma"}
    return "one-shot", overridden(usual, settings)


def find_recipe(method: Spec | Recipe) -> Recipe:
    if callable(method):
        return method
    if isinstance(method, str) and method.lower() in RECIPES:
        return RECIPES[method.lower()]
    if isinstance(method, str) and method.lower() == CLIPURE:
        raise UnperturbError(
            "clipure gives labels, not images: it is a method of evaluate and attack, "
            "and in Python it is unperturb.parts.CosineCLIPure(classifier)"
        )
    if is_function(method):
        with explained(f"load the recipe {method}"), imported(str(method)) as recipe:
            if not callable(recipe):
                raise UnperturbError("it is not a function")
            return recipe
    raise UnperturbError(
        f"there is no method {method!r}: use {AUTO}, {', '.join(RECIPES)}, package.module:function or a .toml file"
    )


def load_rounds(
    recipe: Recipe, settings: Mapping[str, Any], precision: str = "auto", device: str | torch.device | None = None
) -> list[Round]:
    """Also loads the classifier that `cgdm` names. Its second derivatives are too fine for half precision."""
    if recipe is cgdm and not callable(features := settings.get("features") or _FEATURES):
        exact = "float64" if precision == "float64" else "float32"
        settings = {**settings, "features": load_classifier(features, precision=exact, device=device)}
    return build_rounds(recipe, settings)


def load_clipure(classifier: nn.Module, settings: Mapping[str, Any], device: torch.device) -> nn.Module:
    own = dict(settings)
    prior = own.pop("prior", None)
    if unknown := sorted(own.keys() - {"steps", "step_size"}):
        raise UnperturbError(f"clipure has no setting {unknown[0]!r}; it has prior, step_size, steps")
    if prior is None:
        made = CosineCLIPure(classifier, **own)
        if not own:
            warn("clipure's published steps undo each other, so it is the bare classifier: tune its step_size")
        return made
    with explained(f"load the prior {prior}"):
        if not is_function(prior):
            raise UnperturbError("name a factory, as package.module:function")
        prior = from_factory(prior, "auto", device)
    return PriorCLIPure(classifier, prior, **own)
