"""The reports' charts."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from unperturb._util.files import atomic_write
from unperturb.evaluation.reports.tables import measure, threat_text
from unperturb.evaluation.scoring.statistics import interval

Report = Mapping[str, Any]


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120, metadata={"Software": "unperturb"})
    return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(png(figure))


def tradeoff_figure(report: Report, candidates: Sequence[tuple[str, Any, Any, Any]], best: str | None) -> Figure:
    """Each candidate starts with its name, its clean row and its worst-case row."""
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    for number, (name, clean, robust, _) in enumerate(candidates):
        x, y, colour = clean["accuracy"], robust["accuracy"], f"C{number}"
        axes.plot(clean["interval"], [y, y], [x, x], robust["interval"], color=colour, alpha=0.25)
        marker, size = ("*", 14) if name == best else ("osD^v"[number // 10 % 5], 7)
        label = plain(name + (" (chosen)" if name == best else ""))
        axes.plot(x, y, marker, color=colour, markersize=size, fillstyle="none", markeredgewidth=1.8, label=label)
    axes.set(xlabel=f"clean {measure(report)}", ylabel=f"{measure(report)} under attack, worst case")
    attacks = f"{', '.join(report['attacks'])} at {threat_text(report)}"
    axes.set_title(plain(f"{report['data']['count']} tuning images, 95% intervals\n{attacks}"), fontsize=10)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
        axis.set_major_locator(MaxNLocator(steps=[1, 2, 5, 10]))
    tidy(axes)
    figure.legend(loc="outside right upper", frameon=False, fontsize=8, ncols=1 + len(candidates) // 30)
    return figure


def certified_figure(report: Report, method: str, certified: NDArray[Any]) -> Figure:
    """`certified` is each image's radius, or −∞ if its class was not the true one."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, largest = figure.subplots(), report["largest_radius"]
    radii = np.unique([0, *certified[certified > 0], 1.1 * largest])
    axes.step(radii, [np.mean(certified >= radius) for radius in radii], where="pre")
    low, high = np.transpose([interval(certified >= radius) for radius in radii])
    axes.fill_between(radii, low, high, step="pre", alpha=0.15)
    axes.axvline(largest, color="grey", linestyle=":", label=f"the most that {report['draws']:,} draws can certify")
    axes.set(
        xlabel="ℓ2 radius, for pixels in [0, 1]",
        ylabel=f"certified {measure(report)}",
        xlim=(0, 1.1 * largest),
        ylim=(0, 1.02),
    )
    noise = f"pixel noise {report['pixel_sigma']:.3g}, α = {report['alpha']:g}"
    axes.set_title(plain(f"{method}, {noise}: {len(certified)} images, 95% interval"), fontsize=10)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, loc="lower left")
    tidy(axes)
    return figure


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)


def plain(text: str) -> str:
    """matplotlib takes text between dollar signs for mathematics, and fails on a file name's stray bytes."""
    return text.encode(errors="backslashreplace").decode().replace("$", r"\$")
