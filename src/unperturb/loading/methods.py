"""What a method's name means, which for `auto` depends on the denoiser."""

from collections.abc import Mapping
from typing import Any, TypeVar

from unperturb.errors import UnperturbError
from unperturb.loading.denoisers import suited_settings
from unperturb.loading.settings_files import overridden
from unperturb.loading.specs import Spec, explained, imported, is_function
from unperturb.purification.recipes import RECIPES, Recipe

AUTO = "auto"
Choice = TypeVar("Choice")


def suit(method: Choice, settings: Mapping[str, Any], denoiser: object) -> tuple[Choice | str, dict[str, Any]]:
    """A denoiser trained for one level gives `auto` its settings, and `one-shot` its sigma. `settings` win."""
    name = method.lower() if isinstance(method, str) else None
    if name not in (AUTO, "one-shot"):
        return method, dict(settings)
    suited = suited_settings(denoiser)
    if name == AUTO and not suited:
        return "purify++", dict(settings)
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
    if is_function(method):
        with explained(f"load the recipe {method}"), imported(str(method)) as recipe:
            if not callable(recipe):
                raise UnperturbError("it is not a function")
            return recipe
    raise UnperturbError(
        f"there is no method {method!r}: use {AUTO}, {', '.join(RECIPES)}, package.module:function or a .toml file"
    )
