"""A gate's thresholds from the scores of clean images, with a conformal guarantee.

A new image that is exchangeable with n clean ones is equally likely to take any of the n + 1 ranks among them. So
its score is above their k-th largest with a chance of at most k / (n + 1). The two scores divide the ranks that the
rate allows, and the chances add. Nothing else is fitted to these images, which would break the symmetry.
"""

import math

from torch import Tensor

from unperturb._util.errors import UnperturbError
from unperturb.defences.gated import Thresholds

_ROUNDING = 1e-9
_LEAST = 1e-6  # scores are stated as multiples of a threshold, and a higher one keeps the guarantee
CORRECTIONS_PART = 0.5


def images_needed(false_alarms: float, scores: int) -> int:
    """The fewest that leave each score a rank."""
    return math.ceil(scores / false_alarms - _ROUNDING) - 1


def check_enough(count: int, false_alarms: float, scores: int) -> None:
    if count < (needed := images_needed(false_alarms, scores)):
        least = math.ceil(1000 * scores / (count + 1)) / 1000
        other = f", or pass --false-alarms {least:g}" if least <= 0.5 else ""
        raise UnperturbError(
            f"a false-alarm rate of {false_alarms:g} needs at least {needed} clean images, and there are {count}. "
            f"Give more{other}"
        )


def calibrate(
    collapse: Tensor,
    correction: Tensor | None,
    false_alarms: float,
    shortcut: float = 0,
    corrections_part: float = CORRECTIONS_PART,
) -> Thresholds:
    """The thresholds at which the two scores together flag at most `false_alarms` of such images.

    Args:
        shortcut: The share of these images that the correction alone may clear, which can only flag fewer.
        corrections_part: The correction's share of the ranks. Each score gets one at least.
    """
    check_enough(len(collapse), false_alarms, 1 if correction is None else 2)
    ranks = math.floor(false_alarms * (len(collapse) + 1) + _ROUNDING)
    if correction is None:
        return Thresholds(max_collapse=_largest(collapse, ranks))
    own = min(ranks - 1, max(1, math.floor(corrections_part * ranks)))
    cleared = max(own, round((1 - shortcut) * (len(correction) + 1)))
    return Thresholds(
        max_collapse=_largest(collapse, ranks - own),
        max_correction=_largest(correction, own),
        clear_below=_largest(correction, cleared) if shortcut and cleared <= len(correction) else None,
    )


def _largest(scores: Tensor, rank: int) -> float:
    return max(_LEAST, float(scores.topk(rank).values[-1]))
