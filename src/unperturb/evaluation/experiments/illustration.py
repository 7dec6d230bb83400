"""Gathers the images that an experiment's grid or heat map draws."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from unperturb.evaluation.experiments import figures
from unperturb.evaluation.experiments.cell_runner import CellRunner
from unperturb.evaluation.experiments.cells import Cell, Place
from unperturb.evaluation.experiments.figures import Strip
from unperturb.keys import Key
from unperturb.purify.rounds import Round


def draw_grid(cells: Mapping[Place, Cell], runners: Mapping[str, CellRunner]) -> Figure:
    """What the classifier saw in each cell, over its answer."""
    strips = []
    for (row, column), cell in cells.items():
        runner = runners[cell.classifier]
        sample, outcome = runner.sample, runner.outcome(cell)
        answers, right = (outcome[name][sample.shown, 0] for name in ("predictions", "right"))
        captions = [(sample.reference.text(a, named=True), bool(r)) for a, r in zip(answers, right, strict=True)]
        strips.append(Strip(f"{row}\n{column}", [seen for _, _, seen in runner.shown(cell)], captions))
    return figures.image_grid(strips)


def noisy_cells(cells: Mapping[Place, Cell], runners: Mapping[str, CellRunner]) -> dict[Place, tuple[Cell, Round]]:
    """Those that have both an attack and noise to draw, each with its first round."""
    return {
        place: (cell, rounds[0])
        for place, cell in cells.items()
        if cell.attack and (rounds := runners[cell.classifier].rounds(cell))
    }


def draw_noise_maps(cells: Mapping[Place, Cell], runners: Mapping[str, CellRunner]) -> Figure:
    """MANI-Pure's §D.3: the noise that each method would add to an attacked image, less the attack's own."""
    strips = []
    for (row, _), (cell, first) in noisy_cells(cells, runners).items():
        shown, setup = runners[cell.classifier].shown(cell), runners[cell.classifier].setup
        key = Key(setup.seed, generator=setup.conventions.generator)
        differences = [
            first.sigmas[0] / 2 * first.noise(2 * given[None] - 1, key.with_ids([number]))[0] - (given - clean)
            for number, (clean, given, _) in enumerate(shown)
        ]
        strips.append(Strip(row, differences))
    return figures.noise_maps(Strip("clean", [clean for clean, _, _ in shown]), strips)
