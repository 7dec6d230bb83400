"""The attacks by name. Each is an optimiser, and the view of the defence that it works on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from unperturb._util.registry import Entry, Registry

View = Literal["exact", "surrogate", "bpda", "transfer", "black box"]
CLEAN = "none"

_PGD, _MI_DI, _SPSA = (f"unperturb.attacks.{name}" for name in ("pgd:PGD", "mi_di:MomentumDiverse", "spsa:SPSA"))
_APGD, _SQUARE, _STANDARD, _RANDOM = (
    f"unperturb.attacks.autoattack:{name}" for name in ("APGD", "Square", "StandardAutoAttack", "AutoAttack")
)


@dataclass(frozen=True)
class AttackEntry(Entry):
    """Its target is a dataclass of the optimiser's settings, of which `settings` replaces some defaults."""

    view: View
    settings: Mapping[str, Any] = field(default_factory=dict)
    needs_gradient: bool = True
    needs_classes: bool = False


ATTACKS = Registry(
    "attack",
    {
        "pgd-transfer": AttackEntry("PGD on the bare model", _PGD, "transfer", {"steps": 40}),
        "mi-di-transfer": AttackEntry("PGD with momentum and resizing, on the bare model", _MI_DI, "transfer"),
        "autoattack-transfer": AttackEntry(
            "AutoAttack on the bare model", _STANDARD, "transfer", needs_classes=True
        ),
        "square-transfer": AttackEntry("Square on the bare model", _SQUARE, "transfer", needs_gradient=False),
        "bpda-eot": AttackEntry("PGD that takes the defence's gradient for the identity", _PGD, "bpda"),
        "pgd-surrogate": AttackEntry("PGD through a shortened defence", _PGD, "surrogate"),
        "apgd-surrogate": AttackEntry("Auto-PGD through a shortened defence", _APGD, "surrogate"),
        "pgd-eot": AttackEntry("PGD with the defence's exact gradient", _PGD, "exact"),
        "apgd-eot": AttackEntry("Auto-PGD with the defence's exact gradient", _APGD, "exact"),
        "autoattack": AttackEntry("AutoAttack, averaged over any noise", _RANDOM, "exact", needs_classes=True),
        "autoattack-standard": AttackEntry("stock AutoAttack, on one draw", _STANDARD, "exact", needs_classes=True),
        "square": AttackEntry("a random search on scores", _SQUARE, "black box", needs_gradient=False),
        "spsa": AttackEntry("a gradient estimated from scores", _SPSA, "black box", needs_gradient=False),
    },
    others=f"or {CLEAN}",
)
