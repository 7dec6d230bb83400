"""An evaluation's tables for a paper."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from unperturb._util.files import atomic_write
from unperturb._util.words import plural
from unperturb.attacks.registry import CLEAN
from unperturb.evaluation.reports.markup import render
from unperturb.evaluation.reports.tables import (
    UPPER_BOUND,
    budget_rows,
    footnotes,
    measure,
    percent,
    subject,
    threat_text,
)
from unperturb.evaluation.scoring.summary import WORST


class Table(NamedTuple):
    caption: str
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]


def write_latex(path: Path, report: Mapping[str, Any]) -> None:
    data = report["data"]
    scope = (
        f"{measure(report).capitalize()} in % for one draw, on {plural(data['count'], 'image')} of {data['name']}"
    )
    warnings = ["(!) " + ": ".join(filter(None, [subject(each), each["message"]])) for each in report["warnings"]]
    notes = [UPPER_BOUND, *footnotes(report), *map(_settings, report["attacks"].items()), *warnings]
    tables = [Table(f"{scope}, at {threat_text(report)}, with 95% intervals.", *_by_attack(report), notes)]
    if report["budgets"]:
        caption = f"{scope}, in the worst case at each budget, with 95% intervals."
        tables.append(Table(caption, ["ε", *report["methods"]], budget_rows(report), []))
    text = render("unperturb.evaluation.reports", "report.tex", {"tables": tables})
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _by_attack(report: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The headings and rows, with a line for each method and a column for each attack."""
    cells = {
        (row["method"], row["attack"]): percent(row) + " (!)" * bool(row["warnings"]) for row in report["results"]
    }
    attacks = sorted(dict.fromkeys(attack for _, attack in cells), key=lambda attack: attack == WORST)
    rows = [[method, *(cells.get((method, attack), "") for attack in attacks)] for method in report["methods"]]
    return ["Method", *("clean" if attack == CLEAN else attack for attack in attacks)], rows


def _settings(attack: tuple[str, Mapping[str, Any]]) -> str:
    name, settings = attack
    shown = {key: value for key, value in settings.items() if key != "attack" and value is not None}
    return (
        f"{name}: "
        + ", ".join(f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in shown.items())
        + "."
    )
