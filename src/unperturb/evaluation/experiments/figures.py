"""An experiment's figure: curves, accuracy against cost, a grid of images, heat maps of noise, or spectra."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter
from matplotlib.transforms import ScaledTranslation
from numpy.typing import NDArray
from torch import Tensor

from unperturb.evaluation.experiments.cells import Place
from unperturb.evaluation.experiments.files import Experiment
from unperturb.evaluation.job import Measurement
from unperturb.evaluation.reports.figures import plain, tidy
from unperturb.evaluation.statistics import judge_shares
from unperturb.purify.noise import Rings

_LOGARITHMIC = 20  # an axis whose ends are further apart than this
_CAPTION_LENGTH = 14
BANDS = 8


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


def image_grid(cells: Mapping[Place, Measurement]) -> Figure:
    """What the classifier saw in each cell, over its answer."""
    strips = {"\n".join(place): list(measurement.shown()) for place, measurement in cells.items()}
    figure, grid = _image_axes(strips, len(next(iter(strips.values()))))
    for strip, row in zip(strips.values(), grid, strict=True):
        for (_, seen, answer, right), axes in zip(strip, row, strict=True):
            _draw(seen, axes)
            text = answer if right else f"✗ {answer}"
            text = plain(text if len(text) <= _CAPTION_LENGTH else f"{text[: _CAPTION_LENGTH - 1]}…")
            axes.set_xlabel(text, fontsize=8, labelpad=2, color="#11692d" if right else "#b3261e")
    return figure


def noise_maps(cells: Mapping[Place, Measurement]) -> Figure:
    """MANI-Pure's §D.3: the noise that each method would add to an attacked image, less the attack's own.

    Each difference is drawn as its mean over the channels. All share a scale, so that rows can be compared.
    """
    planes = []
    for measurement in cells.values():
        setup, sample = measurement.setup, measurement.setup.sample
        batches = sample.read([number for number in range(len(sample.batches)) if sample.shown_rows(number)])
        cleans = [image for batch in batches for image in batch.images[batch.shown]]
        first, strip = setup.rounds(measurement.judge.method)[0], []
        for number, (clean, shown) in enumerate(zip(cleans, measurement.shown(), strict=True)):
            given = torch.from_numpy(shown.given)
            injected = first.sigmas[0] / 2 * first.noise(2 * given[None] - 1, setup.key.with_ids([number]))[0]
            strip.append((injected - (given - clean)).mean(0).numpy())
        planes.append(strip)
    figure, grid = _image_axes(["clean", *(row for row, _ in cells)], len(cleans))
    for clean, axes in zip(cleans, grid[0], strict=True):
        _draw(clean.numpy(), axes)
    limit = float(np.quantile(np.concatenate([np.abs(plane).ravel() for row in planes for plane in row]), 0.995))
    for own, row in zip(planes, grid[1:], strict=True):
        for plane, axes in zip(own, row, strict=True):
            drawn = axes.imshow(plane, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    figure.colorbar(drawn, ax=grid, shrink=0.6, aspect=30, label="injected − adversarial, for pixels in [0, 1]")
    return figure


def _image_axes(labels: Collection[str], columns: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(2 + 1.05 * columns, 0.2 + 1.2 * len(labels)), layout="constrained")
    grid = figure.subplots(len(labels), columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for label, row in zip(labels, grid, strict=True):
        row[0].set_ylabel(plain(label), rotation=0, ha="right", va="center", fontsize=9)
    return figure, grid


def _draw(image: NDArray[Any], axes: Axes) -> None:
    pixels = np.broadcast_to(image.clip(0, 1), (3, *image.shape[1:])).transpose(1, 2, 0)
    axes.imshow(pixels, interpolation="nearest" if max(image.shape) < 128 else "antialiased")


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


def measure_spectrum(
    label: str, pairs: Iterable[tuple[Tensor, Tensor]]
) -> tuple[dict[str, Any], list[dict[str, Any]]] | None:
    """Each band's means, and verdicts on whether the attack favours high and faint bands. None if it did nothing.

    Attacks are compared with white noise. Any noise would look high in frequency beside a natural image.
    """
    parts = [_by_band(clean.cpu(), (attacked - clean).cpu()) for clean, attacked in pairs]
    arrays = [torch.cat(own).numpy() for own in zip(*parts, strict=True)]
    if not (changed := np.isfinite(arrays[2]).all(1)).any():
        return None
    image, perturbation, share, white = (values[changed] for values in arrays)
    halves = {"highest": np.arange(BANDS) >= BANDS // 2, "faintest": image.argsort(1).argsort(1) < BANDS // 2}
    claims = [
        judge_shares(
            f"{label}: the image's {name} four bands hold more of the attack's energy than of white noise's",
            (share * half).sum(1),
            (white * half).sum(1),
        )
        for name, half in halves.items()
    ]
    measured = {"image_modulus": image, "perturbation_modulus": perturbation, "share": share, "white_share": white}
    return {"label": label} | {name: values.mean(0).tolist() for name, values in measured.items()}, claims


def _by_band(clean: Tensor, perturbation: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rings = Rings(clean.shape[2], clean.shape[3], BANDS, clean.device)
    image, change = (torch.fft.rfft2(x.double(), norm="ortho").abs() for x in (clean, perturbation))
    energy = rings.mean(change.square().mean(1)) * rings.sizes
    white = (rings.sizes / rings.sizes.sum()).expand_as(energy)
    return rings.mean(image.mean(1)), rings.mean(change.mean(1)), energy / energy.sum(1, keepdim=True), white
