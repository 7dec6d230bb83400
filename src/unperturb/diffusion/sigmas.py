"""The sigma lists of methods that count in DDPM's 1,000 discrete steps."""

import numpy as np

from unperturb._util.errors import UnperturbError
from unperturb.diffusion.processes import VP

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
