"""An attack from its name and settings."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from unperturb._util.choices import parse_choice
from unperturb._util.errors import UnperturbError
from unperturb.attacks.presets import Preset
from unperturb.attacks.registry import ATTACKS, CLEAN, View
from unperturb.attacks.target import Algorithm, Target
from unperturb.attacks.threat import Threat
from unperturb.keys import Key
from unperturb.tasks.base import Task


@dataclass(frozen=True)
class Attack:
    """An optimiser, and the view of the defence that it works on."""

    name: str
    view: View
    algorithm: Algorithm
    surrogate_steps: int = 2
    own_surrogate: bool = True

    @property
    def settings(self) -> dict[str, Any]:
        algorithm: Any = self.algorithm
        surrogate = {"surrogate_steps": self.surrogate_steps, "own_surrogate": self.own_surrogate}
        return dataclasses.asdict(algorithm) | (surrogate if self.view == "surrogate" else {})

    @property
    def on_a_bare_model(self) -> Algorithm:
        """Its optimiser, for a model without noise, on which more draws change nothing."""
        algorithm: Any = self.algorithm
        return dataclasses.replace(algorithm, eot=1) if "eot" in self.settings else algorithm

    def obstacle(self, task: Task, *, differentiable: bool) -> str | None:
        """Why it does not apply to such a model, if it does not."""
        entry = ATTACKS[self.name]
        if entry.needs_classes and not task.has_classes:
            return f"{self.name} needs one class an image, so it does not apply to the task {task.name}"
        if entry.needs_gradient and not differentiable:
            return f"{self.name} needs the model's gradient, which this model does not give"
        return None

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        """The attacked images. No optimiser is trusted, so its result is checked and projected here."""
        x = self.algorithm(target, images, threat, key).detach()
        if not x.isfinite().all():
            raise UnperturbError("the attack gave NaN or infinity")
        return threat.project(target.wins.in_place_of(x) if target.wins else x, images)


def make_attack(choice: str, settings: Mapping[str, Any] = {}, shared: Mapping[str, Any] = {}) -> Attack:
    """The attack of a name, or of a word such as "square,steps=100".

    The word's settings replace `settings`, and those the `shared` ones, which are for any attack that has them.
    """
    name, own = parse_choice(choice)
    entry, name, own = ATTACKS.find(name), name.lower(), {**settings, **own}
    usual = Attack(name, entry.view, entry.load()(**entry.settings))
    if unknown := sorted(own.keys() - usual.settings.keys()):
        raise UnperturbError(f"{name} has no setting {unknown[0]!r}; it has {', '.join(usual.settings)}")
    chosen = {setting: value for setting, value in shared.items() if setting in usual.settings} | own
    surrogate_steps = chosen.pop("surrogate_steps", usual.surrogate_steps)
    if not isinstance(own_surrogate := chosen.pop("own_surrogate", True), bool):
        raise UnperturbError(f"own_surrogate must be true or false, not {own_surrogate!r}")
    if not isinstance(surrogate_steps, int) or surrogate_steps < 1:
        raise UnperturbError(f"surrogate_steps must be a whole number from 1 up, not {surrogate_steps!r}")
    algorithm: Any = usual.algorithm
    return Attack(name, entry.view, dataclasses.replace(algorithm, **chosen), surrogate_steps, own_surrogate)


def choose_attacks(choices: Sequence[str], preset: Preset, shared: Mapping[str, int | None]) -> dict[str, Attack]:
    """The attacks by the names of their rows. A choice's settings replace `shared`, and those the preset's."""
    names = {choice: parse_choice(choice)[0].lower() for choice in choices if choice != CLEAN}
    uses = Counter(names.values())
    given = {setting: value for setting, value in shared.items() if value is not None}
    return {
        name if uses[name] == 1 else choice: make_attack(choice, shared={**preset.attacks.get(name, {}), **given})
        for choice, name in names.items()
    }
