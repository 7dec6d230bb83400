"""An evaluation from its config to its report."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from unperturb._util.files import expand_home, write_json
from unperturb.attacks.attack import Attack, choose_attacks, make_attack
from unperturb.attacks.registry import (
    ATTACKS,
    AUDIT,
    CLEAN,
    EXACT,
    FLOAT_TWIN,
    HONEST,
    INSIDER,
    UNBOUNDED,
    WORST,
    Preset,
)
from unperturb.attacks.threat import Threat
from unperturb.defences.methods import Method
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError
from unperturb.evaluation import checks, regression, statistics
from unperturb.evaluation.cost import deployed_milliseconds, total
from unperturb.evaluation.folder import stored_start
from unperturb.evaluation.job import Job, Unit, in_order
from unperturb.evaluation.judge import view_of
from unperturb.evaluation.options import AttackOptions, EvaluateConfig
from unperturb.evaluation.plan import Plan
from unperturb.evaluation.public_models import PUBLIC, gives_features
from unperturb.evaluation.reports.documents import write_latex, write_page
from unperturb.evaluation.reports.figures import budget_figure, save_figure
from unperturb.evaluation.reports.tables import by_group, threat_text, write_predictions, write_results
from unperturb.evaluation.reports.verdict import verdict, with_table
from unperturb.evaluation.setup import Sampling, Setup
from unperturb.evaluation.statistics import Outcomes
from unperturb.identity import fingerprint
from unperturb.keys import Key
from unperturb.migrate import Defaults
from unperturb.tasks.labels import Labels

_FEWEST_IMAGES = 4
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
        out = expand_home(config.out or scratch or "")
        defaults, earlier = stored_start(out)
        if config.suite is AUDIT and config.preset is None:
            config = replace(config, preset=defaults.usual_preset)
        self.config, suite = config, defaults.preset(config.preset, config.suite)
        self._floors = regression.parse_floors(getattr(config, "fail_under", ()))
        path = getattr(config, "baseline", None)
        self._baseline = baseline = None if path is None else regression.Baseline.read(path)
        fills_time = suite.seconds and not config.count and not earlier and not baseline
        count = _FEWEST_IMAGES if fills_time else sum(map(len, earlier)) if suite.seconds else suite.count
        if baseline:
            count = max(baseline.count, sum(map(len, earlier)))
        self._prepare(out, defaults, earlier, replace(suite, count=count or suite.count))
        # Twice, since the first few images make a small batch, in which each takes longer.
        for _ in range(2 if fills_time else 0):
            if (count := self._count_in_time(suite)) <= len(self.setup.sample.ids):
                break
            # From the start, so that the models are examined on the images that a resumed run will take.
            self._prepare(out, defaults, earlier, replace(suite, count=count))

    def _count_in_time(self, suite: Preset) -> int:
        taken, most = len(self.setup.sample.ids), min(suite.count, len(self.setup.sample.source))
        if taken >= most or not suite.seconds:
            return taken
        seconds = total(price.cost for price in self.price().values()).seconds / taken
        return min(most, int(suite.seconds / seconds))

    def _prepare(self, out: Path, defaults: Defaults, earlier: Sequence[Sequence[str]], suite: Preset) -> None:
        config, attacks = self.config, self._attacks(suite)  # before any model loads, so that a mistake shows early
        methods, sampling = self._methods(defaults), replace(self._sampling(suite), earlier=earlier)
        other: Any = config.transfer_from
        if other is None and any(attack.entry.on_other_model for attack in attacks.values()):
            other = PUBLIC
        self.setup = setup = Setup(config, config.classifier, methods, sampling, defaults, config.task, other)
        self.findings, self.draws = setup.findings, config.draws or suite.draws
        if isinstance(setup.models.task, Labels) and "rays" not in suite.black_box:
            suite = replace(suite, black_box={"rays": {}, "hop-skip-jump": {}})
        if not setup.gives_gradient:
            attacks = self._attacks(suite := suite.without_gradients())
        names = [saved.name for saved in setup.saved]
        distinct = len(set(names)) == len(names)
        self._saved = {saved.name if distinct else f"saved:{saved.spec}": saved for saved in setup.saved}
        self._threats = [Threat(*budget) for budget in config.budgets]
        setup.check_attackable(self._threats[-1], bool(attacks or self._saved))
        self.attacks = self._applicable(attacks | self._tailored(suite))
        self.unpriced = [name for name, attack in self.attacks.items() if attack.is_users]
        self.findings += self._early_findings()
        self.folder = setup.run_folder(out, self._settings(), self.outputs, _GROWING)
        self.plans = self._plans(suite)
        self.plan = self.plans[-1]
        self._check_checks()
        self.check_folder()

    def _check_checks(self) -> None:
        """A check that could not fail is refused before the work."""
        plan, rows, attackers = self.plan, list(self.plan.measurements), {}
        for method in self.setup.methods:
            own = [each for each in plan.attacks_on(method).values() if each.entry.honest or not each.own_threat]
            attackers[method] = list(dict.fromkeys(each.attacker for each in own))
            rows += [(method, WORST)] * (len(plan.contenders(method)) > 1)
        regression.check_floors(self._floors, attackers)
        if self._baseline:
            self.findings += self._baseline.check(self._description, rows)

    @property
    def _description(self) -> dict[str, Any]:
        """The part of the report that is known before the work."""
        return {
            "threat": _described(self.plan.threat, self.config.typed_budgets),
            "attacks": {name: {"attack": attack.name, **attack.settings} for name, attack in self.attacks.items()},
            **self.setup.description,
            "images": self.setup.sample.description,
        }

    def _methods(self, defaults: Defaults) -> Mapping[str, Method]:
        assert isinstance(self.config, EvaluateConfig)
        return {name: self.config.resolve(choice, defaults) for name, choice in self.config.methods.items()}

    def _sampling(self, suite: Preset) -> Sampling:
        return Sampling(suite.count, adversarial=getattr(self.config, "adversarial", ()))

    def _attacks(self, suite: Preset) -> dict[str, Attack]:
        return choose_attacks(self.config.attack_names(suite), suite, self.config.shared_settings)

    @property
    def _tailored_names(self) -> list[str]:
        return [name for defence in self.setup.models.defences.values() for name in defence.tailored_attacks]

    def _tailored(self, suite: Preset) -> dict[str, Attack]:
        """The attacks that the defences bring with them, if the preset chose the others."""
        attackers = getattr(self.config, "attacker", ()) or [INSIDER]
        if suite.tailored is None or not self.config.takes_suite or INSIDER not in attackers:
            return {}
        shared = {**suite.tailored, **self.config.shared_settings}
        usable = (
            name for name in self._tailored_names if self.setup.gives_gradient or not ATTACKS[name].needs_gradient
        )
        return {name: replace(make_attack(name, shared=shared), word=name) for name in usable}

    def _applicable(self, attacks: Mapping[str, Attack]) -> dict[str, Attack]:
        task, differentiable = self.setup.models.task, self.setup.gives_gradient
        obstacles = {name: attack.obstacle(task, differentiable=differentiable) for name, attack in attacks.items()}
        for name, attack in attacks.items():
            if attack.entry.tailored and attack.name not in self._tailored_names:
                obstacles[name] = f"{attack.name} {attack.entry.summary}, so it applies to none of these methods"
            if attack.entry.on_other_model and self.setup.models.other is None:
                obstacles[name] = f"{attack.name} needs another model"
        reasons = list(dict.fromkeys(filter(None, obstacles.values())))
        named, present = getattr(self.config, "attacker", ()), {attack.attacker for attack in attacks.values()}
        reasons += [f"{name} has no attack on this model in the preset" for name in named if name not in present]
        if reasons and all(obstacles.values()):
            why = "" if differentiable or not self.setup.gradients else f"{self.setup.gradients} "
            flag = "--attacker" if named else "--attack"
            raise UnperturbError(f"{reasons[0]}. {why}Leave out {flag} to run the attacks that apply")
        self.findings += [checks.Finding("not-applicable", f"{reason}. It was left out.") for reason in reasons]
        return {name: attack for name, attack in attacks.items() if not obstacles[name]}

    def _plans(self, suite: Preset) -> list[Plan]:
        """From the smallest budget to the largest."""
        stops_early = self.stops_early and self.setup.defaults.saves_work
        first = Plan(
            setup=self.setup,
            folder=self.folder,
            attacks=self.attacks,
            saved={name: partial(saved.images, self.setup.sample) for name, saved in self._saved.items()},
            threat=self._threats[0],
            draws=self.draws,
            stops_early=stops_early,
            shortcuts=suite.shortcuts and stops_early and not self.config.attack,
            in_sweep=len(self._threats) > 1,
        )
        plans = [first]
        for threat in self._threats[1:]:
            plans.append(replace(first, threat=threat, smaller=plans[-1]))
        return plans

    def _settings(self) -> dict[str, Any]:
        saved, threat = {}, self._threats[-1]
        for name, attack in self._saved.items():
            saved[name], findings = attack.survey(self.setup.sample, threat)
            self.findings += [finding._replace(attack=name) for finding in findings]
        groups, other = self.setup.sample.groups, self.setup.models.other
        return {
            "job": self.config.command,
            "budgets": {str(threat): threat.eps for threat in self._threats},
            "draws": self.draws,
            "attacks": {attack.word: attack.settings for attack in self.attacks.values()},
            "saved attacks": {
                f"{name} to image {group.stop}": [own, str(threat)]
                for name, fingerprints in saved.items()
                for group, own in zip(groups, fingerprints, strict=True)
            },
            "other model": {} if other is None else {"weights": fingerprint(other)},
        }

    @torch.no_grad()
    def _early_findings(self) -> list[checks.Finding]:
        image, threat, task, findings = self.setup.image, self._threats[0], self.setup.sample.reference.task, []
        if 0 < threat.per_pixel(image.numel()) < 1 / 255:
            message = f"{threat} is under one grey level a pixel, so an 8-bit file loses much of the attack."
            findings.append(checks.Finding("under-one-level", message))
        if (other := self.setup.models.other) is not None and not gives_features(other):
            first = next(self.setup.sample.read([0]))
            images, key = first.images.to(image.device), Key(0, first.ids)
            ours, theirs = (task.answers(each(images, key)) for each in (self.setup.models.defences[BARE], other))
            findings += checks.check_other_model(task.agrees(theirs, ours).cpu().numpy())
        return findings

    def steps(self) -> Iterator[Sequence[Unit]]:
        for plan in self.plans:
            yield from in_order(itertools.chain(*plan.measurements.values()))
        yield from in_order(self.plan.checks().values())

    def report(self, command: str | None) -> dict[str, Any]:
        budgets: list[Outcomes] = []
        for plan in self.plans:
            budgets.append(outcomes := plan.outcomes())
            for method in (each for each in self.setup.methods if len(plan.contenders(each)) > 1):
                outcomes[method, WORST] = plan.worst_case(budgets, method)
        outcomes |= {place: check.outcome() for place, check in self.plan.checks().items()}
        report = self._summarise(budgets, command)
        report["by_group"] = by_group(report)
        report["failures"] += regression.under_floors(report, self._floors)
        if self._baseline:
            report["baseline"], drops = self._baseline.compare(report)
            report["failures"] += drops
        report["verdict"] = with_table(report, self._conclude(report))
        if self.config.out is not None:
            self._write(report, outcomes)
        return report

    def _write(self, report: dict[str, Any], outcomes: Outcomes) -> None:
        out, sample, reference = self.folder.path, self.setup.sample, self.setup.sample.reference
        predictions = {row: outcome["predictions"] for row, outcome in outcomes.items() if row[1] != UNBOUNDED}
        seconds = sum(float(self.folder.load(unit.name, "seconds")["seconds"].sum()) for unit in self.units)
        chart = save_figure(budget_figure(report), out / "eps.png") if self.plan.in_sweep else None
        headings = [reference.text(answer, named=True) for answer in reference.values[sample.shown]]
        shown = {place: own[0].shown() for place, own in self.plan.measurements.items()}
        write_results(out / "results.csv", report)
        write_predictions(out / "predictions.csv", sample.ids, reference, predictions)
        write_page(out / "report.html", report, headings, shown, seconds, chart)
        if "report.tex" not in self.setup.defaults.users_files:
            write_latex(out / "report.tex", report)
        write_json(out / "report.json", report)

    def _conclude(self, report: dict[str, Any]) -> list[str]:
        """The paragraphs of the verdict. A job that has more to add to the report or the folder does so here."""
        return verdict(report)

    def _results(self, plan: Plan, outcomes: Outcomes) -> tuple[list[dict[str, Any]], list[checks.Finding]]:
        """One budget's rows, and the warnings, with those that the rows raise."""
        findings, results, reference = list(self.findings), [], self.setup.sample.reference
        has_twin = getattr(self.setup.models.classifier, "has_float_twin", False)
        for method in self.setup.methods:
            defence = self.setup.models.defences[method]
            for row in (row for row in (*plan.rows, WORST) if (method, row) in outcomes):
                attack, outcome = plan.attacks.get(row), outcomes[method, row]
                view = view_of(defence, attack) if attack and not attack.entry.honest else None
                view = FLOAT_TWIN if view == EXACT and has_twin else view
                result: dict[str, Any] = {"method": method, "attack": row, "view": view}
                result["attacker"] = attack.attacker if attack else HONEST if row == CLEAN else None
                result |= statistics.scores(outcome)
                if attack and attack.own_threat and not attack.entry.honest:
                    result["own_budget"] = str(attack.own_threat)
                if attack and attack.target is not None:
                    targets = plan.targets(method, row)
                    result["target_hit"] = statistics.target_hits(outcome, targets, reference.values.numpy())
                results.append(result)
            if method != BARE and not any(finding.code == "near-chance" for finding in self.findings):
                clean = float(statistics.image_accuracy(outcomes[method, CLEAN]).mean())
                findings += checks.check_clean_accuracy(method, clean, reference.classes)
            own = {row: outcome for (name, row), outcome in outcomes.items() if name == method}
            findings += checks.check_method(method, defence, plan.attacks_on(method), own)
        if not self.setup.gives_gradient:
            findings = checks.without_gradients(findings) if plan.attacks else findings
        if INSIDER not in (getattr(self.config, "attacker", ()) or [INSIDER]):  # which the verdict says instead
            findings = [finding for finding in findings if finding.code != "no-exact-attack"]
        for result in results:
            place = (result["method"], result["attack"], result["view"])
            result["warnings"] = sorted({finding.code for finding in findings if finding.marks(*place)})
        return results, findings

    def _summarise(self, budgets: Sequence[Outcomes], command: str | None) -> dict[str, Any]:
        plan, outcomes, models = self.plan, budgets[-1], self.setup.models
        judged = [self._results(each, own) for each, own in zip(self.plans, budgets, strict=True)]
        results, findings = judged[-1]
        typed = self.config.typed_budgets
        raised = {finding._replace(message="") for finding in findings}
        for threat, (_, own) in reversed(list(zip(self._threats, judged, strict=True))):
            new = [each for each in own if each._replace(message="") not in raised]
            budget = threat_text(_described(threat, typed))
            findings = [*findings, *(each._replace(message=f"At {budget}: {each.message}") for each in new)]
            raised.update(each._replace(message="") for each in new)
        sweep = [
            {**_described(threat, typed), "results": own}
            for threat, (own, _) in zip(self._threats, judged, strict=True)
        ]
        cost, description = total(unit.cost() for unit in self.units), self._description
        scores: dict[str, dict[str, list[float]]] = {method: {} for method in self.setup.methods}
        for method, attack in ((row["method"], row["attack"]) for row in results):
            scores[method][attack] = (
                statistics.image_accuracy(outcomes[method, attack]).astype(float).round(4).tolist()
            )
        return {
            "format_version": regression.REPORT_VERSION,
            "verdict": None,
            "failures": [],
            "fail_under": self._floors,
            "baseline": None,
            "warnings": [finding._asdict() for finding in findings],
            "attackers": statistics.by_attacker(results, outcomes),
            "results": results,
            "falls_at": statistics.falls_at(budgets),
            "comparisons": statistics.comparisons(outcomes, self.setup.methods),
            "budgets": sweep if plan.in_sweep else [],
            "retries": statistics.retries(
                outcomes, [name for name, each in models.defences.items() if each.random]
            ),
            "shortcuts": plan.shortcuts,
            "draws": plan.draws,
            **{name: value for name, value in description.items() if name != "images"},
            **self.hardware(),
            "transfer_from": models.other
            and {
                "name": models.other_name,
                "weights": fingerprint(models.other),
                "features": gives_features(models.other),
            },
            "cost": {"network_calls": cost.calls, "with_gradient": cost.gradient_calls},
            "milliseconds": self._milliseconds(outcomes),
            "command": command,
            "progress": statistics.progress(outcomes, self.attacks),
            "images": description["images"] | {"scores": scores},
        }

    def _milliseconds(self, outcomes: Outcomes) -> dict[str, float]:
        models, measured = self.setup.models, statistics.milliseconds(outcomes, self.attacks)
        images = next(self.setup.sample.read([0])).images.to(models.device)
        return {name: deployed_milliseconds(models.defences[name], images) or own for name, own in measured.items()}


def _described(threat: Threat, typed: Mapping[float, str]) -> dict[str, Any]:
    return {"norm": threat.norm, "eps": typed.get(threat.eps, threat.eps_text), "eps_value": threat.eps}
