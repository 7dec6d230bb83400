"""The two ways to beat a gate that is known: stay under its thresholds, or trip it and abuse its correction.

Each step works on whichever of its two aims an image has not met, so no weight between them needs tuning
(Bryniarski et al. 2022).
"""

import math
from collections.abc import Callable
from typing import Protocol, cast

import torch
from torch import Tensor

from unperturb._util.checked import checked
from unperturb._util.errors import foreign_code
from unperturb.attacks.target import Count, Passes, Reading, Target
from unperturb.attacks.threat import Threat, unit_rms
from unperturb.keys import Key
from unperturb.tasks.base import Task

_MOMENTUM = 0.75
_CLEARLY_WRONG = 0.5
_CLEARLY_UNDER, _CLEARLY_OVER = 0.5, 1.5  # multiples of a threshold, since fresh noise moves the scores

Objective = Callable[[Task, Tensor, Tensor, Tensor, Tensor], Tensor]


class Gate(Protocol):
    def exposed(self, images: Tensor, key: Key) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs if it passes the images, those if it flags them, and scores of which any above 1 flags."""


@checked
class GateEvade:
    """Makes the bare model just wrong, and spends the other steps on lowering the gate's scores.

    It starts at the image and follows the gradient itself, not its sign, since a small change is harder to see.

    Args:
        steps: Gradient steps.
        eot: Draws averaged in each.
    """

    steps: Count = 50
    eot: Count = 2

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        def move(velocity: Tensor) -> Tensor:
            return unit_rms(velocity) / 4

        return _ascend(target, images, images, threat, key, self, _evading, move)

    def passes(self, random: bool) -> Passes:
        return Passes(0, self.steps * (self.eot if random else 1))


@checked
class GateTrip:
    """Keeps the gate tripped, and makes the corrected outputs wrong.

    They subtract the bare logits, so making the bare model surer of the right class serves the attacker too.

    Args:
        steps: Gradient steps.
        eot: Draws averaged in each.
    """

    steps: Count = 50
    eot: Count = 2

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        start = threat.random_point(images, key.fold("start"))
        return _ascend(target, images, start, threat, key, self, _tripping, threat.direction)

    def passes(self, random: bool) -> Passes:
        return Passes(0, self.steps * (self.eot if random else 1))


def _evading(task: Task, reference: Tensor, bare: Tensor, corrected: Tensor, scores: Tensor) -> Tensor:
    is_wrong = task.loss("margin", bare, reference) > _CLEARLY_WRONG
    hiding = -(scores - _CLEARLY_UNDER).clamp_min(0).sum(1)
    return torch.where(is_wrong, hiding, task.loss("log-odds", bare, reference))


def _tripping(task: Task, reference: Tensor, bare: Tensor, corrected: Tensor, scores: Tensor) -> Tensor:
    needs_tripping = (task.loss("margin", corrected, reference) > 0) & (scores.amax(1) < _CLEARLY_OVER)
    return torch.where(needs_tripping, scores.sum(1), task.loss("log-odds", corrected, reference))


def _ascend(
    target: Target,
    images: Tensor,
    x: Tensor,
    threat: Threat,
    key: Key,
    settings: GateEvade | GateTrip,
    objective: Objective,
    move: Callable[[Tensor], Tensor],
) -> Tensor:
    """Steps that shrink to nothing. Each image keeps the last of the points at which it was right least often."""
    budget, velocity = threat.per_pixel(images[0].numel()), torch.zeros_like(x)
    best, least_right = x, x.new_ones(len(x))
    for step in range(settings.steps):
        reading, gradient = _gradient(target, x, key.fold(step), settings.eot, objective)
        target.trace.append(reading)
        best = torch.where((reading.right <= least_right)[:, None, None, None], x, best)
        least_right = torch.minimum(least_right, reading.right)
        velocity = _MOMENTUM * velocity + gradient
        size = budget * (1 + math.cos(math.pi * step / settings.steps)) / 2
        x = threat.project(x + size * move(velocity), images)
    return torch.where((least_right == 1)[:, None, None, None], x, best)


def _gradient(target: Target, x: Tensor, key: Key, eot: int, objective: Objective) -> tuple[Reading, Tensor]:
    """A reading of the gate's real answers, and the mean over draws of the objective's direction."""
    gate, task, draws = cast(Gate, target.model), target.task, eot if target.random else 1
    total, loss, right = torch.zeros_like(x), x.new_zeros(len(x)), x.new_zeros(len(x))
    for rows, part_key in target.draws(key, torch.arange(len(x), device=x.device), draws):
        reference = target.reference[rows]
        with torch.enable_grad():
            copies = x.detach()[rows].requires_grad_()
            bare, corrected, scores = gate.exposed(copies, part_key)
            summed = objective(task, reference, bare, corrected, scores).sum() + 0 * copies.sum()
            with foreign_code():
                (gradient,) = torch.autograd.grad(summed, copies)
        flagged = (scores.amax(1) > 1).reshape(-1, *[1] * (bare.ndim - 1))
        outputs = torch.where(flagged, corrected, bare).detach()
        total.index_add_(0, rows, unit_rms(gradient.nan_to_num(0, 0, 0)))
        loss.index_add_(0, rows, task.loss("log-odds", outputs, reference).to(x))
        right.index_add_(0, rows, task.agrees(task.answers(outputs), reference).to(x))
    return Reading(loss / draws, right / draws), total / draws
