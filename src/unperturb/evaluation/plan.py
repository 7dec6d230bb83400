"""Which measurements an evaluation makes at one budget, and what their results are stored under."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unperturb.attacks.ascent import PGD
from unperturb.attacks.attack import Attack
from unperturb.attacks.registry import CLEAN, UNBOUNDED
from unperturb.attacks.threat import NO_BUDGET, Threat
from unperturb.defences.registry import BARE
from unperturb.evaluation.folder import RunFolder
from unperturb.evaluation.job import Images, Measurement
from unperturb.evaluation.judge import Arrays, Judge, Part, attacked_model, is_stand_in, selection_draws
from unperturb.evaluation.setup import Setup
from unperturb.evaluation.statistics import Outcomes, image_accuracy, worst_case
from unperturb.identity import short_hash

# With no random start, or noise alone would pass for a working gradient.
_UNBOUNDED_PGD = PGD(steps=20, eot=1, step_size=0.05, random_start=False)
_UNBOUNDED_IMAGES = 4
# The wrong steps in a row after which an image counts as won from a random model.
_SHORTCUT_PATIENCE, _UNBOUNDED_PATIENCE = 2, 3


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Every method, on the clean images and under each attack that applies to it.

    Attributes:
        saved: The images of each attack that was made elsewhere.
        stops_early: Whether an attack on a model without noise leaves an image once it has won it. That changes
            no score, but the image is then barely wrong, so it is for attacks whose images are not used again.
        shortcuts: Whether it does so on a random model too, and no draws are spent on choosing the worst attack.
        in_sweep: Whether the run has other budgets, whose images compete for the worst case.
        smaller: The plan for the budget before this one.
    """

    setup: Setup
    folder: RunFolder
    attacks: Mapping[str, Attack]
    saved: Mapping[str, Images]
    threat: Threat
    draws: int
    stops_early: bool
    shortcuts: bool
    in_sweep: bool
    smaller: "Plan | None" = None

    @property
    def rows(self) -> list[str]:
        return [CLEAN, *self.saved, *self.attacks]

    def attacks_on(self, method: str) -> dict[str, Attack]:
        own = self.setup.models.defences[method].tailored_attacks
        return {row: each for row, each in self.attacks.items() if not each.entry.tailored or each.name in own}

    def contenders(self, method: str) -> list[str]:
        """The rows that compete for the method's worst case, which are those within the run's budget."""
        return [CLEAN, *self.saved, *(row for row, own in self.attacks_on(method).items() if not own.own_threat)]

    @cached_property
    def measurements(self) -> dict[tuple[str, str], list[Measurement]]:
        """By method and row. The first gives the scores, and any second the draws that choose the worst case."""
        made: dict[tuple[str, str], list[Measurement]] = {}
        makers: dict[tuple[str | None, str], Measurement] = {}  # a transferred attack has one for all methods
        for row in sorted(self.rows, key=self._twins.__contains__):
            attack = self.attacks.get(row)
            for method in self.setup.methods:
                repeats = self._repeats[method]
                if row in repeats or (attack and row not in self.attacks_on(method)):
                    continue
                source = self._twins.get(row, row)
                source = repeats.get(source, source)
                is_shared = attack and self.attacks[source].view == "transfer"
                if maker := makers.get(place := (None if is_shared else method, source)):
                    own = [self._using(maker, method, row, "score")]
                else:
                    own = [maker := makers.setdefault(place, self._making(method, row))]
                if self._selects(method) and row in self.contenders(method):
                    own.append(self._using(maker, method, row, "select"))
                made |= {(method, each): own for each in self.rows if repeats.get(each, each) == row}
        return made

    def checks(self) -> dict[tuple[str, str], Measurement]:
        """An attack with no limit, on a few images that an exact one left right. It must break them all."""
        plain = [
            (row, own)
            for row, own in self.attacks.items()
            if not (own.is_users or own.entry.tailored or row in self._twins)
        ]
        views = {attack.view: row for row, attack in reversed(plain)}
        if (row := views.get("exact") or views.get("surrogate")) is None:
            return {}
        attack, checks = (
            replace(self.attacks[row], algorithm=_UNBOUNDED_PGD, restarts=1, target=None, jpeg=None),
            {},
        )
        for method in self.setup.methods:
            checked, (number, rows) = self.measurements[method, row][0], self._survivors(method, row)
            random = attacked_model(attack, method, self.setup.models.attackable).random
            patience = (_UNBOUNDED_PATIENCE if random else 1) if self.stops_early else None
            judge = replace(checked.judge, row=UNBOUNDED, attack=attack, threat=NO_BUDGET, patience=patience)
            name = "00000-" + short_hash([method, "attack", [UNBOUNDED, checked.name.partition("-")[2]]])
            if rows:
                only = {number: rows[:_UNBOUNDED_IMAGES]}
                checks[method, UNBOUNDED] = Measurement(judge, self.setup, self.folder, name, only=only)
        return checks

    def outcomes(self) -> dict[tuple[str, str], Arrays]:
        return {
            place: {name: values for each in own for name, values in each.outcome().items()}
            for place, own in self.measurements.items()
        }

    def targets(self, method: str, row: str) -> NDArray[Any]:
        """What a targeted attack aimed each image at, from the measurement that ran it."""
        rows = (row, self._twins.get(row, row))
        own = (
            self.measurements[each, name][0] for each in (method, next(iter(self.setup.methods))) for name in rows
        )
        return next(each for each in own if each.judge.part == "attack").outcome()["target"]

    def worst_case(self, budgets: Sequence[Outcomes], method: str) -> Arrays:
        """`budgets` has the outcomes at each smaller budget, whose images are allowed too, and then its own."""
        clean, *attacks = self.contenders(method)
        rivals = [budgets[-1][method, clean], *(outcomes[method, row] for outcomes in budgets for row in attacks)]
        draws = selection_draws(self.draws) if self._selects(method) else 0
        return worst_case(rivals, draws, random=self.setup.models.defences[method].random)

    def _selects(self, method: str) -> bool:
        return len(self.contenders(method)) > (1 if self.in_sweep else 2) and not self.shortcuts

    def _making(self, method: str, row: str) -> Measurement:
        attack, given = self.attacks.get(row), self.saved.get(row)
        patience = self._patience(attack, method) if attack else None
        if patience and self.smaller:
            given = self.smaller.measurements[method, row][0].attacked
        judge = self.setup.judge(method, row, attack, self.threat, self.draws)
        return self._measurement(replace(judge, patience=patience), given)

    def _using(self, maker: Measurement, method: str, row: str, part: Part) -> Measurement:
        given = maker.attacked if maker.judge.attack else maker.given
        judge = replace(maker.judge, method=method, row=row, attack=self.attacks.get(row), part=part)
        return self._measurement(judge, given)

    def _measurement(self, judge: Judge, given: Images | None) -> Measurement:
        """It is named by what its result depends on, beside the settings that the folder holds fixed."""
        images: list[object] = [judge.row]
        if attack := judge.attack:
            images = [attack.name, attack.settings, str(attack.own_threat or self.threat), judge.patience]
        name = "{batch:05}-" + short_hash([judge.method, judge.part, images])
        return Measurement(judge, self.setup, self.folder, name, given)

    def _patience(self, attack: Attack, method: str) -> int | None:
        """An attack that is transferred, or made on a stand-in, goes on: it has only beaten another model."""
        defences = self.setup.models.attackable
        is_transferred = attack.view == "transfer" and [*self.setup.methods] != [BARE]
        if not self.stops_early or is_transferred or attack.entry.on_other_model:
            return None
        if attack.entry.tailored or attack.own_threat or is_stand_in(defences[method], attack):
            return None
        is_saved = any(each.jpeg and replace(each, jpeg=attack.jpeg) == attack for each in self.attacks.values())
        if is_saved and attack.view != "black box":  # a bare win would not outlast a JPEG
            return None
        if attacked_model(attack, method, defences).random:
            return _SHORTCUT_PATIENCE if self.shortcuts else None
        return 1

    @cached_property
    def _twins(self) -> dict[str, str]:
        """The attacks that only save another one's images as JPEGs."""
        saved, plain = (
            {row: own for row, own in self.attacks.items() if bool(own.jpeg) == kind} for kind in (1, 0)
        )
        return {row: twin for row, own in saved.items() for twin in plain if plain[twin] == replace(own, jpeg=None)}

    @cached_property
    def _repeats(self) -> dict[str, dict[str, str]]:
        """By method, the attacks that repeat another for want of noise. A bare model looks the same in any view."""
        repeats: dict[str, dict[str, str]] = {method: {} for method in self.setup.methods}
        for method in repeats:
            if not self.stops_early or self.setup.models.defences[method].random:
                continue
            first: dict[object, str] = {}
            for row, attack in sorted(self.attacks_on(method).items(), key=lambda item: item[1].view != "transfer"):
                plain = attack.without_noise
                in_any_view = plain.algorithm, plain.restarts, plain.target, plain.jpeg, plain.entry.on_other_model
                same = first.setdefault(in_any_view if method == BARE else plain, row)
                if same != row and attack.view != "transfer" and not attack.jpeg:
                    repeats[method][row] = same
        return repeats

    def _survivors(self, method: str, row: str) -> tuple[int, Sequence[int]]:
        """The first batch that has any, and their rows. Until the attack has run, any image may be one."""
        measurement = self.measurements[method, row][0]
        for unit in measurement.units:
            if not (self.setup.defaults.saves_work and unit.is_done):
                return unit.batch, range(len(unit.positions))
            if rows := np.flatnonzero(image_accuracy(measurement.result(unit)) > 0.5).tolist():
                return unit.batch, rows
        return 0, []
