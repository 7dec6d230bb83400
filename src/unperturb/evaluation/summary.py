"""From every image's draws to the rows of a report."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unperturb.evaluation.judge import Arrays, selection_draws, trace_steps
from unperturb.evaluation.plan import BARE, CLEAN, Plan
from unperturb.evaluation.statistics import always_right, interval, majority_right, paired_interval

WORST = "worst"
Outcomes = Mapping[tuple[str, str], Arrays]  # by method and attack, with a row for each image of the sample
_TRIES = 10
_PRIOR_DRAWS = 4


def image_accuracy(outcome: Arrays, labels: NDArray[Any]) -> NDArray[np.float64]:
    predictions = outcome["predictions"]
    return (predictions == labels[: len(predictions), None]).mean(1)


def worst_case(plan: Plan, outcomes: Outcomes, method: str, *, random: bool) -> Arrays:
    """For each image, the scores of the attack that did best on the selection draws. Leaving it clean competes."""
    if not plan.selects:
        return {"predictions": outcomes[method, plan.rows[-1]]["predictions"]}
    right, loss, predictions = (
        np.stack([outcomes[method, row][name] for row in plan.rows])
        for name in ("selection_right", "selection_loss", "predictions")
    )
    if random:  # so that one unlucky draw does not outweigh what an attack does on all the images
        right = right + right.mean(1, keepdims=True) * _PRIOR_DRAWS / selection_draws(plan.draws)
    choice = np.lexsort((-loss, right), axis=0)[0]
    return {"predictions": predictions[choice, np.arange(len(choice))]}


def scores(outcome: Arrays, labels: NDArray[Any]) -> dict[str, Any]:
    predictions = outcome["predictions"]
    tries = min(_TRIES, predictions.shape[1])
    squared_error = float(outcome["squared_error"].mean()) if "squared_error" in outcome else 0
    return {
        "count": len(labels),
        **_estimate(image_accuracy(outcome, labels)),
        "draws": predictions.shape[1],
        "majority_vote": _estimate(majority_right(predictions, labels)),
        "worst_of": {"tries": tries, **_estimate(always_right(predictions == labels[:, None], tries))},
        "psnr": -10 * math.log10(squared_error) if squared_error else None,
        "ssim": float(outcome["ssim"].mean()) if "ssim" in outcome else None,
    }


def comparisons(plan: Plan, outcomes: Outcomes, labels: NDArray[Any]) -> list[dict[str, Any]]:
    """Each two defences on the same images, clean and in the worst case."""
    rows = []
    for first, second in itertools.combinations([method for method in plan.methods if method != BARE], 2):
        for attack in (row for row in (CLEAN, WORST) if (first, row) in outcomes):
            a, b = (image_accuracy(outcomes[method, attack], labels) for method in (first, second))
            difference = {"difference": float(np.mean(a - b)), "interval": paired_interval(a, b)}
            rows.append({"method": first, "against": second, "attack": attack, **difference})
    return rows


def progress(plan: Plan, outcomes: Outcomes) -> list[dict[str, Any]]:
    """The mean loss and accuracy over each attack's steps, on the attacker's own draws and view."""
    return [
        {
            "method": method,
            "attack": attack,
            "steps": trace_steps(plan.attacks[attack].algorithm.steps),
            "loss": outcome["trace_loss"].mean(0, dtype=np.float64).tolist(),
            "accuracy": outcome["trace_right"].mean(0, dtype=np.float64).tolist(),
        }
        for (method, attack), outcome in outcomes.items()
        if "trace_loss" in outcome and attack in plan.attacks
        if method == plan.methods[0] or plan.attacks[attack].view != "transfer"
    ]


def _estimate(values: NDArray[Any]) -> dict[str, Any]:
    return {"accuracy": float(values.mean()), "interval": interval(values)}
