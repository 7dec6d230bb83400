"""A gate's thresholds from the scores of clean images, with a conformal guarantee.

A new image that is exchangeable with n clean ones is equally likely to take any of the n + 1 ranks among them. So
its score is above their k-th largest with a chance of at most k / (n + 1). The two scores divide the ranks that the
rate allows, and the chances add. A threshold may be raised in any way, and nothing else is fitted to these images,
which would break the symmetry. The one exception is `outliers`: a few attacked images among the clean ones would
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


def outliers(collapse: Tensor, correction: Tensor | None, *, in_logits: bool = True) -> Tensor:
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
    if correction is not None:
        odd |= correction > _FAR_CORRECTION * correction.quantile(0.8, interpolation="higher").clamp_min(_LEVELS)
    return odd


def calibrate(
    collapse: Tensor,
    correction: Tensor | None,
    false_alarms: float,
    shortcut: float = 0,
    corrections_part: float = CORRECTIONS_PART,
    under_noise: Tensor | None = None,
    odd: Tensor | None = None,
) -> Thresholds:
    """The thresholds at which the two scores together flag at most `false_alarms` of such images.

    Args:
        shortcut: The share of these images that the correction alone may clear, which can only flag fewer.
        corrections_part: The correction's share of the ranks. Each score gets one at least.
        under_noise: The corrections of noisy copies of the images, which are to pass as often.
        odd: The outliers. They keep their ranks, but count as no higher than the highest of the others.
    """
    check_enough(len(collapse), false_alarms, 1 if correction is None else 2)
    usual = torch.ones_like(collapse).bool() if odd is None or odd.all() else ~odd

    def largest(scores: Tensor, rank: int) -> float:
        capped = torch.where(usual, scores, scores[usual].max())
        return max(_LEAST, float(capped.topk(rank).values[-1]))

    ranks = math.floor(false_alarms * (len(collapse) + 1) + _ROUNDING)
    if correction is None:
        return Thresholds(max_collapse=largest(collapse, ranks))
    own = min(ranks - 1, max(1, math.floor(corrections_part * ranks)))
    cleared = max(own, round((1 - shortcut) * (len(correction) + 1)))
    return Thresholds(
        max_collapse=largest(collapse, ranks - own),
        max_correction=max(largest(each, own) for each in (correction, under_noise) if each is not None),
        clear_below=largest(correction, cleared) if shortcut and cleared <= len(correction) else None,
    )
