"""A verdict on a claim, from two scores for each of the same images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unperturb.evaluation.statistics import paired_interval

HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "cannot be told at this count"


def judge(text: str, first: NDArray[Any], second: NDArray[Any], within: float | None = None) -> dict[str, Any]:
    """That `first` is above `second`, or that they are at most `within` points apart."""
    low, high = paired_interval(first, second)
    if within is None:
        verdict = HOLDS if low > 0 else FAILS if high < 0 else UNDECIDED
    else:
        margin = within / 100
        verdict = HOLDS if -margin <= low and high <= margin else UNDECIDED
        verdict = FAILS if low > margin or high < -margin else verdict
    difference = float(np.mean(first - second))
    return {"text": text, "within": within, "difference": difference, "interval": [low, high], "verdict": verdict}
