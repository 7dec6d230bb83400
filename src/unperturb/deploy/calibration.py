"""A gate's thresholds from the scores of clean images, with a conformal guarantee.

A new image that is exchangeable with n clean ones is equally likely to take any of the n + 1 ranks among them. So
its score is above their k-th largest with a chance of at most k / (n + 1). The two scores divide the ranks that the
rate allows, and the chances add. A threshold may be raised in any way, and nothing else is fitted to these images,
which would break the symmetry.
"""

import math

from torch import Tensor

from unperturb.attacks.threat import whole_levels
from unperturb.defences.gated import Thresholds
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.purify.denoisers import correction_size
from unperturb.purify.preprocessor import Preprocessor

_ROUNDING = 1e-9
_LEAST = 1e-6  # scores are stated as multiples of a threshold, and a higher one keeps the guarantee
CORRECTIONS_PART = 0.1  # a strong attack is far past any threshold on it, and a weak one shows only in the collapse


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


def correction_under_noise(purifier: Preprocessor, images: Tensor, levels: float, key: Key) -> Tensor:
    """The correction's size, had the images come with Gaussian noise of so many grey levels."""
    estimate = purifier.correction(whole_levels(images + levels / 255 * key.fold("sensor").normal(images)))
    assert estimate is not None
    return correction_size(estimate)


def calibrate(
    collapse: Tensor,
    correction: Tensor | None,
    false_alarms: float,
    shortcut: float = 0,
    corrections_part: float = CORRECTIONS_PART,
    under_noise: Tensor | None = None,
) -> Thresholds:
    """The thresholds at which the two scores together flag at most `false_alarms` of such images.

    Args:
        shortcut: The share of these images that the correction alone may clear, which can only flag fewer.
        corrections_part: The correction's share of the ranks. Each score gets one at least.
        under_noise: The corrections of noisy copies of the images, which are to pass as often.
    """
    check_enough(len(collapse), false_alarms, 1 if correction is None else 2)
    ranks = math.floor(false_alarms * (len(collapse) + 1) + _ROUNDING)
    if correction is None:
        return Thresholds(max_collapse=_largest(collapse, ranks))
    own = min(ranks - 1, max(1, math.floor(corrections_part * ranks)))
    cleared = max(own, round((1 - shortcut) * (len(correction) + 1)))
    return Thresholds(
        max_collapse=_largest(collapse, ranks - own),
        max_correction=max(_largest(each, own) for each in (correction, under_noise) if each is not None),
        clear_below=_largest(correction, cleared) if shortcut and cleared <= len(correction) else None,
    )


def _largest(scores: Tensor, rank: int) -> float:
    return max(_LEAST, float(scores.topk(rank).values[-1]))
