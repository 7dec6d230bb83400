"""CGDM's guide (Bai et al. 2024)."""

import math
from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from unperturb._util.checked import checked
from unperturb._util.tensors import refuse_batch_statistics
from unperturb.defences.diffusion.guides import NonNegative
from unperturb.defences.diffusion.inner_gradient import inner_gradients
from unperturb.diffusion.processes import VP
from unperturb.diffusion.step import Step
from unperturb.keys import Key

_BLOCKS = 3
_STRIDE = 1e-3
_WIDEST = 64  # each image has a head of its own, which at 1,000 classes would otherwise take 200 MB
_NEGATIVES = 2 / math.e  # the loss's floor for the other images' weight, which is all there is for one image
_BETAS, _ADAM_EPS = (0.9, 0.999), 1e-8


@checked
class Contrast:
    """Keeps the features of each state near those of the state before, as the original does for one image.

    The features are a classifier's logits behind a random head, which takes an Adam step on the same loss at
    each step. The memory holds the last logits, the head, and Adam's two moments.

    Args:
        features: From images in [0, 1] to logits.
        strength: κ. The noise prediction gains κ times the loss's gradient in the VP state.
        start: The first step that is guided, counted from 0.
        head_rate: Adam's learning rate.
    """

    features: Callable[[Tensor], Tensor]
    strength: NonNegative = 500.0
    start: Annotated[int, Field(ge=1)] = 1
    head_rate: NonNegative = 0.01

    def __post_init__(self) -> None:
        refuse_batch_statistics(self.features)

    def __call__(self, step: Step) -> Tensor | tuple[Tensor, Tensor]:
        with torch.autocast(step.x.device.type, enabled=False):  # which is too coarse for second derivatives
            return self._guide(step)

    def _guide(self, step: Step) -> Tensor | tuple[Tensor, Tensor]:
        if step.index < self.start - 1:
            return torch.zeros_like(step.x)
        state = step.x / math.hypot(1, step.sigma)
        logits = self._logits(state)
        if step.memory is None:
            head = _random_head(logits, step.key)
            return torch.zeros_like(step.x), torch.cat([logits, head, 0 * head, 0 * head], 1)

        before, rest = step.memory.tensor_split([logits.shape[1]], 1)
        head, mean, square = rest.chunk(3, 1)
        by_state, by_head = inner_gradients(self._losses, [state, head], before)
        mean, square = by_head.lerp(mean, _BETAS[0]), by_head.square().lerp(square, _BETAS[1])
        first, second = (1 - beta ** (step.index - self.start + 1) for beta in _BETAS)
        head = head - self.head_rate / first * mean * (square / second + _ADAM_EPS**2).rsqrt()
        # As over the original's stride, whatever ours: the gradient already grows with the gap between states.
        beta_dt = VP().beta(VP().time(step.sigma)) * _STRIDE
        rate = beta_dt * math.hypot(1, step.sigma) / step.sigma * math.hypot(1, step.sigma_next)
        return -self.strength * rate * by_state, torch.cat([logits, head, mean, square], 1)

    def _logits(self, state: Tensor) -> Tensor:
        return self.features(((state + 1) / 2).clamp(0, 1)).to(state)

    def _losses(self, state: Tensor, head: Tensor, before: Tensor) -> Tensor:
        now, then = _project(torch.stack([self._logits(state), before], 1), head).unbind(1)
        return torch.log1p(_NEGATIVES * (-functional.cosine_similarity(now, then)).exp())


def _random_head(logits: Tensor, key: Key) -> Tensor:
    """Each block's gate, up and down matrices, with the variance that torch gives a new linear layer."""
    classes = logits.shape[1]
    hidden = min(2 * classes, _WIDEST)
    weights = key.normal(logits.new_empty(len(logits), _BLOCKS, 3, classes * hidden))
    return (weights * (3 * logits.new_tensor([classes, classes, hidden])).rsqrt()[:, None]).flatten(1)


def _project(logits: Tensor, head: Tensor) -> Tensor:
    """Residual gated-SiLU blocks on (images, rows, classes)."""
    for block in head.reshape(len(head), _BLOCKS, 3, logits.shape[2], -1).unbind(1):
        gate, up, down = block.unbind(1)
        logits = logits + (functional.silu(logits @ gate) * (logits @ up)) @ down.mT
    return logits
