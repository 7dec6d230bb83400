"""The signs that a robust accuracy is too high because the evaluation failed, not because the defence held.

- `weaker-view-wins`: An attack that knew less beat the best exact one, beyond the paired interval. The gradient is
  masked, or the exact attack needs more `--steps` or `--eot`.
- `still-rising`: The attack had under 8 steps, or its loss was still rising on the images that survived. Raise
  `--steps`.
- `zero-gradient`: An image that was still right had a gradient of zero on half of the steps or more. Look for
  rounding, `detach` or `no_grad` in the model, and run `bpda-eot` and `square`.
- `non-finite-gradient`: A gradient held NaN or infinity, and those entries were taken for zero. Find their cause
  in the model or the defence.
- `unbounded`: With no limit on the perturbation, gradient steps still left an image right. A working gradient
  leaves none, so run `bpda-eot` and `square`.
- `no-exact-attack`: No attack followed the defence's whole gradient. Add `--attack pgd-eot`.
- `no-tailored-attack`: The defence has attacks that are made for it, and they did not run. The message names them.
- `no-gradient`: The model gives no gradients, so only far weaker attacks ran. If you have it in a form with
  gradients, evaluate that.
- `hidden-noise`: A model that seemed to have no noise gave other answers on other draws, so the attacks did not
  average over it. Draw the noise from torch.
- `one-draw`: Stock AutoAttack ran on a random defence, which flatters it. Use `autoattack`.
- `unchecked-resume`: A resumed run could not check that a method or a model is unchanged, as when its noise follows
  no seed. If it has changed, start a new folder.
- `near-chance`: Clean accuracy is near chance. Check the class order and the normalisation or, behind a defence,
  its noise and its denoiser.
- `over-budget`: Some saved images, or some from an attack of your own, had to be projected onto the budget. Check
  `--eps` and `--norm`.
- `unperturbed`: Some such images equal the clean ones. Tools return those when they skip an image or fail to break
  it, which flatters a random defence.
- `under-one-level`: The budget is under one grey level a pixel, so an 8-bit file loses much of an attack. It marks
  no row.
- `not-applicable`: An attack does not apply to this model or task, and was left out. It marks no row.
- `input`: Something was assumed about the data or the settings, or was left out of them. It marks no row.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unperturb._util.words import plural
from unperturb.attacks.attack import Attack
from unperturb.attacks.registry import CLEAN, FULL_VIEWS, RESERVED, UNBOUNDED, WORST
from unperturb.defences.base import Defence
from unperturb.defences.registry import BARE
from unperturb.evaluation.examination import is_near_chance
from unperturb.evaluation.judge import Arrays, Reference, view_of
from unperturb.evaluation.statistics import image_accuracy, interval, paired_interval

_RISING = 0.1  # of the loss's whole rise, within the last quarter of the steps
_FEWEST_STEPS = 8
_ROUNDING = 0.01  # the share of an image's pixels whose class may depend on its place in a batch


class Finding(NamedTuple):
    """A warning. Without a method, it is about every one."""

    code: str
    message: str
    method: str | None = None
    attack: str | None = None

    def marks(self, method: str, attack: str, view: str | None) -> bool:
        """Whether it puts this row in doubt. A doubt about any attack is one about the worst case."""
        if self.method not in (None, method) or self.code in ("input", "under-one-level", "not-applicable"):
            return False
        if attack == CLEAN or self.attack == CLEAN:
            return attack == self.attack
        everywhere = self.code in ("no-gradient", "hidden-noise", "unchecked-resume")
        everywhere = everywhere or (self.code == UNBOUNDED and view in FULL_VIEWS)
        return everywhere or attack in (WORST, self.attack)


def without_gradients(findings: Sequence[Finding]) -> list[Finding]:
    """One warning about a model that has no gradient, in place of the advice to follow it."""
    message = (
        "The model gives no gradients. Attacks that do without them are far weaker, so these figures are high."
    )
    return [Finding("no-gradient", message), *(each for each in findings if each.code != "no-exact-attack")]


def check_empty(reference: Reference) -> Iterator[Finding]:
    if empty := int(reference.task.is_empty(reference.values).sum()):
        message = (
            f"The model finds nothing with confidence in {empty} of {len(reference.values)} clean images. "
            "On those, an attack can only win by making something appear."
        )
        yield Finding("input", message)


def check_other_model(agrees: NDArray[Any]) -> Iterator[Finding]:
    """`agrees` says where the model of --transfer-from gives the attacked model's answer, on a few clean images."""
    if interval(agrees)[1] < 0.5:
        message = (
            f"The model of --transfer-from gives the attacked model's answer on only {agrees.sum():.0f} of "
            f"{plural(len(agrees), 'clean image')}, so its attacks may miss. "
            "Check its class order and normalisation."
        )
        yield Finding("input", message)


def check_clean_accuracy(method: str, accuracy: float, classes: int | None) -> Iterator[Finding]:
    if classes and is_near_chance(accuracy, classes):
        cause = "the class order and the normalisation" if method == BARE else "the defence's noise and denoiser"
        right = f"On clean images {accuracy:.0%} of the answers are right"
        message = f"{right}, near chance for {classes} classes. Check {cause}."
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


def check_proposals(outcome: Arrays) -> Iterator[Finding]:
    """Of the images that a function of the user's returned."""
    if over := int(np.sum(outcome.get("over_budget", 0))):
        yield Finding(
            "over-budget", f"The attack left its budget on {plural(over, 'image')}, and was projected onto it."
        )
    if unchanged := int(np.sum(outcome.get("unperturbed", 0))):
        yield Finding(
            "unperturbed",
            f"The attack returned {plural(unchanged, 'image')} unchanged. Tools do so when they skip one or fail "
            "to break it, which flatters a random defence.",
        )


def check_method(
    method: str, defence: Defence, attacks: Mapping[str, Attack], outcomes: Mapping[str, Arrays]
) -> list[Finding]:
    """`outcomes` are the method's own, by row. They have an attack's record only if it was made on this method."""
    accuracy = {row: image_accuracy(outcome) for row, outcome in outcomes.items()}
    saved = [row for row in outcomes if row not in (*RESERVED, *attacks)]
    views = {name: view_of(defence, attack) for name, attack in attacks.items() if not attack.own_threat}
    # The best view that it offers. What the user's own attack does with a view is not known.
    exact = [name for name, view in views.items() if view == defence.gradient and not attacks[name].is_users]
    strongest = min(views, key=lambda name: accuracy[name].mean(), default=None)
    findings = []
    for name, attack in attacks.items():
        own = [*check_gradients(outcomes[name]), *check_proposals(outcomes[name])]
        is_strongest = name == strongest and (attack.view != "transfer" or method == BARE)
        if name in exact or attack.own_threat or (is_strongest and not attack.entry.on_other_model):
            own += _still_rising(outcomes[name], accuracy[name])
        if attack.name == "autoattack-standard" and defence.random:
            message = "Stock AutoAttack stops at one lucky draw, which flatters a random defence. Use autoattack."
            own.append(Finding("one-draw", message))
        findings += [finding._replace(method=method, attack=name) for finding in own]
    draws = (outcome["right"] for outcome in outcomes.values())
    if (
        attacks
        and not defence.random
        and any(np.ptp(right.astype(float), axis=1).max() > _ROUNDING for right in draws)
    ):
        message = (
            "It gave other answers on other draws, and was attacked as if it had no noise. Draw it from torch."
        )
        findings.append(Finding("hidden-noise", message, method))
    if exact:
        best = min(exact, key=lambda name: accuracy[name].mean())
        weaker = {
            name: accuracy[name]
            for name in (*saved, *views)
            if name not in exact and not (name in attacks and attacks[name].jpeg)
        }
        findings += [each._replace(method=method, attack=best) for each in check_masking(accuracy[best], weaker)]
    elif (saved or views) and method != BARE:
        subject = "No built-in attack" if any(attack.is_users for attack in attacks.values()) else "No attack"
        message = f"{subject} followed the whole defence's gradient, so it may be far weaker. Add --attack pgd-eot."
        findings.append(Finding("no-exact-attack", message, method))
    missing = [name for name in defence.tailored_attacks if name not in {each.name for each in attacks.values()}]
    if exact and missing:
        flags = " ".join(f"--attack {name}" for name in missing)
        message = f"It has weak points that general attacks miss, so it may be far weaker. Add {flags}."
        findings.append(Finding("no-tailored-attack", message, method))
    if UNBOUNDED in accuracy and (left := int((accuracy[UNBOUNDED] > 0.5).sum())):
        message = (
            f"With no limit on the perturbation, {left} of {len(accuracy[UNBOUNDED])} images were still answered "
            "rightly. A working gradient leaves none."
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
        yield Finding("still-rising", "The attack had too few steps to settle. Give it more.")
        return
    quarter = loss.shape[1] // 4
    late = loss[:, -quarter:].mean(1) - loss[:, -2 * quarter : -quarter].mean(1)
    whole = np.mean(loss[:, -quarter:].mean(1) - loss[:, 0])
    standard_error = np.diff(loss[:, -2 * quarter :]).std() / np.sqrt(quarter * len(loss))
    if late.mean() > max(_RISING * whole, 3 * standard_error, 1e-6):
        yield Finding("still-rising", "The loss was still rising at the last step. Raise --steps.")
