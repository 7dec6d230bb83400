"""An experiment from its file to its documents."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from numpy.typing import NDArray

from unperturb._util.files import expand_home, real_path, write_json
from unperturb.attacks.registry import CLEAN
from unperturb.defences.registry import BARE
from unperturb.defences.settings_files import is_settings_file
from unperturb.errors import UnperturbError
from unperturb.evaluation.experiments import figures, illustration
from unperturb.evaluation.experiments.cell_runner import CellRunner
from unperturb.evaluation.experiments.cells import Grid, Place, spelled
from unperturb.evaluation.experiments.claims import judge
from unperturb.evaluation.experiments.documents import DOCUMENTS, write_documents
from unperturb.evaluation.experiments.experiment import Experiment
from unperturb.evaluation.experiments.roles import Roles
from unperturb.evaluation.experiments.spectrum import measure_spectrum
from unperturb.evaluation.experiments.store import Store
from unperturb.evaluation.options import ReproduceConfig
from unperturb.evaluation.runner.folder import RunFolder, refuse_inside_data, stored_conventions
from unperturb.evaluation.runner.job import Job, Phase
from unperturb.evaluation.runner.setup import Sampling
from unperturb.evaluation.scoring import summary
from unperturb.evaluation.scoring.checks import Finding, check_masking
from unperturb.evaluation.scoring.judge import Arrays

REPORT_VERSION = 1
_DEFENCE_AND_THREAT = ("method", "classifier", "threat")


class Reproduction(Job):
    """An experiment is a grid of evaluations, whose units go to a store that experiments may share."""

    def __init__(self, name: str, experiment: Experiment, config: ReproduceConfig) -> None:
        out = expand_home(config.out or "")
        identity, conventions = Path(name).name if is_settings_file(name) else name.lower(), stored_conventions(out)
        experiment = experiment.in_format_1() if conventions.version == 1 else experiment
        self.name, self.experiment, self.draws = name, experiment, config.draws or experiment.draws
        self.folder = RunFolder(
            out, {"job": "reproduce", "experiment": identity}, (*DOCUMENTS, "store"), conventions
        )
        self.folder.check()
        store = expand_home(config.store or out)
        self._store = Store(out / "store" if real_path(store) == real_path(out) else store)
        defaults, kept = conventions.defaults, self._store.units.conventions
        conventions = conventions._replace(version=kept.version, generator=kept.generator)
        for path in (out, self._store.units.path):
            refuse_inside_data(path, config.data)
        self._roles = Roles(experiment.models, config.specs, trust_code=config.trust_code)
        self._grid = Grid(experiment, self._roles, config, defaults)
        self._cells, sampling = self._grid.cells, Sampling(experiment.count, experiment.size)
        self._runners = {}
        for spec in dict.fromkeys(cell.classifier for cell in self._cells.values()):
            cells = [cell for cell in self._cells.values() if cell.classifier == spec]
            self._runners[spec] = CellRunner(cells, config, sampling, conventions, self.draws, self._store)
        self.setup = next(iter(self._runners.values())).setup
        self.findings = list(dict.fromkeys(f for runner in self._runners.values() for f in runner.setup.findings))
        self.departures = list(dict.fromkeys(self._departures()))
        self._claims = [claim for claim in experiment.claims if self._grid.can_compare(claim.first, claim.second)]
        untested = [claim.text for claim in experiment.claims if claim not in self._claims]
        self.left_out = self._grid.notes + [f"Not tested by this run: {'; '.join(untested)}."] * bool(untested)
        if experiment.figure == "noise-map" and not illustration.noisy_cells(self._cells, self._runners):
            raise UnperturbError("a noise map needs a cell with an attack, and a method that is a recipe")

    def start(self) -> None:
        self._store.start()

    def phases(self) -> Iterator[Phase]:
        return (phase for runner in self._runners.values() for phase in runner.phases())

    def report(self, command: str | None) -> dict[str, Any]:
        outcomes = {place: self._runners[cell.classifier].outcome(cell) for place, cell in self._cells.items()}
        report = self._report(outcomes, command)
        write_documents(self.folder.path, report, self._figure(report))
        write_json(self.folder.path / "report.json", report)
        return report

    def _departures(self) -> Iterator[str]:
        experiment, sample = self.experiment, self.setup.sample
        yield from filter(None, map(self._roles.departure, self._grid.roles))
        if experiment.source is not None:
            if len(sample.ids) < experiment.count and experiment.figure not in ("grid", "noise-map"):
                yield f"{len(sample.ids):,} images, not {experiment.count:,}."
            if self.draws < experiment.draws:
                yield f"{self.draws} {'draw' if self.draws == 1 else 'draws'} an image, not {experiment.draws}."
        if experiment.shape is not None and set(sample.shapes) != {experiment.shape}:
            ours, theirs = (" × ".join(map(str, shape)) for shape in (sample.shapes[0], experiment.shape))
            yield f"Images of {ours}, not {theirs}" + (f" as in {experiment.data}." if experiment.data else ".")
        yield from self._grid.departures
        yield from experiment.departures

    def _report(self, outcomes: Mapping[Place, Arrays], command: str | None) -> dict[str, Any]:
        experiment, description = self.experiment, self.setup.description
        results = [self._result(place, outcome) for place, outcome in outcomes.items()]
        scores = {place: summary.image_accuracy(outcome) for place, outcome in outcomes.items()}
        warnings = [finding._asdict() for finding in self.findings]
        for result, (place, outcome) in zip(results, outcomes.items(), strict=True):
            findings: list[Finding] = self._runners[self._cells[place].classifier].findings(
                self._cells[place], outcome
            )
            findings += self._masking(place, scores)
            result["warnings"] = sorted({finding.code for finding in findings})
            warnings += [finding._replace(method=place[0], attack=place[1])._asdict() for finding in findings]
        claims = [
            judge(claim.text, scores[claim.first], scores[claim.second], claim.within) for claim in self._claims
        ]
        spectra = [
            spectrum
            for place, cell in self._cells.items()
            if experiment.figure == "spectrum" and cell.attack
            if (spectrum := measure_spectrum(", ".join(place), self._runners[cell.classifier].pairs(cell)))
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
            "models": {name: self._roles.specs[name] for name in self._grid.roles},
            "draws": self.draws,
            **{
                name: description[name]
                for name in ("reference", "data", "seed", "batch_size", "precision", "versions")
            },
            **self.hardware(),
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
        exact = [at for at, other in rivals.items() if self._runners[other.classifier].view(other) == "exact"]
        if place == min(exact, key=lambda at: scores[at].mean(), default=None):
            weaker = {f"'{', '.join(at)}'": scores[at] for at in rivals if at not in exact}
            yield from check_masking(scores[place], weaker)

    def _result(self, place: Place, outcome: Arrays) -> dict[str, Any]:
        cell = self._cells[place]
        runner, attack = self._runners[cell.classifier], cell.attack
        row = next(row for row in self.experiment.rows if row.label == place[0])
        quoted = dict(zip((column.label for column in self.experiment.columns), _quoted(row.paper), strict=False))
        method = runner.description(cell)
        return {
            "row": place[0],
            "column": place[1],
            "method": spelled(cell.method),
            "attack": attack.name if attack else CLEAN,
            **summary.scores(outcome),
            "paper": quoted.get(place[1]),
            "view": runner.view(cell),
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
            case "cost":
                return figures.accuracy_against_cost(report["results"])
            case "grid":
                return illustration.draw_grid(self._cells, self._runners)
            case "noise-map":
                return illustration.draw_noise_maps(self._cells, self._runners)
            case "spectrum" if report["spectra"]:
                return figures.spectra(report["spectra"])
        return None


def _quoted(paper: Sequence[float | str]) -> list[float | str | None]:
    return [None if figure == "-" else figure for figure in paper]
