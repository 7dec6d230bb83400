"""The check for CI: a floor for each attacker, and a paired test against an earlier report."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc

from unperturb._util.files import expand_home, read_text
from unperturb._util.words import plural
from unperturb.attacks.registry import ATTACKERS, CLEAN, WORST
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.checks import Finding
from unperturb.evaluation.reports.tables import budget_text, held_to_floors, measure, method_text, threat_text
from unperturb.evaluation.statistics import FALSE_ALARMS, can_show_a_drop

Report = Mapping[str, Any]
Row = tuple[str, str]  # a method and an attack

REPORT_VERSION = 1
# The share of runs, over all of a run's figures together. One in twenty is promised, so this leaves a margin.
_SAME_BUDGET = 1.05  # the ratio within which two least budgets differ only by the search's own precision
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def parse_floors(texts: Sequence[str]) -> dict[str, float]:
    """The percentage that each attacker must leave."""
    floors: dict[str, float] = {}
    for text in map(str, texts):
        attacker, _, number = (part.strip() for part in text.partition("="))
        try:
            floor = float(number.removesuffix("%"))
        except ValueError:
            floor = math.nan
        if not 0 <= floor <= 100:
            raise UnperturbError(
                f"--fail-under takes ATTACKER=PERCENT, from 0 to 100, as in your-model=60, not {text!r}"
            )
        if attacker not in ATTACKERS:
            raise UnperturbError(f"there is no attacker {attacker!r}: use {', '.join(ATTACKERS)}")
        if 0 < floor < 1 and not number.endswith("%"):  # a share, taken for a percentage, would never fail
            raise UnperturbError(f"--fail-under takes a percentage: write {100 * floor:g}, or else {number}%")
        floors[attacker] = max(floor, floors.get(attacker, 0))
    return floors


def check_floors(floors: Collection[str], attackers: Mapping[str, Collection[str]]) -> None:
    """`attackers` has those who will be tried against each method."""
    for method in held_to_floors(attackers):
        for name in (name for name in floors if name not in attackers[method]):
            raise UnperturbError(
                f"--fail-under names {name}, and no attack of theirs will run on {method_text(method)}: "
                f"this run tries {', '.join(attackers[method]) or 'no attacker'}"
            )


def under_floors(report: Report, floors: Mapping[str, float]) -> Iterator[dict[str, Any]]:
    for row in report["attackers"]:
        floor, kept = floors.get(row["attacker"], 0), 100 * row["accuracy"]
        if row["method"] in held_to_floors(report["methods"]) and kept < floor - 1e-9:
            shown = math.floor(10 * kept + 1e-9) / 10  # never rounded up to the floor
            message = f"{_named(row)}: {measure(report)} is {shown:.1f}%, under {floor:g}%."
            yield _failure("fail-under", row, row["accuracy"], floor / 100, message)


@dataclass(frozen=True)
class Baseline:
    """What a comparison needs of an earlier report. It is read before the run, which may overwrite the file.

    Attributes:
        conditions: What must be the same for any two figures to be compared.
        places: Each image's place in `scores` and `falls_at`, by its fingerprint.
        scores: Each image's, by `_keys`.
    """

    conditions: Mapping[str, Any]
    threat: str
    count: int
    places: Mapping[str, int]
    scores: Mapping[Row, NDArray[np.float64]]
    falls_at: NDArray[np.float64] | None

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        path = path / "report.json" if (path := expand_home(path)).is_dir() else path
        with explained(f"use {path} as a baseline"):
            try:
                report = json.loads(read_text(path))
                if report["format_version"] > REPORT_VERSION:
                    raise UnperturbError("a newer unperturb wrote it: upgrade")
                if "verdict" in report and "scores" not in report.get("images", ()):
                    raise UnperturbError("it is too old to have each image's scores: run its command again")
                return cls.of(report)
            except UnperturbError:
                raise
            except _DAMAGE:
                raise UnperturbError("it is damaged, or is not a report.json of evaluate") from None

    @classmethod
    def of(cls, report: Report) -> "Baseline":
        fingerprints, stored = report["images"]["fingerprints"], report["images"]["scores"]
        keys = _keys([(method, attack) for method in stored for attack in stored[method]], report["attacks"])
        scores = {key: np.array(stored[method][attack], float) for (method, attack), key in keys.items()}
        falls_at = None
        if report["falls_at"]:
            falls_at = np.array([math.inf if x is None else x for x in report["falls_at"]["images"]], float)
        if any(own.shape != (len(fingerprints),) for own in (*scores.values(), falls_at) if own is not None):
            raise ValueError("not one value for each image")
        if not all(((own >= 0) & (own <= 1)).all() for own in scores.values()):
            raise ValueError("a score is no share")
        places = {name: place for place, name in enumerate(fingerprints)}  # a copy of a picture is no new evidence
        return cls(_conditions(report), threat_text(report["threat"]), len(fingerprints), places, scores, falls_at)

    def check(self, planned: Report, rows: Collection[Row]) -> Iterator[Finding]:
        """Refuses a run that it says nothing about. `planned` has the parts of the report that are known early."""
        for name, now in _conditions(planned).items():
            if (old := self.conditions[name]) != now:
                old, now = (self.threat, threat_text(planned["threat"])) if name == "budget" else (old, now)
                raise UnperturbError(f"the baseline has another {name}: it was {old}, and is now {now}")
        fingerprints = set(planned["images"]["fingerprints"])
        if not (common := len(fingerprints & self.places.keys())):
            raise UnperturbError("the baseline has none of these images: pass its --data and --seed")
        if planned["task"] == "embed" and "min_cosine" not in planned and fingerprints != self.places.keys():
            raise UnperturbError("the task embed tells each image from all the others: take the baseline's images")
        shared = [row for row, key in _keys(rows, planned["attacks"]).items() if key in self.scores]
        if {attack for _, attack in shared} <= {CLEAN} < {attack for _, attack in rows}:
            raise UnperturbError("the baseline has none of these attacks with the same settings: run its attacks")
        alone = [row for row in rows if row not in shared]
        new = [method for method, attack in alone if attack == CLEAN]
        if names := "; ".join([*new, *dict.fromkeys(attack for method, attack in alone if method not in new)]):
            message = f"The baseline lacks these, or ran them otherwise, so they are not compared: {names}."
            yield Finding("input", message)
        if not can_show_a_drop(common, len(shared)):
            message = f"The baseline shares {plural(common, 'image')} with this run, too few for any drop to show."
            yield Finding("input", message)

    def compare(self, report: Report) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """How much was compared, and the figures that are clearly worse now, with the clearest first."""
        now = Baseline.of(report)
        theirs, ours = np.array([(self.places[x], at) for x, at in now.places.items() if x in self.places]).T
        rows = {(row["method"], row["attack"]): row for row in report["results"]}
        tests, largest_drop = [], 0.0
        for place, key in _keys(rows, report["attacks"]).items():
            if key in self.scores:
                old, new = self.scores[key][theirs], now.scores[key][ours]
                before, after = float(old.mean()), float(new.mean())
                largest_drop = max(largest_drop, before - after)
                message = f"{_named(rows[place])}: {measure(report)} fell from {before:.1%} to {after:.1%}."
                tests.append((_p_value(old - new), _failure("baseline", rows[place], after, before, message)))
        if self.falls_at is not None and now.falls_at is not None:
            old, new = self.falls_at[theirs], now.falls_at[ours]
            if (right := (old > 0) & (new > 0)).any():  # the others are the clean row's matter
                tests.append(_test_least_budgets(old[right], new[right], report["threat"]))
        failures = []
        for rank, (p_value, failure) in enumerate(sorted(tests, key=lambda test: test[0])):  # Holm (1979)
            if p_value > FALSE_ALARMS / (len(tests) - rank):
                break
            failures.append(failure)
        return {"images": len(ours), "figures": len(tests), "largest_drop": largest_drop}, failures


def _p_value(drops: NDArray[Any]) -> float:
    """McNemar's exact test, one-sided, with each image's drop in [-1, 1].

    A share counts as that part of a whole image, which errs on the safe side. A test of signs or ranks would not:
    between runs with different numbers of draws, many small drops balance a few large gains.
    """
    lost, gained = float(drops.clip(0).sum()), float((-drops).clip(0).sum())
    return float(betainc(lost, gained + 1, 0.5)) if lost else 1.0


def _test_least_budgets(old: NDArray[Any], new: NDArray[Any], threat: Report) -> tuple[float, dict[str, Any]]:
    """A sign test, which needs no value for an image that outlasts the budget."""
    before, after = (float(x) if math.isfinite(x) else None for x in (np.median(old), np.median(new)))
    sooner, later = old > _SAME_BUDGET * new, new > _SAME_BUDGET * old
    message = (
        f"the bare model's least budget: {sooner.sum()} of {plural(len(old), 'image')} fall sooner, and the median "
        f"went from {budget_text(before, threat)} to {budget_text(after, threat)}."
    )
    row = {"method": BARE, "attacker": "your-model", "attack": "falls_at"}
    return _p_value(sooner.astype(float) - later), _failure("baseline", row, after, before, message)


def _conditions(report: Report) -> dict[str, Any]:
    budget = report["threat"]["norm"], f"{report['threat']['eps_value']:.4g}"
    return {"budget": budget, **{name: report.get(name) for name in ("task", "reference", "prompt", "min_cosine")}}


def _keys(rows: Collection[Row], attacks: Mapping[str, Any]) -> dict[Row, Row]:
    """Rows of two runs are alike if their attacks have the same settings. The worst case depends on them all."""
    keys = {attack: json.dumps(attacks.get(attack, attack), sort_keys=True) for _, attack in rows}
    keys[WORST] = repr(sorted(keys.values()))
    return {(method, attack): (method, keys[attack]) for method, attack in rows}


def _named(row: Report) -> str:
    attack = {CLEAN: "clean images", WORST: "the worst case"}.get(row["attack"], row["attack"])
    against = f"against {row['attacker']} ({attack})" if row["attacker"] else f"under {attack}"
    return f"{method_text(row['method'])} {against}"


def _failure(check: str, row: Report, value: float | None, limit: float | None, message: str) -> dict[str, Any]:
    place = {name: row[name] for name in ("method", "attacker", "attack")}
    return {"check": check, **place, "value": value, "limit": limit, "message": message}
