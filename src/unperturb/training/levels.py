"""The noise levels that each convention trains at (Karras et al. 2022, Table 1)."""

import math
from statistics import NormalDist

from unperturb.diffusion.processes import VP
from unperturb.models.architectures.by_name import Preconditioning

_EDM_LOG_SIGMA = NormalDist(-1.2, 1.2)
_FOCUS_SPREAD = 0.4


def training_level(preconditioning: Preconditioning, chance: float, sigma_max: float | None) -> float:
    """The level at the quantile `chance`, of the convention's law cut off at `sigma_max`."""
    top = sigma_max or math.inf
    if preconditioning == "edm":
        return math.exp(_EDM_LOG_SIGMA.inv_cdf(max(1e-9, chance * _EDM_LOG_SIGMA.cdf(math.log(top)))))
    if preconditioning == "ve":
        return 0.02 * (min(top, 100) / 0.02) ** chance
    return VP().sigma(1e-5 + chance * (VP().time(min(top, VP().sigma(1))) - 1e-5))


def level_near(sigma: float, chance: float) -> float:
    """Log-uniform, from about two thirds of `sigma` to one and a half times it."""
    return sigma * math.exp(_FOCUS_SPREAD * (2 * chance - 1))
