"""Suites of attacks with their budgets: ours, and the papers' protocols. See docs/attacks.md."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unperturb.attacks.catalogue import Attack, make_attack
from unperturb.choices import parse_choice
from unperturb.errors import UnperturbError
from unperturb.evaluation.plan import CLEAN


@dataclass(frozen=True)
class Preset:
    count: int
    draws: int
    attacks: Mapping[str, Mapping[str, Any]]


_DIFFPURE_BPDA = {"steps": 50, "eot": 15, "loss": "ce", "step_size": 2 / 255, "random_start": False}
_MANI_PGD = {"steps": 10, "eot": 10, "loss": "ce", "step_size": 0.007}
_REAP_PGD = {"steps": 200, "eot": 20, "loss": "ce", "step_size": 0.007, "random_start": False}

PRESETS = {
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
    ),
    "quick": Preset(
        count=16,
        draws=2,
        attacks={"pgd-transfer": {"steps": 20}, "pgd-surrogate": {"steps": 20, "eot": 1, "surrogate_steps": 1}},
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


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise UnperturbError(f"there is no preset {name!r}: use {', '.join(PRESETS)}")
    return PRESETS[name]


def choose_attacks(choices: Sequence[str], preset: Preset, shared: Mapping[str, int | None]) -> dict[str, Attack]:
    """By the name of each one's row. A preset's settings give way to `shared`, and those to a choice's own."""
    parsed = {choice: parse_choice(choice) for choice in choices if choice != CLEAN}
    uses = Counter(name for name, _ in parsed.values())
    given = {setting: value for setting, value in shared.items() if value is not None}
    return {
        name if uses[name] == 1 else choice: make_attack(name, own, {**preset.attacks.get(name, {}), **given})
        for choice, (name, own) in parsed.items()
    }
