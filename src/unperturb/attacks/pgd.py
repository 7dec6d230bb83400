"""Projected gradient ascent (Madry et al. 2018) on the loss averaged over draws (Athalye et al. 2018)."""

from functools import partial

from torch import Tensor

from unperturb._util.checked import checked
from unperturb.attacks.ascent import ProjectedUpdate, ascend
from unperturb.attacks.target import Best, Count, Passes, Positive, Target
from unperturb.attacks.threat import Threat, unit_rms
from unperturb.keys import Key
from unperturb.tasks.losses import LossName

_MOMENTUM = 0.5
_NOISY_MOMENTUM = 0.75  # which also averages draws across steps


@checked
class PGD:
    """Steps up the loss within the budget. It goes on past a wrong answer, unless its target has `stopping`.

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
        if self.step_size:
            update = ProjectedUpdate(threat, images, self.step_size, normalised=unit_rms)
        else:
            budget, momentum = threat.per_pixel(images[0].numel()), _NOISY_MOMENTUM if target.random else _MOMENTUM
            update = ProjectedUpdate(threat, images, budget, self.steps, momentum, unit_rms)
        best = Best(x)
        x = ascend(x, partial(target.gradient, loss=self.loss, eot=self.eot, best=best), update, self.steps, key)
        if target.random:
            return x  # the highest of many noisy losses is mostly the luckiest
        best.offer(x, target.read(x, key.fold(self.steps), self.loss, 1))
        return best.x

    def passes(self, random: bool) -> Passes:
        return Passes(0, self.steps * self.eot) if random else Passes(1, self.steps)
