"""An experiment from its file to its documents."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from numpy.typing import NDArray

from unperturb.errors import UnperturbError
from unperturb.evaluation import summary
from unperturb.evaluation.checks import Finding, check_masking
from unperturb.evaluation.cost import Cost
from unperturb.evaluation.judge import Arrays
from unperturb.evaluation.plan import BARE, CLEAN
from unperturb.files import write_json
from unperturb.jobs.lineup import Lineup
from unperturb.jobs.study import Selection
from unperturb.loading.settings_files import is_settings_file
from unperturb.reproduction import figures, illustration
from unperturb.reproduction.bench import Bench
from unperturb.reproduction.cast import Cast
from unperturb.reproduction.cells import Cell, Layout, Limits, Place, spelled
from unperturb.reproduction.claims import judge
from unperturb.reproduction.documents import DOCUMENTS, write_documents
from unperturb.reproduction.experiment import Experiment
from unperturb.reproduction.spectrum import measure_spectrum
from unperturb.reproduction.store import Store
from unperturb.runs.folder import RunFolder, refuse_inside_data
from unperturb.runs.workers import Workers

REPORT_VERSION = 1
_DEFENCE_AND_THREAT = ("method", "classifier", "threat")


class Reproduction:
    """Checks everything on construction, and writes nothing before `run`.

    Args:
        models: The spec that the user gives for any of the experiment's roles.
        lineup: For its precision and device.
        store: The folder of finished units, which experiments may share.
    """

    def __init__(
        self,
        name: str,
        experiment: Experiment,
        selection: Selection,
        out: Path,
        *,
        models: Mapping[str, str],
        lineup: Lineup,
        limits: Limits,
        draws: int | None = None,
        store: Path | None = None,
        trust_code: bool = False,
    ) -> None:
        self.name, self.experiment, self.draws = name, experiment, experiment.draws if draws is None else draws
        identity = Path(name).name if is_settings_file(name) else name.lower()
        self.folder = RunFolder(out, {"job": "reproduce", "experiment": identity}, {}, (*DOCUMENTS, "store"))
        self.folder.check()
        self._store = Store(out / "store" if store is None or store.resolve() == out.resolve() else store)
        for path in (out, self._store.units.path):
            refuse_inside_data(path, str(selection.data))
        self._cast = Cast(experiment.models, models)
        self._layout = Layout(experiment, self._cast, limits, trust_code=trust_code)
        self._cells = self._layout.cells
        self._benches = {
            spec: Bench(
                [cell for cell in self._cells.values() if cell.classifier == spec],
                replace(lineup, classifier=spec),
                selection,
                self.draws,
                self._store,
            )
            for spec in dict.fromkeys(cell.classifier for cell in self._cells.values())
        }
        self.study = next(iter(self._benches.values())).study
        self.findings = list(dict.fromkeys(f for bench in self._benches.values() for f in bench.study.findings))
        self.departures = list(dict.fromkeys(self._departures()))
        self._claims = [claim for claim in experiment.claims if self._layout.can_compare(claim.first, claim.second)]
        untested = [claim.text for claim in experiment.claims if claim not in self._claims]
        self.left_out = self._layout.notes + [f"Not tested by this run: {'; '.join(untested)}."] * bool(untested)
        if experiment.figure == "noise-map" and not illustration.noisy_cells(self._cells, self._benches):
            raise UnperturbError("a noise map needs a cell with an attack, and a method that is a recipe")

    def price(self) -> dict[str, Cost]:
        return {unit: cost for bench in self._benches.values() for unit, cost in bench.price().items()}

    def run(
        self, workers: Workers, command: str | None = None, on_saved: Callable[[str], None] = lambda _unit: None
    ) -> dict[str, Any]:
        with self.folder.opened():
            self._store.start()
            for bench in self._benches.values():
                bench.run(workers, on_saved)
            outcomes = {place: self._benches[cell.classifier].outcome(cell) for place, cell in self._cells.items()}
            report = self._report(outcomes, command)
            write_documents(self.folder.path, report, self._figure(report))
            write_json(self.folder.path / "report.json", report)
        return report

    def _departures(self) -> Iterator[str]:
        experiment, sample = self.experiment, self.study.sample
        yield from filter(None, map(self._cast.departure, self._layout.roles))
        if experiment.source is not None:
            if len(sample.ids) < experiment.count and experiment.figure not in ("grid", "noise-map"):
                yield f"{len(sample.ids):,} images, not {experiment.count:,}."
            if self.draws < experiment.draws:
                yield f"{self.draws} {'draw' if self.draws == 1 else 'draws'} an image, not {experiment.draws}."
        if experiment.shape is not None and set(sample.shapes) != {experiment.shape}:
            ours, theirs = (" × ".join(map(str, shape)) for shape in (sample.shapes[0], experiment.shape))
            yield f"Images of {ours}, not {theirs}" + (f" as in {experiment.data}." if experiment.data else ".")
        yield from self._layout.departures
        yield from experiment.departures

    def _report(self, outcomes: Mapping[Place, Arrays], command: str | None) -> dict[str, Any]:
        experiment, description = self.experiment, self.study.description
        results = [self._result(place, outcome) for place, outcome in outcomes.items()]
        scores = {
            place: summary.image_accuracy(outcome, self._benches[self._cells[place].classifier].sample.labels)
            for place, outcome in outcomes.items()
        }
        warnings = [finding._asdict() for finding in self.findings]
        for result, (place, outcome) in zip(results, outcomes.items(), strict=True):
            doubts: list[Finding] = self._benches[self._cells[place].classifier].doubts(self._cells[place], outcome)
            doubts += self._masking(place, scores)
            result["warnings"] = sorted({doubt.code for doubt in doubts})
            warnings += [doubt._replace(method=place[0], attack=place[1])._asdict() for doubt in doubts]
        claims = [
            judge(claim.text, scores[claim.first], scores[claim.second], claim.within) for claim in self._claims
        ]
        spectra = [
            spectrum
            for place, cell in self._cells.items()
            if experiment.figure == "spectrum" and cell.attack
            if (spectrum := measure_spectrum(", ".join(place), self._benches[cell.classifier].pairs(cell)))
        ]
        return {
            "format_version": REPORT_VERSION,
            "experiment": self.name,
            "title": experiment.title,
            "source": experiment.source,
            "results": results,
            "columns": [column.label for column in experiment.columns],
            "rows": [{"label": row.label, "paper": _quoted(row.paper)} for row in experiment.rows],
            "claims": claims + [claim for _, own in spectra for claim in own],
            "spectra": [spectrum for spectrum, _ in spectra],
            "departures": self.departures,
            "notes": [*self.left_out, *experiment.notes],
            "warnings": warnings,
            "models": {name: self._cast.specs[name] for name in self._layout.roles},
            "draws": self.draws,
            **{
                name: description[name]
                for name in ("data", "seed", "batch_size", "precision", "device", "versions")
            },
            "command": command,
        }

    def _masking(self, place: Place, scores: Mapping[Place, NDArray[Any]]) -> Iterator[Finding]:
        """Sets a defence's best exact cell against its other cells under the same threat."""
        cell = self._cells[place]
        rivals = {
            at: other
            for at, other in self._cells.items()
            if other.attack and all(getattr(other, name) == getattr(cell, name) for name in _DEFENCE_AND_THREAT)
        }
        exact = [at for at, other in rivals.items() if _view(other) == "exact"]
        if place == min(exact, key=lambda at: scores[at].mean(), default=None):
            weaker = {f"'{', '.join(at)}'": scores[at] for at in rivals if at not in exact}
            yield from check_masking(scores[place], weaker)

    def _result(self, place: Place, outcome: Arrays) -> dict[str, Any]:
        cell = self._cells[place]
        bench, attack = self._benches[cell.classifier], cell.attack
        row = next(row for row in self.experiment.rows if row.label == place[0])
        quoted = dict(zip((column.label for column in self.experiment.columns), _quoted(row.paper), strict=False))
        method = bench.description(cell)
        return {
            "row": place[0],
            "column": place[1],
            "method": spelled(cell.method),
            "attack": attack.name if attack else CLEAN,
            **summary.scores(outcome, bench.sample.labels),
            "paper": quoted.get(place[1]),
            "view": _view(cell),
            "attack_on": cell.attack_on and spelled(cell.attack_on),
            "attack_settings": attack.settings if attack else None,
            "threat": {"norm": cell.threat.norm, "eps": cell.threat.eps_text} if attack else None,
            "classifier": cell.classifier,
            "denoiser": method.get("denoiser"),
            "precision": method.get("precision"),
            "sigma": method.get("sigma"),
            "calls": 0 if cell.method.source == BARE else method.get("calls"),
        }

    def _figure(self, report: Mapping[str, Any]) -> Figure | None:
        match self.experiment.figure:
            case "curves":
                return figures.curves(self.experiment, report["results"])
            case "grid":
                return illustration.draw_grid(self._cells, self._benches)
            case "noise-map":
                return illustration.draw_noise_maps(self._cells, self._benches)
            case "spectrum" if report["spectra"]:
                return figures.spectra(report["spectra"])
        return None


def _view(cell: Cell) -> str | None:
    if cell.attack is None:
        return None
    return "surrogate" if cell.attack_on and cell.attack.view == "exact" else cell.attack.view


def _quoted(paper: Sequence[float | str]) -> list[float | str | None]:
    return [None if figure == "-" else figure for figure in paper]
