"""A search over a method's settings, as one evaluation with a candidate in each row."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from unperturb.choices import parse_value
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.plan import BARE, CLEAN
from unperturb.evaluation.summary import WORST
from unperturb.jobs.evaluate import Evaluation
from unperturb.jobs.lineup import Method
from unperturb.jobs.presets import Preset
from unperturb.loading.methods import CLIPURE, find_recipe, load_rounds
from unperturb.loading.settings_files import SettingsFile, overridden, write_settings
from unperturb.loading.specs import BUNDLED
from unperturb.reports.figures import save_figure, tradeoff_figure

SETTINGS_NAME, FIGURE_NAME = OUTPUTS = ("settings.toml", "tradeoff.png")
_USUAL_GRID: dict[str, list[Any]] = {"sigma": [0.15, 0.25, 0.35, 0.5], "steps": [2, 5], "lam": [0, 0.75]}
_CLIPURE_GRID: dict[str, list[Any]] = {"step_size": [0.01, 0.03, 0.1]}
_MOST_CANDIDATES = 500
SUITE = Preset(count=64, draws=4, attacks={"pgd-transfer": {}, "pgd-eot": {"steps": 20, "eot": 1}})


class Candidate(NamedTuple):
    name: str
    clean: dict[str, Any]
    robust: dict[str, Any]


def make_candidates(method: Method, tries: Sequence[str], fixed: Mapping[str, Any]) -> dict[str, Method]:
    """One for each combination of `tries`, such as "sigma=0.1,0.2". By default, of all that is not `fixed`."""
    if not isinstance(method.source, str) or method.source == BARE:
        raise UnperturbError("tune needs a method with settings")
    grid = _parse_grid(tries)
    first = overridden(method.settings, {name: values[0] for name, values in grid.items()})
    usual = _CLIPURE_GRID if method.source.lower() == CLIPURE else _usual_grid(method.source, first)
    settled = {*fixed, "sigma"} if fixed.keys() & {"t", "total_steps"} else fixed
    grid = grid or {name: values for name, values in usual.items() if name not in settled}
    if not 2 <= (count := math.prod(map(len, grid.values()))) <= _MOST_CANDIDATES:
        raise UnperturbError(f"--try must give from 2 to {_MOST_CANDIDATES} combinations, not {count}")
    candidates = {}
    for values in itertools.product(*grid.values()):
        own = dict(zip(grid, values, strict=True))
        name = " ".join(f"{setting}={value}" for setting, value in own.items())
        candidates[name] = replace(method, settings=overridden(method.settings, own))
    return candidates


def _usual_grid(method: str, settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    recipe = find_recipe(method)
    with explained(f"tune {method}"):
        rounds = load_rounds(recipe, settings, device="cpu")
    if all(len(round_.sigmas) == 2 for round_ in rounds):
        return {"sigma": _USUAL_GRID["sigma"]}  # one step has no solver
    has_lam = any(hasattr(round_.solver, "lam") for round_ in rounds)
    return {name: values for name, values in _USUAL_GRID.items() if name != "lam" or has_lam}


def _parse_grid(tries: Sequence[str]) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for text in tries:
        name, equals, values = text.partition("=")
        if not (name.strip() and equals and values.strip(", ")):
            raise UnperturbError(f"--try takes NAME=VALUE,VALUE,..., such as sigma=0.2,0.3, not {text!r}")
        listed = grid.setdefault(name.strip().replace("-", "_"), [])
        listed += [parse_value(value.strip()) for value in values.split(",") if value.strip()]
    return grid


def choose(report: Mapping[str, Any], max_drop: float) -> tuple[Candidate, bool]:
    """The most robust of those that lose at most `max_drop` of clean accuracy, and whether there was any."""
    bare = next(row for row in report["results"] if (row["method"], row["attack"]) == (BARE, CLEAN))
    everyone = _candidates(report)
    allowed = [
        candidate for candidate in everyone if candidate.clean["accuracy"] >= bare["accuracy"] - max_drop - 1e-9
    ]

    def merit(candidate: Candidate) -> tuple[float, ...]:
        accuracies = (candidate.robust["accuracy"], candidate.clean["accuracy"])
        return (*(accuracies if allowed else accuracies[::-1]), -report["methods"][candidate.name].get("calls", 0))

    return max(allowed or everyone, key=merit), bool(allowed)


def write_choice(evaluation: Evaluation, max_drop: float, report: Mapping[str, Any]) -> None:
    best, _ = choose(report, max_drop)
    method, out = evaluation.study.lineup.methods[best.name], evaluation.folder.path
    denoiser = method.denoiser and _from_anywhere(method.denoiser)
    tuned_on = method.tuned_on.union(evaluation.sample.fingerprints)
    settings = {name: value for name, value in method.settings.items() if value is not None}
    if isinstance(settings.get("features"), str):
        settings["features"] = _from_anywhere(settings["features"])
    write_settings(out / SETTINGS_NAME, SettingsFile(str(method.source), denoiser, settings, tuned_on))
    save_figure(tradeoff_figure(report, _candidates(report), best.name), out / FIGURE_NAME)


def _from_anywhere(spec: str) -> str:
    path = os.path.expanduser(spec)
    return os.path.abspath(path) if spec not in BUNDLED and os.path.exists(path) else spec


def _candidates(report: Mapping[str, Any]) -> list[Candidate]:
    rows = {(row["method"], row["attack"]): row for row in report["results"]}
    return [Candidate(name, rows[name, CLEAN], rows[name, WORST]) for name in report["methods"] if name != BARE]
