"""An evaluation as stages, each one attack on a batch of images, and the methods that are scored on the result."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unperturb.attacks.attack import Attack
from unperturb.attacks.pgd import PGD
from unperturb.attacks.registry import CLEAN
from unperturb.attacks.target import CLEAR_MARGIN, EarlyStopping, Passes, Target
from unperturb.attacks.threat import Threat
from unperturb.defences.base import Defence
from unperturb.defences.registry import BARE
from unperturb.evaluation.scoring.cost import Work
from unperturb.evaluation.scoring.judge import (
    Arrays,
    attack_record,
    carried_record,
    fidelity,
    for_selection,
    score,
    selection_draws,
)
from unperturb.evaluation.scoring.views import is_stand_in, seen_by
from unperturb.keys import GENERATOR, Key
from unperturb.tasks.base import Task

UNBOUNDED = "unbounded"
OTHER_MODEL = "the other model"  # its key among the defences
# With no random start, or noise alone would pass for a working gradient.
_UNBOUNDED_PGD = PGD(steps=20, eot=1, step_size=0.05, random_start=False)
# The wrong steps in a row after which an image counts as won from a random model.
_SHORTCUT_PATIENCE, _UNBOUNDED_PATIENCE = 2, 3


@dataclass(frozen=True)
class Shard:
    """A batch of the sample.

    Attributes:
        shown: The rows to draw.
        saved: Attacks on it that are already made.
        earlier: What the attack that is to run made of it at the last smaller budget.
    """

    number: int
    ids: list[str]
    images: Tensor
    reference: Tensor
    shown: list[int] = field(default_factory=list)
    saved: Mapping[str, Tensor] = field(default_factory=dict)
    earlier: Tensor | None = None

    def take(self, rows: Sequence[int]) -> "Shard":
        chosen = list(rows)
        return Shard(self.number, [self.ids[row] for row in chosen], self.images[chosen], self.reference[chosen])


class Stage(NamedTuple):
    """Work on one attack's images, for some methods.

    The part "attack" makes the images and scores them. "score" scores those that another stage made, and "select"
    takes the draws on which each image's worst attack is chosen.
    """

    attack: str
    methods: tuple[str, ...]
    part: Literal["attack", "score", "select"] = "attack"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Which attacks run on which methods, at one budget.

    Attributes:
        stops_early: Whether an attack on a model without noise leaves an image once it has won it. That changes
            no score, but the image is then barely wrong, so it is for attacks whose images are not used again.
        shortcuts: Whether it does so on a random model too, and no draws are spent on choosing the worst attack.
        repeats: The attacks that, on the bare model, are an earlier one again. They take its result.
        only: For each tailored attack, the methods that it is for.
        in_sweep: Whether the run has other budgets, whose images compete for the worst case.
        joined: Whether one stage does all of the work on an attack's images, as in format 1. Otherwise each method
            has stages of its own, so that a run can gain methods and attacks.
    """

    task: Task
    methods: tuple[str, ...]
    attacks: Mapping[str, Attack]
    saved: tuple[str, ...] = ()
    threat: Threat
    draws: int
    seed: int
    batch: int
    generator: str = GENERATOR
    stops_early: bool = False
    shortcuts: bool = False
    repeats: Mapping[str, str] = field(default_factory=dict)
    only: Mapping[str, Sequence[str]] = field(default_factory=dict)
    in_sweep: bool = False
    joined: bool = False

    @property
    def rows(self) -> list[str]:
        return [CLEAN, *self.saved, *self.attacks]

    def attacks_on(self, method: str) -> dict[str, Attack]:
        return {name: attack for name, attack in self.attacks.items() if method in self.only.get(name, [method])}

    def contenders(self, method: str) -> list[str]:
        """The rows that compete for the method's worst case, which are those within the run's budget."""
        return [CLEAN, *self.saved, *(name for name, own in self.attacks_on(method).items() if not own.own_threat)]

    def selects(self, method: str) -> bool:
        return len(self.contenders(method)) > (1 if self.in_sweep else 2) and not self.shortcuts

    def stages(self) -> Iterator[Stage]:
        for row in self.rows:
            attack = self.attacks.get(row)
            if self.joined and (attack is None or attack.view == "transfer"):
                yield Stage(row, self.methods)
                continue
            for method in self.only.get(row, self.methods):
                if method == BARE and row in self.repeats:
                    continue
                yield Stage(row, (method,), "attack" if self.maker(row, method).methods == (method,) else "score")
                if not self.joined and self.selects(method) and row in self.contenders(method):
                    yield Stage(row, (method,), "select")

    def maker(self, row: str, method: str) -> Stage:
        """The stage that makes the images on which this row of this method is scored."""
        row = self.repeats.get(row, row) if method == BARE else row
        if row in self.attacks and self.attacks[row].view == "transfer":
            return Stage(row, self.methods if self.joined else self.methods[:1])
        return Stage(row, (method,))

    @property
    def checked_attack(self) -> str | None:
        """The attack whose gradient the unbounded check tries: an exact one, or else a surrogate."""
        plain = [(name, own) for name, own in self.attacks.items() if not (own.is_users or own.entry.tailored)]
        views = {attack.view: name for name, attack in reversed(plain)}
        return views.get("exact") or views.get("surrogate")

    def work(self, stage: Stage, defences: Mapping[str, Defence]) -> list[Work]:
        """The most that `run` does to one image."""
        work = []
        if attack := self._attack(stage):
            model = _attacked_model(attack, stage, defences)
            work.append(Work(model, attack.passes(model.random)))
        for method in stage.methods:
            defence = self._judged(stage, defences[method])
            draws = defence.draws(self.draws)
            passes = draws * (stage.part != "select") + selection_draws(draws) * self._selects(stage, method)
            work.append(Work(defence, Passes(passes, 0)))
        return work

    def run(self, stage: Stage, shard: Shard, defences: Mapping[str, Defence], device: torch.device) -> Arrays:
        """The attack's arrays under their own names, and each method's under "<its place in the stage>.<name>"."""
        images, reference = shard.images.to(device), shard.reference.to(device)
        x, key = images, Key(self.seed, shard.ids, generator=self.generator)
        arrays: Arrays = {}
        if stage.attack in self.saved:
            x = self.threat.project(shard.saved[stage.attack].to(device), images)
        elif stage.attack in shard.saved:
            x = shard.saved[stage.attack].to(device)
        elif self._attack(stage):
            x, arrays = self._make(stage, replace(shard, images=images, reference=reference), key, defences)
            arrays["adversarial"] = x.cpu().numpy()

        for place, method in enumerate(stage.methods):
            defence = self._judged(stage, defences[method])
            own: Arrays = {}
            draws, start = defence.draws(self.draws), time.perf_counter()
            if stage.part != "select":
                own, seen = score(defence, self.task, x, key, draws, self.batch)
                own["pass_seconds"] = np.array([(time.perf_counter() - start) / (draws * len(x))])
                own |= {"shown_output": seen[shard.shown].float().cpu().numpy(), **fidelity(seen, images)}
                arrays["shown_input"] = x[shard.shown].cpu().numpy()
            if self._selects(stage, method):
                own |= for_selection(Target(defence, reference, True, self.batch, self.task), x, key, draws)
            arrays |= {f"{place}.{name}": values for name, values in own.items()}
        return arrays

    def patience(self, stage: Stage, defences: Mapping[str, Defence]) -> int | None:
        """The wrong steps in a row after which the stage's attack leaves an image, or None if it never does.

        An attack that is transferred, or made on a stand-in, goes on: it has only beaten another model.
        """
        if not self.stops_early or (attack := self._attack(stage)) is None:
            return None
        if attack.entry.on_other_model or (attack.view == "transfer" and self.methods != (BARE,)):
            return None
        random = _attacked_model(attack, stage, defences).random
        if stage.attack == UNBOUNDED:
            return _UNBOUNDED_PATIENCE if random else 1
        if attack.entry.tailored or attack.own_threat or is_stand_in(defences[stage.methods[0]], attack):
            return None
        return (_SHORTCUT_PATIENCE if self.shortcuts else None) if random else 1

    def _make(self, stage: Stage, shard: Shard, key: Key, defences: Mapping[str, Defence]) -> tuple[Tensor, Arrays]:
        """The attacked images and the attack's record. An image that a smaller budget won is not attacked again."""
        attack, patience = self._attack(stage), self.patience(stage, defences)
        assert attack is not None
        model = _attacked_model(attack, stage, defences)
        label, threat = (UNBOUNDED, Threat("linf", 1)) if stage.attack == UNBOUNDED else (attack.name, self.threat)
        key = key.fold("attack").fold(label)

        def attacked(own: Shard) -> tuple[Tensor, Arrays]:
            stopping = EarlyStopping(own.images, patience) if patience else None
            target = Target(model, own.reference, model.random, self.batch, self.task, stopping)
            x = attack(target, own.images, threat, key.with_ids(own.ids))
            return x, attack_record(target, attack.algorithm.steps)

        if shard.earlier is None or patience is None or attack.target is not None:
            return attacked(shard)
        x = shard.earlier.to(shard.images, copy=True)
        whole = Target(model, shard.reference, model.random, self.batch, self.task)
        readings = [whole.read(x, key.fold("earlier").fold(draw), "margin", 1) for draw in range(patience)]
        standing = torch.stack([each.loss for each in readings]).amin(0) <= CLEAR_MARGIN
        loss = whole.read(x, key.fold("earlier"), getattr(attack.algorithm, "loss", "margin"), 1).loss
        record = None
        if rows := standing.nonzero()[:, 0].tolist():
            x[rows], record = attacked(shard.take(rows))
        return x, carried_record(record, rows, loss, attack.algorithm.steps)

    def _attack(self, stage: Stage) -> Attack | None:
        """The attack that the stage runs, if any."""
        if stage.attack != UNBOUNDED or self.checked_attack is None:
            return self.attacks.get(stage.attack) if stage.part == "attack" else None
        return replace(self.attacks[self.checked_attack], algorithm=_UNBOUNDED_PGD, restarts=1, target=None)

    def _judged(self, stage: Stage, defence: Defence) -> Defence:
        return defence.judged_under(self.attacks[stage.attack].name) if stage.attack in self.only else defence

    def _selects(self, stage: Stage, method: str) -> bool:
        return stage.part == "select" or (self.joined and self.selects(method) and stage.attack != UNBOUNDED)


def repeated_attacks(attacks: Mapping[str, Attack], bare: Defence) -> dict[str, str]:
    """A model with no noise and no defence looks the same in every view, and one draw stands for any number."""
    first: dict[object, str] = {}
    for name, attack in sorted(attacks.items(), key=lambda item: item[1].view != "transfer"):
        first.setdefault(attack.on_a_bare_model, name)
    own = {
        name: attack for name, attack in attacks.items() if not (attack.view == "transfer" or attack.entry.tailored)
    }
    firsts = {name: first[attack.on_a_bare_model] for name, attack in own.items()}
    return {} if bare.random else {name: earlier for name, earlier in firsts.items() if earlier != name}


def _attacked_model(attack: Attack, stage: Stage, defences: Mapping[str, Defence]) -> Defence:
    if attack.view != "transfer":
        return seen_by(defences[stage.methods[0]], attack)
    return seen_by(defences[OTHER_MODEL if attack.entry.on_other_model else BARE], attack)
