"""Projected gradient ascent (Madry et al. 2018) on the loss averaged over draws (Athalye et al. 2018)."""

import math

import torch
from torch import Tensor

from unperturb._util.checked import checked
from unperturb.attacks.target import Count, Passes, Positive, Reading, Target
from unperturb.attacks.threat import Threat, unit_rms
from unperturb.keys import Key
from unperturb.tasks.losses import LossName

_MOMENTUM = 0.5
_NOISY_MOMENTUM = 0.75  # which also averages draws across steps


@checked
class PGD:
    """Steps up the loss within the budget. It goes on past a wrong answer, unless its target keeps `wins`.

    Args:
        steps: Gradient steps.
        eot: Draws averaged in each.
        loss: What is raised.
        step_size: A constant step, as the change of a typical pixel, with no momentum: the papers' PGD.
            By default steps have momentum, and shrink from the whole budget to nothing.
        random_start: Whether to start from a random allowed point.
    """

    steps: Count = 50
    eot: Count = 8
    loss: LossName = "log-odds"
    step_size: Positive | None = None
    random_start: bool = True

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        x = threat.random_point(images, key.fold("start")) if self.random_start else images
        budget, velocity = threat.per_pixel(images[0].numel()), torch.zeros_like(x)
        momentum = 0 if self.step_size else _NOISY_MOMENTUM if target.random else _MOMENTUM
        best = _Best(x)
        for step in range(self.steps):
            reading, gradient = target.gradient(x, key.fold(step), self.loss, self.eot)
            target.trace.append(reading)
            best.offer(x, reading)
            velocity = momentum * velocity + unit_rms(gradient)
            size = self.step_size or budget * (1 + math.cos(math.pi * step / self.steps)) / 2
            x = threat.project(x + size * threat.direction(velocity), images)
        if target.random:
            return x  # the highest of many noisy losses is mostly the luckiest
        best.offer(x, target.read(x, key.fold(self.steps), self.loss, 1))
        return best.x

    def passes(self, random: bool) -> Passes:
        return Passes(0, self.steps * self.eot) if random else Passes(1, self.steps)


class _Best:
    """Each image's best point so far: a misclassified one before any other, then by loss."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.reading = Reading(x.new_full((len(x),), -torch.inf), x.new_ones(len(x)))

    def offer(self, x: Tensor, new: Reading) -> None:
        better = new.beats(self.reading)
        self.x = torch.where(better[:, None, None, None], x, self.x)
        self.reading = Reading(*(torch.where(better, *pair) for pair in zip(new, self.reading, strict=True)))
