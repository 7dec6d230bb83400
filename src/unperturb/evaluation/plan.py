"""An evaluation as units of work, each one batch of images under one attack."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from unperturb.attacks.catalogue import Attack
from unperturb.attacks.pgd import PGD
from unperturb.attacks.target import Passes, Target
from unperturb.attacks.threat import Threat
from unperturb.evaluation.defence import Defence
from unperturb.evaluation.judge import Arrays, attack_record, fidelity, for_selection, score, selection_draws
from unperturb.keys import Key

BARE = CLEAN = "none"
UNBOUNDED = "unbounded"
_UNBOUNDED_IMAGES = 4
# With no random start, or noise alone would pass for a working gradient.
_UNBOUNDED_PGD = PGD(steps=20, eot=1, step_size=0.05, random_start=False)


@dataclass(frozen=True)
class Shard:
    """A batch of the sample. `saved` has other tools' attacks on it, and `shown` the rows that the page draws."""

    number: int
    ids: list[str]
    images: Tensor
    labels: Tensor
    shown: list[int] = field(default_factory=list)
    saved: Mapping[str, Tensor] = field(default_factory=dict)


class Stage(NamedTuple):
    """One attack's images, and the methods that are scored on them. Only a transferred attack's are shared."""

    attack: str
    methods: tuple[str, ...]


class Work(NamedTuple):
    """Passes through one model, for each image."""

    model: Defence
    passes: Passes


@dataclass(frozen=True, kw_only=True)
class Plan:
    methods: tuple[str, ...]
    attacks: Mapping[str, Attack]
    saved: tuple[str, ...]
    threat: Threat
    draws: int
    seed: int
    batch: int

    @property
    def rows(self) -> list[str]:
        return [CLEAN, *self.saved, *self.attacks]

    @property
    def selects(self) -> bool:
        return len(self.rows) > 2

    def units(self, shards: Iterable[int]) -> Iterator[tuple[str, int, Stage]]:
        """Each unit's name, shard and stage."""
        for shard in shards:
            for stage in self._stages(shard):
                row = [*self.rows, UNBOUNDED].index(stage.attack)
                yield f"{shard:05}-{row}-{self.methods.index(stage.methods[0])}", shard, stage

    def _stages(self, shard: int) -> Iterator[Stage]:
        for name in self.rows:
            if name in self.attacks and self.attacks[name].view != "transfer":
                yield from (Stage(name, (method,)) for method in self.methods)
            else:
                yield Stage(name, self.methods)
        if shard == 0 and self._attack(UNBOUNDED):
            yield from (Stage(UNBOUNDED, (method,)) for method in self.methods)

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

    def image_count(self, stage: Stage, in_shard: int) -> int:
        return min(in_shard, _UNBOUNDED_IMAGES) if stage.attack == UNBOUNDED else in_shard

    def run(self, stage: Stage, shard: Shard, defences: Mapping[str, Defence], device: torch.device) -> Arrays:
        """The attack's arrays under their own names, and each method's under "<its position>.<name>"."""
        count = self.image_count(stage, len(shard.ids))
        images, labels = shard.images[:count].to(device), shard.labels[:count].to(device)
        key, arrays = Key(self.seed, shard.ids[:count]), {}
        x = images
        if stage.attack in self.saved:
            x = self.threat.project(shard.saved[stage.attack].to(device), images)
        elif attack := self._attack(stage.attack):
            model = _attacked_model(attack, stage, defences)
            target = Target(model, labels, model.random, self.batch)
            threat = Threat("linf", 1) if stage.attack == UNBOUNDED else self.threat
            x = attack(target, images, threat, key.fold("attack").fold(attack.name))
            arrays = attack_record(target, attack.algorithm.steps) | {"adversarial": x.cpu().numpy()}

        shown = [row for row in shard.shown if row < count]
        arrays["shown_input"] = x[shown].cpu().numpy()
        for method in stage.methods:
            defence = defences[method]
            draws = defence.draws(self.draws)
            predictions, seen = score(defence, x, key, draws, self.batch)
            own = {"predictions": predictions.cpu().numpy(), "shown_output": seen[shown].float().cpu().numpy()}
            own |= fidelity(seen, images)
            if self._selects(stage):
                own |= for_selection(defence, x, labels, key, draws, self.batch)
            arrays |= {f"{self.methods.index(method)}.{name}": values for name, values in own.items()}
        return arrays

    def _attack(self, name: str) -> Attack | None:
        if name != UNBOUNDED:
            return self.attacks.get(name)
        by_gradient = [attack for attack in self.attacks.values() if attack.view in ("exact", "surrogate")]
        exact_first = sorted(by_gradient, key=lambda attack: attack.view != "exact")
        return replace(exact_first[0], name=UNBOUNDED, algorithm=_UNBOUNDED_PGD) if exact_first else None

    def _selects(self, stage: Stage) -> bool:
        return self.selects and stage.attack != UNBOUNDED


def _attacked_model(attack: Attack, stage: Stage, defences: Mapping[str, Defence]) -> Defence:
    return defences[BARE] if attack.view == "transfer" else defences[stage.methods[0]].seen_by(attack)
