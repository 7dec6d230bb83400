"""An experiment's cells behind one classifier, as units named by all that they depend on, and so shared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unperturb.attacks.registry import CLEAN
from unperturb.defences.methods import Method
from unperturb.defences.registry import BARE
from unperturb.errors import UnperturbError
from unperturb.evaluation.evaluate import check_budget
from unperturb.evaluation.experiments.cells import Cell, spelled
from unperturb.evaluation.experiments.store import Store
from unperturb.evaluation.options import ReproduceConfig
from unperturb.evaluation.outcomes import gather, stage_unit
from unperturb.evaluation.runner import format_1
from unperturb.evaluation.runner.folder import Conventions
from unperturb.evaluation.runner.job import Phase, Unit
from unperturb.evaluation.runner.setup import Sampling, Setup
from unperturb.evaluation.scoring import checks
from unperturb.evaluation.scoring.judge import Arrays
from unperturb.evaluation.scoring.plan import Plan, Shard, Stage
from unperturb.evaluation.scoring.summary import image_accuracy
from unperturb.evaluation.scoring.views import view_of


@dataclass(frozen=True)
class _Measurement:
    """One method under one attack, over the whole sample. An attack on another method comes from `after`."""

    name: str
    plan: Plan
    after: "_Measurement | None" = None

    @property
    def stage(self) -> Stage:
        return Stage(self.plan.rows[-1], self.plan.methods)

    def unit_name(self, shard: int) -> str:
        return f"{self.name}-{shard:05}"


class CellRunner:
    """Checks the models and the sample on construction."""

    def __init__(
        self,
        cells: Sequence[Cell],
        config: ReproduceConfig,
        sampling: Sampling,
        conventions: Conventions,
        draws: int,
        store: Store,
    ) -> None:
        used = (each for cell in cells for each in (cell.method, cell.attack_on) if each)
        methods = {BARE: Method(BARE)} | {_name(each): each for each in used}
        self.setup = Setup(config, cells[0].classifier, methods, sampling, conventions)
        self.sample, self._settings = self.setup.sample, self.setup.settings()
        self._draws, self._store, self._probes = draws, store, self._probe_numbers()
        for cell in cells:
            check_budget(cell.threat, self.setup)
            own = self.setup.models.defences[_name(cell.method)].tailored_attacks
            if cell.attack and cell.attack.entry.tailored and (cell.attack.name not in own or cell.attack_on):
                raise UnperturbError(f"{cell.attack.name} is for another kind of defence than {cell.method.source}")
        self._measurements = [self._measurement(cell) for cell in cells]

    def phases(self) -> Iterator[Phase]:
        """The attacks that other cells are scored on, and then the rest."""
        attacks = {each.after.name: each.after for each in self._measurements if each.after}
        yield self._phase(*attacks.values())
        yield self._phase(*{each.name: each for each in self._measurements if each.name not in attacks}.values())

    def outcome(self, cell: Cell) -> Arrays:
        """The cell's arrays over the whole sample."""
        measurement = self._measurement(cell)
        (outcome,) = gather(measurement.plan, self._phase(measurement)).values()
        return outcome

    def pairs(self, cell: Cell) -> Iterator[tuple[Tensor, Tensor]]:
        """The clean images and the attacked ones, a batch at a time."""
        own = self._measurement(cell)
        for shard in self.sample.shards(range(len(self.sample.batches))):
            yield shard.images, self._attacked(own.after or own, shard.number) if cell.attack else shard.images

    def shown(self, cell: Cell) -> list[tuple[Tensor, Tensor, Tensor]]:
        """A few images: clean, as the defence got them, and as the classifier saw them."""
        measurement, sample = self._measurement(cell), self.sample
        triples: list[tuple[Tensor, Tensor, Tensor]] = []
        for shard in sample.shards([number for number in range(len(sample.batches)) if sample.shown_rows(number)]):
            arrays = self._store.units.load(measurement.unit_name(shard.number))
            given, seen = (torch.from_numpy(arrays[name]) for name in ("shown_input", "0.shown_output"))
            triples += zip(shard.images[shard.shown], given, seen, strict=True)
        return triples

    def findings(self, cell: Cell, outcome: Arrays) -> list[checks.Finding]:
        """`evaluate`'s checks that one attack allows. The report says once if none was exact."""
        plan, name = self._measurement(cell).plan, _name(cell.method)
        if cell.attack is None:
            accuracy = float(image_accuracy(outcome).mean())
            return list(checks.check_clean_accuracy(name, accuracy, self.sample.reference.classes))
        if not plan.attacks:
            return []
        defence = self.setup.models.defences[name]
        findings = checks.check_method(plan, name, defence, {(name, cell.attack.name): outcome})
        return [finding for finding in findings if finding.code != "no-exact-attack"]

    def view(self, cell: Cell) -> str | None:
        """What the cell's attack sees of its defence. A gradient that is exact for another is a surrogate's."""
        if cell.attack is None:
            return None
        view = view_of(self.setup.models.defences[_name(cell.attack_on or cell.method)], cell.attack)
        return "surrogate" if cell.attack_on and view == "exact" else view

    def description(self, cell: Cell) -> Mapping[str, object]:
        return self.setup.methods[_name(cell.method)]

    def rounds(self, cell: Cell) -> Sequence[Any]:
        rounds = getattr(self.setup.models.modules[_name(cell.method)], "rounds", ())
        return [each.for_size(*self.setup.largest_size) for each in rounds]

    def _phase(self, *measurements: _Measurement) -> Phase:
        units = [self._unit(each, number) for each in measurements for number in range(len(self.sample.batches))]
        return Phase(self.setup, self._store.units, units)

    def _unit(self, own: _Measurement, shard: int) -> Unit:
        prepare = own.after and partial(self._with_attack, own.stage.attack, own.after)
        return stage_unit(
            own.plan, own.stage, self.setup.models, name=own.unit_name(shard), shard=shard, prepare=prepare
        )

    def _with_attack(self, name: str, made_by: _Measurement, shard: Shard) -> Shard:
        return replace(shard, saved={name: self._attacked(made_by, shard.number)})

    def _measurement(self, cell: Cell) -> _Measurement:
        method, attack = _name(cell.method), cell.attack
        plan = Plan(
            task=self.sample.reference.task,
            methods=(method,),
            attacks={attack.name: attack} if attack else {},
            threat=cell.threat,
            draws=self._draws,
            seed=self.setup.seed,
            batch=self.setup.batch,
            generator=self.setup.conventions.generator,
            only={attack.name: [method]} if attack and attack.entry.tailored else {},
        )
        inputs = {
            **self._settings,
            "methods": self._identity(cell),
            "draws": self.setup.models.defences[method].draws(self._draws),
            "attack": [attack.name, attack.settings, str(cell.threat)] if attack else CLEAN,
        }
        target, after = Method(BARE) if attack and attack.view == "transfer" else cell.attack_on, None
        if attack and target and _name(target) != method:
            after = self._measurement(replace(cell, method=target, attack_on=None))
            plan = replace(plan, attacks={}, saved=(attack.name,))
            inputs |= {} if attack.view == "transfer" else {"images from": after.name}
        probes = [numbers for each in (BARE, method) for numbers in self._probes.get(each, [[]])]
        return _Measurement(self._store.name(inputs, probes), plan, after)

    def _identity(self, cell: Cell) -> Mapping[str, Any]:
        """A built-in diffusion method is known by its rounds, so that tables share it however they spell it."""
        described, rounds = self._settings["methods"][_name(cell.method)], self.rounds(cell)
        # A store of format 1 knows it by its settings, which say too little once their defaults have changed.
        by_settings = self.setup.conventions.version == 1 and cell.method.defaults.settings
        if by_settings or not (cell.method.entry and cell.method.entry.denoises):
            return described
        return {**described, "method": None, "settings": _as_data(rounds)}

    def _probe_numbers(self) -> dict[str, list[list[float]]]:
        setup = self.setup
        if setup.conventions.version > 1:
            return {name: [numbers or [] for numbers in probe] for name, probe in setup.probes.items()}
        answers = format_1.denoisers_answers(setup.models.modules, setup.image)
        answers |= {name: probe.answer for name, probe in setup.probes.items() if probe.answer}
        return {name: [answer] for name, answer in answers.items()}

    def _attacked(self, measurement: _Measurement, shard: int) -> Tensor:
        arrays = self._store.units.load(measurement.unit_name(shard), adversarial=True)
        return torch.from_numpy(arrays["adversarial"])


def _as_data(part: Any) -> Any:
    """Numbers keep 10 digits, since their last bits vary by machine. A guide's network has its own fingerprint."""
    if is_dataclass(part):
        names = (field.name for field in fields(part) if field.name != "photo_factor")  # it is in the sigmas
        return [type(part).__name__, {name: _as_data(getattr(part, name)) for name in names}]
    if isinstance(part, list | tuple):
        return list(map(_as_data, part))
    if isinstance(part, nn.Module):
        return None
    return f"{part:.10g}" if type(part) in (int, float) else part


def _name(method: Method) -> str:
    return spelled(method) + (f" on {method.denoiser}" if method.denoiser else "")
