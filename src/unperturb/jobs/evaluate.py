"""An evaluation from start to report."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unperturb.attacks.catalogue import Attack
from unperturb.attacks.threat import Threat
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation import checks, summary
from unperturb.evaluation.cost import Cost, Stopwatch, count_calls, total
from unperturb.evaluation.judge import Arrays
from unperturb.evaluation.plan import BARE, CLEAN, UNBOUNDED, Plan, Shard, Stage
from unperturb.files import write_json
from unperturb.jobs.finished_units import FinishedUnits
from unperturb.jobs.study import Loaded, Study
from unperturb.keys import Key
from unperturb.reports.page import write_page
from unperturb.reports.tables import write_predictions, write_results
from unperturb.runs.workers import Task, Workers

REPORT_VERSION = 1
_OUTPUTS = ("report.json", "report.html", "results.csv", "predictions.csv")
_MOST_DRAWS = 10_000


class Evaluation:
    """Checks everything on construction, and writes nothing before `run`.

    Args:
        outputs: Other files that the caller will write to the folder.
    """

    def __init__(
        self,
        study: Study,
        attacks: Mapping[str, Attack],
        threat: Threat,
        draws: int,
        out: Path,
        outputs: Sequence[str] = (),
    ) -> None:
        check_budget(threat, draws, study)
        self.study, self.sample, self.defences = study, study.sample, study.loaded.defences
        names = [saved.name for saved in study.saved]
        distinct = len(set(names)) == len(names)
        self._saved = {saved.name if distinct else f"saved:{saved.spec}": saved for saved in study.saved}
        self.plan = Plan(
            methods=tuple(study.methods),
            attacks=attacks,
            saved=tuple(self._saved),
            threat=threat,
            draws=draws,
            seed=study.selection.seed,
            batch=study.batch,
        )
        self.findings, saved = [*study.findings, *self._early_findings()], {}
        for name, attack in self._saved.items():
            saved[name], findings = attack.survey(self.sample, threat)
            self.findings += [finding._replace(attack=name) for finding in findings]
        settings = {
            "job": "evaluate",
            "threat": str(threat),
            "draws": draws,
            "attacks": {name: attack.settings for name, attack in attacks.items()},
            "saved attacks": saved,
            "rows": self.plan.rows,
        }
        self.folder = study.run_folder(out, settings, (*_OUTPUTS, *outputs))

    def units(self) -> Iterator[tuple[str, int, Stage]]:
        return self.plan.units(range(len(self.sample.batches)))

    def price(self) -> dict[str, Cost]:
        """Each unit that is still to do. It takes a few seconds, since it times the networks."""
        stopwatch = Stopwatch(next(self.sample.shards([0])).images.to(self.study.loaded.device))
        with explained("attack the models"):
            return {
                name: self._cost(number, stage, stopwatch.price)
                for name, number, stage in self.units()
                if not self.folder.has(name)
            }

    def run(
        self,
        workers: Workers,
        command: str | None = None,
        on_saved: Callable[[str], None] = lambda _unit: None,
        then: Callable[[dict[str, Any]], None] = lambda _report: None,
    ) -> dict[str, Any]:
        """Does what is left, writes the reports, and calls `then` while the folder is still held."""
        with self.folder.opened():
            self.study.execute(self._tasks(), self.folder, workers, on_saved)
            finished = FinishedUnits(self.plan, self.sample, self.folder)
            outcomes = finished.outcomes()
            seconds = sum(float(outcome["seconds"].sum()) for outcome in outcomes.values())
            for method in self.plan.methods if len(self.plan.rows) > 1 else ():
                random = self.defences[method].random
                outcomes[method, summary.WORST] = summary.worst_case(self.plan, outcomes, method, random=random)
            report = self._report(outcomes, command)
            predictions = {row: outcome["predictions"] for row, outcome in outcomes.items() if row[1] != UNBOUNDED}
            write_results(self.folder.path / "results.csv", report)
            write_predictions(
                self.folder.path / "predictions.csv", self.sample.ids, self.sample.labels, predictions
            )
            write_page(self.folder.path / "report.html", report, finished.gallery(), seconds)
            write_json(self.folder.path / "report.json", report)
            then(report)
        return report

    def _early_findings(self) -> Iterator[checks.Finding]:
        for name, defence in self.defences.items():
            if defence.purifier is None:
                with torch.no_grad():
                    yield from checks.check_output(
                        name, defence(self.study.probe.to(self.study.loaded.device), Key(0))
                    )
        if 0 < self.plan.threat.per_pixel(self.study.probe.numel()) < 1 / 255:
            message = (
                f"{self.plan.threat} is under one grey level a pixel, so an 8-bit file loses much of the attack."
            )
            yield checks.Finding("under-one-level", message)

    def _cost(self, number: int, stage: Stage, of_work: Callable[..., Cost]) -> Cost:
        images = self.plan.image_count(stage, len(self.sample.batches[number]))
        return total(
            [of_work(work, self.sample.shapes[number], images) for work in self.plan.work(stage, self.defences)]
        )

    def _tasks(self) -> Iterator[Task[Loaded]]:
        pending = defaultdict(list)
        for name, number, stage in self.units():
            if not self.folder.has(name):
                pending[number].append((name, stage))
        numbers = list(pending)
        saved = {name: attack.images(self.sample, numbers) for name, attack in self._saved.items()}
        for shard in self.sample.shards(numbers):
            whole = replace(shard, saved={name: next(images) for name, images in saved.items()})
            yield from (
                Task(name, partial(run_unit, self.plan, stage, whole)) for name, stage in pending[shard.number]
            )

    def _report(self, outcomes: summary.Outcomes, command: str | None) -> dict[str, Any]:
        plan, labels = self.plan, self.sample.labels
        findings, results = list(self.findings), []
        for method in plan.methods:
            defence = self.defences[method]
            views = {name: defence.view_of(attack) for name, attack in plan.attacks.items()}
            for row in (*plan.rows, summary.WORST):
                if (method, row) in outcomes:
                    scores = summary.scores(outcomes[method, row], labels)
                    results.append({"method": method, "attack": row, "view": views.get(row), **scores})
            if method != BARE and not any(finding.code == "near-chance" for finding in self.findings):
                clean = float(summary.image_accuracy(outcomes[method, CLEAN], labels).mean())
                findings += checks.check_clean_accuracy(method, clean, self.sample.classes)
            findings += checks.check_method(plan, method, defence, outcomes, labels)
        for result in results:
            place = (result["method"], result["attack"], result["view"])
            result["warnings"] = sorted({finding.code for finding in findings if finding.marks(*place)})
        cost = total([self._cost(number, stage, count_calls) for _, number, stage in self.units()])
        return {
            "format_version": REPORT_VERSION,
            "warnings": [finding._asdict() for finding in findings],
            "results": results,
            "comparisons": summary.comparisons(plan, outcomes, labels),
            "threat": {"norm": plan.threat.norm, "eps": plan.threat.eps_text, "eps_value": plan.threat.eps},
            "attacks": {name: {"attack": attack.name, **attack.settings} for name, attack in plan.attacks.items()},
            "draws": plan.draws,
            **self.study.description,
            "cost": {"network_calls": cost.calls, "with_gradient": cost.gradient_calls},
            "command": command,
            "progress": summary.progress(plan, outcomes),
        }


def check_budget(threat: Threat, draws: int, study: Study) -> None:
    if not 1 <= draws <= _MOST_DRAWS:
        raise UnperturbError(f"draws must be from 1 to {_MOST_DRAWS}, not {draws}")
    if threat.per_pixel(study.probe.numel()) > 1:
        raise UnperturbError(
            f"eps is for pixels in [0, 1], and {threat} is more than the whole image: divide by 255"
        )


def run_unit(plan: Plan, stage: Stage, shard: Shard, loaded: Loaded) -> Arrays:
    start = time.perf_counter()
    with explained(
        f"run {'the clean images' if stage.attack == CLEAN else stage.attack} on {', '.join(stage.methods)}"
    ):
        arrays = plan.run(stage, shard, loaded.defences, loaded.device)
    return arrays | {"seconds": np.array([time.perf_counter() - start])}
