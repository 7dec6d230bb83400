"""Gathers the images that an experiment's grid or heat map draws."""

from collections.abc import Iterator, Mapping

import torch
from matplotlib.figure import Figure

from unperturb.errors import UnperturbError
from unperturb.evaluation.plan import BARE
from unperturb.keys import Key
from unperturb.purification.purifier import Purifier
from unperturb.reports.page import Gallery
from unperturb.reproduction import figures
from unperturb.reproduction.bench import Bench
from unperturb.reproduction.cells import Cell, Place
from unperturb.reproduction.figures import Strip


def draw_grid(cells: Mapping[Place, Cell], benches: Mapping[str, Bench]) -> Figure:
    """What the classifier saw in each cell, over its answer."""
    strips = []
    for (row, column), cell in cells.items():
        bench = benches[cell.classifier]
        sample = bench.sample
        names = Gallery([], sample.class_names)
        answers = bench.outcome(cell)["predictions"][sample.shown, 0]
        captions = [
            (names.name(answer), bool(answer == label))
            for answer, label in zip(answers.tolist(), sample.labels[sample.shown], strict=True)
        ]
        strips.append(Strip(f"{row}\n{column}", [seen for _, _, seen in bench.shown(cell)], captions))
    return figures.image_grid(strips)


def draw_noise_maps(cells: Mapping[Place, Cell], benches: Mapping[str, Bench]) -> Figure:
    """MANI-Pure's §D.3: the noise that each method would add to an attacked image, less the attack's own."""
    attacked = {place: cell for place, cell in cells.items() if cell.attack and cell.method.source != BARE}
    strips = [Strip(row, list(_differences(benches[cell.classifier], cell))) for (row, _), cell in attacked.items()]
    if not strips:
        raise UnperturbError("a noise map needs a cell with a method and an attack")
    first = next(iter(attacked.values()))
    pictures = Strip("clean", [clean for clean, _, _ in benches[first.classifier].shown(first)])
    return figures.noise_maps(pictures, strips)


def _differences(bench: Bench, cell: Cell) -> Iterator[torch.Tensor]:
    purifier = bench.purifier(cell)
    if not isinstance(purifier, Purifier):
        raise UnperturbError(f"a noise map needs a method that adds noise, which {cell.method_name} may not")
    first = purifier.rounds[0]
    for number, (clean, given, _) in enumerate(bench.shown(cell)):
        noise = first.noise(2 * given[None] - 1, Key(bench.study.selection.seed, [number]))[0]
        yield first.sigmas[0] / 2 * noise - (given - clean)
