"""Each attack's name, as an optimiser and a view of the defence."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from unperturb.attacks.autoattack import APGD, AutoAttack, Square, StandardAutoAttack
from unperturb.attacks.pgd import PGD
from unperturb.attacks.spsa import SPSA
from unperturb.attacks.target import Algorithm, Target
from unperturb.attacks.threat import Threat
from unperturb.errors import UnperturbError
from unperturb.keys import Key

View = Literal["exact", "surrogate", "bpda", "transfer", "black box"]

ATTACKS: dict[str, tuple[View, Any]] = {
    "pgd-transfer": ("transfer", PGD(steps=40)),
    "autoattack-transfer": ("transfer", StandardAutoAttack()),
    "bpda-eot": ("bpda", PGD()),
    "pgd-surrogate": ("surrogate", PGD()),
    "apgd-surrogate": ("surrogate", APGD()),
    "pgd-eot": ("exact", PGD()),
    "apgd-eot": ("exact", APGD()),
    "autoattack": ("exact", AutoAttack()),
    "autoattack-standard": ("exact", StandardAutoAttack()),
    "square": ("black box", Square()),
    "spsa": ("black box", SPSA()),
}


@dataclass(frozen=True)
class Attack:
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

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        """No optimiser is trusted: its result is checked and projected here."""
        x = self.algorithm(target, images, threat, key).detach()
        if not x.isfinite().all():
            raise UnperturbError("the attack gave NaN or infinity")
        return threat.project(x, images)


def make_attack(name: str, settings: Mapping[str, Any], shared: Mapping[str, Any] | None = None) -> Attack:
    """`shared` settings are meant for every attack that has them, and give way to `settings`."""
    if name not in ATTACKS:
        raise UnperturbError(f"there is no attack {name!r}: use {', '.join(ATTACKS)}")
    view, algorithm = ATTACKS[name]
    known = Attack(name, view, algorithm).settings
    if unknown := sorted(settings.keys() - known.keys()):
        raise UnperturbError(f"{name} has no setting {unknown[0]!r}; it has {', '.join(known)}")
    chosen = {setting: value for setting, value in (shared or {}).items() if setting in known} | dict(settings)
    surrogate_steps = chosen.pop("surrogate_steps", Attack.surrogate_steps)
    if not isinstance(own_surrogate := chosen.pop("own_surrogate", True), bool):
        raise UnperturbError(f"own_surrogate must be true or false, not {own_surrogate!r}")
    if not isinstance(surrogate_steps, int) or surrogate_steps < 1:
        raise UnperturbError(f"surrogate_steps must be a whole number from 1 up, not {surrogate_steps!r}")
    return Attack(name, view, dataclasses.replace(algorithm, **chosen), surrogate_steps, own_surrogate)
