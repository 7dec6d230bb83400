"""The configs of `evaluate`, `attack`, `tune` and `certify`."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from unperturb._util.choices import choice_name, parse_value
from unperturb.attacks.presets import TUNING, Preset
from unperturb.attacks.registry import ATTACKS, CLEAN
from unperturb.config.options import (
    DEFENCE,
    METHOD_HELP,
    MethodOptions,
    PurifierOptions,
    Repeated,
    completing,
    group,
)
from unperturb.config.runs import ATTACK, ON_OTHER_MODEL, AttackOptions, RunOptions
from unperturb.data.specs import check_data_spec
from unperturb.defences.methods import MethodChoice
from unperturb.defences.registry import AUTO, BARE, METHODS
from unperturb.errors import UnperturbError

_METHOD = (DEFENCE, completing([AUTO, *METHODS]), Parameter(alias="--settings"))
_SEARCH, _PROOF = group("Search", 4), group("Certificate", 4)


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(AttackOptions, MethodOptions):
    command = "evaluate"
    sweeps = True

    method: Annotated[
        Repeated,
        *_METHOD,
        Parameter(help=f"{METHOD_HELP} May be repeated. The bare model, none, is always included."),
    ] = (AUTO,)

    adversarial: Annotated[Repeated, ATTACK] = ()
    "Also score these attacked copies of the data's images, from `attack` or from another tool. May be repeated."

    @property
    def methods(self) -> dict[str, MethodChoice]:
        """By the names of their rows. In Python, `method` may be such a mapping."""
        given: Any = self.method
        if not isinstance(given, Mapping):
            given = {os.fspath(each) if isinstance(each, os.PathLike) else each: each for each in given}
        if not all(isinstance(name, str) for name in given) or given.get(BARE, BARE) != BARE:
            raise UnperturbError("give each module a name other than 'none': methods={'mine': module}")
        return {BARE: BARE, **given}

    @property
    def takes_suite(self) -> bool:
        """Saved attacks are scored alone, unless an attack or a preset is named too."""
        return super().takes_suite and not (self.adversarial and self.preset is None)

    def check(self) -> None:
        super().check()
        for choice in self.methods.values():
            self.check_method(choice)
        if self.adversarial and len(self.budgets) > 1:
            raise UnperturbError("saved attacks have one budget, so --adversarial takes one --eps")
        for spec in self.adversarial:
            check_data_spec(spec)


@dataclass(frozen=True, kw_only=True)
class AttackConfig(AttackOptions, MethodOptions):
    command = "attack"

    method: Annotated[
        str, *_METHOD, Parameter(help=f"The defence to attack, or none for the bare model: {METHOD_HELP}")
    ] = BARE

    @property
    def takes_suite(self) -> bool:
        return False

    def attack_names(self, suite: Preset) -> tuple[str, ...]:
        """Without gradients, a suite's first attack is a transferred one."""
        if self.transfer_from is not None:
            return self.attack or (ON_OTHER_MODEL,)
        if any(ATTACKS[choice_name(word)].needs_gradient for word in suite.attacks):
            return self.attack or ("pgd-transfer" if self.method == BARE else "pgd-eot",)
        return self.attack or ("square-transfer" if self.method == BARE else "square",)

    def check(self) -> None:
        if self.attack and len(set(self.attack) - {CLEAN}) != 1:
            raise UnperturbError("attack writes the images of one --attack; evaluate runs several")
        super().check()
        self.check_method(self.method)


def _is_several(values: object) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str)


@dataclass(frozen=True, kw_only=True)
class TuneConfig(AttackOptions, MethodOptions):
    command = "tune"

    method: Annotated[str, *_METHOD, Parameter(help=f"The method to tune: {METHOD_HELP}")] = AUTO

    tries: Annotated[Repeated, _SEARCH, Parameter(name="--try")] = ()
    """A setting and its values, such as sigma=0.2,0.3. May be repeated, and every combination is tried. By default,
    a few values of the method's main settings."""

    max_drop: Annotated[float, _SEARCH] = 0.15
    "The most clean accuracy to give up against the bare model, as a share from 0 to 1."

    @property
    def suite(self) -> Preset:
        return TUNING if self.preset is None else super().suite

    @property
    def grid(self) -> dict[str, list[Any]]:
        """In Python, `tries` may be such a mapping."""
        given: Any = self.tries
        if isinstance(given, Mapping):
            return {name: list(own) if _is_several(own) else [own] for name, own in given.items()}
        grid: dict[str, list[Any]] = {}
        for text in self.tries:
            name, equals, values = text.partition("=")
            if not (name.strip() and equals and values.strip(", ")):
                raise UnperturbError(f"--try takes NAME=VALUE,VALUE,..., such as sigma=0.2,0.3, not {text!r}")
            listed = grid.setdefault(name.strip().replace("-", "_"), [])
            listed += [parse_value(value.strip()) for value in values.split(",") if value.strip()]
        return grid

    def check(self) -> None:
        if not (isinstance(self.max_drop, int | float) and 0 <= self.max_drop <= 1):
            raise UnperturbError(
                f"--max-drop is a share from 0 to 1, such as 0.1 for ten points, not {self.max_drop!r}"
            )
        if set(self.attack) == {CLEAN}:
            raise UnperturbError("tune needs an attack")
        if not all(self.grid.values()):
            raise UnperturbError("each setting to try needs a value or more")
        super().check()
        self.check_method(self.method)


@dataclass(frozen=True, kw_only=True)
class CertifyConfig(RunOptions, PurifierOptions):
    command = "certify"

    method: Annotated[str, *_METHOD] = "one-shot"
    "A method that sees the image through white noise alone, such as one-shot, ddpm or purify++, or a .toml file."

    draws: Annotated[int, _PROOF] = 1000
    "The draws behind each image's bound. More of them allow larger radii."

    guess_draws: Annotated[int, _PROOF] = 100
    "The draws that choose each image's class."

    alpha: Annotated[float, _PROOF] = 0.001
    "The chance that a certificate is wrong."

    radius: Annotated[tuple[float, ...], _PROOF, Parameter(negative=(), show_default=False)] = ()
    "Give the certified accuracy at this l2 radius, for pixels in [0, 1]. May be repeated."

    def check(self) -> None:
        if not all(0 <= radius < math.inf for radius in self.radius):
            raise UnperturbError("a radius must be a number from 0 up")
        if not 0 < self.alpha < 0.5:
            raise UnperturbError(f"alpha is the chance of a wrong certificate, such as 0.001, not {self.alpha}")
        super().check()
