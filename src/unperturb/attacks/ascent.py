"""The one loop under every gradient attack, and the update that most of them take."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from unperturb.attacks.threat import Threat
from unperturb.keys import Key

Gradient = Callable[[Tensor, Key], Tensor]
Update = Callable[
    [Tensor, Tensor, int], Tensor
]  # from a point, its gradient and the step's number to the next point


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
