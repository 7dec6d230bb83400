"""An evaluation from its config to its report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from unperturb._util.files import expand_home, write_json
from unperturb.attacks.attack import Attack, choose_attacks, make_attack
from unperturb.attacks.presets import Preset
from unperturb.attacks.registry import ATTACKS, CLEAN
from unperturb.attacks.threat import Threat
from unperturb.defences.methods import Method
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError
from unperturb.evaluation.budget_run import BudgetRun
from unperturb.evaluation.options import AttackOptions, EvaluateConfig
from unperturb.evaluation.outcomes import gallery, gather
from unperturb.evaluation.reports.figures import budget_figure, save_figure
from unperturb.evaluation.reports.latex import write_latex
from unperturb.evaluation.reports.page import write_page
from unperturb.evaluation.reports.tables import write_predictions, write_results
from unperturb.evaluation.reports.verdict import verdict
from unperturb.evaluation.runner import format_1
from unperturb.evaluation.runner.folder import Conventions, stored_conventions
from unperturb.evaluation.runner.identity import name_of
from unperturb.evaluation.runner.job import Job, Phase
from unperturb.evaluation.runner.setup import Sampling, Setup
from unperturb.evaluation.scoring import checks, summary
from unperturb.evaluation.scoring.cost import total
from unperturb.evaluation.scoring.plan import UNBOUNDED, Plan, Shard, repeated_attacks
from unperturb.evaluation.scoring.views import view_of
from unperturb.identity import fingerprint
from unperturb.keys import Key

REPORT_VERSION = 1
_CHECKED_IMAGES = 4
_GROWING = ("methods", "attacks", "saved attacks", "budgets", "other model")


class Evaluation(Job):
    """Methods under attacks. `attack` and `tune` are evaluations that choose their methods, and write more."""

    outputs: Sequence[str] = (
        "report.html",
        "report.json",
        "report.tex",
        "results.csv",
        "predictions.csv",
        "eps.png",
    )
    stops_early = True

    def __init__(self, config: AttackOptions, scratch: Path | None = None) -> None:
        """`scratch` is a folder for the work of a run that has no `out`."""
        self.config, out = config, expand_home(config.out or scratch or "")
        conventions = stored_conventions(out)
        suite = format_1.preset(config.suite) if conventions.version == 1 else config.suite
        attacks = self._attacks(suite)  # before any model loads, so that a wrong setting shows early
        methods, sampling = self._methods(conventions), self._sampling(suite)
        self.setup = setup = Setup(
            config, config.classifier, methods, sampling, conventions, config.task, config.transfer_from
        )
        self.findings = setup.findings
        if conventions.version > 1 and not setup.gives_gradient:
            attacks = self._attacks(suite := suite.without_gradients())
        names = [saved.name for saved in setup.saved]
        distinct = len(set(names)) == len(names)
        self._saved = {saved.name if distinct else f"saved:{saved.spec}": saved for saved in setup.saved}
        self.plan = self._plan(self._applicable(attacks | self._tailored(suite)), suite)
        self.unpriced = [name for name, attack in self.plan.attacks.items() if attack.is_users]
        check_budget(self.plan.threat, setup)
        self.findings += self._early_findings()
        self.folder = setup.run_folder(out, self._settings(), self.outputs, _GROWING)
        self.budgets: list[BudgetRun] = []
        for threat in self._threats:
            smaller = self.budgets[-1] if self.budgets else None
            self.budgets.append(
                BudgetRun(replace(self.plan, threat=threat), setup, self.folder, self._shards, smaller)
            )

    @property
    def _threats(self) -> list[Threat]:
        """From the smallest budget to the largest, which is that of `plan`."""
        return [Threat(*budget) for budget in self.config.budgets]

    def _methods(self, conventions: Conventions) -> Mapping[str, Method]:
        assert isinstance(self.config, EvaluateConfig)
        return {
            name: self.config.resolve(choice, conventions.defaults) for name, choice in self.config.methods.items()
        }

    def _sampling(self, suite: Preset) -> Sampling:
        return Sampling(suite.count, adversarial=getattr(self.config, "adversarial", ()))

    def _attacks(self, suite: Preset) -> dict[str, Attack]:
        return choose_attacks(self.config.attack_names(suite), suite, self.config.shared_settings)

    def _tailored(self, suite: Preset) -> dict[str, Attack]:
        """The attacks that the defences bring with them, if the preset chose the others."""
        if suite.tailored is None or not self.config.takes_suite:
            return {}
        names = (name for defence in self.setup.models.defences.values() for name in defence.tailored_attacks)
        shared = {**suite.tailored, **self.config.shared_settings}
        usable = (name for name in names if self.setup.gives_gradient or not ATTACKS[name].needs_gradient)
        return {name: replace(make_attack(name, shared=shared), word=name) for name in usable}

    def _defences_of(self, attack: Attack) -> list[str]:
        """The methods that a tailored attack is for."""
        defences = self.setup.models.defences
        return [name for name in self.setup.methods if attack.name in defences[name].tailored_attacks]

    def _applicable(self, attacks: Mapping[str, Attack]) -> dict[str, Attack]:
        task, differentiable = self.setup.models.task, self.setup.is_differentiable
        obstacles = {name: attack.obstacle(task, differentiable=differentiable) for name, attack in attacks.items()}
        for name, attack in attacks.items():
            if attack.entry.tailored and not self._defences_of(attack):
                obstacles[name] = f"{attack.name} {attack.entry.summary}, so it applies to none of these methods"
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
            threat=self._threats[-1],
            draws=int(config.draws or suite.draws),
            seed=setup.seed,
            batch=setup.batch,
            generator=setup.conventions.generator,
            stops_early=saves_work,
            shortcuts=suite.shortcuts and saves_work and not config.attack,
            repeats=repeated_attacks(attacks, setup.models.defences[BARE]) if saves_work else {},
            only={name: self._defences_of(attack) for name, attack in attacks.items() if attack.entry.tailored},
            in_sweep=len(self._threats) > 1,
            joined=setup.conventions.version == 1,
        )

    def _settings(self) -> dict[str, Any]:
        plan, saved = self.plan, {}
        for name, attack in self._saved.items():
            saved[name], findings = attack.survey(self.setup.sample, plan.threat)
            self.findings += [finding._replace(attack=name) for finding in findings]
        if plan.joined:
            return {
                "job": "evaluate",
                "threat": ", ".join(map(str, self._threats)),
                "draws": plan.draws,
                "attacks": {name: attack.settings for name, attack in plan.attacks.items()},
                "saved attacks": {name: fingerprints[0] for name, fingerprints in saved.items()},
                "rows": plan.rows,
            }
        groups, other = self.setup.sample.groups, self.setup.models.other
        return {
            "job": self.config.command,
            "budgets": {str(threat): threat.eps for threat in self._threats},
            "draws": plan.draws,
            "attacks": {attack.word: attack.settings for attack in plan.attacks.values()},
            "saved attacks": {
                f"{name} to image {group.stop}": [own, str(plan.threat)]
                for name, fingerprints in saved.items()
                for group, own in zip(groups, fingerprints, strict=True)
            },
            "other model": {} if other is None else {"weights": fingerprint(other)},
        }

    @torch.no_grad()
    def _early_findings(self) -> list[checks.Finding]:
        image, threat, findings = self.setup.image, self._threats[0], []
        for name, defence in self.setup.models.defences.items():
            if defence.bare() is defence and self.plan.task.are_probabilities(self._outputs(name)):
                findings.append(checks.probabilities(name))
        if 0 < threat.per_pixel(image.numel()) < 1 / 255:
            message = f"{threat} is under one grey level a pixel, so an 8-bit file loses much of the attack."
            findings.append(checks.Finding("under-one-level", message))
        if (other := self.setup.models.other) is not None:
            first, task = next(self.setup.sample.shards([0])), self.plan.task
            images, key = first.images.to(image.device), Key(0, first.ids)
            ours, theirs = (task.answers(each(images, key)) for each in (self.setup.models.defences[BARE], other))
            findings += checks.check_other_model(task.agrees(theirs, ours).cpu().numpy())
        return findings

    def _outputs(self, method: str) -> torch.Tensor:
        """On a few images, since one small positive logit would look like a probability."""
        sample, models = self.setup.sample, self.setup.models
        numbers = [number for number, batch in enumerate(sample.batches) if batch.start < _CHECKED_IMAGES]
        batches = (shard.images[:_CHECKED_IMAGES].to(models.device) for shard in sample.shards(numbers))
        return torch.cat([models.defences[method](images, Key(0)) for images in batches])

    def phases(self) -> Iterator[Phase]:
        for budget in self.budgets:
            yield from budget.phases()
        yield self.budgets[-1].checking()

    def _shards(self, numbers: Sequence[int]) -> Iterator[Shard]:
        saved = {name: attack.images(self.setup.sample, numbers) for name, attack in self._saved.items()}
        for shard in self.setup.sample.shards(numbers):
            yield replace(shard, saved={name: next(images) for name, images in saved.items()})

    def report(self, command: str | None) -> dict[str, Any]:
        budgets: list[summary.Outcomes] = []
        for run in self.budgets:
            budgets.append(outcomes := gather(run.plan, run.whole))
            for method in (each for each in run.plan.methods if len(run.plan.contenders(each)) > 1):
                random = self.setup.models.defences[method].random
                outcomes[method, summary.WORST] = summary.worst_case(run.plan, budgets, method, random=random)
        outcomes |= gather(self.plan, self.budgets[-1].checking())
        report = self._summarise(budgets, command)
        report["verdict"] = "\n".join(self._conclude(report))
        if self.config.out is not None:
            self._write(report, outcomes)
        return report

    def _write(self, report: dict[str, Any], outcomes: summary.Outcomes) -> None:
        out, sample = self.folder.path, self.setup.sample
        predictions = {row: outcome["predictions"] for row, outcome in outcomes.items() if row[1] != UNBOUNDED}
        names = {unit.name for phase in self.phases() for unit in phase.units}
        seconds = sum(float(self.folder.load(name, only="seconds")["seconds"].sum()) for name in names)
        chart = save_figure(budget_figure(report), out / "eps.png") if self.plan.in_sweep else None
        write_results(out / "results.csv", report)
        write_predictions(out / "predictions.csv", sample.ids, sample.reference, predictions)
        write_page(out / "report.html", report, gallery(self.plan, self.budgets[-1].whole), seconds, chart)
        if not self.plan.joined:  # format 1 left this name to the user
            write_latex(out / "report.tex", report)
        write_json(out / "report.json", report)

    def _conclude(self, report: dict[str, Any]) -> list[str]:
        """The paragraphs of the verdict. A job that has more to add to the report or the folder does so here."""
        return verdict(report)

    def _results(
        self, plan: Plan, outcomes: summary.Outcomes, known: Sequence[checks.Finding]
    ) -> tuple[list[dict[str, Any]], list[checks.Finding]]:
        """One budget's rows, and the `known` warnings with those that the rows raise."""
        findings, results, reference = list(known), [], self.setup.sample.reference
        for method in plan.methods:
            defence = self.setup.models.defences[method]
            for row in (row for row in (*plan.rows, summary.WORST) if (method, row) in outcomes):
                attack, outcome = plan.attacks.get(row), outcomes[method, row]
                view = attack and view_of(defence, attack)
                result: dict[str, Any] = {"method": method, "attack": row, "view": view}
                result |= summary.scores(outcome)
                if attack and attack.own_threat:
                    result["own_budget"] = str(attack.own_threat)
                if attack and attack.target is not None:
                    targets = outcomes[plan.maker(row, method).methods[0], row]["target"]
                    result["target_hit"] = summary.target_hits(outcome, targets, reference.values.numpy())
                results.append(result)
            if method != BARE and not any(finding.code == "near-chance" for finding in known):
                clean = float(summary.image_accuracy(outcomes[method, CLEAN]).mean())
                findings += checks.check_clean_accuracy(method, clean, reference.classes)
            findings += checks.check_method(plan, method, defence, outcomes)
        if not self.setup.gives_gradient:
            findings = checks.without_gradients(findings) if plan.attacks else findings
        for result in results:
            place = (result["method"], result["attack"], result["view"])
            result["warnings"] = sorted({finding.code for finding in findings if finding.marks(*place)})
        return results, findings

    def _summarise(self, budgets: Sequence[summary.Outcomes], command: str | None) -> dict[str, Any]:
        plan, outcomes, models = self.plan, budgets[-1], self.setup.models
        judged = [
            self._results(run.plan, own, self.findings) for run, own in zip(self.budgets, budgets, strict=True)
        ]
        results, findings = judged[-1]
        raised = {finding._replace(message="") for finding in findings}
        for threat, (_, own) in reversed(list(zip(self._threats, judged, strict=True))):
            new = [each for each in own if each._replace(message="") not in raised]
            findings = [*findings, *(each._replace(message=f"At {threat}: {each.message}") for each in new)]
            raised.update(each._replace(message="") for each in new)
        sweep = [
            {**_described(threat), "results": own} for threat, (own, _) in zip(self._threats, judged, strict=True)
        ]
        costs = {unit.name: phase.cost(unit) for phase in self.phases() for unit in phase.units}
        cost = total(costs.values())
        return {
            "format_version": REPORT_VERSION,
            "verdict": None,
            "warnings": [finding._asdict() for finding in findings],
            "results": results,
            "comparisons": summary.comparisons(plan, outcomes),
            "threat": _described(plan.threat),
            "budgets": sweep if plan.in_sweep else [],
            "retries": summary.retries(outcomes, [name for name, each in models.defences.items() if each.random]),
            "attacks": {name: {"attack": attack.name, **attack.settings} for name, attack in plan.attacks.items()},
            "shortcuts": plan.shortcuts,
            "draws": plan.draws,
            **self.setup.description,
            **self.hardware(),
            "transfer_from": models.other
            and {"name": name_of(self.config.transfer_from), "weights": fingerprint(models.other)},
            "cost": {"network_calls": cost.calls, "with_gradient": cost.gradient_calls},
            "milliseconds": summary.milliseconds(plan, outcomes),
            "command": command,
            "progress": summary.progress(plan, outcomes),
        }


def _described(threat: Threat) -> dict[str, Any]:
    return {"norm": threat.norm, "eps": threat.eps_text, "eps_value": threat.eps}


def check_budget(threat: Threat, setup: Setup) -> None:
    if threat.per_pixel(setup.image.numel()) > 1:
        raise UnperturbError(
            f"eps is for pixels in [0, 1], and {threat} is more than the whole image: divide by 255"
        )
