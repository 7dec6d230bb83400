"""An experiment as a list of measurements, one for each cell, and a table of their results.

- `report.html`, `report.md` and `report.tex` have the table, the verdicts on its claims and its departures.
- `figure.png` is the experiment's figure, if it has one. A grid shows your data.
- `store` is a folder of finished work, which other experiments can share.
- `experiment`, `title`, `source` and `notes`, in `report.json`, say what the experiment is.
- `rows` and `columns` have each `label`, and a row has the `paper`'s figures.
- `results` has the scores of `evaluate` for each cell. It adds the cell's `row`, `column`, `paper` figure and
  `calls`, and its `threat`, `attack_settings`, `attack_on`, `classifier`, `denoiser`, `precision` and `sigma`.
- `claims` has each one's `text`, any margin `within`, the paired `difference` and the `verdict`.
- `spectra` has an attack's energy in each band, for the experiments on that.
- `models` and `departures` say which models ran, and how the run differs from the paper.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from numpy.typing import NDArray

from unperturb import migrate
from unperturb._util.files import expand_home, real_path, write_json
from unperturb.attacks.registry import CLEAN
from unperturb.defences.methods import Method
from unperturb.defences.registry import BARE
from unperturb.defences.settings_files import is_settings_file
from unperturb.errors import UnperturbError
from unperturb.evaluation import checks, statistics
from unperturb.evaluation.experiments import figures
from unperturb.evaluation.experiments.cells import Cell, Cells, Place, Roles, spelled
from unperturb.evaluation.experiments.files import Experiment
from unperturb.evaluation.folder import RunFolder, Store, refuse_inside_data, stored_start
from unperturb.evaluation.job import Job, Measurement, Unit, in_order
from unperturb.evaluation.judge import Arrays, view_of
from unperturb.evaluation.options import ReproduceConfig
from unperturb.evaluation.reports.documents import write_experiment
from unperturb.evaluation.setup import Sampling, Setup
from unperturb.identity import as_data, short_hash

REPORT_VERSION = 1
_DEFENCE_AND_THREAT = ("method", "classifier", "threat")


class Reproduction(Job):
    """Its units go to a store that experiments may share, so they are named by all that they depend on."""

    outputs = ("report.html", "report.md", "report.tex", "figure.png", "report.json")

    def __init__(self, name: str, experiment: Experiment, config: ReproduceConfig) -> None:
        out, store = expand_home(config.out or ""), expand_home(config.store or config.out or "")
        defaults, _ = stored_start(out)
        self.name, self.draws = name, config.draws or experiment.draws
        self.experiment = experiment = defaults.experiment(experiment)
        settings = {"job": "reproduce", "experiment": Path(name).name if is_settings_file(name) else name.lower()}
        self.folder = RunFolder(out, settings, (*self.outputs, "store"), defaults)
        self.folder.check()
        self._store = Store(out / "store" if real_path(store) == real_path(out) else store)
        for path in (out, self._store.units.path):
            refuse_inside_data(path, config.data)
        self._roles = Roles(experiment.models, config.specs, trust_code=config.trust_code)
        self._cells = cells = Cells(experiment, self._roles, config, defaults)

        methods: dict[str, dict[str, Method]] = {cell.classifier: {BARE: Method(BARE)} for cell in cells.values()}
        for cell in cells.values():
            methods[cell.classifier] |= {_name(each): each for each in (cell.method, cell.attack_on) if each}
        sampling = Sampling(experiment.count, experiment.size)
        stores = self._store.units.defaults
        defaults = replace(defaults, generator=stores.generator, sprints=stores.sprints)
        self._setups = {spec: Setup(config, spec, own, sampling, defaults) for spec, own in methods.items()}
        self.setup = next(iter(self._setups.values()))
        self._needed: list[Measurement] = []  # also the attacks that no cell shows
        self._measurements = {place: self._measurement(cell) for place, cell in cells.items()}

        self.findings = list(dict.fromkeys(each for setup in self._setups.values() for each in setup.findings))
        self.departures = list(dict.fromkeys(self._departures()))
        self._claims = [claim for claim in experiment.claims if cells.can_compare(claim.first, claim.second)]
        untested = [claim.text for claim in experiment.claims if claim not in self._claims]
        self.left_out = cells.notes + [f"Not tested by this run: {'; '.join(untested)}."] * bool(untested)
        if experiment.figure == "noise-map" and not self._noisy():
            raise UnperturbError("a noise map needs a cell with an attack, and a method that is a recipe")

    def _measurement(self, cell: Cell) -> Measurement:
        setup, method, attack = self._setups[cell.classifier], _name(cell.method), cell.attack
        setup.check_attackable(cell.threat, attack is not None)
        defence, settings = setup.models.defences[method], setup.settings()
        if attack and attack.entry.tailored and (attack.name not in defence.tailored_attacks or cell.attack_on):
            raise UnperturbError(f"{attack.name} is for another kind of defence than {cell.method.source}")
        judge, given = setup.judge(method, attack.name if attack else CLEAN, attack, cell.threat, self.draws), None
        described = settings["methods"][method]
        if cell.method.entry and cell.method.entry.denoises:  # so that tables share it, however they spell it
            described |= {"method": None, "settings": as_data(setup.rounds(method))}
        inputs = settings | {
            "methods": described,
            "draws": defence.draws(self.draws),
            "attack": [attack.name, attack.settings, str(cell.threat)] if attack else CLEAN,
        }
        attacked = Method(BARE) if attack and attack.view == "transfer" else cell.attack_on
        if attack and attacked and _name(attacked) != method:
            maker = self._measurement(replace(cell, method=attacked, attack_on=None))
            judge, given = replace(judge, part="score"), maker.attacked
            inputs |= {} if attack.view == "transfer" else {"images from": maker.name.partition("-")[0]}
        probes = [numbers or [] for each in (BARE, method) for numbers in setup.probes.get(each, [[]])]
        inputs, probes = migrate.store_identity(self._store.units.defaults, setup, method, inputs, probes)
        name = self._store.name(short_hash(inputs, 20), probes)
        self._needed.append(Measurement(judge, setup, self._store.units, name + "-{batch:05}", given))
        return self._needed[-1]

    def start(self) -> None:
        self._store.start()

    def steps(self) -> Iterator[Sequence[Unit]]:
        for setup in self._setups.values():
            yield from in_order(each for each in self._needed if each.setup is setup)

    def _departures(self) -> Iterator[str]:
        experiment, sample = self.experiment, self.setup.sample
        yield from filter(None, map(self._roles.departure, self._cells.roles))
        if experiment.source is not None:
            if len(sample.ids) < experiment.count and experiment.figure not in ("grid", "noise-map"):
                yield f"{len(sample.ids):,} images, not {experiment.count:,}."
            if self.draws < experiment.draws:
                yield f"{self.draws} {'draw' if self.draws == 1 else 'draws'} an image, not {experiment.draws}."
        if experiment.shape is not None and set(sample.shapes) != {experiment.shape}:
            ours, theirs = (" × ".join(map(str, shape)) for shape in (sample.shapes[0], experiment.shape))
            yield f"Images of {ours}, not {theirs}" + (f" as in {experiment.data}." if experiment.data else ".")
        yield from self._cells.departures
        yield from experiment.departures

    def report(self, command: str | None) -> dict[str, Any]:
        experiment, description = self.experiment, self.setup.description
        outcomes = {place: measurement.outcome() for place, measurement in self._measurements.items()}
        scores = {place: statistics.image_accuracy(outcome) for place, outcome in outcomes.items()}
        findings = {
            place: [*self._findings(place, outcomes[place]), *self._masking(place, scores)] for place in scores
        }
        raised = (each._replace(method=at[0], attack=at[1]) for at, own in findings.items() for each in own)
        claims = [
            statistics.judge_claim(claim.text, scores[claim.first], scores[claim.second], claim.within)
            for claim in self._claims
        ]
        spectra = [
            spectrum
            for place, own in self._measurements.items()
            if experiment.figure == "spectrum" and own.judge.attack
            if (spectrum := figures.measure_spectrum(", ".join(place), own.pairs()))
        ]
        described = ("reference", "data", "seed", "batch_size", "precision", "versions")
        report = {
            "format_version": REPORT_VERSION,
            "experiment": self.name,
            "title": experiment.title,
            "source": experiment.source,
            "results": [self._result(place, outcomes[place], findings[place]) for place in outcomes],
            "columns": [column.label for column in experiment.columns],
            "rows": [{"label": row.label, "paper": _quoted(row.paper)} for row in experiment.rows],
            "claims": claims + [claim for _, own in spectra for claim in own],
            "spectra": [spectrum for spectrum, _ in spectra],
            "departures": self.departures,
            "notes": [*self.left_out, *experiment.notes],
            "warnings": [finding._asdict() for finding in (*self.findings, *raised)],
            "models": {name: self._roles.specs[name] for name in self._cells.roles},
            "draws": self.draws,
            **{name: description[name] for name in described},
            **self.hardware(),
            "command": command,
        }
        write_experiment(self.folder.path, report, self._figure(report))
        write_json(self.folder.path / "report.json", report)
        return report

    def _findings(self, place: Place, outcome: Arrays) -> Iterator[checks.Finding]:
        """`evaluate`'s checks that one attack allows. The report says once if none was exact."""
        judge, setup = self._measurements[place].judge, self._measurements[place].setup
        if judge.attack is None:
            accuracy = float(statistics.image_accuracy(outcome).mean())
            yield from checks.check_clean_accuracy(judge.method, accuracy, setup.sample.reference.classes)
        elif judge.part == "attack":
            defence = setup.models.defences[judge.method]
            findings = checks.check_method(judge.method, defence, {judge.row: judge.attack}, {judge.row: outcome})
            yield from (finding for finding in findings if finding.code != "no-exact-attack")

    def _masking(self, place: Place, scores: Mapping[Place, NDArray[Any]]) -> Iterator[checks.Finding]:
        """Sets a defence's best exact cell against its other cells under the same threat."""
        cell = self._cells[place]
        rivals = {
            at: other
            for at, other in self._cells.items()
            if other.attack and all(getattr(other, name) == getattr(cell, name) for name in _DEFENCE_AND_THREAT)
        }
        exact = [at for at, other in rivals.items() if self._view(other) == "exact"]
        if place == min(exact, key=lambda at: scores[at].mean(), default=None):
            weaker = {f"'{', '.join(at)}'": scores[at] for at in rivals if at not in exact}
            yield from checks.check_masking(scores[place], weaker)

    def _view(self, cell: Cell) -> str | None:
        """What the cell's attack sees of its defence. A gradient that is exact for another is a surrogate's."""
        if cell.attack is None:
            return None
        defences = self._setups[cell.classifier].models.defences
        view = view_of(defences[_name(cell.attack_on or cell.method)], cell.attack)
        return "surrogate" if cell.attack_on and view == "exact" else view

    def _result(self, place: Place, outcome: Arrays, findings: Sequence[checks.Finding]) -> dict[str, Any]:
        cell, attack = self._cells[place], self._cells[place].attack
        row = next(row for row in self.experiment.rows if row.label == place[0])
        quoted = dict(zip((column.label for column in self.experiment.columns), _quoted(row.paper), strict=False))
        method = self._setups[cell.classifier].methods[_name(cell.method)]
        return {
            "row": place[0],
            "column": place[1],
            "method": spelled(cell.method),
            "attack": attack.name if attack else CLEAN,
            **statistics.scores(outcome),
            "paper": quoted.get(place[1]),
            "view": self._view(cell),
            "attack_on": cell.attack_on and spelled(cell.attack_on),
            "attack_settings": attack.settings if attack else None,
            "threat": {"norm": cell.threat.norm, "eps": cell.threat.eps_text} if attack else None,
            "classifier": cell.classifier,
            **{name: method.get(name) for name in ("denoiser", "precision", "sigma")},
            "calls": 0 if cell.method.source == BARE else method.get("calls"),
            "warnings": sorted({finding.code for finding in findings}),
        }

    def _noisy(self) -> dict[Place, Measurement]:
        """The cells that have both an attack and noise to draw."""
        cells = self._measurements.items()
        return {place: own for place, own in cells if own.judge.attack and own.setup.rounds(own.judge.method)}

    def _figure(self, report: Mapping[str, Any]) -> Figure | None:
        match self.experiment.figure:
            case "curves":
                return figures.curves(self.experiment, report["results"])
            case "cost":
                return figures.accuracy_against_cost(report["results"])
            case "grid":
                return figures.image_grid(self._measurements)
            case "noise-map":
                return figures.noise_maps(self._noisy())
            case "spectrum" if report["spectra"]:
                return figures.spectra(report["spectra"])
        return None


def _name(method: Method) -> str:
    return spelled(method) + (f" on {method.denoiser}" if method.denoiser else "")


def _quoted(paper: Sequence[float | str]) -> list[float | str | None]:
    return [None if figure == "-" else figure for figure in paper]
