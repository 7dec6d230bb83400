"""PGD with momentum (Dong et al. 2018) and diverse inputs (Xie et al. 2019), which transfers better than PGD."""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from unperturb._util.checked import checked
from unperturb.attacks.target import Count, Passes, Positive, Target
from unperturb.attacks.threat import Threat
from unperturb.keys import Key
from unperturb.tasks.losses import LossName


@checked
class MomentumDiverse:
    """Its perturbations survive resizing, so they are smoother than PGD's and harder to purify away.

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
        diverse = replace(target, model=lambda x, draw: target.model(self.diversified(x, draw), draw))
        size = self.step_size or threat.per_pixel(images[0].numel()) / 4
        x, velocity = images, torch.zeros_like(images)
        for step in range(self.steps):
            reading, gradient = diverse.gradient(x, key.fold(step), self.loss, 1)
            target.trace.append(reading)
            scale = gradient.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-37)
            velocity = self.momentum * velocity + gradient / scale
            x = threat.project(x + size * threat.direction(velocity), images)
        return x

    def diversified(self, images: Tensor, key: Key) -> Tensor:
        chances = torch.special.ndtr(key.fold("diverse").normal(torch.empty(len(images), 4))).tolist()
        return torch.cat([self._shrunk(x, *own) for x, own in zip(images.split(1), chances, strict=True)])

    def _shrunk(self, image: Tensor, whether: float, how_far: float, down: float, across: float) -> Tensor:
        if whether >= self.chance:
            return image
        height, width = image.shape[2:]
        rows, columns = (min(side - 1, round(side * self.shrink * how_far)) for side in (height, width))
        top, left = min(rows, int(down * (rows + 1))), min(columns, int(across * (columns + 1)))
        small = functional.interpolate(image, (height - rows, width - columns), mode="bilinear")
        return functional.pad(small, (left, columns - left, top, rows - top))

    def passes(self, random: bool) -> Passes:
        return Passes(0, self.steps)
