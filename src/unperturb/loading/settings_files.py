"""A method and its settings as a TOML file, and as one word such as `ddpm,steps=3`."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from unperturb.errors import UnperturbError, explained
from unperturb.files import atomic_write, expand_home, read_text
from unperturb.loading.specs import beside
from unperturb.user_code import refuse_code

FORMAT_VERSION = 1
_LARGEST_FILE = 50_000_000


class SettingsFile(NamedTuple):
    """`tuned_on` has the fingerprints of the images that chose these settings."""

    method: str
    denoiser: str | None
    settings: dict[str, Any]
    tuned_on: frozenset[str] = frozenset()


def is_settings_file(method: object) -> bool:
    return isinstance(method, os.PathLike) or (isinstance(method, str) and method.lower().endswith(".toml"))


def read_table(path: Path, version: int) -> dict[str, Any]:
    """A TOML file of ours, less its `format_version`."""
    if path.stat().st_size > _LARGEST_FILE or not path.is_file():
        raise UnperturbError(f"it is not a text file of under {_LARGEST_FILE // 10**6} MB")
    table = {name.replace("-", "_"): value for name, value in tomllib.loads(read_text(path)).items()}
    if (found := table.pop("format_version", version)) != version:
        raise UnperturbError(f"its format_version is {found!r}, and this unperturb reads the number {version}")
    return table


def read_settings(path: str | os.PathLike[str], *, denoiser_given: bool, trust_code: bool) -> SettingsFile:
    path = expand_home(path)
    with explained(f"read the settings file {path}"):
        settings = read_table(path, FORMAT_VERSION)
        method, denoiser = settings.pop("method", None), settings.pop("denoiser", None)
        if not isinstance(method, str) or not isinstance(denoiser, str | None):
            raise UnperturbError('it needs a line such as method = "purify++", and any denoiser in quotes too')
        denoiser = None if denoiser_given else denoiser
        refuse_code([method, denoiser, *settings.values()], trusted=trust_code)
        denoiser = denoiser and beside(path, denoiser)
        if isinstance(settings.get("features"), str):
            settings["features"] = beside(path, settings["features"])
        tuning = settings.pop("tuning", {})
        if stray := sorted(tuning.keys() - {"images"}):
            raise UnperturbError(f"{stray[0]} stands under [tuning]; move it above that line")
        return SettingsFile(method, denoiser, settings, frozenset(tuning.get("images", ())))


def write_settings(path: Path, file: SettingsFile) -> None:
    table = {"format_version": FORMAT_VERSION, "method": file.method}
    table |= {"denoiser": file.denoiser} if file.denoiser else {}
    with atomic_write(path) as output:
        tomli_w.dump(table | file.settings | {"tuning": {"images": sorted(file.tuned_on)}}, output)


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A noise level in one unit replaces one in another."""
    levels = {"sigma", "t", "total_steps"}
    replaced = levels if levels & overrides.keys() else set()
    return {name: value for name, value in settings.items() if name not in replaced} | dict(overrides)
