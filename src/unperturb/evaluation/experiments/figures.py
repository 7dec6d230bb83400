"""An experiment's figure: curves, accuracy against cost, a grid of images, heat maps of noise, or spectra."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter
from matplotlib.transforms import ScaledTranslation
from torch import Tensor

from unperturb.evaluation.experiments.experiment import Experiment
from unperturb.evaluation.reports.figures import plain, tidy

_LOGARITHMIC = 20  # an axis whose ends are further apart than this
_CAPTION_LENGTH = 14


class Strip(NamedTuple):
    """One row of a grid. Each image may have a caption, and whether that is the right answer."""

    label: str
    images: Sequence[Tensor]
    captions: Sequence[tuple[str, bool]] = ()


def curves(experiment: Experiment, results: Sequence[Mapping[str, Any]]) -> Figure:
    """With x in the rows, each column is a panel; with x in the columns, there is one."""
    rows = {row.label: row for row in experiment.rows}
    columns = {column.label: column for column in experiment.columns}
    along_rows = all(row.x for row in experiment.rows)
    points: dict[tuple[str, str], dict[str, list[tuple[float, Mapping[str, Any]]]]] = {}
    for result in results:
        row, column = rows[result["row"]], columns[result["column"]]
        for axis, x in (row.x if along_rows else column.x).items():
            panel = points.setdefault((axis, column.label if along_rows else ""), {})
            panel.setdefault(row.line or ("" if along_rows else row.label), []).append((x, result))
    axes_names, titles, lines = (
        list(dict.fromkeys(names))
        for names in (*zip(*points, strict=True), [line for panel in points.values() for line in panel])
    )
    figure = Figure(figsize=(1.6 + 4.2 * len(titles), 3.3 * len(axes_names)), layout="constrained")
    grid = figure.subplots(len(axes_names), len(titles), squeeze=False, sharey="col")
    handles = {}
    for (axis, title), panel in points.items():
        axes = grid[axes_names.index(axis), titles.index(title)]
        for line, own in panel.items():
            x, measured = zip(*sorted(own, key=lambda point: point[0]), strict=True)
            colour, marker = f"C{lines.index(line)}", "osD^v"[lines.index(line) % 5]
            accuracy, bounds = ([each[name] for each in measured] for name in ("accuracy", "interval"))
            (handles[line],) = axes.plot(x, accuracy, color=colour, marker=marker, markersize=4, fillstyle="none")
            axes.fill_between(x, *np.transpose(bounds), color=colour, alpha=0.15, linewidth=0)
        everywhere = sorted({x for own in panel.values() for x, _ in own})
        if everywhere[0] > 0 and everywhere[-1] > _LOGARITHMIC * everywhere[0]:
            axes.set_xscale("log")
            axes.set_xticks(everywhere, [f"{x:g}" for x in everywhere])
            axes.minorticks_off()
        axes.set(xlabel=plain(axis), ylabel="accuracy", title=plain(title))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        tidy(axes)
    if any(lines):
        figure.legend(handles.values(), map(plain, handles), loc="outside right upper", frameon=False)
    return figure


def accuracy_against_cost(results: Sequence[Mapping[str, Any]]) -> Figure:
    """A panel for each column, and in it a point for each row, with its interval. Some methods make no calls."""
    rows, columns = (list(dict.fromkeys(result[key] for result in results)) for key in ("row", "column"))
    figure = Figure(figsize=(2 + 4.2 * len(columns), 4), layout="constrained")
    panels, handles = figure.subplots(1, len(columns), squeeze=False, sharex=True, sharey=True)[0], {}
    for column, axes in zip(columns, panels, strict=True):
        own = [result for result in results if result["column"] == column]
        for result in own:
            calls, number = result["calls"] or 0, rows.index(result["row"])
            tied = [each for each in own if (each["calls"] or 0) == calls]
            # Points of equal cost stand side by side, so that none hides another.
            shift = ScaledTranslation((tied.index(result) - (len(tied) - 1) / 2) / 10, 0, figure.dpi_scale_trans)
            style = {"color": f"C{number}", "transform": axes.transData + shift, "clip_on": False}
            axes.plot([calls, calls], result["interval"], linewidth=1, **style)
            (handles[result["row"]],) = axes.plot(calls, result["accuracy"], "osD^vP*"[number % 7], **style)
        axes.set_xscale("symlog", linthresh=1, linscale=0.5)
        axes.set(xlabel="calls of the denoiser for one image", title=plain(column), ylim=(0, 1))
        axes.set_xlim(-0.5, 2 * max(result["calls"] or 1 for result in results))
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        tidy(axes)
    panels[0].set_ylabel("accuracy")
    figure.legend(handles.values(), map(plain, handles), loc="outside right upper", frameon=False)
    return figure


def image_grid(strips: Sequence[Strip]) -> Figure:
    figure, grid = _cells(strips)
    for strip, row in zip(strips, grid, strict=True):
        for image, axes in zip(strip.images, row, strict=True):
            pixels = image.clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0)
            axes.imshow(pixels.numpy(), interpolation="nearest" if max(image.shape) < 128 else "antialiased")
        for (caption, right), axes in zip(strip.captions, row, strict=False):
            text = caption if right else f"✗ {caption}"
            text = plain(text if len(text) <= _CAPTION_LENGTH else f"{text[: _CAPTION_LENGTH - 1]}…")
            axes.set_xlabel(text, fontsize=8, labelpad=2, color="#11692d" if right else "#b3261e")
    return figure


def noise_maps(pictures: Strip, differences: Sequence[Strip]) -> Figure:
    """Each difference is drawn as its mean over the channels. All share a scale, so that rows can be compared."""
    figure, grid = _cells([pictures, *differences])
    for image, axes in zip(pictures.images, grid[0], strict=True):
        axes.imshow(image.clamp(0, 1).expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation="nearest")
    planes = [[image.mean(0).numpy() for image in strip.images] for strip in differences]
    limit = float(np.quantile(np.concatenate([np.abs(plane).ravel() for row in planes for plane in row]), 0.995))
    for own, row in zip(planes, grid[1:], strict=True):
        for plane, axes in zip(own, row, strict=True):
            drawn = axes.imshow(plane, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    figure.colorbar(drawn, ax=grid, shrink=0.6, aspect=30, label="injected − adversarial, for pixels in [0, 1]")
    return figure


def spectra(measured: Sequence[Mapping[str, Any]]) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    modulus, share = figure.subplots(1, 2)
    bands = np.arange(1, len(measured[0]["share"]) + 1)
    modulus.plot(bands, measured[0]["image_modulus"], color="black", marker=".", label="clean images")
    share.plot(bands, measured[0]["white_share"], color="grey", linestyle="--", label="white noise")
    for each in measured:
        modulus.plot(bands, each["perturbation_modulus"], marker="o", label=plain(each["label"]))
        share.plot(bands, each["share"], marker="o")
    modulus.set(ylabel="mean modulus", yscale="log")
    share.set(ylabel="share of the energy", ylim=(0, None))
    share.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (modulus, share):
        axes.set(xlabel="band, from low frequencies to high", xticks=bands)
        tidy(axes)
    figure.legend(loc="outside upper center", frameon=False, ncols=4, fontsize=9)
    return figure


def _cells(strips: Sequence[Strip]) -> tuple[Figure, Any]:
    columns = len(strips[0].images)
    figure = Figure(figsize=(2 + 1.05 * columns, 0.2 + 1.2 * len(strips)), layout="constrained")
    grid = figure.subplots(len(strips), columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for strip, row in zip(strips, grid, strict=True):
        row[0].set_ylabel(plain(strip.label), rotation=0, ha="right", va="center", fontsize=9)
    return figure, grid
