"""A report as rows, and how its figures read in any table."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unperturb._util.files import write_csv
from unperturb._util.words import plural
from unperturb.attacks.registry import (
    ATTACKERS,
    CLEAN,
    FULL_VIEWS,
    HONEST,
    INSIDER,
    PUBLIC_MODEL,
    QUERIES,
    WORST,
    YOUR_MODEL,
)
from unperturb.defences.registry import BARE
from unperturb.evaluation.judge import Reference
from unperturb.evaluation.statistics import interval

UPPER_BOUND = "Each figure under attack is an upper bound: a better attack can only lower it."
CLEAN_COLUMN, SAVED = "clean", "saved"
WHO = {
    HONEST: "has only a camera",
    QUERIES: "can only ask your service",
    PUBLIC_MODEL: "has another model and the defence",
    YOUR_MODEL: "has your weights but not the defence",
    INSIDER: "has everything",
}
_MOST_GROUPS = 12
_FEW_STEPS, _FEW_QUERIES, _SMALL_GALLERY = 20, 500, 1000


class Table(NamedTuple):
    """The terminal, HTML, Markdown and LaTeX each draw it in their own way."""

    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def measure(report: Mapping[str, Any]) -> str:
    """What its figures are called. Without labels, nobody knows whether an answer is accurate."""
    return "accuracy" if report["reference"] == "labels" else "agreement"


def reference_heading(reference: Reference) -> str:
    return "label" if reference.kind == "labels" else "reference"


def threat_text(threat: Mapping[str, Any]) -> str:
    return f"{'ℓ∞' if threat['norm'] == 'linf' else 'ℓ2'} {threat['eps']}"


def budget_text(budget: float | None, threat: Mapping[str, Any]) -> str:
    """In the units in which the user gave eps. None stands for more than that."""
    if budget is None:
        return f"over {threat['eps']}"
    _, slash, denominator = threat["eps"].partition("/")
    number = budget * float(denominator or 1)
    return f"{np.format_float_positional(number, 2, fractional=False, trim='-')}{slash}{denominator}"


def method_text(method: str) -> str:
    return "the bare model" if method == BARE else method


def one_line(value: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(value))


def hardware_text(hardware: Mapping[str, Any]) -> str:
    name = f" ({hardware['name']})" if hardware["name"] else ""
    return (
        hardware["device"]
        + name
        + (f", in {' and '.join(hardware['precisions'])}" if hardware["precisions"] else "")
    )


def percent(estimate: Mapping[str, Any], name: str = "accuracy", decimals: int = 1) -> str:
    low, high = estimate["interval"]
    return f"{100 * estimate[name]:.{decimals}f} ({100 * low:.0f}–{100 * high:.0f})"


def subject(warning: Mapping[str, Any]) -> str:
    """What a warning is about, to put before its message."""
    names = [warning["method"] and f"method {warning['method']}", warning["attack"] != "none" and warning["attack"]]
    return ", ".join(filter(None, names))


def warning_text(warning: Mapping[str, Any]) -> str:
    return ": ".join(filter(None, [subject(warning), warning["message"]]))


def footnotes(report: Mapping[str, Any]) -> Iterator[str]:
    """What a table of accuracies leaves unsaid about its rows."""
    for attack, budget in {
        row["attack"]: row["own_budget"] for row in report["results"] if "own_budget" in row
    }.items():
        yield f"{attack} has its own budget, {budget}, and is no part of the worst case."
    hits: dict[str, list[str]] = {}
    for row in (row for row in report["results"] if row.get("target_hit")):
        hits.setdefault(row["attack"], []).append(f"{percent(row['target_hit'], 'share')} behind {row['method']}")
    for attack, shares in hits.items():
        yield f"{attack} reached its target, in % of the answers: {'; '.join(shares)}."
    if report["attacks"] and any("int8" in each["precisions"] for each in report["workers"]):
        yield "Networks in int8 are scored as they are, and attacks follow the gradients of their float twins."


def held_to_floors(methods: Collection[str]) -> list[str]:
    """Whoever evaluates a defence deploys it, and the bare model is then there only for comparison."""
    return [name for name in methods if name != BARE] or [BARE]


def lowest_rows(report: Mapping[str, Any]) -> dict[str, dict[str, Mapping[str, Any]]]:
    """For each method, its clean row and its lowest under each attacker and under any saved attacks.

    A doubt about any of an attacker's rows is one about the lowest, so that has the warnings of them all.
    Its `doubt` says why the figure cannot be relied on, and marks it wherever the main table is drawn.
    """
    rows: dict[tuple[str, str], list[Mapping[str, Any]]] = defaultdict(list)
    for row in (row for row in report["results"] if "own_budget" not in row):
        column = {CLEAN: CLEAN_COLUMN, WORST: INSIDER}.get(row["attack"], row["attacker"] or SAVED)
        rows[row["method"], column].append(row)
    chosen = {(row["method"], row["attacker"]): row for row in report["attackers"]}
    lowest: dict[str, dict[str, Mapping[str, Any]]] = {method: {} for method in report["methods"]}
    for (method, column), own in rows.items():
        row = chosen.get((method, column)) if column in ATTACKERS else min(own, key=lambda each: each["accuracy"])
        if row:
            codes = {code for each in own for code in each["warnings"]}
            if column in (HONEST, QUERIES, PUBLIC_MODEL):  # who never have the model's gradient
                codes.discard("no-gradient")
            row = {**row, "warnings": sorted(codes)}
            lowest[method][column] = row | {"doubt": _doubt(report, column, row, own)}
    return lowest


def _doubt(
    report: Mapping[str, Any], column: str, row: Mapping[str, Any], tried: Sequence[Mapping[str, Any]]
) -> str | None:
    """Why the lowest of the rows that an attacker `tried` may be far too high."""
    if "no-exact-attack" in row["warnings"]:
        return "no built-in attack followed the defence's own gradient, so add --attack pgd-eot"
    if row["warnings"]:
        return f"see the warning {' and '.join(row['warnings'])}"
    if column == CLEAN_COLUMN or not row["accuracy"]:
        return None
    if column == INSIDER:
        if not (tried := [each for each in tried if each["view"] in FULL_VIEWS]):
            return "the defence has no gradient to follow, and an attack that is made for it may do far better"
        if report["shortcuts"] and row["method"] != BARE:
            return "a quick insider can leave several times too much, so leave out --preset quick"
    steps = [report["attacks"].get(each["attack"], {}).get("steps") for each in tried]
    if all(steps) and max(steps) < (_FEW_QUERIES if column == QUERIES else _FEW_STEPS):
        return f"the attack had only {plural(max(steps), 'step')}, so raise --steps"
    if report["task"] == "embed" and "min_cosine" not in report and row["count"] < _SMALL_GALLERY:
        return f"an image is easily told from {plural(row['count'] - 1, 'other')}, so pass --min-cosine"
    return None


def columns(report: Mapping[str, Any]) -> list[str]:
    tried = {column for own in lowest_rows(report).values() for column in own}
    return [column for column in (CLEAN_COLUMN, *ATTACKERS, SAVED) if column in tried]


def latency(report: Mapping[str, Any], method: str) -> str:
    if (time := report["milliseconds"].get(method)) is None:
        return ""
    return f"{time:.0f} ms" if time >= 10 else f"{time:.2g} ms"


def attacker_table(report: Mapping[str, Any]) -> Table:
    """The main table: a line for each method, and a column for each attacker."""
    names = columns(report)
    rows = [
        [
            "no defence" if method == BARE else method,
            *(_cell(own[name], 0) if name in own else "" for name in names),
            latency(report, method),
        ]
        for method, own in lowest_rows(report).items()
    ]
    attacked = f" at {threat_text(report['threat'])}" * any(row["attack"] == WORST for row in report["results"])
    images = plural(report["data"]["count"], "image")
    caption = f"{measure(report).capitalize()} in % on {images}{attacked}, with 95% intervals."
    who = "; ".join(f"{name} {WHO[name]}" for name in names if name in WHO)
    notes = [f"Each figure is the lowest that the attacker reached: {who}."] * bool(who)
    return Table(
        caption, ["", *names, "latency"], rows, [*notes, "Latency is for each image of a batch, with the model."]
    )


def by_group(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The main table's figures for each class, or for each top folder, if there are several."""
    places: dict[str | None, list[int]] = defaultdict(list)
    for place, group in enumerate(report["images"]["groups"]):
        places[group].append(place)
    rows = []
    for method, own in lowest_rows(report).items() if len(places) > 1 else ():
        for column, row in own.items():
            scores = np.array(report["images"]["scores"][method][row["attack"]])
            rows += [
                {"group": group, "method": method, "attacker": column, "attack": row["attack"], "count": len(at)}
                | {"accuracy": float(scores[at].mean()), "interval": interval(scores[at])}
                for group, at in places.items()
            ]
    return rows


def worst_groups(report: Mapping[str, Any], method: str) -> list[dict[str, Mapping[str, Any]]]:
    """Each group's rows by column. They are ranked by their intervals' upper ends, or lone images would lead."""
    groups: dict[str | None, dict[str, Mapping[str, Any]]] = defaultdict(dict)
    for row in (row for row in report["by_group"] if row["method"] == method):
        groups[row["group"]][row["attacker"]] = row
    return sorted(groups.values(), key=lambda own: sum(row["interval"][1] for row in own.values()))[:_MOST_GROUPS]


def budget_curve(report: Mapping[str, Any], method: str) -> list[tuple[float, Mapping[str, Any]]]:
    """A method's clean row at eps 0, and its worst case at each budget."""
    clean = [(0.0, row) for row in report["results"] if (row["method"], row["attack"]) == (method, CLEAN)]
    rows = ((budget["eps_value"], row) for budget in report["budgets"] for row in budget["results"])
    return clean + [(eps, row) for eps, row in rows if (row["method"], row["attack"]) == (method, WORST)]


def budget_table(report: Mapping[str, Any]) -> Table:
    """For each budget, each method's worst case."""
    lines = []
    for budget in report["budgets"]:
        worst = {row["method"]: _cell(row) for row in budget["results"] if row["attack"] == WORST}
        lines.append([budget["eps"], *(worst.get(name, "") for name in report["methods"])])
    return Table(_caption(report, "in the worst case at each budget"), ["ε", *report["methods"]], lines)


def attack_table(report: Mapping[str, Any]) -> Table:
    """A line for each method, and a column for each attack."""
    cells = {(row["method"], row["attack"]): _cell(row) for row in report["results"]}
    attacks = sorted(dict.fromkeys(attack for _, attack in cells), key=lambda attack: attack == WORST)
    headings = ["Method", *("clean" if attack == CLEAN else attack for attack in attacks)]
    rows = [[method, *(cells.get((method, attack), "") for attack in attacks)] for method in report["methods"]]
    notes = [UPPER_BOUND, *footnotes(report)]
    notes += [f"{name}: {_listed(own, 'attack')}." for name, own in report["attacks"].items()]
    notes += [f"(!) {warning_text(warning)}" for warning in report["warnings"]]
    return Table(_caption(report, f"at {threat_text(report['threat'])}"), headings, rows, notes)


def experiment_table(report: Mapping[str, Any]) -> Table:
    """Our figure in each cell, and after it any of the paper's."""
    results = {(result["row"], result["column"]): result for result in report["results"]}
    quoted = [row["paper"] or [None] * len(report["columns"]) for row in report["rows"]]
    papers = zip(*map(_aligned, zip(*quoted, strict=True)), strict=True)
    lines = []
    for row, paper in zip(report["rows"], papers, strict=True):
        own = [results.get((row["label"], column)) for column in report["columns"]]
        calls = dict.fromkeys(str(result["calls"]) for result in own if result and result["calls"])
        cells = (
            " ".join(filter(None, (ours and _cell(ours), its and f"[{its}]")))
            for ours, its in zip(own, paper, strict=True)
        )
        lines.append([row["label"], " / ".join(calls), *cells])
    brackets = " The paper's figures are in square brackets." * any(row["paper"] for row in report["rows"])
    return Table(_caption(report) + brackets, ["", "Calls", *report["columns"]], lines)


def claim_rows(report: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each of an experiment's claims, its paired difference in points, and the verdict."""
    rows = []
    for claim in report["claims"]:
        points = "{:+.1f} ({:+.1f} to {:+.1f})".format(
            *(100 * x for x in (claim["difference"], *claim["interval"]))
        )
        rows.append((claim["text"], points.replace("-", "−"), claim["verdict"]))
    return rows


def cautions(report: Mapping[str, Any]) -> list[str]:
    views = {result["view"] for result in report["results"] if result["method"] != BARE} - {None}
    if views and "exact" not in views:
        return ["No attack here follows the purifier's exact gradient, and one that does may leave far less."]
    return [UPPER_BOUND] if views else []


def experiment_attacks(report: Mapping[str, Any]) -> list[str]:
    """Each attack with its budget, after the labels that it stands behind."""
    labels: dict[str, list[tuple[str, str]]] = {}
    for result in (result for result in report["results"] if result["threat"]):
        listed = _listed(result["attack_settings"], "eot" if result["view"] == "transfer" else None)
        attack = f"{result['attack']} at {threat_text(result['threat'])}; {listed}"
        labels.setdefault(attack, []).append((result["row"], result["column"]))
    lines = []
    for attack, places in labels.items():
        rows, columns = (list(dict.fromkeys(names)) for names in zip(*places, strict=True))
        whole = all(place[1] not in columns for other in labels.values() if other is not places for place in other)
        lines.append(f"{'; '.join(columns if whole else rows)}: {attack}.")
    return lines


def _caption(report: Mapping[str, Any], *conditions: str) -> str:
    images = f"on {plural(report['data']['count'], 'image')} of {report['data']['name']}"
    return ", ".join(
        [f"{measure(report).capitalize()} in % for one draw", images, *conditions, "with 95% intervals."]
    )


def _cell(row: Mapping[str, Any], decimals: int = 1) -> str:
    return percent(row, decimals=decimals) + " (!)" * bool(row["warnings"] or row.get("doubt"))


def _listed(settings: Mapping[str, Any], without: str | None) -> str:
    shown = {name: value for name, value in settings.items() if name != without and value is not None}
    return ", ".join(f"{name} {x:.3g}" if isinstance(x, float) else f"{name} {x}" for name, x in shown.items())


def _aligned(column: Sequence[float | str | None]) -> list[str]:
    """A number in a file loses its last zeros, so each gets as many decimals as the column's longest."""
    decimals = max((len(f"{each:g}".partition(".")[2]) for each in column if isinstance(each, float)), default=0)
    return ["" if x is None else f"{x:.{decimals}f}" if isinstance(x, float) else str(x) for x in column]


def flat_results(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The rows of every budget. The columns after `warnings` are there only if some row needs them."""
    budgets = report["budgets"] or [{**report["threat"], "results": report["results"]}]
    used = {name for row in report["results"] for name in row}
    shares = [name for name in ("flagged", "target_hit") if name in used]
    return [
        {name: row[name] for name in ("method", "attack", "view")}
        | {"norm": budget["norm"], "eps": budget["eps_value"]}
        | {name: row[name] for name in ("count", "draws")}
        | {measure(report): row["accuracy"]}
        | dict(zip(("low", "high"), row["interval"], strict=True))
        | {"majority_vote": row["majority_vote"]["accuracy"], "tries": row["worst_of"]["tries"]}
        | {"worst_of_tries": row["worst_of"]["accuracy"], "psnr": row["psnr"], "ssim": row["ssim"]}
        | {"warnings": " ".join(row["warnings"])}
        | {name: (row.get(name) or {}).get("share") for name in shares}
        | ({"own_budget": row.get("own_budget")} if "own_budget" in used else {})
        for budget in budgets
        for row in budget["results"]
    ]


def write_results(path: Path, report: Mapping[str, Any]) -> None:
    rows = flat_results(report)
    write_csv(path, list(rows[0]), [list(row.values()) for row in rows])


def write_predictions(
    path: Path, ids: Sequence[str], reference: Reference, predictions: Mapping[tuple[str, str], NDArray[Any]]
) -> None:
    right = [reference.text(value) for value in reference.values]
    rows = (
        (*names, image_id, wanted, " ".join(map(reference.text, draws)))
        for names, own in predictions.items()
        for image_id, wanted, draws in zip(ids, right, own, strict=True)
    )
    write_csv(path, ("method", "attack", "id", reference_heading(reference), "predictions"), rows)
