"""What a user can ask for: attacks by name, suites of them, and budgets. It loads no torch.

An attack is an optimiser, and one of these views of the defence:

- `transfer` is the bare model alone, or another model.
- `informed` is the defence in front of another model.
- `black box` is the defended model's outputs or labels, with no gradient.
- `bpda` is the defence on the way forwards, and the identity on the way back.
- `surrogate` is a shortened defence, with no gradient through its noise.
- `exact` is the gradient through the whole defence.

A network in int8 is scored as it is, and its gradients come from the same weights in floats. If that network is the
model, the report says `float twin` in place of `exact`. On a model without noise, an attack leaves an image once
it is won. On a random one it uses its whole budget.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from unperturb._util.choices import Entry, Registry
from unperturb.errors import UnperturbError

View = Literal["exact", "surrogate", "bpda", "transfer", "informed", "black box"]
FULL_VIEWS = EXACT, FLOAT_TWIN = "exact", "float twin"
ATTACKERS = HONEST, QUERIES, PUBLIC_MODEL, YOUR_MODEL, INSIDER = (
    "honest",
    "queries",
    "public-model",
    "your-model",
    "insider",
)
AttackChoice = str | Callable[..., Any]
RESERVED = CLEAN, WORST, UNBOUNDED = "none", "worst", "unbounded"  # the rows that a run makes for itself

_PGD, _MI_DI, _SPSA, _FMN = (
    f"unperturb.attacks.ascent:{name}" for name in ("PGD", "MomentumDiverse", "SPSA", "FMN")
)
_RAYS, _HOP_SKIP_JUMP = (f"unperturb.attacks.queries:{name}" for name in ("RayS", "HopSkipJump"))
_APGD, _SQUARE, _STANDARD, _RANDOM = (
    f"unperturb.attacks.autoattack:{name}" for name in ("APGD", "Square", "StandardAutoAttack", "AutoAttack")
)
_EVADE, _TRIP, _GUARD = (f"unperturb.attacks.tailored:{name}" for name in ("GateEvade", "GateTrip", "GuardMargin"))
_LOW_FREQUENCY = "unperturb.attacks.low_frequency:LowFrequency"


@dataclass(frozen=True)
class AttackEntry(Entry):
    """An optimiser, and the view of the defence that it works on.

    Its target is a dataclass of the optimiser's settings, of which `settings` replaces some defaults.

    Attributes:
        on_other_model: Whether it is made on the model of --transfer-from.
        tailored: Whether it runs only on the defences that list it in their `tailored_attacks`.
        norm: The one that it works in, if not both.
        honest: Whether it is only what a camera does.
    """

    view: View
    settings: Mapping[str, Any] = field(default_factory=dict)
    needs_gradient: bool = True
    needs_classes: bool = False
    on_other_model: bool = False
    tailored: bool = False
    norm: str | None = None
    honest: bool = False

    def attacker(self, view: View | None = None) -> str:
        """Who can run it. An attack of the user's has a `view` of its own."""
        if self.honest or self.on_other_model:
            return HONEST if self.honest else PUBLIC_MODEL
        return {"transfer": YOUR_MODEL, "black box": QUERIES}.get(view or self.view, INSIDER)


def _honest(summary: str, name: str) -> AttackEntry:
    return AttackEntry(summary, f"unperturb.attacks.honest:{name}", "transfer", needs_gradient=False, honest=True)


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
        "mi-di-informed": AttackEntry(
            "MI-DI through the defence and another model", _MI_DI, "informed", {"steps": 20}, on_other_model=True
        ),
        "fmn-transfer": AttackEntry("the least budget that breaks the bare model", _FMN, "transfer"),
        "bpda-eot": AttackEntry("PGD that takes the defence's gradient for the identity", _PGD, "bpda"),
        "pgd-surrogate": AttackEntry("PGD through a shortened defence", _PGD, "surrogate"),
        "apgd-surrogate": AttackEntry("Auto-PGD through a shortened defence", _APGD, "surrogate"),
        "pgd-eot": AttackEntry("PGD with the defence's exact gradient", _PGD, "exact"),
        "apgd-eot": AttackEntry("Auto-PGD with the defence's exact gradient", _APGD, "exact"),
        "autoattack": AttackEntry("AutoAttack, averaged over any noise", _RANDOM, "exact", needs_classes=True),
        "autoattack-standard": AttackEntry("stock AutoAttack, on one draw", _STANDARD, "exact", needs_classes=True),
        "square": AttackEntry("a random search on scores", _SQUARE, "black box", needs_gradient=False),
        "spsa": AttackEntry("a gradient estimated from scores", _SPSA, "black box", needs_gradient=False),
        "rays": AttackEntry("RayS, on labels alone", _RAYS, "black box", needs_gradient=False, norm="linf"),
        "hop-skip-jump": AttackEntry(
            "HopSkipJump, on labels alone", _HOP_SKIP_JUMP, "black box", needs_gradient=False, norm="l2"
        ),
        "low-frequency": AttackEntry("learned filters, within a perceptual budget", _LOW_FREQUENCY, "exact"),
        "gate-evade": AttackEntry("stays under a gate's threshold", _EVADE, "exact", tailored=True),
        "gate-trip": AttackEntry("trips a gate on purpose", _TRIP, "exact", tailored=True),
        "guard-margin": AttackEntry(
            "lowers a guard's margin", _GUARD, "exact", needs_gradient=False, needs_classes=True, tailored=True
        ),
        "sensor-noise": _honest("a camera's noise", "SensorNoise"),
        "sharpening": _honest("a camera's sharpening", "Sharpening"),
        "recompression": _honest("saving as a JPEG", "Recompression"),
        "low-light": _honest("a darker picture", "LowLight"),
    },
    others=f"a package.module:function of your own, or {CLEAN}",
)


# Suites of attacks with their budgets: ours, and the papers' protocols.


Suite = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Preset:
    """A suite of attacks, and the size of a run.

    The papers' presets differ from the papers in four ways. Only the final image is scored, on fresh draws, where
    DiffPure's BPDA counts an error at any step. The loss is the mean over draws, and not that of the mean logits.
    Purify++ gives no step size, so it is a quarter of 8/255. In ℓ2 a step follows the gradient, and not its sign.

    Attributes:
        count: The images to sample.
        draws: The draws on which each is scored.
        attacks: The settings of each attack, by its name or by a word with settings.
        black_box: The attacks to run in their place, on a model that has no gradient.
        shortcuts: Whether to save time in two ways that can change a random defence's figures a little. An attack
            leaves an image after a few wrong steps in a row, and the worst attack is chosen once for all images.
        tailored: The settings of the attacks that a defence brings with it. With None, those are left out.
        seconds: If given, the run takes as many images as fit in that time, and `count` is the most.
    """

    count: int
    draws: int
    attacks: Suite
    black_box: Suite = field(default_factory=lambda: {"square-transfer": {}, "square": {}, "spsa": {}})
    shortcuts: bool = False
    tailored: Mapping[str, Any] | None = None
    seconds: float | None = None

    def without_gradients(self) -> "Preset":
        return replace(self, attacks=self.black_box)


_DIFFPURE_BPDA = {"steps": 50, "eot": 15, "loss": "ce", "step_size": 2 / 255, "random_start": False}
_MANI_PGD = {"steps": 10, "eot": 10, "loss": "ce", "step_size": 0.007}
_REAP_PGD = {"steps": 200, "eot": 20, "loss": "ce", "step_size": 0.007, "random_start": False}


def _in_both_deliveries(suite: Suite) -> Suite:
    return {word + jpeg: settings for word, settings in suite.items() for jpeg in ("", ",jpeg=85")}


_WITHOUT_WEIGHTS: Suite = {
    **{name: {} for name, entry in ATTACKS.items() if entry.honest},
    **_in_both_deliveries({"rays": {}, "rays,repeats=10": {}, "hop-skip-jump": {}}),
    # With equal steps, the two are one search on the bare model.
    **_in_both_deliveries({"mi-di-other-model": {"steps": 20}, "mi-di-informed": {}}),
}
AUDIT = Preset(
    count=1000,
    draws=4,
    attacks={
        **_WITHOUT_WEIGHTS,
        "fmn-transfer": {},
        **_in_both_deliveries(
            {"pgd-transfer": {"steps": 20}, "mi-di-transfer": {}, "pgd-eot": {"steps": 30, "eot": 2}}
        ),
    },
    black_box={**_WITHOUT_WEIGHTS, **_in_both_deliveries({"square-transfer": {"steps": 1000}})},
    tailored={"steps": 30},
    seconds=15 * 60,
)
PRESETS = {
    "audit": AUDIT,
    "standard": Preset(
        count=256,
        draws=10,
        attacks={
            "pgd-transfer": {},
            "bpda-eot": {"steps": 20, "eot": 4},
            "pgd-surrogate": {},
            "pgd-eot": {},
            "apgd-eot": {},
            "square": {"steps": 500},
        },
        tailored={},
    ),
    "quick": Preset(
        count=16,
        draws=1,
        attacks={"pgd-transfer": {"steps": 10}, "pgd-surrogate": {"steps": 10, "eot": 1, "surrogate_steps": 1}},
        black_box={"square-transfer": {"steps": 200}, "square": {"steps": 40}},
        shortcuts=True,
        tailored={"steps": 10, "eot": 1},
    ),
    "unaware": Preset(
        count=256,
        draws=4,
        attacks={
            "pgd-transfer": {},
            "mi-di-transfer": {},
            "pgd-transfer,target=random": {},
            "mi-di-transfer,target=random": {},
            "pgd-transfer,loss=margin": {},
        },
        black_box={"square-transfer": {}},
    ),
    "purify++": Preset(
        count=512,
        draws=5,
        attacks={
            "pgd-transfer": {"steps": 40, "loss": "ce", "step_size": 2 / 255},
            "autoattack-transfer": {},
            "bpda-eot": _DIFFPURE_BPDA,
            "square": {"paired": False},
            "spsa": {"paired": False},
        },
    ),
    "mani-pure": Preset(512, 10, {"pgd-eot": _MANI_PGD, "bpda-eot": _MANI_PGD, "autoattack-standard": {}}),
    "diffpure": Preset(512, 10, {"autoattack-standard": {}, "autoattack": {}, "bpda-eot": _DIFFPURE_BPDA}),
    "reap": Preset(512, 10, {"pgd-surrogate": _REAP_PGD | {"surrogate_steps": 7}, "bpda-eot": _REAP_PGD}),
}
TUNING = Preset(
    count=64,
    draws=4,
    attacks={"pgd-transfer": {}, "pgd-eot": {"steps": 20, "eot": 1}},
    black_box={"square-transfer": {"steps": 500}, "square": {"steps": 100}},
    tailored={"steps": 20, "eot": 1},
)


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise UnperturbError(f"there is no preset {name!r}: use {', '.join(PRESETS)}")
    return PRESETS[name]


# An attack's norm and budget.


USUAL_EPS = {"linf": "8/255", "l2": "0.5"}
_MOST_BUDGETS = 50


def parse_budget(norm: str, eps: str | float | None) -> tuple[str, float]:
    norm = str(norm).lower()
    if norm not in USUAL_EPS:
        raise UnperturbError(f"norm must be linf or l2, not {norm!r}")
    text = USUAL_EPS[norm] if eps is None else str(eps).strip()
    numerator, slash, denominator = text.partition("/")
    try:
        value = float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise UnperturbError(f"eps must be a number or a fraction from 0 up, such as 8/255, not {text!r}")
    if norm == "linf" and value > 1:
        raise UnperturbError(f"eps is for pixels in [0, 1]: for {text} grey levels, pass {text}/255")
    return norm, value


def parse_budgets(norm: str, eps: str | float | Sequence[str | float] | None) -> list[tuple[str, float]]:
    """One budget or several, as a list or with commas between them, from the smallest up."""
    given: Any = eps.split(",") if isinstance(eps, str) else eps
    several = list(given) if isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0 else [given]
    if not 1 <= len(several) <= _MOST_BUDGETS:
        raise UnperturbError(f"eps takes from 1 to {_MOST_BUDGETS} budgets, not {len(several)}")
    return sorted({parse_budget(norm, each) for each in several})
