"""A search over a method's settings, as one evaluation with a candidate in each row.

- `settings.toml` has the winner, for any `--method`.
- `tradeoff.png` plots each candidate's clean accuracy against its attacked one.
- `chosen` and `settings`, in the report, are the winner's name and settings, or null.

The winner has the highest worst case among the candidates within `--max-drop`. Ties go to the higher clean
accuracy, and then to fewer calls. If the attacks broke them all, the transferred attacks alone rank them, and if
those broke them all too, there is no winner.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from unperturb._util.choices import parse_choice
from unperturb.attacks.registry import CLEAN, WORST, Preset
from unperturb.defences.building import Builder
from unperturb.defences.methods import Method, with_auto_resolved
from unperturb.defences.registry import BARE
from unperturb.defences.settings_files import SettingsFile, write_settings
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.evaluate import Evaluation
from unperturb.evaluation.options import TuneConfig
from unperturb.evaluation.reports.figures import save_figure, tradeoff_figure
from unperturb.evaluation.reports.tables import measure
from unperturb.evaluation.reports.verdict import verdict
from unperturb.evaluation.setup import Sampling
from unperturb.migrate import Defaults

SETTINGS_NAME, FIGURE_NAME = "settings.toml", "tradeoff.png"
_USUAL_GRID: dict[str, list[Any]] = {"sigma": [0.15, 0.25, 0.35, 0.5], "steps": [2, 5], "lam": [0, 0.75]}
_MOST_CANDIDATES = 500
_FLATTERED = "The figures here chose it, and so flatter it: evaluate it on other images before quoting any."
_LUCK = 0.05  # a gain in accuracy up to this may come from the draws alone
_BROKEN = 0.25  # of the clean accuracy: a model that keeps less under attack is broken


class Candidate(NamedTuple):
    """Its clean row and its worst-case row, and its lowest accuracy under the attacks made on the bare model."""

    name: str
    clean: dict[str, Any]
    robust: dict[str, Any]
    transferred: float


class Choice(NamedTuple):
    """`name` is None if no candidate is worth having. `remarks` say what it was chosen by."""

    name: str | None
    remarks: list[str]


class Tuning(Evaluation):
    config: TuneConfig
    outputs = (SETTINGS_NAME, FIGURE_NAME, *Evaluation.outputs)

    def __init__(self, config: TuneConfig, scratch: Path | None = None) -> None:
        entry = config.resolve(config.method).entry
        if entry and entry.tuning_preset and not (config.preset or config.attack):
            config = replace(config, preset=entry.tuning_preset)
        super().__init__(config, scratch)
        if all(attack.own_threat for attack in self.plan.attacks.values()):
            raise UnperturbError("tune chooses by the worst case at --eps, so add an attack that keeps to it")

    def _methods(self, defaults: Defaults) -> Mapping[str, Method]:
        config = self.config
        start = with_auto_resolved(config.resolve(config.method, defaults))
        fixed = config.settings() | parse_choice(str(config.method))[1]
        return {BARE: Method(BARE), **make_candidates(start, config.grid, fixed)}

    def _sampling(self, suite: Preset) -> Sampling:
        return Sampling(suite.count, for_tuning=True)

    def _conclude(self, report: dict[str, Any]) -> list[str]:
        chosen, remarks = choose(report, self.config.max_drop, always=self.setup.defaults.always_chooses)
        report |= {"chosen": chosen, "settings": None}
        if self.config.out is not None:
            save_figure(tradeoff_figure(report, _candidates(report), chosen), self.folder.path / FIGURE_NAME)
        if chosen is None:
            if self.config.out is not None:  # an earlier choice, under another --max-drop
                (self.folder.path / SETTINGS_NAME).unlink(missing_ok=True)
            return [" ".join(remarks), *verdict(report, [])]
        method = self.setup.specs.methods[chosen]
        settings = {name: value for name, value in method.settings_today.items() if value is not None}
        purifier = self.setup.models.defences[chosen].preprocessor
        denoiser = method.denoiser_for(purifier.rounds) if purifier and purifier.rounds else method.denoiser
        named = {"denoiser": denoiser} if isinstance(denoiser, str) else {}
        report["settings"] = {"method": method.source, **named, **settings}
        if self.config.out is not None:
            tuned_on = method.tuned_on.union(
                self.setup.sample.fingerprints, self.setup.bonuses.fingerprints(chosen)
            )
            file = SettingsFile(str(method.source), denoiser, settings, tuned_on, method.defaults, method.screened)
            write_settings(self.folder.path / SETTINGS_NAME, file)
        return [" ".join([*remarks, _FLATTERED]), *verdict(report, [chosen])]


def make_candidates(
    method: Method, grid: Mapping[str, Sequence[Any]], fixed: Mapping[str, Any]
) -> dict[str, Method]:
    """One for each combination of the grid. Without one, the method's usual grid is taken, less what is `fixed`."""
    if not isinstance(method.source, str) or method.source == BARE:
        raise UnperturbError("tune needs a method with settings")
    if callable(method.denoiser):
        raise UnperturbError("tune writes the denoiser's name into its settings, so give it as a spec")
    if not grid and (max_loss := method.settings.get("max_loss")) is not None:  # which leaves nothing to search
        return {f"max_loss={max_loss}": method}
    if not grid:
        settled = {*fixed, "sigma"} if fixed.keys() & {"t", "total_steps"} else fixed
        grid = {name: values for name, values in _usual_grid(method).items() if name not in settled}
    if method.screened and (changed := method.changes_to_purifier(grid)):
        raise UnperturbError(
            f"the gate's thresholds hold only for the {changed[0]} that screen ran with: "
            "tune the purifier alone, and then screen with its settings"
        )
    if not 2 <= (count := math.prod(map(len, grid.values()))) <= _MOST_CANDIDATES:
        raise UnperturbError(f"--try must give from 2 to {_MOST_CANDIDATES} combinations, not {count}")
    combinations = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    return {
        " ".join(f"{name}={value}" for name, value in own.items()): method.with_settings(own)
        for own in combinations
    }


def _usual_grid(method: Method) -> Mapping[str, Sequence[Any]]:
    if method.entry and method.entry.grid:
        return method.entry.grid
    with explained(f"tune {method.source}"):
        rounds = Builder(device="cpu").parts(method)
        if not isinstance(rounds, list):
            raise UnperturbError("name the settings to search, as in --try NAME=VALUE,VALUE")
    if all(len(round_.sigmas) == 2 for round_ in rounds):
        return {"sigma": _USUAL_GRID["sigma"]}  # one step has no solver
    has_lam = any(hasattr(round_.solver, "lam") for round_ in rounds)
    return {name: values for name, values in _USUAL_GRID.items() if name != "lam" or has_lam}


def choose(report: Mapping[str, Any], max_drop: float, *, always: bool = False) -> Choice:
    """The most robust of the candidates that lose at most `max_drop` on clean images.

    Where the attacks broke them all, the worst case cannot rank them, and clean accuracy alone would favour the
    weakest defence. They are then ranked by the attacks made on the bare model, if any holds against those.
    With `always`, one is chosen even if none does.
    """
    bare = {row["attack"]: row["accuracy"] for row in report["results"] if row["method"] == BARE}
    attacked = bare.get(WORST, 0)  # an attack made for a defence does not run on the bare model
    # A few images resist any attack, with or without a defence.
    floor = _LUCK + attacked * (attacked < _BROKEN * bare[CLEAN])
    everyone, remarks = _candidates(report), []
    allowed = [each for each in everyone if each.clean["accuracy"] >= bare[CLEAN] - max_drop - 1e-9]
    if not allowed:
        least = max(each.clean["accuracy"] for each in everyone)
        allowed = [each for each in everyone if each.clean["accuracy"] == least]
        remarks.append(
            f"Every candidate loses more than {100 * max_drop:g} points of clean {measure(report)}, "
            "so only the least harmful was considered."
        )
    holds = any(each.robust["accuracy"] > floor for each in allowed)
    if not (holds or always) and all(each.transferred <= floor for each in allowed):
        failure = "The attacks broke every candidate within --max-drop, so no settings are recommended."
        return Choice(
            None, [*remarks, failure, "Try stronger settings with a larger --max-drop, or a smaller --eps."]
        )
    if not holds:
        remarks.append("An attacker who knows the defence broke every candidate, so only the other attacks chose.")

    def merit(each: Candidate) -> tuple[float, ...]:
        robust = each.robust["accuracy"] if holds else each.transferred
        return robust, each.clean["accuracy"], -report["methods"][each.name].get("calls", 0)

    best = max(allowed, key=merit)
    if holds and best.robust["accuracy"] <= attacked:
        remarks.append("Under attack it does no better than no defence at all.")
    return Choice(best.name, [f"Chose {best.name}.", *remarks])


def _candidates(report: Mapping[str, Any]) -> list[Candidate]:
    rows = {(row["method"], row["attack"]): row for row in report["results"]}

    def transferred(name: str) -> float:
        own = (row for (method, _), row in rows.items() if method == name and row["view"] == "transfer")
        return min((row["accuracy"] for row in own), default=0.0)

    return [
        Candidate(name, rows[name, CLEAN], rows[name, WORST], transferred(name))
        for name in report["methods"]
        if name != BARE
    ]
