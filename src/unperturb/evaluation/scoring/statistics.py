"""Accuracies of a random model, and intervals over images."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import comb, stdtrit

_Z = NormalDist().inv_cdf(0.975)


def interval(scores: NDArray[Any]) -> list[float]:
    """Wilson's 95% interval for the mean of one score in [0, 1] an image.

    Scores of 0 and 1 have the largest variance for their mean, so for shares of draws it errs on the wide side.
    """
    count, mean = len(scores), float(np.mean(scores))
    centre, width = mean + _Z**2 / (2 * count), _Z * math.sqrt(mean * (1 - mean) / count + (_Z / count / 2) ** 2)
    low, high = ((centre + side * width) / (1 + _Z**2 / count) for side in (-1, 1))
    return [max(0.0, min(low, mean)), min(1.0, max(high, mean))]


def paired_interval(first: NDArray[Any], second: NDArray[Any]) -> list[float]:
    """A 95% interval for the mean of first − second on the same images.

    Two imaginary images are added (Agresti and Min 2005), so that a few equal differences do not look certain.
    """
    differences, count = first - second, len(first) + 2
    mean = float(differences.sum()) / count
    width = _Z * math.sqrt(((float(np.square(differences).sum()) + 1) / count - mean**2) / count)
    return [max(-1.0, mean - width), min(1.0, mean + width)]


def mean_interval(values: NDArray[Any], bounds: tuple[float, float]) -> list[float]:
    """Student's 95% interval for the mean of a continuous measurement. One value leaves all of its `bounds`."""
    if len(values) < 2:
        return list(bounds)
    mean, error = float(np.mean(values)), float(np.std(values, ddof=1)) / math.sqrt(len(values))
    width = float(stdtrit(len(values) - 1, 0.975)) * error
    return [max(bounds[0], mean - width), min(bounds[1], mean + width)]


def always_right(right: NDArray[Any], tries: int) -> NDArray[np.float64]:
    """For each image, an unbiased estimate of the chance that `tries` draws are all right."""
    return comb(right.sum(1), tries) / comb(right.shape[1], tries)
