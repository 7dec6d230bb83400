"""A method and its settings as a TOML file, and as one word such as `ddpm,steps=3`."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from unperturb.errors import UnperturbError, explained
from unperturb.files import atomic_write, expand_home, read_text
from unperturb.loading.specs import beside, is_function

FORMAT_VERSION = 1
_LARGEST_FILE = 50_000_000
_CHOICE = re.compile(r",(?=\s*[\w-]+\s*=)")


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


def names_code(spec: object) -> bool:
    """Read as the loaders read it, which drop spaces and whatever settings follow."""
    return isinstance(spec, str) and (is_function(spec) or is_function(_CHOICE.split(spec)[0].strip()))


def refuse_code(specs: Iterable[object], *, trusted: bool) -> None:
    if not trusted and (code := next(filter(names_code, specs), None)):
        raise UnperturbError(f"it names code to run, {code}; allow that with --trust-code or trust_code=True")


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


def parse_choice(text: str) -> tuple[str, dict[str, Any]]:
    name, *assignments = _CHOICE.split(text)
    return name.strip(), parse_assignments(assignments)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    settings = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        name = name.replace("-", "_")
        if not (name and equals):
            raise UnperturbError(f"a setting is written NAME=VALUE, not {assignment!r}")
        if name in settings:
            raise UnperturbError(f"{name} is given twice")
        settings[name] = parse_value(text)
    return settings


def parse_value(text: str) -> Any:
    if fraction := re.fullmatch(r"(\d+\.?\d*)/([1-9]\d*)", text):
        return float(fraction[1]) / float(fraction[2])
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
