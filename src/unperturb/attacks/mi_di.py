"""PGD with momentum (Dong et al. 2018) and diverse inputs (Xie et al. 2019), which transfers better than PGD."""

from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unperturb._util.checked import checked
from unperturb._util.tensors import sent_to
from unperturb.attacks.ascent import ProjectedUpdate, ascend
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
