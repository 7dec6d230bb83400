"""A reproduction's report as HTML, Markdown and LaTeX."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from unperturb._util.files import atomic_write
from unperturb.evaluation.reports.figures import png
from unperturb.evaluation.reports.markup import render
from unperturb.evaluation.reports.page import data_url
from unperturb.evaluation.reports.tables import UPPER_BOUND, measure, percent

_PAGES, _FIGURE = ("report.html", "report.md", "report.tex"), "figure.png"
DOCUMENTS = (*_PAGES, _FIGURE, "report.json")


class OursAndPapers(NamedTuple):
    """What one cell shows. Either figure may be empty."""

    ours: str
    paper: str


class Line(NamedTuple):
    label: str
    calls: str
    entries: list[OursAndPapers]


def table_lines(report: Mapping[str, Any]) -> list[Line]:
    results = {(result["row"], result["column"]): result for result in report["results"]}
    quoted = [row["paper"] or [None] * len(report["columns"]) for row in report["rows"]]
    papers = zip(*map(_aligned, zip(*quoted, strict=True)), strict=True)
    lines = []
    for row, paper in zip(report["rows"], papers, strict=True):
        own = [results.get((row["label"], column)) for column in report["columns"]]
        calls = dict.fromkeys(str(result["calls"]) for result in own if result and result["calls"])
        ours = [percent(result) + " (!)" * bool(result["warnings"]) if result else "" for result in own]
        lines.append(Line(row["label"], " / ".join(calls), list(map(OursAndPapers, ours, paper))))
    return lines


def _aligned(column: Sequence[float | str | None]) -> list[str]:
    """A number in a file loses its last zeros, so each gets as many decimals as the column's longest."""
    decimals = max((len(f"{each:g}".partition(".")[2]) for each in column if isinstance(each, float)), default=0)
    return ["" if x is None else f"{x:.{decimals}f}" if isinstance(x, float) else str(x) for x in column]


def caption(report: Mapping[str, Any]) -> str:
    data = report["data"]
    images = f"{data['count']:,} images of {data['name']}"
    text = f"{measure(report).capitalize()} in % for one draw, on {images}, with 95% intervals."
    quoted = any(row["paper"] for row in report["rows"])
    return text + " The paper's figures are in square brackets." * quoted


def difference(claim: Mapping[str, Any]) -> str:
    low, high = claim["interval"]
    return f"{100 * claim['difference']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})".replace("-", "−")


def cautions(report: Mapping[str, Any]) -> list[str]:
    views = {result["view"] for result in report["results"] if result["method"] != "none"} - {None}
    if views and "exact" not in views:
        return ["No attack here follows the purifier's exact gradient, and one that does may leave far less."]
    return [UPPER_BOUND] if views else []


def write_documents(folder: Path, report: Mapping[str, Any], figure: Figure | None) -> None:
    picture = None if figure is None else png(figure)
    contents = {
        "report": report,
        "lines": table_lines(report),
        "caption": caption(report),
        "attacks": _attacks(report),
        "notes": [*report["notes"], *cautions(report)],
        "warnings": [_warning(warning) for warning in report["warnings"]],
        "difference": difference,
        "figure": picture and data_url(picture),
    }
    files = {name: render(__package__, name, contents).encode(errors="backslashreplace") for name in _PAGES}
    for name, content in (files | ({_FIGURE: picture} if picture else {})).items():
        with atomic_write(folder / name) as file:
            file.write(content)
    if picture is None:
        (folder / _FIGURE).unlink(missing_ok=True)  # an earlier report's


def _warning(warning: Mapping[str, Any]) -> str:
    place = ", ".join(filter(None, (warning["method"], warning["attack"])))
    return f"{place}: {warning['message']}" if place else warning["message"]


def _attacks(report: Mapping[str, Any]) -> list[str]:
    """Each attack with its budget, after the labels that it stands behind."""
    labels: dict[str, list[tuple[str, str]]] = {}
    for result in (result for result in report["results"] if result["threat"]):
        settings = {name: value for name, value in result["attack_settings"].items() if value is not None}
        if result["view"] == "transfer":
            settings.pop("eot", None)  # the bare classifier has no noise
        listed = ", ".join(f"{n} {v:.3g}" if isinstance(v, float) else f"{n} {v}" for n, v in settings.items())
        threat = f"{'ℓ∞' if result['threat']['norm'] == 'linf' else 'ℓ2'} {result['threat']['eps']}"
        labels.setdefault(f"{result['attack']} at {threat}; {listed}", []).append((result["row"], result["column"]))
    lines = []
    for attack, places in labels.items():
        rows, columns = (list(dict.fromkeys(names)) for names in zip(*places, strict=True))
        whole = all(place[1] not in columns for other in labels.values() if other is not places for place in other)
        lines.append(f"{'; '.join(columns if whole else rows)}: {attack}.")
    return lines
