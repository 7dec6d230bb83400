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
from unperturb.attacks.registry import INSIDER, YOUR_MODEL
from unperturb.defences.registry import BARE
from unperturb.evaluation.reports.tables import budget_curve, measure, threat_text
from unperturb.evaluation.statistics import interval

Report = Mapping[str, Any]


def save_figure(figure: Figure, path: Path) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=120, metadata={"Software": "unperturb"})
    with atomic_write(path) as file:
        file.write(buffer.getvalue())
    return buffer.getvalue()


def budget_figure(report: Report) -> Figure:
    """Each method's worst case against eps and, where an insider was tried too, its figure against your-model."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes, budgets = figure.subplots(), report["budgets"]
    for number, method in enumerate(report["methods"]):
        eps, rows = zip(*budget_curve(report, method), strict=True)
        colour, label = ("dimgrey", "no defence") if method == BARE else (f"C{number - 1}", plain(method))
        axes.plot(eps, [row["accuracy"] for row in rows], "o-", color=colour, label=f" {label}", clip_on=False)
        axes.fill_between(
            eps, *np.transpose([row["interval"] for row in rows]), color=colour, alpha=0.12, linewidth=0
        )
        tried = {row["attacker"] for row in report["attackers"] if row["method"] == method}
        if method != BARE and tried >= {YOUR_MODEL, INSIDER}:
            own = ([row for row in each["results"] if row["method"] == method] for each in budgets)
            lowest = [min(row["accuracy"] for row in each if row["attacker"] == YOUR_MODEL) for each in own]
            dotted = f" {label}, against {YOUR_MODEL}"
            axes.plot(eps, [rows[0]["accuracy"], *lowest], ".:", color=colour, label=dotted, clip_on=False)
    largest, ticks = budgets[-1]["eps_value"], {0.0: "0"}
    for budget in budgets:
        if budget["eps_value"] - max(ticks) > largest / 15:  # or the labels would overlap
            ticks[budget["eps_value"]] = budget["eps"]
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(
        xlabel=f"eps in {threat_text(report['threat']).split()[0]}",
        ylabel=measure(report),
        xlim=(0, largest),
        ylim=(0, 1),
    )
    axes.set_title(f"The worst case at each budget: {report['data']['count']:,} images, 95% intervals", fontsize=10)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    tidy(axes)
    figure.legend(loc="outside lower center", frameon=False, fontsize=8, ncols=2)
    return figure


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
    attacks = f"{', '.join(report['attacks'])} at {threat_text(report['threat'])}"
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
