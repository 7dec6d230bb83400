"""From every image's draws to the rows of a report."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unperturb.attacks.registry import CLEAN
from unperturb.defences.registry import BARE
from unperturb.evaluation.scoring.judge import Arrays, selection_draws, trace_steps
from unperturb.evaluation.scoring.plan import UNBOUNDED, Plan
from unperturb.evaluation.scoring.statistics import always_right, interval, paired_interval

WORST = "worst"
Outcomes = Mapping[tuple[str, str], Arrays]  # by method and attack, with a row for each image of the sample
_TRIES = 10
_RETRY_POINTS = 40
_PRIOR_DRAWS = 4
_JUDGED = ("predictions", "right", "vote", "flagged")


def image_accuracy(outcome: Arrays) -> NDArray[np.float64]:
    """For each image, the share of its draws that were right."""
    return outcome["right"].mean(1)


def worst_case(plan: Plan, budgets: Sequence[Outcomes], method: str, *, random: bool) -> Arrays:
    """For each image, the scores of the attack that did best on the selection draws. Leaving it clean competes.

    `budgets` has the outcomes at the plan's budget, and at each smaller one, whose images are allowed too.
    """
    clean, *attacks = plan.contenders(method)
    rivals = [budgets[-1][method, clean], *(outcomes[method, row] for outcomes in budgets for row in attacks)]

    def stacked(name: str) -> NDArray[Any]:
        """A guard's floor may have no noise, and so one draw, where its defence has several."""
        return np.stack(np.broadcast_arrays(*(outcome[name] for outcome in rivals)))

    judged = [name for name in _JUDGED if all(name in outcome for outcome in rivals)]
    if len(rivals) == 2:
        return {name: stacked(name)[-1] for name in judged}
    if not plan.selects(method):  # under noise, each image's lowest score would only be its unluckiest draw
        scores = stacked("right").mean(2)
        lowest = scores.mean(1).argmin() if random else scores.argmin(0)
        return {name: stacked(name)[lowest, np.arange(scores.shape[1])] for name in judged}
    right, loss = stacked("selection_right"), stacked("selection_loss")
    if random:  # so that one unlucky draw does not outweigh what an attack does on all the images
        right = right + right.mean(1, keepdims=True) * _PRIOR_DRAWS / selection_draws(plan.draws)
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


def target_hits(outcome: Arrays, targets: NDArray[Any], reference: NDArray[Any]) -> dict[str, Any] | None:
    """The share of draws that gave the attack's target, on the images for which that is a wrong answer."""
    hits = (outcome["predictions"] == targets[:, None]).mean(1)[targets != reference]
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


def comparisons(plan: Plan, outcomes: Outcomes) -> list[dict[str, Any]]:
    """Each two defences on the same images, clean and in the worst case."""
    rows = []
    for first, second in itertools.combinations([method for method in plan.methods if method != BARE], 2):
        for attack in (row for row in (CLEAN, WORST) if {(first, row), (second, row)} <= outcomes.keys()):
            a, b = (image_accuracy(outcomes[method, attack]) for method in (first, second))
            difference = {"difference": float(np.mean(a - b)), "interval": paired_interval(a, b)}
            rows.append({"method": first, "against": second, "attack": attack, **difference})
    return rows


def milliseconds(plan: Plan, outcomes: Outcomes) -> dict[str, float]:
    """Each method's time for one image with its model, from its quicker batches: the first ones warm up."""
    times: dict[str, list[float]] = defaultdict(list)
    for (method, attack), outcome in outcomes.items():
        if "pass_seconds" in outcome and attack not in (UNBOUNDED, *plan.only):
            times[method] += outcome["pass_seconds"].tolist()
    return {method: float(f"{1000 * np.quantile(own, 0.25):.3g}") for method, own in times.items()}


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


def _share(values: NDArray[Any]) -> dict[str, Any]:
    return {"share": float(values.mean()), "interval": interval(values)}


def _estimate(values: NDArray[Any]) -> dict[str, Any]:
    return {"accuracy": float(values.mean()), "interval": interval(values)}
