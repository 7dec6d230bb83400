"""Gathers the images that an experiment's grid or heat map draws."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from unperturb.keys import Key
from unperturb.purification.purifier import Purifier, Round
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


def noisy_cells(cells: Mapping[Place, Cell], benches: Mapping[str, Bench]) -> dict[Place, tuple[Cell, Round]]:
    """Those that have both an attack and noise to draw, each with its first round."""
    return {
        place: (cell, purifier.rounds[0])
        for place, cell in cells.items()
        if cell.attack and isinstance(purifier := benches[cell.classifier].purifier(cell), Purifier)
    }


def draw_noise_maps(cells: Mapping[Place, Cell], benches: Mapping[str, Bench]) -> Figure:
    """MANI-Pure's §D.3: the noise that each method would add to an attacked image, less the attack's own."""
    strips = []
    for (row, _), (cell, first) in noisy_cells(cells, benches).items():
        shown, seed = benches[cell.classifier].shown(cell), benches[cell.classifier].study.selection.seed
        differences = [
            first.sigmas[0] / 2 * first.noise(2 * given[None] - 1, Key(seed, [number]))[0] - (given - clean)
            for number, (clean, given, _) in enumerate(shown)
        ]
        strips.append(Strip(row, differences))
    return figures.noise_maps(Strip("clean", [clean for clean, _, _ in shown]), strips)
