"""The signs that a robust accuracy is too high because the evaluation failed, not because the defence held."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unperturb.attacks.autoattack import StandardAutoAttack
from unperturb.evaluation.defence import Defence
from unperturb.evaluation.judge import Arrays
from unperturb.evaluation.plan import BARE, CLEAN, UNBOUNDED, Plan
from unperturb.evaluation.statistics import paired_interval
from unperturb.evaluation.summary import WORST, Outcomes, image_accuracy

_ABOVE_CHANCE = 0.15  # of the way from chance to perfect
_RISING = 0.1  # of the loss's whole rise, within the last quarter of the steps
_FEWEST_STEPS = 8


class Finding(NamedTuple):
    """A warning. Without a method, it is about every one."""

    code: str
    message: str
    method: str | None = None
    attack: str | None = None

    def marks(self, method: str, attack: str, view: str | None) -> bool:
        """Whether it puts this row in doubt. A doubt about any attack is one about the worst case."""
        if self.method not in (None, method) or self.code in ("input", "under-one-level"):
            return False
        if attack == CLEAN or self.attack == CLEAN:
            return attack == self.attack
        everywhere = self.code == "probabilities" or (self.code == UNBOUNDED and view == "exact")
        return everywhere or attack in (WORST, self.attack)


def check_output(method: str, logits: Tensor) -> Iterator[Finding]:
    if logits.min() >= 0 and torch.allclose(logits.sum(1), logits.new_ones(len(logits)), atol=1e-3):
        message = "The model returns probabilities, whose gradients vanish. Remove its softmax."
        yield Finding("probabilities", message, None if method == BARE else method)


def is_near_chance(accuracy: float, classes: int) -> bool:
    return accuracy < 1 / classes + _ABOVE_CHANCE * (1 - 1 / classes)


def check_clean_accuracy(method: str, accuracy: float, classes: int) -> Iterator[Finding]:
    if is_near_chance(accuracy, classes):
        cause = "the class order and the normalisation" if method == BARE else "the defence's noise and denoiser"
        message = f"Clean accuracy is {accuracy:.0%}, near chance for {classes} classes. Check {cause}."
        yield Finding("near-chance", message, method, CLEAN)


def check_gradients(outcome: Arrays) -> Iterator[Finding]:
    if "zero_gradient" not in outcome:
        return
    count = len(outcome["zero_gradient"])
    if zero := int((outcome["zero_gradient"] >= 0.5).sum()):
        yield Finding(
            "zero-gradient",
            f"The gradient was zero on {zero} of {count} images, so the attack was blind there. "
            "Look for round, detach or no_grad in the model, and run bpda-eot and square.",
        )
    if broken := int((outcome["non_finite_gradient"] > 0).sum()):
        yield Finding(
            "non-finite-gradient",
            f"The gradient held NaN or infinity on {broken} of {count} images, and those parts were not followed.",
        )


def check_method(
    plan: Plan, method: str, defence: Defence, outcomes: Outcomes, labels: NDArray[Any]
) -> list[Finding]:
    accuracy = {row: image_accuracy(outcome, labels) for (own, row), outcome in outcomes.items() if own == method}
    views = {name: defence.view_of(attack) for name, attack in plan.attacks.items()}
    exact = [name for name, view in views.items() if view == "exact"]
    strongest = min(views, key=lambda name: accuracy[name].mean(), default=None)
    findings = []
    for name, attack in plan.attacks.items():
        own: list[Finding] = []
        if attack.view != "transfer" or method == plan.methods[0]:
            own += check_gradients(outcomes[method, name])
        if name in exact or (name == strongest and (attack.view != "transfer" or method == BARE)):
            own += _still_rising(outcomes[method, name], accuracy[name])
        if isinstance(attack.algorithm, StandardAutoAttack) and attack.view == "exact" and defence.random:
            message = "Stock AutoAttack stops at one lucky draw, which flatters a random defence. Use autoattack."
            own.append(Finding("one-draw", message))
        findings += [finding._replace(method=method, attack=name) for finding in own]
    if exact:
        best = min(exact, key=lambda name: accuracy[name].mean())
        weaker = {name: accuracy[name] for name in (*plan.saved, *views) if name not in exact}
        findings += [each._replace(method=method, attack=best) for each in check_masking(accuracy[best], weaker)]
    elif len(plan.rows) > 1 and method != BARE:
        message = "No attack had its exact gradient, so its robust accuracy may be far lower. pgd-eot has it."
        findings.append(Finding("no-exact-attack", message, method))
    if UNBOUNDED in accuracy and (left := int((accuracy[UNBOUNDED] > 0.5).sum())):
        message = (
            f"With no limit on the perturbation, {left} of {len(accuracy[UNBOUNDED])} images were still classified "
            "right. A working gradient leaves none."
        )
        findings.append(Finding("unbounded", message, method))
    return findings


def check_masking(exact: NDArray[Any], others: Mapping[str, NDArray[Any]]) -> Iterator[Finding]:
    for name, other in others.items():
        if paired_interval(exact, other)[0] > 0:
            yield Finding(
                "weaker-view-wins",
                f"{name} left {other.mean():.1%} right, and the best exact attack {exact.mean():.1%}. "
                "The gradients are masked, or that attack needs more steps or draws.",
            )


def _still_rising(outcome: Arrays, accuracy: NDArray[Any]) -> Iterator[Finding]:
    """Only on the images that are still right: elsewhere a higher loss changes nothing."""
    if "trace_loss" not in outcome or not (standing := accuracy >= 0.5).any():
        return
    loss = outcome["trace_loss"][standing].astype(np.float64)
    if loss.shape[1] < _FEWEST_STEPS:
        yield Finding("still-rising", "The attack had too few steps to settle. Raise --steps.")
        return
    quarter = loss.shape[1] // 4
    late = loss[:, -quarter:].mean(1) - loss[:, -2 * quarter : -quarter].mean(1)
    whole = np.mean(loss[:, -quarter:].mean(1) - loss[:, 0])
    standard_error = np.diff(loss[:, -2 * quarter :]).std() / np.sqrt(quarter * len(loss))
    if late.mean() > max(_RISING * whole, 3 * standard_error, 1e-6):
        yield Finding("still-rising", "The loss was still rising at the last step. Raise --steps.")
