"""A verdict on a claim, from two scores for each of the same images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unperturb.evaluation.scoring.statistics import mean_interval, paired_interval

HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "cannot be told at this count"


def judge(text: str, first: NDArray[Any], second: NDArray[Any], within: float | None = None) -> dict[str, Any]:
    """That the accuracy `first` is above `second`, or that they are at most `within` points apart."""
    return _verdict(text, float(np.mean(first - second)), paired_interval(first, second), within)


def judge_shares(text: str, first: NDArray[Any], second: NDArray[Any]) -> dict[str, Any]:
    """That the share `first` is above `second`. An interval for counts would be far too wide for shares."""
    return _verdict(text, float(np.mean(first - second)), mean_interval(first - second, (-1, 1)), None)


def _verdict(text: str, difference: float, interval: list[float], within: float | None) -> dict[str, Any]:
    low, high = interval
    if within is None:
        verdict = HOLDS if low > 0 else FAILS if high < 0 else UNDECIDED
    else:
        margin = within / 100
        verdict = HOLDS if -margin <= low and high <= margin else UNDECIDED
        verdict = FAILS if low > margin or high < -margin else verdict
    return {"text": text, "within": within, "difference": difference, "interval": [low, high], "verdict": verdict}
