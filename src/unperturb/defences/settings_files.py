"""A method and its settings as a TOML file.

It has a `format_version`, the `method`, any `denoiser`, and one setting on each further line. A relative path
starts from the file, and flags replace its values. A file that names a `package.module:function` needs
`--trust-code`.

`tune` and `screen` add a table `[tuning]`, with a fingerprint of each image that chose the settings. `evaluate`,
`attack` and `certify` leave those images out. `screen` also notes there the model, the size and the precision for
which its thresholds hold.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import tomli_w
from pydantic import Field

from unperturb._util.checked import checked
from unperturb._util.choices import refuse_code
from unperturb._util.files import atomic_write, expand_home, read_table
from unperturb.defences.registry import METHODS
from unperturb.errors import UnperturbError, explained, warn
from unperturb.migrate import FORMAT_VERSION, TODAY, Defaults, defaults_of
from unperturb.models.specs import beside, from_anywhere, pinned

LARGEST_SKETCHED = 1024
_Side = Annotated[int, Field(ge=1, le=LARGEST_SKETCHED)]
_SAME_MODEL = 0.1  # of a sketch's length. Half precision moves it far less, and another normalisation far more


@checked
class Screened:
    """The conditions under which `screen` set a gate's thresholds. Under any others, its false-alarm rate is void.

    Attributes:
        size: `screen`'s `--size`.
        colour: Whether grey images were given three channels.
        precision: The denoiser's, if there is one.
        changed: The purifier's settings that have been replaced since.
        model: The gate's `sketch` of the model. Files of earlier releases have none.
        model_shape: That of the images from which it was made.
    """

    size: Annotated[str, Field(pattern=r"^(auto|native|0*[1-9]\d{0,3})$", coerce_numbers_to_str=True)]
    colour: bool = False
    precision: str | None = None
    changed: tuple[str, ...] = ()
    model: tuple[Annotated[float, Field(allow_inf_nan=False)], ...] = ()
    model_shape: tuple[Annotated[int, Field(ge=1, le=3)], _Side, _Side] | None = None

    def after(self, *changed: str) -> "Screened":
        return replace(self, changed=(*self.changed, *changed))

    def check_purifier(self, precision: str | None) -> None:
        if self.changed:
            _warn(f"with another {self.changed[0]}")
        elif self.precision and precision and precision != self.precision:
            _warn(f"at --precision {self.precision}, and this run has {precision}")

    def check_model(self, gate: Any) -> None:
        if self.model_shape is None or not hasattr(gate, "sketch"):
            return
        with explained("run the model as the one for which the gate's thresholds were set"):
            found = gate.sketch(self.model_shape)
        if len(found) != len(self.model) or math.dist(found, self.model) > _SAME_MODEL * math.hypot(*self.model):
            raise UnperturbError(
                "the gate's thresholds were set for another model, or for this one with another preprocessing, "
                "so its false-alarm rate does not hold: screen again with --clean and this --classifier"
            )

    def check_size(self, size: str) -> None:
        if size != self.size:
            _warn(f"at --size {self.size}, and this run has {size}")


def _warn(how: str) -> None:
    warn(
        f"the gate's thresholds were set {how}, so its false-alarm rate no longer holds: screen again with --clean"
    )


_MODEL_SETTINGS = {name for entry in METHODS.values() for name in entry.models}
_SCREENED = {field.name for field in fields(Screened)}


class SettingsFile(NamedTuple):
    """`tuned_on` has the fingerprints of the images that chose these settings."""

    method: str
    denoiser: str | None
    settings: dict[str, Any]
    tuned_on: frozenset[str] = frozenset()
    defaults: Defaults = TODAY
    screened: Screened | None = None


def is_settings_file(method: object) -> bool:
    return isinstance(method, os.PathLike) or (isinstance(method, str) and method.lower().endswith(".toml"))


def read_settings(path: str | os.PathLike[str], other_denoiser: Any, *, trust_code: bool) -> SettingsFile:
    """Any `other_denoiser` replaces the file's own, which may then name code, since it is never loaded."""
    path = expand_home(path)
    with explained(f"read the settings file {path}"):
        settings, version = read_table(path, FORMAT_VERSION)
        method, denoiser = settings.pop("method", None), settings.pop("denoiser", None)
        if not isinstance(method, str) or not isinstance(denoiser, str | None):
            raise UnperturbError('it needs a line such as method = "purify++", and any denoiser in quotes too')
        refuse_code([method, denoiser if other_denoiser is None else None, *settings.values()], trusted=trust_code)
        for name in settings.keys() & _MODEL_SETTINGS:
            settings[name] = beside(path, settings[name]) if isinstance(settings[name], str) else settings[name]
        defaults = defaults_of(version)
        denoiser = denoiser and pinned(beside(path, denoiser), defaults.bundled)
        tuned_on, screened = _tuning(settings.pop("tuning", {}))
    if other_denoiser is not None and from_anywhere(other_denoiser) != from_anywhere(denoiser):
        screened = screened and screened.after("denoiser")
    denoiser = denoiser if other_denoiser is None else other_denoiser
    return SettingsFile(method, denoiser, settings, tuned_on, defaults, screened)


def _tuning(tuning: Any) -> tuple[frozenset[str], Screened | None]:
    if isinstance(tuning, dict) and (stray := sorted(tuning.keys() - {"images", *_SCREENED})):
        raise UnperturbError(f"{stray[0]} stands under [tuning]; move it above that line")
    images = tuning.get("images", []) if isinstance(tuning, dict) else None
    if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
        raise UnperturbError("[tuning] must hold the list of images that tune wrote")
    conditions = {name: tuning[name] for name in tuning.keys() & _SCREENED}
    return frozenset(images), Screened(**conditions) if conditions else None


def write_settings(path: Path, file: SettingsFile) -> None:
    """Models are named so that the file works from any folder, and in any later release."""
    table = {
        "format_version": file.defaults.settings_format,
        "method": file.method,
        "denoiser": file.denoiser,
    } | file.settings
    for name in table.keys() & {"denoiser", *_MODEL_SETTINGS}:
        table[name] = from_anywhere(table[name])
    given = {name: value for name, value in table.items() if value is not None}
    conditions = asdict(file.screened) if file.screened else {}
    tuning = {name: value for name, value in conditions.items() if value} | {"images": sorted(file.tuned_on)}
    with atomic_write(path) as output:
        tomli_w.dump(given | {"tuning": tuning}, output)


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with `overrides`. A level in one unit replaces one in another, and new guides the old radii."""
    levels = {"sigma", "t", "total_steps"}
    replaced = {*levels, "photo_factor"} if levels & overrides.keys() else set()
    replaced |= {"bonus"} if "max_loss" in overrides else {"max_loss", "clean"} if "bonus" in overrides else set()
    replaced |= {"amplitude_radius", "phase_radius"} if "guides" in overrides else set()
    return {name: value for name, value in settings.items() if name not in replaced} | dict(overrides)
