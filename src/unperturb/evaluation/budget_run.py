"""The part of an evaluation that is at one budget: its units, and the names that they are stored under."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from unperturb.evaluation.outcomes import read_units, stage_unit
from unperturb.evaluation.runner.folder import RunFolder
from unperturb.evaluation.runner.job import Phase, Unit
from unperturb.evaluation.runner.setup import Setup
from unperturb.evaluation.scoring.plan import UNBOUNDED, Plan, Shard, Stage
from unperturb.evaluation.scoring.summary import image_accuracy

_UNBOUNDED_IMAGES = 4


@dataclass(frozen=True)
class BudgetRun:
    """`shards` reads the sample's batches with any saved attacks. `smaller` is the run at the budget before."""

    plan: Plan
    setup: Setup
    folder: RunFolder
    shards: Callable[[Sequence[int]], Iterator[Shard]]
    smaller: "BudgetRun | None" = None

    @cached_property
    def whole(self) -> Phase:
        """All of its units, in the order of a report. They cannot run in that order."""
        usual = [(self._unit(stage), self._label(stage)) for stage in self.plan.stages()]
        units = [
            replace(unit, name=f"{number:05}-{label}", shard=number)
            for number in range(len(self.setup.sample.batches))
            for unit, label in usual
        ]
        return Phase(self.setup, self.folder, units, self.shards)

    def phases(self) -> Iterator[Phase]:
        """The attacks, and then the work on their images."""
        for attacking in (True, False):
            units = [unit for unit in self.whole.units if (_stage(unit).part == "attack") == attacking]
            yield replace(self.whole, units=units)

    def checking(self) -> Phase:
        """An attack with no limit, on a few images that the real one left right. It must break them all."""
        units = []
        for method in self.plan.methods if self.plan.checked_attack else ():
            stage, (shard, rows) = Stage(UNBOUNDED, (method,)), self._survivors(method)
            place = {"name": f"00000-{self._label(stage)}", "shard": shard, "rows": rows[:_UNBOUNDED_IMAGES]}
            units += [stage_unit(self.plan, stage, self.setup.models, **place)] if rows else []
        return Phase(self.setup, self.folder, units)

    def attacked(self, row: str, method: str, shard: int) -> Tensor:
        """The images that an attack made for a method."""
        name = f"{shard:05}-{self._label(self.plan.maker(row, method))}"
        return torch.from_numpy(self.folder.load(name, only="adversarial")["adversarial"])

    def _unit(self, stage: Stage) -> Unit:
        prepare = None
        if stage.attack in self.plan.attacks and stage.part != "attack":
            prepare = partial(self._with_attack, stage)
        elif self.smaller and self.plan.patience(stage, self.setup.models.attackable):
            prepare = partial(self.smaller._as_earlier, stage)
        return stage_unit(self.plan, stage, self.setup.models, name="", shard=0, prepare=prepare)

    def _with_attack(self, stage: Stage, shard: Shard) -> Shard:
        return replace(shard, saved={stage.attack: self.attacked(stage.attack, stage.methods[0], shard.number)})

    def _as_earlier(self, stage: Stage, shard: Shard) -> Shard:
        return replace(shard, earlier=self.attacked(stage.attack, stage.methods[0], shard.number))

    def _label(self, stage: Stage) -> str:
        """From what the result depends on, beside the settings that the folder holds fixed."""
        plan, (method, *_) = self.plan, stage.methods
        if plan.joined:
            return f"{[*plan.rows, UNBOUNDED].index(stage.attack)}-{plan.methods.index(method)}"
        made_by: list[object] = [stage.attack]
        if stage.attack == UNBOUNDED:
            made_by.append(self._label(plan.maker(str(plan.checked_attack), method)))
        elif attack := plan.attacks.get(stage.attack):
            patience = plan.patience(plan.maker(stage.attack, method), self.setup.models.attackable)
            made_by = [attack.name, attack.settings, str(attack.own_threat or plan.threat), patience]
        text = json.dumps([method, stage.part, made_by], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _survivors(self, method: str) -> tuple[int, Sequence[int]]:
        """The first shard that has any, and their rows. Until the attack has run, any image may be one."""
        stage = self.plan.maker(str(self.plan.checked_attack), method)
        for unit in (unit for unit in self.whole.units if unit.kind == stage):
            if self.plan.joined or not self.folder.has(unit.name):
                return unit.shard, range(len(self.whole.positions(unit)))
            *_, arrays = next(read_units(self.plan, self.whole, [unit]))
            if rows := np.flatnonzero(image_accuracy(arrays) > 0.5).tolist():
                return unit.shard, rows
        return 0, []


def _stage(unit: Unit) -> Stage:
    assert isinstance(unit.kind, Stage)
    return unit.kind
