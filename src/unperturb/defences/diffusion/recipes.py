"""Each method as a function from its settings to its rounds. docs/methods.md gives the sources."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from unperturb._util.errors import UnperturbError
from unperturb.defences.diffusion.contrast import Contrast
from unperturb.defences.diffusion.guides import Recombination
from unperturb.defences.diffusion.noises import ManiNoise
from unperturb.defences.diffusion.proximity import Proximity
from unperturb.defences.diffusion.rounds import Round
from unperturb.diffusion.processes import EDM, VE, VP, Process
from unperturb.diffusion.sigmas import ddpm_sigma, ddpm_sigmas, ddpm_step, vp_sigmas
from unperturb.diffusion.solvers import AdaptiveAscent, Exponential, Heun, VPEulerMaruyama

_LEAST_SIGMA = 1e-4
Recipe = Callable[..., Sequence[Round]]
Sigma = Annotated[float, Field(ge=_LEAST_SIGMA, le=ddpm_sigma(1000))] | None
DdpmStep = Annotated[int, Field(ge=1, le=1000)] | None
Steps = Annotated[int, Field(ge=1, le=10_000)]

_PROCESSES: dict[str, Process] = {"edm": EDM(), "ve": VE(), "vp": VP()}
_T100 = ddpm_sigma(100)


def one_shot(
    *,
    sigma: Sigma = None,
    t: DdpmStep = None,
    remover: Annotated[float, Field(ge=0, le=100)] = 0,
    adaptive: bool = False,
) -> list[Round]:
    return [Round([_level(sigma, t, default=0.25), 0], remover=remover, adaptive=adaptive)]


def diffpure(*, sigma: Sigma = None, t: DdpmStep = None, steps: Steps | None = None) -> list[Round]:
    start = _level(sigma, t, default=_T100)
    return [Round(vp_sigmas(start, steps or _unit_strides(start)), solver=VPEulerMaruyama())]


def ddpm(*, sigma: Sigma = None, t: DdpmStep = None, steps: Steps = 5) -> list[Round]:
    return [Round(ddpm_sigmas(_level(sigma, t, default=_T100), steps))]


def purify_plus_plus(
    *,
    sigma: Sigma = None,
    t: DdpmStep = None,
    steps: Steps | None = None,
    total_steps: Steps | None = None,
    process: Literal["edm", "ve", "vp"] | Process = "edm",
) -> list[Round]:
    clock = _PROCESSES[process] if isinstance(process, str) else process
    if total_steps is None:
        sigmas = clock.sigmas_from(_level(sigma, t, default=EDM().sigmas(25, 8)[0]), steps or 8)
    elif steps is None or sigma is not None or t is not None:
        raise UnperturbError("total_steps (T) goes with steps (t*); they fix the noise, so omit sigma and t")
    else:
        sigmas = clock.sigmas(total_steps, steps)
    return [Round(sigmas, solver=Heun(lam=0.75))]


def freqpure(*, sigma: Sigma = None, t: DdpmStep = None, steps: Steps = 50) -> list[Round]:
    sigmas = ddpm_sigmas(_level(sigma, t, default=_T100), steps)
    return [Round(sigmas, solver=Exponential(lam=0), guides=[Recombination()])]


def mani_pure(*, sigma: Sigma = None, t: DdpmStep = None, steps: Steps = 5) -> list[Round]:
    sigmas = ddpm_sigmas(_level(sigma, t, default=_T100), steps)
    return [Round(sigmas, noise=ManiNoise(), guides=[Recombination()])]


def reap(*, sigma: Sigma = None, t: DdpmStep = None, steps: Steps | None = None) -> list[Round]:
    last = _level(sigma, t, default=ddpm_sigma(125))
    levels = [min(ddpm_sigma(30), last)] * 4 + [min(ddpm_sigma(50), last)] * 2 + [last] * 2
    return [
        Round(ddpm_sigmas(level, steps or _unit_strides(level)), surrogate_steps=short)
        for level, short in zip(levels, (1, 0, 0, 0, 1, 0, 5, 0), strict=True)
    ]


def gdmp(
    *,
    sigma: Sigma = None,
    t: DdpmStep = None,
    steps: Steps | None = None,
    rounds: Annotated[int, Field(ge=1, le=100)] = 4,
) -> list[Round]:
    start = _level(sigma, t, default=ddpm_sigma(36))
    return [Round(ddpm_sigmas(start, steps or _unit_strides(start)), guides=[Proximity()])] * rounds


def cgdm(
    *, features: Callable[[Tensor], Tensor], sigma: Sigma = None, t: DdpmStep = None, steps: Steps | None = None
) -> list[Round]:
    return [replace(round_, guides=[Contrast(features)]) for round_ in diffpure(sigma=sigma, t=t, steps=steps)]


def adp(
    *,
    sigma: Sigma = None,
    t: DdpmStep = None,
    steps: Annotated[int, Field(ge=1, le=100)] = 10,
    rate: Annotated[float, Field(ge=0.01, le=0.9)] = 0.4,
) -> list[Round]:
    start = _level(sigma, t, default=0.5)
    levels = (start * (1 - rate) ** index for index in range(steps))
    return [Round([*(level for level in levels if level >= _LEAST_SIGMA), 0], solver=AdaptiveAscent())]


def _unit_strides(sigma: float) -> int:
    return max(1, round(ddpm_step(sigma)))


def _level(sigma: float | None, t: int | None, default: float) -> float:
    """The starting sigma, from whichever unit it was given in."""
    if sigma is None:
        return default if t is None else ddpm_sigma(t)
    if t is not None:
        raise UnperturbError("give the noise level as sigma or as the DDPM step t, not both")
    return sigma
