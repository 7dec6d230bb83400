"""A report as rows, and how its figures read in any table."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from unperturb._util.spreadsheets import write_csv
from unperturb.evaluation.scoring.reference import Reference

UPPER_BOUND = "Each figure under attack is an upper bound: a better attack can only lower it."


def measure(report: Mapping[str, Any]) -> str:
    """What its figures are called. Without labels, nobody knows whether an answer is accurate."""
    return "accuracy" if report["reference"] == "labels" else "agreement"


def reference_heading(reference: Reference) -> str:
    return "label" if reference.kind == "labels" else "reference"


def threat_text(report: Mapping[str, Any]) -> str:
    return f"{'ℓ∞' if report['threat']['norm'] == 'linf' else 'ℓ2'} {report['threat']['eps']}"


def percent(estimate: Mapping[str, Any]) -> str:
    low, high = estimate["interval"]
    return f"{100 * estimate['accuracy']:.1f} ({100 * low:.0f}–{100 * high:.0f})"


def subject(warning: Mapping[str, Any]) -> str:
    """What a warning is about, to put before its message."""
    names = [warning["method"] and f"method {warning['method']}", warning["attack"] != "none" and warning["attack"]]
    return ", ".join(filter(None, names))


def flat_results(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        {name: row[name] for name in ("method", "attack", "view")}
        | {"norm": report["threat"]["norm"], "eps": report["threat"]["eps_value"]}
        | {name: row[name] for name in ("count", "draws")}
        | {measure(report): row["accuracy"]}
        | dict(zip(("low", "high"), row["interval"], strict=True))
        | {"majority_vote": row["majority_vote"]["accuracy"], "tries": row["worst_of"]["tries"]}
        | {"worst_of_tries": row["worst_of"]["accuracy"], "psnr": row["psnr"], "ssim": row["ssim"]}
        | {"warnings": " ".join(row["warnings"])}
        for row in report["results"]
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
