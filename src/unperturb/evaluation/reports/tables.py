"""A report as rows, and how its figures read in any table."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from unperturb._util.files import write_csv
from unperturb.attacks.registry import CLEAN
from unperturb.evaluation.scoring.reference import Reference
from unperturb.evaluation.scoring.summary import WORST

UPPER_BOUND = "Each figure under attack is an upper bound: a better attack can only lower it."


def measure(report: Mapping[str, Any]) -> str:
    """What its figures are called. Without labels, nobody knows whether an answer is accurate."""
    return "accuracy" if report["reference"] == "labels" else "agreement"


def reference_heading(reference: Reference) -> str:
    return "label" if reference.kind == "labels" else "reference"


def threat_text(report: Mapping[str, Any]) -> str:
    return f"{'ℓ∞' if report['threat']['norm'] == 'linf' else 'ℓ2'} {report['threat']['eps']}"


def hardware_text(hardware: Mapping[str, Any]) -> str:
    name = f" ({hardware['name']})" if hardware["name"] else ""
    return (
        hardware["device"]
        + name
        + (f", in {' and '.join(hardware['precisions'])}" if hardware["precisions"] else "")
    )


def percent(estimate: Mapping[str, Any], name: str = "accuracy") -> str:
    low, high = estimate["interval"]
    return f"{100 * estimate[name]:.1f} ({100 * low:.0f}–{100 * high:.0f})"


def subject(warning: Mapping[str, Any]) -> str:
    """What a warning is about, to put before its message."""
    names = [warning["method"] and f"method {warning['method']}", warning["attack"] != "none" and warning["attack"]]
    return ", ".join(filter(None, names))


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


def budget_curve(report: Mapping[str, Any], method: str) -> list[tuple[float, Mapping[str, Any]]]:
    """A method's clean row at eps 0, and its worst case at each budget."""
    clean = [(0.0, row) for row in report["results"] if (row["method"], row["attack"]) == (method, CLEAN)]
    rows = ((budget["eps_value"], row) for budget in report["budgets"] for row in budget["results"])
    return clean + [(eps, row) for eps, row in rows if (row["method"], row["attack"]) == (method, WORST)]


def budget_rows(report: Mapping[str, Any]) -> list[list[str]]:
    """For each budget, its eps and each method's worst case."""
    lines = []
    for budget in report["budgets"]:
        worst = {row["method"]: row for row in budget["results"] if row["attack"] == WORST}
        cells = {name: percent(row) + " (!)" * bool(row["warnings"]) for name, row in worst.items()}
        lines.append([budget["eps"], *(cells.get(name, "") for name in report["methods"])])
    return lines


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
