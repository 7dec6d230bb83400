"""A report as one HTML file that needs nothing else."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unperturb._util.files import atomic_write
from unperturb._util.words import duration
from unperturb.attacks.registry import CLEAN
from unperturb.defences.registry import BARE
from unperturb.evaluation.reports.markup import render
from unperturb.evaluation.reports.tables import (
    UPPER_BOUND,
    budget_rows,
    footnotes,
    hardware_text,
    measure,
    percent,
    subject,
    threat_text,
)
from unperturb.evaluation.reports.verdict import rows_by_attacker

_THUMBNAIL = 112


class Thumbnail(NamedTuple):
    """An input, what the model saw of it if that differs, and the model's answer."""

    given: str
    seen: str | None
    answer: str
    right: bool


@dataclass
class Gallery:
    """The same few images under each method and attack. `headings` has each one's right answer."""

    headings: Sequence[str]
    rows: dict[str, dict[str, list[Thumbnail]]] = field(default_factory=dict)

    def add(
        self,
        method: str,
        attack: str,
        given: NDArray[Any],
        seen: NDArray[Any],
        answers: Sequence[str],
        right: Sequence[bool],
    ) -> None:
        cells = self.rows.setdefault(method, {}).setdefault(attack, [])
        for before, after, answer, is_right in zip(given, seen, answers, right, strict=True):
            changed = after.ndim == 3 and len(after) in (1, 3) and not np.array_equal(before, after)
            cells.append(Thumbnail(_thumbnail(before), _thumbnail(after) if changed else None, answer, is_right))


def write_page(
    path: Path, report: Mapping[str, Any], gallery: Gallery, seconds: float, chart: bytes | None
) -> None:
    """`chart` is the PNG of accuracy against eps, if the run has several budgets."""
    bars = {method: _bars(report, method) for method in report["methods"]}
    page = _render(
        "report", report, bars=bars, gallery=gallery, time=duration(seconds), chart=chart and data_url(chart)
    )
    with atomic_write(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def summary_html(report: Mapping[str, Any]) -> str:
    """The verdict, the warnings and the table, for a notebook."""
    return _render("summary", report)


def _bars(report: Mapping[str, Any], method: str) -> list[tuple[str, str, Any]]:
    """The chart's bars for one method: each one's colour class, its caption and its row."""
    own = rows_by_attacker(report, method)
    attacked = [
        ("unaware", "Attacker does not know it", own.unaware),
        ("unaware", "Attacker queries it", own.querying),
        ("aware", "Attacker knows it", own.aware),
        ("unaware", "Saved attack", own.saved),
    ]
    bars = [
        (CLEAN, "Clean images", own.clean),
        *([("aware", "Attacked", own.worst)] if method == BARE else attacked),
    ]
    return [bar for bar in bars if bar[2]]


def _render(name: str, report: Mapping[str, Any], **more: Any) -> str:
    contents: dict[str, Any] = {
        "report": report,
        "threat": threat_text(report),
        "measure": measure(report),
        "upper_bound": UPPER_BOUND,
    }
    contents |= {"footnotes": list(footnotes(report)), "budget_rows": budget_rows(report), **more}
    filters: dict[str, Any] = {"percent": percent, "subject": subject, "hardware": hardware_text}
    return render("unperturb.evaluation.reports", f"{name}.html", contents, filters)


def _thumbnail(image: NDArray[Any]) -> str:
    levels = np.rint(255 * image.clip(0, 1)).astype(np.uint8)
    picture = Image.fromarray(levels[0] if len(levels) == 1 else levels[:3].transpose(1, 2, 0))
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return data_url(buffer.getvalue())


def data_url(content: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(content).decode()
