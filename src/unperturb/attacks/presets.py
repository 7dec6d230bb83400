"""Suites of attacks with their budgets: ours, and the papers' protocols. See docs/evaluating.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from unperturb.errors import UnperturbError

Suite = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Preset:
    """A suite of attacks, and the size of a run.

    Attributes:
        count: The images to sample.
        draws: The draws on which each is scored.
        attacks: The settings of each attack, by its name or by a word with settings.
        black_box: The attacks to run in their place, on a model that has no gradient.
        shortcuts: Whether to save time in two ways that can change a random defence's figures a little. An attack
            leaves an image after a few wrong steps in a row, and the worst attack is chosen once for all images.
        tailored: The settings of the attacks that a defence brings with it. With None, those are left out.
    """

    count: int
    draws: int
    attacks: Suite
    black_box: Suite = field(default_factory=lambda: {"square-transfer": {}, "square": {}, "spsa": {}})
    shortcuts: bool = False
    tailored: Mapping[str, Any] | None = None

    def without_gradients(self) -> "Preset":
        return replace(self, attacks=self.black_box)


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
