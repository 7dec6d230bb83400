"""From every image's draws to the figures of a report, with their intervals."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import comb, stdtrit
from scipy.stats import binom

from unperturb.attacks.attack import Attack
from unperturb.attacks.registry import ATTACKERS, CLEAN, HONEST, INSIDER, UNBOUNDED, WORST
from unperturb.defences.registry import BARE
from unperturb.evaluation.judge import Arrays, trace_steps

FALSE_ALARMS = 0.04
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


def can_show_a_drop(images: int, figures: int) -> bool:
    """Whether a paired test would fail if a figure lost every image."""
    return 0.5**images * figures <= FALSE_ALARMS


def mean_interval(values: NDArray[Any], bounds: tuple[float, float]) -> list[float]:
    """Student's 95% interval for the mean of a continuous measurement. One value leaves all of its `bounds`."""
    if len(values) < 2:
        return list(bounds)
    mean, error = float(np.mean(values)), float(np.std(values, ddof=1)) / math.sqrt(len(values))
    width = float(stdtrit(len(values) - 1, 0.975)) * error
    return [max(bounds[0], mean - width), min(bounds[1], mean + width)]


def always_right(right: NDArray[Any], tries: int) -> NDArray[np.float64]:
    """For each image, an unbiased estimate of the chance that `tries` draws are all right.

    Where each draw is right by a share, it is the expected lowest of `tries` shares.
    """
    if right.dtype != bool:
        draws = right.shape[1]
        return np.sort(right, 1) @ comb(np.arange(draws)[::-1], tries - 1) / comb(draws, tries)
    return comb(right.sum(1), tries) / comb(right.shape[1], tries)


Outcomes = Mapping[tuple[str, str], Arrays]  # by method and attack, with a row for each image of the sample
_TRIES = 10
_RETRY_POINTS = 40
_PRIOR_DRAWS = 4
_JUDGED = ("predictions", "right", "vote", "flagged")


def image_accuracy(outcome: Arrays) -> NDArray[np.float64]:
    """For each image, the share of its draws that were right."""
    return outcome["right"].mean(1)


def worst_case(rivals: Sequence[Arrays], selection_draws: int, *, random: bool) -> Arrays:
    """For each image, the scores of the rival that did best on any selection draws. The first is the clean one."""

    def stacked(name: str) -> NDArray[Any]:
        """A guard's floor may have no noise, and so one draw, where its defence has several."""
        return np.stack(np.broadcast_arrays(*(outcome[name] for outcome in rivals)))

    judged = [name for name in _JUDGED if all(name in outcome for outcome in rivals)]
    if len(rivals) == 2:
        return {name: stacked(name)[-1] for name in judged}
    if not selection_draws:  # under noise, each image's lowest score would only be its unluckiest draw
        scores = stacked("right").mean(2)
        lowest = scores.mean(1).argmin() if random else scores.argmin(0)
        return {name: stacked(name)[lowest, np.arange(scores.shape[1])] for name in judged}
    right, loss = stacked("selection_right"), stacked("selection_loss")
    if random:  # so that one unlucky draw does not outweigh what an attack does on all the images
        right = right + right.mean(1, keepdims=True) * _PRIOR_DRAWS / selection_draws
    choice = np.lexsort((-loss, right), axis=0)[0]
    return {name: stacked(name)[choice, np.arange(len(choice))] for name in judged}


def scores(outcome: Arrays) -> dict[str, Any]:
    count, draws = outcome["right"].shape
    tries = min(_TRIES, draws)
    squared_error = float(outcome["squared_error"].mean()) if "squared_error" in outcome else 0
    return {
        "count": count,
        **_estimate(image_accuracy(outcome)),
        "draws": draws,
        "majority_vote": _estimate(outcome["vote"]),
        "worst_of": {"tries": tries, **_estimate(always_right(outcome["right"], tries))},
        "psnr": -10 * math.log10(squared_error) if squared_error else None,
        "ssim": float(outcome["ssim"].mean()) if "ssim" in outcome else None,
        **({"flagged": _share(outcome["flagged"].mean(1))} if "flagged" in outcome else {}),
    }


def by_attacker(results: Sequence[Mapping[str, Any]], outcomes: Outcomes) -> list[dict[str, Any]]:
    """For each method and each attacker who was tried, the lowest of their rows, with each image's score.

    The insider can do whatever the others can.
    """
    lowest = []
    for method, attacker in itertools.product(dict.fromkeys(row["method"] for row in results), ATTACKERS):
        rows = [row for row in results if row["method"] == method and "own_budget" not in row]
        own = [row for row in rows if row["attacker"] == attacker]
        if all(row["attack"] == CLEAN for row in own):
            continue
        row = min(
            [each for each in rows if each["attacker"] != HONEST] if attacker == INSIDER else own,
            key=lambda each: each["accuracy"],
        )
        kept = {
            name: row[name]
            for name in ("attack", "count", "accuracy", "interval", "flagged", "warnings")
            if name in row
        }
        images = image_accuracy(outcomes[method, row["attack"]]).round(4).tolist()
        lowest.append({"method": method, "attacker": attacker, **kept, "images": images})
    return lowest


def falls_at(budgets: Sequence[Outcomes]) -> dict[str, Any] | None:
    """The median of the least budget that breaks an image which the bare model has right, if an attack sought it.

    None stands for a budget above the run's. The interval is from order statistics.
    """
    found = None
    # An image that fell at one budget may not have been attacked at the next, so its first figure counts.
    for outcomes in budgets:
        if (own := next((each["falls_at"] for each in outcomes.values() if "falls_at" in each), None)) is not None:
            found = own if found is None else np.where(np.isinf(found), own, found)
    if found is None or not len(right := np.sort(found[found > 0])):
        return None
    rank = int(binom.ppf(0.025, len(right), 0.5))
    bounds = (right[rank - 1], right[-rank]) if rank else (0, math.inf)

    def plain(value: Any) -> float | None:
        return float(f"{value:.4g}") if math.isfinite(value) else None

    return {
        "count": len(right),
        "median": plain(np.median(right)),
        "interval": [*map(plain, bounds)],
        "images": [*map(plain, found)],
    }


def target_hits(outcome: Arrays, targets: NDArray[Any], reference: NDArray[Any]) -> dict[str, Any] | None:
    """The share of draws that gave the attack's target, on the images for which that is a wrong answer."""
    tokens = tuple(range(1 - targets.ndim, 0))  # the axis that a text has, and a class lacks
    hits = (outcome["predictions"] == targets[:, None]).all(tokens).mean(1)[(targets != reference).any(tokens)]
    return {"count": len(hits), **_share(hits)} if len(hits) else None


def retries(outcomes: Outcomes, methods: Sequence[str]) -> list[dict[str, Any]]:
    """The chance that so many calls are all right, for each number up to the draws, clean and in the worst case."""
    curves = []
    for (method, attack), outcome in outcomes.items():
        if method in methods and attack in (CLEAN, WORST) and (draws := outcome["right"].shape[1]) > 1:
            spread = np.geomspace(1, draws, _RETRY_POINTS) if draws > _RETRY_POINTS else np.arange(1, draws + 1)
            tries = np.unique(spread.round()).astype(int).tolist()
            points = [_estimate(always_right(outcome["right"], count)) for count in tries]
            curve = {name: [point[name] for point in points] for name in ("accuracy", "interval")}
            curves.append({"method": method, "attack": attack, "tries": tries, **curve})
    return curves


def comparisons(outcomes: Outcomes, methods: Iterable[str]) -> list[dict[str, Any]]:
    """Each two defences on the same images, clean and in the worst case."""
    rows = []
    for first, second in itertools.combinations([method for method in methods if method != BARE], 2):
        for attack in (row for row in (CLEAN, WORST) if {(first, row), (second, row)} <= outcomes.keys()):
            a, b = (image_accuracy(outcomes[method, attack]) for method in (first, second))
            difference = {"difference": float(np.mean(a - b)), "interval": paired_interval(a, b)}
            rows.append({"method": first, "against": second, "attack": attack, **difference})
    return rows


def milliseconds(outcomes: Outcomes, attacks: Mapping[str, Attack]) -> dict[str, float]:
    """Each method's time for one image with its model, from its quicker batches: the first ones warm up."""
    times: dict[str, list[float]] = defaultdict(list)
    for (method, attack), outcome in outcomes.items():
        if (
            "pass_seconds" in outcome
            and attack != UNBOUNDED
            and not (attack in attacks and attacks[attack].entry.tailored)
        ):
            times[method] += outcome["pass_seconds"].tolist()
    return {method: float(f"{1000 * np.quantile(own, 0.25):.3g}") for method, own in times.items()}


def progress(outcomes: Outcomes, attacks: Mapping[str, Attack]) -> list[dict[str, Any]]:
    """The mean loss and accuracy over each attack's steps, on the attacker's own draws and view."""
    return [
        {
            "method": method,
            "attack": attack,
            "steps": trace_steps(attacks[attack].algorithm.steps),
            "loss": outcome["trace_loss"].mean(0, dtype=np.float64).tolist(),
            "accuracy": outcome["trace_right"].mean(0, dtype=np.float64).tolist(),
        }
        for (method, attack), outcome in outcomes.items()
        if "trace_loss" in outcome and attack in attacks
    ]


def _share(values: NDArray[Any]) -> dict[str, Any]:
    return {"share": float(values.mean()), "interval": interval(values)}


def _estimate(values: NDArray[Any]) -> dict[str, Any]:
    return {"accuracy": float(values.mean()), "interval": interval(values)}


# A verdict on a claim, from two scores for each of the same images.

HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "cannot be told at this count"


def judge_claim(
    text: str, first: NDArray[Any], second: NDArray[Any], within: float | None = None
) -> dict[str, Any]:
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
