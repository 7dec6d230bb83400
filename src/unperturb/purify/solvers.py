"""Steps along dx = (1 + λ²)·(x − D)/σ·dσ + λ·√(2σ)·dW, where D is the denoiser's estimate.

λ = 0 is the probability-flow ODE and λ = 1 the reverse SDE; every λ ≥ 0 has the same marginals (Purify++,
Theorem 3.5). Sums are built in place on fresh tensors, since one copy of a photo is over 100 MB.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from unperturb._util.checked import checked
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.purify.denoisers import Denoiser
from unperturb.purify.schedules import VP

# What a solver or a guide is given.


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step down from `sigma` to `sigma_next`. Tensors are NCHW; clean pixels are in [-1, 1], except in `image`.

    Attributes:
        x: The state, at noise level `sigma`.
        estimate: `denoiser(x, sigma)`, already computed.
        sigma: The level that the step leaves.
        sigma_next: The level that it reaches; 0 on the last step.
        image: What the purifier was given, in [0, 1].
        denoiser: For further calls.
        key: Noise for this solver or guide alone, on this step alone.
        index: The step's place in its round, from 0.
        memory: What this guide returned beside its displacement on the step before, if anything.
    """

    x: Tensor
    estimate: Tensor
    sigma: float
    sigma_next: float
    image: Tensor
    denoiser: Denoiser
    key: Key
    index: int = 0
    memory: Tensor | None = None

    @property
    def reference(self) -> Tensor:
        """`image` in [-1, 1], to compare with `x` and `estimate`. Made on demand, to save a photo's memory."""
        return (2 * self.image).sub_(1)


Solver = Callable[[Step], Tensor]
Lam = Annotated[float, Field(ge=0, le=1000)] | Callable[[float], float]
_PROBE = 2e-3  # ADP's finite difference and its shortest step, 1e-3 for pixels in [0, 1]


@checked
class LamSolver(ABC):
    """A solver with a strength of randomness: a constant, or a function of sigma (which is EDM's time)."""

    lam: Lam = 1.0
    calls: ClassVar[int] = 1

    def __call__(self, step: Step) -> Tensor:
        if step.sigma_next == 0:
            return step.estimate
        return self._advance(step, self._lam_between(step.sigma, step.sigma_next))

    def _lam_between(self, sigma: float, sigma_next: float) -> float:
        # Read at the midpoint, so that a varying λ leaves Heun at second order.
        lam = float(self.lam((sigma + sigma_next) / 2)) if callable(self.lam) else self.lam
        if not 0 <= lam < math.inf:
            raise UnperturbError(f"lam must be finite and not negative, but its function returned {lam}")
        return lam

    @abstractmethod
    def _advance(self, step: Step, lam: float) -> Tensor: ...


def _move(step: Step, pull: float, deviation: float) -> Tensor:
    """x + pull·(D − x) + deviation·z, as a fresh tensor."""
    if not deviation:
        return torch.lerp(step.x, step.estimate, pull)
    return step.key.normal(step.x).mul_(deviation).add_(step.x, alpha=1 - pull).add_(step.estimate, alpha=pull)


class EulerMaruyama(LamSolver):
    """First order: x′ = x + (1 + λ²)·(σ′ − σ)·(x − D)/σ + λ·√(σ² − σ′²)·z."""

    def is_stable(self, sigma: float, sigma_next: float) -> bool:
        """A step that overshoots the estimate by more than its distance makes the noise grow."""
        return sigma_next == 0 or (1 + self._lam_between(sigma, sigma_next) ** 2) * (1 - sigma_next / sigma) <= 2

    def _advance(self, step: Step, lam: float) -> Tensor:
        pull = (1 + lam**2) * (1 - step.sigma_next / step.sigma)
        return _move(step, pull, lam * math.sqrt(step.sigma**2 - step.sigma_next**2))


class Heun(EulerMaruyama):
    """Second order: Euler–Maruyama again with the same noise and the mean of the slopes at both ends."""

    calls = 2

    def _advance(self, step: Step, lam: float) -> Tensor:
        trial = super()._advance(step, lam)
        half = (1 + lam**2) * (step.sigma - step.sigma_next) / 2
        # Take half a step with the trial's slope, and undo half of the step with the first slope.
        lerp = Tensor.lerp if torch.is_grad_enabled() else Tensor.lerp_
        x = lerp(trial, step.denoiser(trial, step.sigma_next), half / step.sigma_next)
        return x.add_(step.x, alpha=half / step.sigma).sub_(step.estimate, alpha=half / step.sigma)


class Exponential(LamSolver):
    """Exact for a constant D. With r = σ′/σ: x′ = D + r^(1+λ²)·(x − D) + σ′·√(1 − r^(2λ²))·z.

    This is DDIM at λ = 0 and ancestral DDPM at λ = 1.
    """

    def _advance(self, step: Step, lam: float) -> Tensor:
        ratio = step.sigma_next / step.sigma
        return _move(step, self._pull(step, lam), step.sigma_next * math.sqrt(1 - ratio ** (2 * lam**2)))

    def _pull(self, step: Step, lam: float) -> float:
        return 1 - (step.sigma_next / step.sigma) ** (1 + lam**2)


class ExponentialHeun(Exponential):
    """Second order: the exponential step again with the same noise and the mean of the estimates at both ends.

    Only D is approximated. `Heun` also approximates the linear part and the noise, so long steps leave speckle.
    """

    calls = 2

    def _advance(self, step: Step, lam: float) -> Tensor:
        trial, half = super()._advance(step, lam), self._pull(step, lam) / 2
        add = Tensor.add if torch.is_grad_enabled() else Tensor.add_
        return add(trial, step.denoiser(trial, step.sigma_next), alpha=half).sub_(step.estimate, alpha=half)


class VPEulerMaruyama(LamSolver):
    """DiffPure's step: Euler–Maruyama on the VP-SDE, in its time and on its state x/√(1 + σ²)."""

    def _advance(self, step: Step, lam: float) -> Tensor:
        process = VP()
        time = process.time(step.sigma)
        beta_dt = process.beta(time) * (time - process.time(step.sigma_next))
        scale, scale_next = math.hypot(1, step.sigma), math.hypot(1, step.sigma_next)
        growth = 1 + beta_dt / 2
        pull = (1 + lam**2) / 2 * beta_dt * (scale / step.sigma) ** 2
        x = _move(step, pull / growth, lam * math.sqrt(beta_dt) * scale / growth)
        return x.mul_(growth * scale_next / scale)


@checked
class AdaptiveAscent:
    """ADP's step (Yoon, Hwang and Lee 2021), which climbs the density instead of following an SDE.

    With s = (D − x)/σ, x′ = x + α·s. Each image's α is 1 − σ′/σ of Newton's step along s, and at most σ.
    """

    calls: ClassVar[int] = 2

    def __call__(self, step: Step) -> Tensor:
        if step.sigma_next == 0:
            return step.estimate
        score = (step.estimate - step.x).div_(step.sigma)
        trial = step.x.add(score, alpha=_PROBE)
        change = (trial - step.denoiser(trial, step.sigma)).div_(step.sigma).add_(score)
        power, bend = ((score * other).mean((1, 2, 3), keepdim=True) for other in (score, change))
        wanted = (1 - step.sigma_next / step.sigma) * _PROBE * power
        # The division is made only where its result is used, which keeps the gradient finite.
        within = bend * step.sigma > wanted
        alpha = torch.where(within, wanted / torch.where(within, bend, 1), step.sigma)
        return step.x.addcmul(score, alpha * ((bend > 0) & (alpha > _PROBE)))
