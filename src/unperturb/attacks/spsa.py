"""SPSA (Uesato et al. 2018): Adam on a gradient estimated from the model's scores alone."""

from functools import partial

import torch
from torch import Tensor

from unperturb._util.checked import checked
from unperturb.attacks.ascent import ascend
from unperturb.attacks.target import Count, Metrics, Passes, Positive, Target
from unperturb.attacks.threat import Threat
from unperturb.keys import Key


@checked
class SPSA:
    """The defaults are those of Purify++'s Table 9.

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
                right.index_add_(0, rows, (value < 0).to(x))
        target.trace.append(Metrics(loss / queries, right / queries))
        return gradient / (queries * self.delta)

    def passes(self, random: bool) -> Passes:
        return Passes(self.steps * (2 * self.samples + (not random)), 0)
