"""CSV files, and how figures read in any table."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from unperturb.files import atomic_write

UPPER_BOUND = "Each accuracy under attack is an upper bound: a better attack can only lower it."
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def percent(estimate: Mapping[str, Any]) -> str:
    low, high = estimate["interval"]
    return f"{100 * estimate['accuracy']:.1f} ({100 * low:.0f}–{100 * high:.0f})"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:,.0f} minutes" + (f" ({seconds / 3600:,.1f} hours)" if seconds > 7200 else "")


def subject(warning: Mapping[str, Any]) -> str:
    """What a warning is about, to put before its message."""
    names = [warning["method"] and f"method {warning['method']}", warning["attack"] != "none" and warning["attack"]]
    return ", ".join(filter(None, names))


def as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")  # Excel needs the mark
        writer = csv.writer(text)
        writer.writerow(header)
        writer.writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        text.detach()


def write_results(path: Path, report: Mapping[str, Any]) -> None:
    rows = [
        {name: row[name] for name in ("method", "attack", "view")}
        | {"norm": report["threat"]["norm"], "eps": report["threat"]["eps_value"]}
        | {name: row[name] for name in ("count", "draws", "accuracy")}
        | dict(zip(("low", "high"), row["interval"], strict=True))
        | {"majority_vote": row["majority_vote"]["accuracy"], "tries": row["worst_of"]["tries"]}
        | {"worst_of_tries": row["worst_of"]["accuracy"], "psnr": row["psnr"], "ssim": row["ssim"]}
        | {"warnings": " ".join(row["warnings"])}
        for row in report["results"]
    ]
    write_csv(path, list(rows[0]), [list(row.values()) for row in rows])


def write_predictions(
    path: Path, ids: Sequence[str], labels: NDArray[Any], predictions: Mapping[tuple[str, str], NDArray[Any]]
) -> None:
    rows = (
        (*names, image_id, int(label), " ".join(map(str, draws)))
        for names, own in predictions.items()
        for image_id, label, draws in zip(ids, labels, own, strict=True)
    )
    write_csv(path, ("method", "attack", "id", "label", "predictions"), rows)
