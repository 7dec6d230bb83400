"""An evaluation as stages, each one attack on a batch of images, and the methods that are scored on the result."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unperturb.attacks.attack import Attack
from unperturb.attacks.pgd import PGD
from unperturb.attacks.registry import CLEAN
from unperturb.attacks.target import Passes, Target, Wins
from unperturb.attacks.threat import Threat
from unperturb.defences.base import Defence
from unperturb.defences.registry import BARE
from unperturb.evaluation.scoring.cost import Work
from unperturb.evaluation.scoring.judge import (
    Arrays,
    attack_record,
    fidelity,
    for_selection,
    score,
    selection_draws,
)
from unperturb.evaluation.scoring.views import seen_by, view_of
from unperturb.keys import Key
from unperturb.tasks.base import Task

UNBOUNDED = "unbounded"
# With no random start, or noise alone would pass for a working gradient.
_UNBOUNDED_PGD = PGD(steps=20, eot=1, step_size=0.05, random_start=False)
# The wrong steps in a row after which an image counts as won from a random model.
_SHORTCUT_PATIENCE, _UNBOUNDED_PATIENCE = 2, 3


@dataclass(frozen=True)
class Shard:
    """A batch of the sample. `saved` has attacks on it that are already made, and `shown` the rows to draw."""

    number: int
    ids: list[str]
    images: Tensor
    reference: Tensor
    shown: list[int] = field(default_factory=list)
    saved: Mapping[str, Tensor] = field(default_factory=dict)

    def take(self, rows: Sequence[int]) -> "Shard":
        chosen = list(rows)
        return Shard(self.number, [self.ids[row] for row in chosen], self.images[chosen], self.reference[chosen])


class Stage(NamedTuple):
    """One attack's images, and the methods that are scored on them. Only a transferred attack's are shared."""

    attack: str
    methods: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Which attacks run on which methods.

    Attributes:
        stops_early: Whether an attack on a model without noise leaves an image once it has won it. That changes
            no score, but the image is then barely wrong, so it is for attacks whose images are not used again.
        shortcuts: Whether it does so on a random model too, and no draws are spent on choosing the worst attack.
        repeats: The attacks that, on the bare model, are an earlier one again. They take its result.
    """

    task: Task
    methods: tuple[str, ...]
    attacks: Mapping[str, Attack]
    saved: tuple[str, ...] = ()
    threat: Threat
    draws: int
    seed: int
    batch: int
    stops_early: bool = False
    shortcuts: bool = False
    repeats: Mapping[str, str] = field(default_factory=dict)

    @property
    def rows(self) -> list[str]:
        return [CLEAN, *self.saved, *self.attacks]

    @property
    def selects(self) -> bool:
        return len(self.rows) > 2 and not self.shortcuts

    def stages(self) -> Iterator[Stage]:
        for name in self.rows:
            if name in self.attacks and self.attacks[name].view != "transfer":
                yield from (Stage(name, (m,)) for m in self.methods if m != BARE or name not in self.repeats)
            else:
                yield Stage(name, self.methods)

    def unit_name(self, shard: int, stage: Stage) -> str:
        return f"{shard:05}-{[*self.rows, UNBOUNDED].index(stage.attack)}-{self.methods.index(stage.methods[0])}"

    @property
    def checked_attack(self) -> str | None:
        """The attack whose gradient the unbounded check tries: an exact one, or else a surrogate."""
        views = {attack.view: name for name, attack in reversed(list(self.attacks.items()))}
        return views.get("exact") or views.get("surrogate")

    def work(self, stage: Stage, defences: Mapping[str, Defence]) -> list[Work]:
        """The most that `run` does to one image."""
        work = []
        if attack := self._attack(stage.attack):
            model = _attacked_model(attack, stage, defences)
            work.append(Work(model, attack.algorithm.passes(model.random)))
        for defence in (defences[method] for method in stage.methods):
            draws = defence.draws(self.draws)
            work.append(Work(defence, Passes(draws + selection_draws(draws) * self._selects(stage), 0)))
        return work

    def run(self, stage: Stage, shard: Shard, defences: Mapping[str, Defence], device: torch.device) -> Arrays:
        """The attack's arrays under their own names, and each method's under "<its position>.<name>"."""
        images, reference = shard.images.to(device), shard.reference.to(device)
        x, key, arrays = images, Key(self.seed, shard.ids), {}
        if stage.attack in self.saved:
            x = self.threat.project(shard.saved[stage.attack].to(device), images)
        elif attack := self._attack(stage.attack):
            model = _attacked_model(attack, stage, defences)
            is_stand_in = view_of(defences[stage.methods[0]], attack) == "surrogate"
            wins = self._wins(attack, model, images, is_stand_in=is_stand_in)
            target = Target(model, reference, model.random, self.batch, self.task, wins)
            threat = Threat("linf", 1) if stage.attack == UNBOUNDED else self.threat
            x = attack(target, images, threat, key.fold("attack").fold(attack.name))
            arrays = attack_record(target, attack.algorithm.steps) | {"adversarial": x.cpu().numpy()}

        arrays["shown_input"] = x[shard.shown].cpu().numpy()
        for method in stage.methods:
            defence = defences[method]
            draws, start = defence.draws(self.draws), time.perf_counter()
            predictions, seen = score(defence, self.task, x, key, draws, self.batch)
            own = {"predictions": predictions.cpu().numpy()}
            own["pass_seconds"] = np.array([(time.perf_counter() - start) / (draws * len(x))])
            own |= {"shown_output": seen[shard.shown].float().cpu().numpy(), **fidelity(seen, images)}
            if self._selects(stage):
                own |= for_selection(Target(defence, reference, True, self.batch, self.task), x, key, draws)
            arrays |= {f"{self.methods.index(method)}.{name}": values for name, values in own.items()}
        return arrays

    def _attack(self, name: str) -> Attack | None:
        if name != UNBOUNDED or self.checked_attack is None:
            return self.attacks.get(name)
        return replace(self.attacks[self.checked_attack], name=UNBOUNDED, algorithm=_UNBOUNDED_PGD)

    def _wins(self, attack: Attack, model: Defence, images: Tensor, *, is_stand_in: bool) -> Wins | None:
        """An attack that is transferred, or made on a stand-in, goes on: it has only beaten another model."""
        if not self.stops_early or (attack.view == "transfer" and self.methods != (BARE,)):
            return None
        if attack.name == UNBOUNDED:
            return Wins(images, _UNBOUNDED_PATIENCE if model.random else 1)
        if is_stand_in or (model.random and not self.shortcuts):
            return None
        return Wins(images, _SHORTCUT_PATIENCE if model.random else 1)

    def _selects(self, stage: Stage) -> bool:
        return self.selects and stage.attack != UNBOUNDED


def repeated_attacks(attacks: Mapping[str, Attack], bare: Defence) -> dict[str, str]:
    """A model with no noise and no defence looks the same in every view, and one draw stands for any number."""
    first: dict[object, str] = {}
    for name, attack in sorted(attacks.items(), key=lambda item: item[1].view != "transfer"):
        first.setdefault(attack.on_a_bare_model, name)
    firsts = {name: first[attack.on_a_bare_model] for name, attack in attacks.items() if attack.view != "transfer"}
    return {} if bare.random else {name: earlier for name, earlier in firsts.items() if earlier != name}


def _attacked_model(attack: Attack, stage: Stage, defences: Mapping[str, Defence]) -> Defence:
    return defences[BARE] if attack.view == "transfer" else seen_by(defences[stage.methods[0]], attack)
