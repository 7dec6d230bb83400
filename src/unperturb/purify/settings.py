"""Checks a method's settings and gives them to its function, built in or not.

A setting goes to the function if that names it, and is checked against its annotation there. Otherwise `noise`,
`solver`, `guides`, `copies` and `resize` replace that part of every round. Any other name sets the field of that
name in the parts, such as a solver's `lam`, and the part checks it.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from torch import nn

from unperturb._util.checked import call_checked, refuse_booleans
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


def call_with_settings(
    function: Callable[..., Any], settings: Mapping[str, Any], *given: Any
) -> list[Round] | nn.Module:
    """The rounds or the module that a method's function makes. It takes the `given` arguments first."""
    parameters = list(inspect.signature(function).parameters.values())[len(given) :]
    named = {parameter.name for parameter in parameters}
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    own = {name: value for name, value in settings.items() if takes_all or name in named}
    rest = {name: value for name, value in settings.items() if name not in named and value is not None}
    made, known = call_checked(function, *given, **own), named | own.keys()
    if not isinstance(made, nn.Module):
        if not (isinstance(made, Sequence) and made and all(isinstance(item, Round) for item in made)):
            raise UnperturbError(f"a recipe must return a list of one or more Rounds, not {made!r}")
        refuse_booleans(rest)
        made = [_changed(round_, rest) for round_ in made]
        parts = (part for round_ in made for part in (round_.noise, round_.solver, *round_.guides))
        known = known.union(_PARTS, *map(_fields, parts))
    if unknown := sorted(rest.keys() - known):
        has = f"; it has {', '.join(sorted(known))}" if known else ""
        needs_mani = "noise" in known and {*unknown} & {*_fields(ManiNoise())}
        hint = ". MANI's settings need noise='mani'" if needs_mani else ""
        raise UnperturbError(f"this method has no setting {unknown[0]!r}{has}{hint}")
    for round_ in made if isinstance(made, list) else ():
        _warn_if_destructive(round_)
    return made


def _changed(round_: Round, settings: Mapping[str, Any]) -> Round:
    def with_fields(part: Any) -> Any:
        changes = {name: settings[name] for name in _fields(part) if name in settings}
        return dataclasses.replace(part, **changes) if changes else part

    guides = settings.get("guides", round_.guides)
    if not (isinstance(guides, list | tuple) and all(map(callable, guides))):
        raise UnperturbError(f"guides must be a list of functions of a step, not {guides!r}")
    return dataclasses.replace(
        round_,
        noise=with_fields(_part("noise", settings.get("noise", round_.noise), _NOISES)),
        solver=with_fields(chosen_solver(settings.get("solver"), round_.solver)),
        guides=[*map(with_fields, guides)],
        copies=settings.get("copies", round_.copies),
        resize=settings.get("resize", round_.resize),
    )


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
    """A class that was given in place of an instance has none, and `Round` refuses it."""
    return [field.name for field in dataclasses.fields(part)] if dataclasses.is_dataclass(type(part)) else []


def _warn_if_destructive(round_: Round) -> None:
    if round_.sigmas[0] > 2:
        warn(
            f"sigma {round_.sigmas[0]:.3g} erases an image whose pixels span [-1, 1]; usual values are 0.1 to 0.5. "
            "For a DDPM step, give t instead."
        )
    solver, steps = round_.solver, itertools.pairwise(round_.sigmas)
    if isinstance(solver, EulerMaruyama) and not all(solver.is_stable(*step) for step in steps):
        warn("this solver is unstable at such a lam on so few steps: take more steps, or solver='exponential-heun'")
