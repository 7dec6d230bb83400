"""The one loop under every gradient attack, and the general attacks on it: PGD, MI-DI, FMN and SPSA."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unperturb._util.checked import checked
from unperturb._util.tensors import sent_to
from unperturb.attacks.target import Best, Count, Metrics, Passes, Positive, Target
from unperturb.attacks.threat import Threat, unit_rms
from unperturb.keys import Key
from unperturb.tasks.base import LossName

Gradient = Callable[[Tensor, Key], Tensor]
# From a point, its gradient and the step's number to the next point.
Update = Callable[[Tensor, Tensor, int], Tensor]


def ascend(x: Tensor, gradient: Gradient, update: Update, steps: int, key: Key) -> Tensor:
    """Each step finds its gradient under noise of its own."""
    for step in range(steps):
        x = update(x, gradient(x, key.fold(step)), step)
    return x


def gradient_of(loss: Callable[[Tensor, Key], Tensor]) -> Gradient:
    """For a loss with one value an image. An attack that is reported on takes `Target.gradient` instead."""

    def gradient(x: Tensor, key: Key) -> Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(loss(x, key).sum(), x)[0]

    return gradient


@dataclass
class ProjectedUpdate:
    """Steps with momentum, each projected back to within the budget of `images`.

    Attributes:
        size: The change of a typical pixel in a step.
        falls_over: The steps over which that size falls to nothing along a cosine. Without any, it is constant.
        momentum: The weight of the past gradients.
        normalised: Scales each gradient before it joins them.
        direction: Turns their sum into a step of unit size. By default it is the steepest in the threat's norm.
    """

    threat: Threat
    images: Tensor
    size: float
    falls_over: int | None = None
    momentum: float = 0
    normalised: Callable[[Tensor], Tensor] | None = None
    direction: Callable[[Tensor], Tensor] | None = None
    _velocity: Tensor | float = field(default=0, init=False)

    def __call__(self, x: Tensor, gradient: Tensor, step: int) -> Tensor:
        velocity = self.momentum * self._velocity + (self.normalised(gradient) if self.normalised else gradient)
        self._velocity = velocity
        share = (1 + math.cos(math.pi * step / self.falls_over)) / 2 if self.falls_over else 1
        direction = (self.direction or self.threat.direction)(velocity)
        return self.threat.project(x + self.size * share * direction, self.images)


# Projected gradient ascent (Madry et al. 2018) on the loss averaged over draws (Athalye et al. 2018).


_MOMENTUM = 0.5
_NOISY_MOMENTUM = 0.75  # which also averages draws across steps
# A short run on a random model is limited by the noise in its gradient. Each step then crosses the whole budget to
# where the gradients so far point, since shrinking steps would waste the last draws. Longer runs gain little.
_SHORT, _SPRINT_MOMENTUM = 20, 0.9


@checked
class PGD:
    """Projected gradient ascent. It returns its best point on a model without noise, and its last on a random one.

    Args:
        steps: Gradient steps.
        eot: Draws averaged in each.
        loss: What is raised: log-odds, ce, margin or dlr. The first points as ce does, and never saturates.
        step_size: A constant step, as the change of a typical pixel, with no momentum: the papers' PGD.
            By default steps have momentum, and shrink from the whole budget to nothing. On a random model, a run
            of fewer than 20 steps keeps them at twice the budget.
        random_start: Whether to start from a random allowed point.
    """

    steps: Count = 50
    eot: Count = 8
    loss: LossName = "log-odds"
    step_size: Positive | None = None
    random_start: bool = True

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        x = threat.random_point(images, key.fold("start")) if self.random_start else images
        budget = threat.per_pixel(images[0].numel())
        if self.step_size:
            update = ProjectedUpdate(threat, images, self.step_size, normalised=unit_rms)
        elif target.random and target.sprints and self.steps < _SHORT:
            update = ProjectedUpdate(threat, images, 2 * budget, None, _SPRINT_MOMENTUM, unit_rms)
        else:
            momentum = _NOISY_MOMENTUM if target.random else _MOMENTUM
            update = ProjectedUpdate(threat, images, budget, self.steps, momentum, unit_rms)
        best = Best(x)
        x = ascend(x, partial(target.gradient, loss=self.loss, eot=self.eot, best=best), update, self.steps, key)
        if target.random:
            return x  # the highest of many noisy losses is mostly the luckiest
        best.offer(x, target.read(x, key.fold(self.steps), self.loss, 1))
        return best.x

    def passes(self, random: bool) -> Passes:
        return Passes(0, self.steps * self.eot) if random else Passes(1, self.steps)


# PGD with momentum (Dong et al. 2018) and diverse inputs (Xie et al. 2019), which transfers better than PGD.


@checked
class MomentumDiverse:
    """MI-DI's perturbations survive resizing, so they are smoother than PGD's and harder to purify away.

    Args:
        steps: Gradient steps.
        loss: What is raised.
        step_size: The change of a typical pixel in each step. By default a quarter of the budget.
        momentum: The weight of the past gradients, each of which is scaled to the same ℓ1 norm.
        chance: How often a step sees the image shrunk, and placed at random on black.
        shrink: The largest share of a side that shrinking takes away.
    """

    steps: Count = 10
    loss: LossName = "log-odds"
    step_size: Positive | None = None
    momentum: Annotated[float, Field(ge=0, le=1)] = 1.0
    chance: Annotated[float, Field(ge=0, le=1)] = 0.7
    shrink: Annotated[float, Field(ge=0, le=0.9)] = 0.15

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        # A wrong answer on a resized copy is no win, so no image is left early.
        diverse = replace(
            target, model=lambda x, draw: target.model(self.diversified(x, draw), draw), stopping=None
        )
        size = self.step_size or threat.per_pixel(images[0].numel()) / 4
        update = ProjectedUpdate(threat, images, size, momentum=self.momentum, normalised=_unit_mean)
        return ascend(images, partial(diverse.gradient, loss=self.loss, eot=1), update, self.steps, key)

    def diversified(self, images: Tensor, key: Key) -> Tensor:
        chances = torch.special.ndtr(key.fold("diverse").normal(torch.empty(len(images), 4))).double()
        whether, how_far, down, across = chances.split(1, 1)
        if not (chosen := whether < self.chance).any():
            return images
        for axis, where in ((2, down), (3, across)):
            side = images.shape[axis]
            lost = chosen * (side * self.shrink * how_far).round().clamp_max(side - 1)
            images = _shrunk(images, axis, side - lost, (where * (lost + 1)).floor().minimum(lost))
        return images

    def passes(self, random: bool) -> Passes:
        return Passes(0, self.steps)


def _unit_mean(gradient: Tensor) -> Tensor:
    return gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-37)


def _shrunk(images: Tensor, axis: int, kept: Tensor, start: Tensor) -> Tensor:
    """Each image resized bilinearly to its own length `kept` along one axis, and placed at `start` on black."""
    side = images.shape[axis]
    shape = (len(images), 1, *((side, 1) if axis == 2 else (1, side)))
    place = torch.arange(side) - start
    source = ((place + 0.5) * side / kept - 0.5).clamp(0, side - 1).view(shape)
    inside = ((place >= 0) & (place < kept)).view(shape)
    before, after = (
        images.gather(axis, sent_to(images, index, torch.int64).expand_as(images)) * sent_to(images, inside * share)
        for index, share in ((source.floor(), 1 - source.frac()), (source.ceil(), source.frac()))
    )
    return before + after


@checked
class FMN:
    """Finds the least budget at which each image falls, as Fast Minimum-Norm does (Pintor et al. 2021).

    Each image has a budget of its own, which shrinks while its answer is wrong and grows while it is right.

    Args:
        steps: Gradient steps.
    """

    steps: Count = 30

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        target = replace(target, stopping=None)
        least, best = images.new_full((len(images),), torch.inf), images.clone()
        budget = torch.full_like(least, threat.eps / 16)

        def update(x: Tensor, gradient: Tensor, step: int) -> Tensor:
            distance, is_wrong = threat.distance(x, images).to(least), target.trace[-1].right < 0.5
            better = is_wrong & (distance < least)
            least[better], best[better] = distance[better], x[better]
            share = (1 + math.cos(math.pi * step / self.steps)) / 2
            change = 0.01 + 0.3 * share
            grown = torch.where(least.isinf(), 1.5 * budget, (1 + change) * budget).minimum(
                least * (1 - change / 4)
            )
            budget[:] = torch.where(is_wrong, (1 - change) * least, grown).clamp_max(threat.eps)
            # In units of each image's own budget, one projection serves for all.
            scale = (budget / max(threat.eps, 1e-12)).clamp_min(1e-12)[:, None, None, None]
            size = (0.1 + 0.9 * share) * threat.per_pixel(images[0].numel())
            offset = threat.within((x - images) / scale + size * threat.direction(gradient))
            return (images + scale * offset).clamp(0, 1)

        last = ascend(images, partial(target.gradient, loss="log-odds", eot=1), update, self.steps, key)
        target.notes["falls_at"] = least
        return torch.where(least.isinf()[:, None, None, None], last, best)

    def passes(self, random: bool) -> Passes:
        return Passes(0, self.steps)


# SPSA (Uesato et al. 2018): Adam on a gradient estimated from the model's scores alone.


@checked
class SPSA:
    """Adam on a gradient that is estimated from scores. The defaults are those of Purify++'s Table 9.

    Args:
        steps: Steps of Adam.
        samples: Random directions in each. One costs two queries.
        delta: How far each pixel is moved for a query.
        step_size: Adam's learning rate.
        paired: Whether a direction's two queries share a draw. Otherwise a random model's noise drowns them.
    """

    steps: Count = 100
    samples: Count = 128
    delta: Positive = 0.01
    step_size: Positive = 0.01
    paired: bool = True

    @torch.no_grad()
    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        x = images.clone()
        adam = torch.optim.Adam([x], lr=self.step_size, maximize=True)

        def update(x: Tensor, gradient: Tensor, _step: int) -> Tensor:
            x.grad = gradient
            adam.step()
            return x.copy_(threat.project(x, images))

        return ascend(x, partial(self._estimate, target), update, self.steps, key).detach()

    def _estimate(self, target: Target, x: Tensor, key: Key) -> Tensor:
        gradient, loss, right = torch.zeros_like(x), x.new_zeros(len(x)), x.new_zeros(len(x))
        queries = 2 * self.samples
        if target.stopping:
            last = target.read(x, key.fold("won"), "margin", 1)
            loss = queries * last.loss * target.stopping.won
        chosen = target.open_rows()
        for part, part_key in target.draws(key, chosen, self.samples):
            rows = chosen[part]
            direction = part_key.fold("direction").normal(x[rows]).sign()
            for side in (1, -1):
                draws = part_key.fold(0 if self.paired else side)
                outputs = target.model((x[rows] + side * self.delta * direction).clamp(0, 1), draws)
                value = target.task.loss("margin", outputs, target.reference[rows]).to(x)
                gradient.index_add_(0, rows, side * value[:, None, None, None] * direction)
                loss.index_add_(0, rows, value)
                right.index_add_(
                    0, rows, target.task.agrees(target.task.answers(outputs), target.reference[rows]).to(x)
                )
        target.trace.append(Metrics(loss / queries, right / queries))
        return gradient / (queries * self.delta)

    def passes(self, random: bool) -> Passes:
        return Passes(self.steps * (2 * self.samples + (not random)), 0)
