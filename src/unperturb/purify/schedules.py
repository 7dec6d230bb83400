"""The levels of noise that a method visits."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from unperturb.errors import UnperturbError

# The forward processes. Each is `clean + sigma * noise` with its own clock, and so its own list of sigmas.


# Purify++'s coarsest list. Heun's correction grows with sigma / sigma_next, and is unstable on coarser ones.
_FEWEST_LEVELS = 8


class Process(ABC):
    """A clock for sigma."""

    @property
    @abstractmethod
    def sigma_range(self) -> tuple[float, float]:
        """The lowest and the highest level of the process's schedule."""

    @abstractmethod
    def sigma(self, time: float) -> float: ...

    @abstractmethod
    def time(self, sigma: float) -> float: ...

    def levels(self, high: float, low: float, count: int) -> list[float]:
        """`count` sigmas from `high` to `low`, spaced as the schedule is."""
        return [self.sigma(time) for time in np.linspace(self.time(high), self.time(low), count).tolist()]

    def sigmas(self, total_steps: int, steps: int) -> list[float]:
        """The last `steps` levels of the `total_steps`-point schedule, then 0: Purify++'s (T, t*)."""
        if not 1 <= steps <= total_steps:
            raise UnperturbError(f"steps must be from 1 to total_steps ({total_steps}), not {steps}")
        low, high = self.sigma_range
        return [*self.levels(high, low, total_steps)[-steps:], 0.0]

    def sigmas_from(self, sigma: float, steps: int) -> list[float]:
        """`steps` levels from `sigma` down, spaced as the schedule is, then 0.

        Fewer than eight steps take the first levels of the eight-step list.
        """
        low = self.sigma_range[0]
        if steps < 1:
            raise UnperturbError(f"steps must be at least 1, not {steps}")
        if sigma <= low and steps > 1:
            raise UnperturbError(f"sigma must be above the schedule's lowest level, {low:.3g}, not {sigma:g}")
        return [sigma, *self.levels(sigma, low, max(steps, _FEWEST_LEVELS))[1:steps], 0.0]

    def interaction_time(self, h: float) -> float:
        """When the laws of the points +h and −h first come within three deviations each (Purify++, §3.1.2).

        That is at sigma = h / 3 under every process; only the clock's reading differs.
        """
        if h < 0:
            raise UnperturbError(f"h is half the gap between two points, and cannot be negative: {h}")
        return self.time(h / 3) if h / 3 > self.sigma(0) else 0.0


@dataclass(frozen=True)
class VP(Process):
    """Variance preserving, on times in [0, 1], with β rising linearly from `beta_min` to `beta_max`."""

    beta_min: float = 0.1
    beta_max: float = 20.0

    @property
    def sigma_range(self) -> tuple[float, float]:
        return self.sigma(1e-3), self.sigma(1)

    def beta(self, time: float) -> float:
        return self.beta_min + (self.beta_max - self.beta_min) * time

    def sigma(self, time: float) -> float:
        return math.sqrt(math.expm1((self.beta_min + self.beta(time)) * time / 2))

    def time(self, sigma: float) -> float:
        integral = math.log1p(sigma**2)
        beta = math.sqrt(self.beta_min**2 + 2 * (self.beta_max - self.beta_min) * integral)
        return 2 * integral / (self.beta_min + beta)


@dataclass(frozen=True)
class VE(Process):
    """Variance exploding, on times in [0, 1], with log sigma linear in time."""

    sigma_min: float = 0.01
    sigma_max: float = 50.0

    @property
    def sigma_range(self) -> tuple[float, float]:
        return self.sigma_min, self.sigma_max

    def sigma(self, time: float) -> float:
        return self.sigma_min * (self.sigma_max / self.sigma_min) ** time

    def time(self, sigma: float) -> float:
        return math.log(sigma / self.sigma_min) / math.log(self.sigma_max / self.sigma_min)


@dataclass(frozen=True)
class EDM(Process):
    """Karras et al. 2022: time is sigma itself, and levels are evenly spaced in sigma^(1/rho)."""

    sigma_min: float = 0.002
    sigma_max: float = 80.0
    rho: float = 7.0

    @property
    def sigma_range(self) -> tuple[float, float]:
        return self.sigma_min, self.sigma_max

    def sigma(self, time: float) -> float:
        return time

    def time(self, sigma: float) -> float:
        return sigma

    def levels(self, high: float, low: float, count: int) -> list[float]:
        return (np.linspace(high ** (1 / self.rho), low ** (1 / self.rho), count) ** self.rho).tolist()


# The sigma lists of methods that count in DDPM's 1,000 discrete steps.


_STEPS = np.arange(1001)
# log(1 + σ²) = −log ᾱ at each step. It starts at 0 and is nearly quadratic, so it interpolates well.
_DECAY = np.concatenate([[0], -np.log1p(-np.linspace(1e-4, 0.02, 1000)).cumsum()])


def ddpm_sigma(t: float) -> float:
    """The sigma of step `t` (0 to 1,000) of DDPM's linear schedule: 0.3388 at t = 100."""
    if not 0 <= t <= 1000:
        raise UnperturbError(f"t is a DDPM step from 0 to 1000, not {t}")
    return float(np.sqrt(np.expm1(np.interp(t, _STEPS, _DECAY))))


def ddpm_step(sigma: float) -> float:
    """The inverse of `ddpm_sigma`."""
    return float(np.interp(np.log1p(sigma**2), _DECAY, _STEPS))


def ddpm_sigmas(sigma: float, steps: int) -> list[float]:
    """`steps` equal strides in t from `sigma` to 0. Five from t = 100 visit 100, 80, 60, 40, 20 and 0."""
    return [sigma, *map(ddpm_sigma, np.linspace(ddpm_step(sigma), 0, steps + 1)[1:].tolist())]


def vp_sigmas(sigma: float, steps: int) -> list[float]:
    """`steps` equal strides in the VP-SDE's continuous time from `sigma` to 0."""
    return [sigma, *map(VP().sigma, np.linspace(VP().time(sigma), 0, steps + 1)[1:].tolist())]
