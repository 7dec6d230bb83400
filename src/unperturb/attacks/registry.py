"""The attacks by name. Each is an optimiser, and the view of the defence that it works on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from unperturb._util.registry import Entry, Registry

View = Literal["exact", "surrogate", "bpda", "transfer", "black box"]
AttackChoice = str | Callable[..., Any]
RESERVED = CLEAN, WORST, UNBOUNDED = "none", "worst", "unbounded"  # the rows that a run makes for itself

_PGD, _MI_DI, _SPSA = (f"unperturb.attacks.{name}" for name in ("pgd:PGD", "mi_di:MomentumDiverse", "spsa:SPSA"))
_APGD, _SQUARE, _STANDARD, _RANDOM = (
    f"unperturb.attacks.autoattack:{name}" for name in ("APGD", "Square", "StandardAutoAttack", "AutoAttack")
)
_LOW_FREQUENCY = "unperturb.attacks.low_frequency:LowFrequency"
_GATE, _GUARD = "unperturb.attacks.gate_attacks", "unperturb.attacks.guard_attacks:GuardMargin"


@dataclass(frozen=True)
class AttackEntry(Entry):
    """Its target is a dataclass of the optimiser's settings, of which `settings` replaces some defaults.

    Attributes:
        on_other_model: Whether it is made on the model of --transfer-from.
        tailored: Whether it runs only on the defences that list it in their `tailored_attacks`.
    """

    view: View
    settings: Mapping[str, Any] = field(default_factory=dict)
    needs_gradient: bool = True
    needs_classes: bool = False
    on_other_model: bool = False
    tailored: bool = False


USERS = AttackEntry("a function of your own", "unperturb.attacks.users_attack:UsersAttack", "exact", {}, False)
ATTACKS = Registry(
    "attack",
    {
        "pgd-transfer": AttackEntry("PGD on the bare model", _PGD, "transfer", {"steps": 40}),
        "mi-di-transfer": AttackEntry("PGD with momentum and resizing, on the bare model", _MI_DI, "transfer"),
        "autoattack-transfer": AttackEntry(
            "AutoAttack on the bare model", _STANDARD, "transfer", needs_classes=True
        ),
        "square-transfer": AttackEntry("Square on the bare model", _SQUARE, "transfer", needs_gradient=False),
        "pgd-other-model": AttackEntry(
            "PGD on another model", _PGD, "transfer", {"steps": 40}, on_other_model=True
        ),
        "mi-di-other-model": AttackEntry("MI-DI on another model", _MI_DI, "transfer", on_other_model=True),
        "bpda-eot": AttackEntry("PGD that takes the defence's gradient for the identity", _PGD, "bpda"),
        "pgd-surrogate": AttackEntry("PGD through a shortened defence", _PGD, "surrogate"),
        "apgd-surrogate": AttackEntry("Auto-PGD through a shortened defence", _APGD, "surrogate"),
        "pgd-eot": AttackEntry("PGD with the defence's exact gradient", _PGD, "exact"),
        "apgd-eot": AttackEntry("Auto-PGD with the defence's exact gradient", _APGD, "exact"),
        "autoattack": AttackEntry("AutoAttack, averaged over any noise", _RANDOM, "exact", needs_classes=True),
        "autoattack-standard": AttackEntry("stock AutoAttack, on one draw", _STANDARD, "exact", needs_classes=True),
        "square": AttackEntry("a random search on scores", _SQUARE, "black box", needs_gradient=False),
        "spsa": AttackEntry("a gradient estimated from scores", _SPSA, "black box", needs_gradient=False),
        "low-frequency": AttackEntry("learned filters, within a perceptual budget", _LOW_FREQUENCY, "exact"),
        "gate-evade": AttackEntry("stays under a gate's threshold", f"{_GATE}:GateEvade", "exact", tailored=True),
        "gate-trip": AttackEntry("trips a gate on purpose", f"{_GATE}:GateTrip", "exact", tailored=True),
        "guard-margin": AttackEntry(
            "lowers a guard's margin", _GUARD, "exact", needs_gradient=False, needs_classes=True, tailored=True
        ),
    },
    others=f"a package.module:function of your own, or {CLEAN}",
)
