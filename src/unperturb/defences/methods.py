"""From a word such as "ddpm,steps=3", a TOML file or keywords to a `Method`, which holds the merged settings.

It loads no torch, so the settings are checked later, in `purify/settings.py`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from unperturb._util.choices import is_function, names_code, parse_choice
from unperturb.defences.registry import AUTO, BARE, METHODS, MethodEntry
from unperturb.defences.settings_files import Screened, is_settings_file, overridden, read_settings
from unperturb.errors import UnperturbError, explained
from unperturb.migrate import TODAY, Defaults
from unperturb.models.specs import LATEST, ONE_STEP, SEVERAL_STEPS, pinned

MethodChoice = str | os.PathLike[str] | Callable[..., Any]
_LEVEL = ("sigma", "photo_factor")


@dataclass(frozen=True)
class Method:
    """A method as the user chose it, before anything is loaded.

    Attributes:
        source: A name in the registry, "none", a `package.module:function`, a function of settings, or a module.
        settings: The method's own.
        denoiser: A spec or a module. Without one, a bundled denoiser is taken.
        tuned_on: The fingerprints of the images that chose the settings.
        defaults: Those of the stored file or run that it comes from.
        screened: For a gate from a file that `screen` wrote.
        trust_code: Whether the file of a model among its settings may run code.
    """

    source: str | Callable[..., Any]
    settings: Mapping[str, Any] = field(default_factory=dict)
    denoiser: Any = None
    tuned_on: frozenset[str] = frozenset()
    defaults: Defaults = TODAY
    screened: Screened | None = None
    trust_code: bool = False

    @property
    def entry(self) -> MethodEntry | None:
        return METHODS.get(self.source.lower()) if isinstance(self.source, str) else None

    @property
    def wraps_model(self) -> bool:
        """Whether it needs the model, and gives the model's outputs instead of images."""
        return bool(self.entry and self.entry.wraps_model)

    @property
    def own_settings(self) -> dict[str, Any]:
        """Those for its own function, which gets none that belong to a purifier which it holds."""
        if (entry := self.entry) and entry.purifier:
            return {name: value for name, value in self.settings.items() if name in entry.own}
        return self.settings_today

    @property
    def purifier(self) -> "Method | None":
        """The method that it holds, as gated does."""
        if self.entry is None or self.entry.purifier is None:
            return None
        rest = {name: value for name, value in self.settings.items() if name not in self.entry.own}
        source = rest.pop("purifier", None) or self.entry.purifier
        if not callable(source) and not is_function(source):
            names = [AUTO, BARE, *(name for name, entry in METHODS.items() if not entry.wraps_model)]
            if (source := str(source).lower()) not in names:
                raise UnperturbError(f"setting purifier = {source!r}: use {', '.join(names)}")
        if source == BARE and (unknown := sorted(name for name, value in rest.items() if value is not None)):
            has = ", ".join([*self.entry.own, "purifier"])
            raise UnperturbError(f"{self.source} has no setting {unknown[0]!r} without a purifier; it has {has}")
        return None if source == BARE else replace(self, source=source, settings=rest, screened=None)

    @property
    def is_users_code(self) -> bool:
        parts = (self.source, self.denoiser, *self.settings.values())
        return any(callable(part) or names_code(part) for part in parts)

    def denoiser_for(self, rounds: Sequence[Any] = ()) -> Any:
        """Its denoiser. Without one of its own, that depends on whether the rounds take one step or several."""
        several = sum(len(round_.sigmas) - 1 for round_ in rounds) > 1
        name = SEVERAL_STEPS if several else ONE_STEP
        return self.defaults.bundled.get(name, LATEST[name]) if self.denoiser is None else self.denoiser

    @property
    def kept_settings(self) -> dict[str, Any]:
        """Its own function's defaults when it was stored, where those are no longer today's."""
        return dict(self.defaults.settings.get(self.source.lower(), {})) if isinstance(self.source, str) else {}

    @property
    def settings_today(self) -> dict[str, Any]:
        """Its settings, with those of its defaults, and of its purifier's, that are no longer today's."""
        kept = self.kept_settings | (self.purifier or self).kept_settings
        return overridden(
            kept, {name: value for name, value in self.settings.items() if value is not None or not kept}
        )

    def changes_to_purifier(self, settings: Mapping[str, Any]) -> tuple[str, ...]:
        """Those of the `settings` that would change the purifier which it holds."""
        own = self.entry.own if self.entry else ()
        return tuple(n for n, value in settings.items() if n not in own and value != self.settings.get(n))

    def with_settings(self, settings: Mapping[str, Any]) -> "Method":
        screened = self.screened and self.screened.after(*self.changes_to_purifier(settings))
        return replace(self, settings=overridden(self.settings, settings), screened=screened)


def parse_method(
    choice: MethodChoice | None,
    shared: Mapping[str, Any] = {},
    denoiser: Any = None,
    *,
    trust_code: bool = False,
    defaults: Defaults = TODAY,
) -> Method:
    """A settings file's values give way to the `shared` ones, and those to any in `choice` itself."""
    shared = dict(shared)
    with explained("read the setting screened", TypeError):  # `screen` puts it among the settings that it returns
        screened = Screened(**shared.pop("screened")) if "screened" in shared else None
    denoiser = pinned(os.fspath(denoiser) if isinstance(denoiser, os.PathLike) else denoiser, defaults.bundled)
    if callable(choice):
        return Method(choice, shared, denoiser, defaults=defaults)
    if not isinstance(choice, str | os.PathLike | None):
        raise UnperturbError(f"there is no method {choice!r}: use {METHODS.names()}")
    name, own = parse_choice(choice) if isinstance(choice, str) else (choice or AUTO, {})
    if str(name).lower() == BARE and not own:
        return Method(BARE)
    if is_settings_file(name):
        file = read_settings(name, denoiser, trust_code=trust_code)
        method = Method(
            file.method, file.settings, file.denoiser, file.tuned_on, file.defaults, file.screened, trust_code
        )
    else:
        method = Method(str(name), {}, denoiser, defaults=defaults, trust_code=trust_code)
    if not is_function(method.source) and str(method.source).lower() not in (AUTO, BARE):
        METHODS.find(str(method.source))
    method = method.with_settings(overridden(shared, own))
    method = replace(method, screened=screened or method.screened)
    # An older file's defaults are spelled out, so that a run's record tells it from a newer file.
    is_older = method.defaults.settings != defaults.settings
    return replace(method, settings=method.settings_today) if is_older else method


def with_auto_resolved(method: Method) -> Method:
    """A denoiser trained for one level gives `auto` its settings, and `one-shot` its sigma."""
    from unperturb.models.loading import suited_settings

    if held := method.purifier:
        held = with_auto_resolved(held)
        return replace(method, settings={**method.own_settings, "purifier": held.source, **held.settings})
    name = method.source.lower() if isinstance(method.source, str) else None
    if name not in (AUTO, "one-shot"):
        return method
    trained_for = suited_settings(method.denoiser_for())
    if name == AUTO and not trained_for:
        return replace(method, source="ddpm")
    if name == AUTO and (stepped := sorted(method.settings.keys() & {"steps", "total_steps", "lam", "solver"})):
        raise UnperturbError(
            f"{stepped[0]} is for a method of several steps, and this denoiser's own takes one: "
            "name a method too, such as purify++"
        )
    usual = {setting: value for setting, value in trained_for.items() if name == AUTO or setting in _LEVEL}
    return replace(method, source="one-shot", settings=overridden(usual, method.settings))
