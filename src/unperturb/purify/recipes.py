"""Each method as a function from its settings to its rounds. docs/methods.md has the mathematics.

A recipe's signature declares its settings. `settings.py` applies those that it does not name, such as `lam`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor

from unperturb.errors import UnperturbError
from unperturb.purify.guides import Contrast, Proximity, Recombination
from unperturb.purify.noise import ManiNoise
from unperturb.purify.rounds import Round
from unperturb.purify.schedules import EDM, VE, VP, Process, ddpm_sigma, ddpm_sigmas, ddpm_step, vp_sigmas
from unperturb.purify.settings import chosen_solver
from unperturb.purify.solvers import AdaptiveAscent, Exponential, ExponentialHeun, VPEulerMaruyama

_LEAST_SIGMA = 1e-4
Recipe = Callable[..., Sequence[Round]]
Sigma = Annotated[float, Field(ge=_LEAST_SIGMA, le=ddpm_sigma(1000))] | None
DdpmStep = Annotated[int, Field(ge=1, le=1000)] | None
Steps = Annotated[int, Field(ge=1, le=10_000)]

_PROCESSES: dict[str, Process] = {"edm": EDM(), "ve": VE(), "vp": VP()}
_T100 = ddpm_sigma(100)
# On thumbnails and on photos, as chosen on training images.
_PURIFY_SIGMAS, _MANI_SIGMAS = (0.23, 0.28), (0.21, 0.28)
_PURIFY_FALL, _MANI_FALL = 15, 50  # from the first level to the last


def one_shot(
    *,
    sigma: Sigma = None,
    t: DdpmStep = None,
    remover: Annotated[float, Field(ge=0, le=100)] = 0,
    adaptive: bool = False,
    by_exposure: bool = False,
    photo_factor: Annotated[float, Field(ge=0.1, le=10)] = 1,
) -> list[Round]:
    """Noise, and one call of the denoiser. `auto` is this method with the settings that its denoiser was made for.

    Args:
        sigma: The noise level, for pixels in [-1, 1].
        t: The same as a DDPM step.
        remover: The multiple of the remover's estimate to subtract first. An insider can turn that against you.
        adaptive: Whether the remover's finding picks one of the denoiser's two factors on sigma.
        by_exposure: Whether the noise is in proportion to the picture's exposure.
        photo_factor: Multiplies sigma for an image with a side above 64 pixels. Giving a level resets it to 1.
    """
    sigmas = [_level(sigma, t, default=0.25), 0]
    return [Round(sigmas, remover=remover, adaptive=adaptive, by_exposure=by_exposure, photo_factor=photo_factor)]


def diffpure(*, sigma: Sigma = None, t: DdpmStep = None, steps: Steps | None = None) -> list[Round]:
    """DiffPure (Nie et al. 2022) takes one Euler–Maruyama step of the reverse VP-SDE for each unit of t.

    Unlike the original, its last step returns the estimate, and its gradient is that of the computed steps.
    """
    start = _level(sigma, t, default=_T100)
    return [Round(vp_sigmas(start, steps or _unit_strides(start)), solver=VPEulerMaruyama())]


def ddpm(*, sigma: Sigma = None, t: DdpmStep = None, steps: Steps = 5) -> list[Round]:
    """Ancestral sampling. This is how we read the baseline "DDPM++" of MANI-Pure."""
    return [Round(ddpm_sigmas(_level(sigma, t, default=_T100), steps))]


def purify_plus_plus(
    *,
    sigma: Sigma = None,
    t: DdpmStep = None,
    steps: Steps | None = None,
    last_sigma: Sigma = None,
    total_steps: Steps | None = None,
    process: Literal["edm", "ve", "vp"] | Process = "edm",
    solver: Any = None,
) -> list[Round]:
    """Purify++ takes a few second-order steps, with less randomness than the reverse SDE has.

    Args:
        last_sigma: The level from which the last step goes to zero. With the method's own solver, it is a fifteenth
            of the first by default.
        total_steps: The paper's T. `steps` is then its t*, and the two fix every level.
        process: How the levels are spaced: edm, ve or vp, or an instance such as `VE(0.02, 100)`.
    """
    clock, solver = _clock(process), chosen_solver(solver, ExponentialHeun(lam=0.75))
    if total_steps is not None:
        if steps is None or (sigma, t, last_sigma) != (None, None, None):
            raise UnperturbError(
                "total_steps (T) goes with steps (t*); they fix the levels, so omit sigma, t and last_sigma"
            )
        return [Round(clock.sigmas(total_steps, steps), solver=solver)]
    start, steps = _level(sigma, t, default=_PURIFY_SIGMAS[0]), steps or 3
    if last_sigma is None and not isinstance(solver, ExponentialHeun):  # the others need the schedule's short steps
        sigmas = clock.sigmas_from(start, steps)
    else:
        sigmas = _falling(clock, start, last_sigma or start / _PURIFY_FALL, steps)
    return [Round(sigmas, solver=solver, photo_factor=_photo_factor(_PURIFY_SIGMAS, sigma, t))]


def freqpure(*, sigma: Sigma = None, t: DdpmStep = None, steps: Steps = 50) -> list[Round]:
    """FreqPure takes DDIM steps that keep the input's low frequencies.

    It follows the authors' first release on CIFAR-10. Their code overwrites the phase, as `delta=0` does.
    """
    sigmas = ddpm_sigmas(_level(sigma, t, default=_T100), steps)
    return [Round(sigmas, solver=Exponential(lam=0), guides=[Recombination()])]


def mani_pure(
    *,
    sigma: Sigma = None,
    t: DdpmStep = None,
    steps: Steps = 5,
    last_sigma: Sigma = None,
    process: Literal["edm", "ve", "vp", "ddpm"] | Process | None = None,
    solver: Any = None,
) -> list[Round]:
    """MANI-Pure takes DDPM steps that keep the input's low frequencies, from noise that adapts to its spectrum.

    By default its radii are those of `freqpure` up to 64 pixels, and both are 5 cycles per 224 pixels on a photo.

    Args:
        last_sigma: The level from which the last step goes to zero. By default it is a fiftieth of the first.
        process: How the levels are spaced: edm, ve, vp, or ddpm for equal strides in t. By default it is edm with
            an exponential solver, and ddpm with any other.
    """
    start, solver = _level(sigma, t, default=_MANI_SIGMAS[0]), chosen_solver(solver, Exponential())
    # The other solvers need shorter steps.
    process = process or ("edm" if isinstance(solver, Exponential) or last_sigma else "ddpm")
    if process != "ddpm":
        sigmas = _falling(_clock(process), start, last_sigma or start / _MANI_FALL, steps)
    elif last_sigma is None:
        sigmas = ddpm_sigmas(start, steps)
    else:
        raise UnperturbError("the process ddpm takes equal strides in t: omit last_sigma, or give process=edm")
    factor = _photo_factor(_MANI_SIGMAS, sigma, t)
    return [
        Round(sigmas, noise=ManiNoise(), solver=solver, guides=[Recombination(None, None)], photo_factor=factor)
    ]


def reap(*, sigma: Sigma = None, t: DdpmStep = None, steps: Steps | None = None) -> list[Round]:
    """REAP (Lee and Kim 2023) runs four rounds of DDPM from t = 30, two from 50 and two from 125.

    `sigma` or `t` sets the last two rounds, and caps the others. The surrogate attacks take the paper's 7 calls.
    The paper predicts by a majority of 10 runs, which is the report's column `vote` at `--draws 10`.
    """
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
    """GDMP (Wang et al. 2022) pulls each DDPM step towards the input.

    The original averages its distance over the batch, so its a = 60,000 is a `strength` of 934/B for B images of
    CIFAR-10. Our strengths come from a coarse search, and too high a one makes `ssim` unstable.

    Args:
        rounds: How many times it adds noise and steps back.
    """
    start = _level(sigma, t, default=ddpm_sigma(36))
    return [Round(ddpm_sigmas(start, steps or _unit_strides(start)), guides=[Proximity()])] * rounds


def cgdm(
    *, features: Callable[[Tensor], Tensor], sigma: Sigma = None, t: DdpmStep = None, steps: Steps | None = None
) -> list[Round]:
    """CGDM (Bai et al. 2024) guides DiffPure with a contrastive loss, as the original does on a batch of one.

    That loss has little slope, so at the defaults the result is within a grey level of DiffPure's. The original
    passes gradients straight through, so its PGD is our `bpda-eot`. For photos it takes a ResNet-18's features,
    t = 150 and `start=39`. The stated cost leaves out the classifier's passes.

    Args:
        features: The classifier whose logits are the features, as a spec or a module.
    """
    return [replace(round_, guides=[Contrast(features)]) for round_ in diffpure(sigma=sigma, t=t, steps=steps)]


def adp(
    *,
    sigma: Sigma = None,
    t: DdpmStep = None,
    steps: Annotated[int, Field(ge=1, le=100)] = 10,
    rate: Annotated[float, Field(ge=0.01, le=0.9)] = 0.4,
) -> list[Round]:
    """ADP (Yoon et al. 2021) climbs the score, and each image moves by a share of Newton's step.

    The original's network is told no noise level, and ours need one. Its own rate of 0.05 suits that network's
    scale, and here would leave 60% of the noise. States are not clipped, and the last step returns the estimate.
    Sigma 0.5 is the paper's noise against BPDA, and it has 0.2 against attacks on the bare classifier.

    Args:
        rate: That share. The level that the denoiser is told falls by it at each step.
    """
    start = _level(sigma, t, default=0.5)
    levels = (start * (1 - rate) ** index for index in range(steps))
    return [Round([*(level for level in levels if level >= _LEAST_SIGMA), 0], solver=AdaptiveAscent())]


def _unit_strides(sigma: float) -> int:
    return max(1, round(ddpm_step(sigma)))


def _clock(process: str | Process) -> Process:
    return _PROCESSES[process] if isinstance(process, str) else process


def _falling(clock: Process, sigma: float, last_sigma: float, steps: int) -> list[float]:
    if last_sigma >= sigma:
        raise UnperturbError(f"last_sigma must be below sigma, which is {sigma:.3g}, not {last_sigma:g}")
    return [sigma, *clock.levels(sigma, last_sigma, steps)[1:], 0]


def _photo_factor(defaults: tuple[float, float], *levels: float | None) -> float:
    """A first level that the user gave holds at every size."""
    return 1 if any(levels) else defaults[1] / defaults[0]


def _level(sigma: float | None, t: int | None, default: float) -> float:
    """The starting sigma, from whichever unit it was given in."""
    if sigma is None:
        return default if t is None else ddpm_sigma(t)
    if t is not None:
        raise UnperturbError("give the noise level as sigma or as the DDPM step t, not both")
    return sigma
