"""Applies a user's settings to any recipe, built in or not.

A setting goes to the recipe if the recipe names it. Otherwise `noise`, `solver`, `guides`, `copies` and `resize`
replace that part of every round. Any other name sets the field of that name in the parts, such as a solver's `lam`.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

from unperturb._util.checked import refuse_booleans
from unperturb.errors import UnperturbError, warn
from unperturb.purify.noise import ManiNoise, WhiteNoise
from unperturb.purify.rounds import Round
from unperturb.purify.solvers import (
    EulerMaruyama,
    Exponential,
    ExponentialHeun,
    Heun,
    LamSolver,
    Solver,
    VPEulerMaruyama,
)

_NOISES = {"white": WhiteNoise, "mani": ManiNoise}
_SOLVERS = {
    "euler": EulerMaruyama,
    "heun": Heun,
    "exponential": Exponential,
    "exponential-heun": ExponentialHeun,
    "vp-euler": VPEulerMaruyama,
}
_PARTS = ("noise", "solver", "guides", "copies", "resize")


def with_settings(rounds: object, settings: Mapping[str, Any], known: Collection[str]) -> list[Round]:
    """What a recipe returned, with the settings that it did not take. `known` names those that it has."""
    if not (isinstance(rounds, Sequence) and rounds and all(isinstance(item, Round) for item in rounds)):
        raise UnperturbError(f"a recipe must return a list of one or more Rounds, not {rounds!r}")
    refuse_booleans(settings)
    swapped = [_swap_parts(round_, settings) for round_ in rounds]
    known = {*known, *_PARTS, *(name for round_ in swapped for name in _part_fields(round_))}
    if unknown := sorted(settings.keys() - known):
        hint = " MANI's settings need noise='mani'." if {*unknown} & {*_fields(ManiNoise())} else ""
        raise UnperturbError(f"this method has no setting {unknown[0]!r}; it has {', '.join(sorted(known))}.{hint}")
    finished = [_set_fields(round_, settings) for round_ in swapped]
    for round_ in finished:
        _warn_if_destructive(round_)
    return finished


def _warn_if_destructive(round_: Round) -> None:
    if round_.sigmas[0] > 2:
        warn(
            f"sigma {round_.sigmas[0]:.3g} erases an image whose pixels span [-1, 1]; usual values are 0.1 to 0.5. "
            "For a DDPM step, give t instead."
        )
    solver, steps = round_.solver, itertools.pairwise(round_.sigmas)
    if isinstance(solver, EulerMaruyama) and not all(solver.is_stable(*step) for step in steps):
        warn("this solver is unstable at such a lam on so few steps: take more steps, or solver='exponential-heun'")


def _swap_parts(round_: Round, settings: Mapping[str, Any]) -> Round:
    noise = _part("noise", settings.get("noise", round_.noise), _NOISES)
    solver = chosen_solver(settings.get("solver"), round_.solver)
    guides = settings.get("guides", round_.guides)
    if not (isinstance(guides, list | tuple) and all(map(callable, guides))):
        raise UnperturbError(f"guides must be a list of functions of a step, not {guides!r}")
    copies, resize = settings.get("copies", round_.copies), settings.get("resize", round_.resize)
    return dataclasses.replace(round_, noise=noise, solver=solver, guides=guides, copies=copies, resize=resize)


def chosen_solver(choice: Any, own: Solver) -> Solver:
    """A method's `own`, unless another is chosen. One that is chosen by name keeps the method's λ."""
    solver = _part("solver", own if choice is None else choice, _SOLVERS)
    keeps_lam = isinstance(choice, str) and isinstance(own, LamSolver)
    return dataclasses.replace(solver, lam=cast(LamSolver, own).lam) if keeps_lam else solver


def _part(kind: str, choice: Any, named: Mapping[str, Callable[[], Any]]) -> Any:
    if callable(choice):
        return choice
    if isinstance(choice, str) and choice in named:
        return named[choice]()
    raise UnperturbError(f"{kind} must be one of {', '.join(named)}, or a function, not {choice!r}")


def _fields(part: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(part)] if dataclasses.is_dataclass(part) else []


def _part_fields(round_: Round) -> list[str]:
    return [name for part in (round_.noise, round_.solver, *round_.guides) for name in _fields(part)]


def _set_fields(round_: Round, settings: Mapping[str, Any]) -> Round:
    def tuned(part: Any) -> Any:
        changes = {name: settings[name] for name in _fields(part) if name in settings}
        return dataclasses.replace(part, **changes) if changes else part

    guides = [*map(tuned, round_.guides)]
    return dataclasses.replace(round_, noise=tuned(round_.noise), solver=tuned(round_.solver), guides=guides)
