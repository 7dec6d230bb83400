"""A gate's thresholds from the scores of clean images, with a conformal guarantee.

A new image that is exchangeable with n clean ones is equally likely to take any of the n + 1 ranks among them. So
its score is above their k-th largest with a chance of at most k / (n + 1). The threshold may be raised in any way,
and nothing else is fitted to these images, which would break the symmetry.
The one exception is `outliers`: a few attacked images among the clean ones would
otherwise set the thresholds, so the guarantee does not cover honest images that are as extreme.
"""

import math

import torch
from torch import Tensor

from unperturb.attacks.threat import whole_levels
from unperturb.defences.gated import Thresholds
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.purify.denoisers import correction_size
from unperturb.purify.preprocessor import Preprocessor

_ROUNDING = 1e-9
_LEAST = 1e-6  # scores are stated as multiples of a threshold, and a higher one keeps the guarantee
# An outlier's collapse is so many times the 80th percentile, and lies above that by so many times its distance from
# the median. Past the near fence, it also needs a gap below it. A drop of under one logit is never far.
_NEAR, _FAR, _GAP = (2.5, 4), (5, 10), 1.5
# Honest corrections have a long tail. Their usual size is a quarter of a grey level.
_FAR_CORRECTION, _LEVELS = 10, 0.25


def images_needed(false_alarms: float) -> int:
    """The fewest that leave the threshold a rank."""
    return math.ceil(1 / false_alarms - _ROUNDING) - 1


def check_enough(count: int, false_alarms: float) -> None:
    if count < (needed := images_needed(false_alarms)):
        least = math.ceil(1000 / (count + 1)) / 1000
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


def outliers(collapse: Tensor, correction: Tensor, *, in_logits: bool = True) -> Tensor:
    """Which images lie far beyond the tail of the others. At most a fifth can.

    A collapse that is not `in_logits`, such as a share of boxes, has no tail by which to tell.
    """
    odd = ~collapse.isfinite()
    ordered = collapse.nan_to_num(0, 0, 0).double().sort().values
    middle, high = float(ordered.quantile(0.5)), float(ordered.quantile(0.8, interpolation="higher"))
    if in_logits and high > 0:
        near, far = (max(1, times * high, high + spreads * (high - middle)) for times, spreads in (_NEAR, _FAR))
        apart = ordered[1:][(ordered[1:] > far) | ((ordered[1:] > near) & (ordered[1:] > _GAP * ordered[:-1]))]
        odd |= collapse >= (apart[0] if len(apart) else math.inf)
    return odd | (
        correction > _FAR_CORRECTION * correction.quantile(0.8, interpolation="higher").clamp_min(_LEVELS)
    )


def calibrate(
    collapse: Tensor, correction: Tensor, false_alarms: float, shortcut: float = 0, odd: Tensor | None = None
) -> Thresholds:
    """The threshold at which at most `false_alarms` of such images are suspect.

    Args:
        collapse: As the gate weights it.
        shortcut: The share of these images that the correction alone may clear, which can only flag fewer.
        odd: The outliers. They keep their ranks, but count as no higher than the highest of the others.
    """
    check_enough(len(collapse), false_alarms)
    usual = torch.ones_like(collapse).bool() if odd is None or odd.all() else ~odd

    def largest(scores: Tensor, rank: int) -> float:
        capped = torch.where(usual, scores, scores[usual].max())
        return max(_LEAST, float(capped.topk(rank).values[-1]))

    cleared = max(1, round((1 - shortcut) * (len(correction) + 1)))
    return Thresholds(
        max_collapse=largest(collapse, math.floor(false_alarms * (len(collapse) + 1) + _ROUNDING)),
        clear_below=largest(correction, cleared) if shortcut and cleared <= len(correction) else None,
    )
