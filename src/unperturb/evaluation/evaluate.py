"""An evaluation from its config to its report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unperturb._util.errors import UnperturbError
from unperturb._util.files import expand_home, write_json
from unperturb.attacks.attack import Attack, choose_attacks
from unperturb.attacks.presets import Preset
from unperturb.attacks.registry import CLEAN
from unperturb.attacks.threat import Threat
from unperturb.config.evaluation import EvaluateConfig
from unperturb.config.runs import AttackOptions
from unperturb.defences.methods import Method
from unperturb.defences.registry import BARE
from unperturb.evaluation.outcomes import gallery, gather, read_units, stage_unit
from unperturb.evaluation.reports.page import write_page
from unperturb.evaluation.reports.tables import write_predictions, write_results
from unperturb.evaluation.reports.verdict import verdict
from unperturb.evaluation.runner import format_1
from unperturb.evaluation.runner.folder import Conventions, stored_conventions
from unperturb.evaluation.runner.job import Job, Phase
from unperturb.evaluation.runner.setup import Sampling, Setup
from unperturb.evaluation.scoring import checks, summary
from unperturb.evaluation.scoring.cost import total
from unperturb.evaluation.scoring.plan import UNBOUNDED, Plan, Shard, Stage, repeated_attacks
from unperturb.evaluation.scoring.views import view_of
from unperturb.keys import Key

REPORT_VERSION = 1
_UNBOUNDED_IMAGES = _CHECKED_IMAGES = 4


class Evaluation(Job):
    """Methods under attacks. `attack` and `tune` are evaluations that choose their methods, and write more."""

    outputs: Sequence[str] = ("report.html", "report.json", "results.csv", "predictions.csv")
    stops_early = True

    def __init__(self, config: AttackOptions, scratch: Path | None = None) -> None:
        """`scratch` is a folder for the work of a run that has no `out`."""
        self.config, out = config, expand_home(config.out or scratch or "")
        conventions = stored_conventions(out)
        suite = format_1.preset(config.suite) if conventions.version == 1 else config.suite
        attacks = self._attacks(suite)  # before any model loads, so that a wrong setting shows early
        methods, sampling = self._methods(conventions), self._sampling(suite)
        self.setup = setup = Setup(config, config.classifier, methods, sampling, conventions, config.task)
        self.findings = setup.findings
        if conventions.version > 1 and not setup.gives_gradient:
            attacks = self._attacks(suite.without_gradients())
        names = [saved.name for saved in setup.saved]
        distinct = len(set(names)) == len(names)
        self._saved = {saved.name if distinct else f"saved:{saved.spec}": saved for saved in setup.saved}
        self.plan = self._plan(self._applicable(attacks), suite)
        check_budget(self.plan.threat, setup)
        self.findings += self._early_findings()
        self.folder = setup.run_folder(out, self._settings(), self.outputs)

    def _methods(self, conventions: Conventions) -> Mapping[str, Method]:
        assert isinstance(self.config, EvaluateConfig)
        return {
            name: self.config.resolve(choice, conventions.bundled) for name, choice in self.config.methods.items()
        }

    def _sampling(self, suite: Preset) -> Sampling:
        return Sampling(suite.count, adversarial=getattr(self.config, "adversarial", ()))

    def _attacks(self, suite: Preset) -> dict[str, Attack]:
        shared = {"steps": self.config.steps, "eot": self.config.eot}
        return choose_attacks(self.config.attack_names(suite), suite, shared)

    def _applicable(self, attacks: Mapping[str, Attack]) -> dict[str, Attack]:
        task, differentiable = self.setup.models.task, self.setup.is_differentiable
        obstacles = {name: attack.obstacle(task, differentiable=differentiable) for name, attack in attacks.items()}
        reasons = [reason for reason in obstacles.values() if reason]
        if attacks and len(reasons) == len(attacks):
            raise UnperturbError(f"{reasons[0]}. Leave out --attack to run the attacks that apply")
        self.findings += [checks.Finding("not-applicable", f"{reason}. It was left out.") for reason in reasons]
        return {name: attack for name, attack in attacks.items() if not obstacles[name]}

    def _plan(self, attacks: Mapping[str, Attack], suite: Preset) -> Plan:
        setup, config = self.setup, self.config
        saves_work = self.stops_early and setup.conventions.version > 1
        return Plan(
            task=setup.sample.reference.task,
            methods=tuple(setup.methods),
            attacks=attacks,
            saved=tuple(self._saved),
            threat=Threat.parse(config.norm, config.eps),
            draws=int(config.draws or suite.draws),
            seed=setup.seed,
            batch=setup.batch,
            stops_early=saves_work,
            shortcuts=suite.shortcuts and saves_work and not config.attack,
            repeats=repeated_attacks(attacks, setup.models.defences[BARE]) if saves_work else {},
        )

    def _settings(self) -> dict[str, Any]:
        plan, saved = self.plan, {}
        for name, attack in self._saved.items():
            saved[name], findings = attack.survey(self.setup.sample, plan.threat)
            self.findings += [finding._replace(attack=name) for finding in findings]
        early = {"stops early": plan.stops_early, "shortcuts": plan.shortcuts}
        return {
            "job": "evaluate",
            "threat": str(plan.threat),
            "draws": plan.draws,
            "attacks": {name: attack.settings for name, attack in plan.attacks.items()},
            "saved attacks": saved,
            "rows": plan.rows,
            **(early if self.setup.conventions.version > 1 else {}),
        }

    @torch.no_grad()
    def _early_findings(self) -> list[checks.Finding]:
        image, threat, findings = self.setup.image, self.plan.threat, []
        for name, defence in self.setup.models.defences.items():
            if defence.bare() is defence and self.plan.task.are_probabilities(self._outputs(name)):
                findings.append(checks.probabilities(name))
        if 0 < threat.per_pixel(image.numel()) < 1 / 255:
            message = f"{threat} is under one grey level a pixel, so an 8-bit file loses much of the attack."
            findings.append(checks.Finding("under-one-level", message))
        return findings

    def _outputs(self, method: str) -> torch.Tensor:
        """On a few images, since one small positive logit would look like a probability."""
        sample, models = self.setup.sample, self.setup.models
        numbers = [number for number, batch in enumerate(sample.batches) if batch.start < _CHECKED_IMAGES]
        batches = (shard.images[:_CHECKED_IMAGES].to(models.device) for shard in sample.shards(numbers))
        return torch.cat([models.defences[method](images, Key(0)) for images in batches])

    def phases(self) -> Iterator[Phase]:
        yield self._attacking
        yield self._checking()

    @cached_property
    def _attacking(self) -> Phase:
        plan, models = self.plan, self.setup.models
        usual = [stage_unit(plan, stage, models, name="", shard=0) for stage in plan.stages()]
        units = [
            replace(unit, name=plan.unit_name(number, stage), shard=number)
            for number in range(len(self.setup.sample.batches))
            for unit, stage in zip(usual, plan.stages(), strict=True)
        ]
        return Phase(self.setup, self.folder, units, self._shards)

    def _shards(self, numbers: Sequence[int]) -> Iterator[Shard]:
        saved = {name: attack.images(self.setup.sample, numbers) for name, attack in self._saved.items()}
        for shard in self.setup.sample.shards(numbers):
            yield replace(shard, saved={name: next(images) for name, images in saved.items()})

    def _checking(self) -> Phase:
        """An attack with no limit, on a few images that the real one left right. It must break them all."""
        units, attacking = [], self._attacking
        for method in self.plan.methods if self.plan.checked_attack else ():
            stage, (shard, rows) = Stage(UNBOUNDED, (method,)), self._survivors(method, attacking)
            place = {"name": self.plan.unit_name(0, stage), "shard": shard, "rows": rows[:_UNBOUNDED_IMAGES]}
            units += [stage_unit(self.plan, stage, self.setup.models, **place)] if rows else []
        return Phase(self.setup, self.folder, units)

    def _survivors(self, method: str, attacking: Phase) -> tuple[int, Sequence[int]]:
        """The first shard that has any, and their rows. Until the attack has run, any image may be one."""
        attack = str(self.plan.checked_attack)
        attack = self.plan.repeats.get(attack, attack) if method == BARE else attack
        stage = next(each for each in self.plan.stages() if each.attack == attack and method in each.methods)
        for unit in (unit for unit in attacking.units if unit.kind == stage):
            if self.setup.conventions.version == 1 or not self.folder.has(unit.name):
                return unit.shard, range(len(attacking.positions(unit)))
            arrays = next(
                own for _, row, own in read_units(self.plan, attacking, [unit]) if row == (method, attack)
            )
            if rows := np.flatnonzero(summary.image_accuracy(arrays) > 0.5).tolist():
                return unit.shard, rows
        return 0, []

    def report(self, command: str | None) -> dict[str, Any]:
        attacking, out, sample = self._attacking, self.folder.path, self.setup.sample
        outcomes = gather(self.plan, attacking) | gather(self.plan, self._checking())
        seconds = sum(float(outcome["seconds"].sum()) for outcome in outcomes.values())
        for method in self.plan.methods if len(self.plan.rows) > 1 else ():
            random = self.setup.models.defences[method].random
            outcomes[method, summary.WORST] = summary.worst_case(self.plan, outcomes, method, random=random)
        report = self._summarise(outcomes, command)
        report["verdict"] = "\n".join(self._conclude(report))
        if self.config.out is not None:
            predictions = {row: outcome["predictions"] for row, outcome in outcomes.items() if row[1] != UNBOUNDED}
            write_results(out / "results.csv", report)
            write_predictions(out / "predictions.csv", sample.ids, sample.reference, predictions)
            write_page(out / "report.html", report, gallery(self.plan, attacking), seconds)
            write_json(out / "report.json", report)
        return report

    def _conclude(self, report: dict[str, Any]) -> list[str]:
        """The paragraphs of the verdict. A job that has more to add to the report or the folder does so here."""
        return verdict(report)

    def _summarise(self, outcomes: summary.Outcomes, command: str | None) -> dict[str, Any]:
        plan, findings, results = self.plan, list(self.findings), []
        classes = self.setup.sample.reference.classes
        for method in plan.methods:
            defence = self.setup.models.defences[method]
            views = {name: view_of(defence, attack) for name, attack in plan.attacks.items()}
            for row in (row for row in (*plan.rows, summary.WORST) if (method, row) in outcomes):
                scores = summary.scores(outcomes[method, row])
                results.append({"method": method, "attack": row, "view": views.get(row), **scores})
            if method != BARE and not any(finding.code == "near-chance" for finding in self.findings):
                clean = float(summary.image_accuracy(outcomes[method, CLEAN]).mean())
                findings += checks.check_clean_accuracy(method, clean, classes)
            findings += checks.check_method(plan, method, defence, outcomes)
        if not self.setup.gives_gradient:
            findings = checks.without_gradients(findings) if plan.attacks else findings
        for result in results:
            place = (result["method"], result["attack"], result["view"])
            result["warnings"] = sorted({finding.code for finding in findings if finding.marks(*place)})
        cost = total(phase.cost(unit) for phase in self.phases() for unit in phase.units)
        return {
            "format_version": REPORT_VERSION,
            "verdict": None,
            "warnings": [finding._asdict() for finding in findings],
            "results": results,
            "comparisons": summary.comparisons(plan, outcomes),
            "threat": {"norm": plan.threat.norm, "eps": plan.threat.eps_text, "eps_value": plan.threat.eps},
            "attacks": {name: {"attack": attack.name, **attack.settings} for name, attack in plan.attacks.items()},
            "shortcuts": plan.shortcuts,
            "draws": plan.draws,
            **self.setup.description,
            "cost": {"network_calls": cost.calls, "with_gradient": cost.gradient_calls},
            "milliseconds": summary.milliseconds(outcomes),
            "command": command,
            "progress": summary.progress(plan, outcomes),
        }


def check_budget(threat: Threat, setup: Setup) -> None:
    if threat.per_pixel(setup.image.numel()) > 1:
        raise UnperturbError(
            f"eps is for pixels in [0, 1], and {threat} is more than the whole image: divide by 255"
        )
