"""CLIPure (Zhang et al. 2025), which purifies CLIP's embedding and so wraps the classifier."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from unperturb.checked import checked
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.networks.zero_shot import ZeroShotClassifier
from unperturb.purification.guides import NonNegative
from unperturb.purification.inner_gradient import inner_gradients

Prior = Callable[[Tensor, Tensor, Tensor], Tensor]
_TIMES, _FIRST_TIME = 1000, 900
_COSINE_OFFSET = 0.008


@checked
class Descent:
    steps: Annotated[int, Field(ge=1, le=10_000)]
    step_size: NonNegative


class CLIPure(nn.Module):
    """Images to logits. The unit embedding u becomes normalise(u − step_size·g/‖g‖), for a loss's gradient g."""

    def __init__(self, classifier: nn.Module, *, steps: int = 10, step_size: float = 30.0) -> None:
        super().__init__()
        if not isinstance(classifier, ZeroShotClassifier):
            raise UnperturbError("CLIPure needs a CLIP classifier, such as open_clip/RN50")
        self.classifier, self.labels, self.training = classifier, classifier.labels, False
        self._descent, self._straight_through = Descent(steps=steps, step_size=step_size), False

    def straight_through(self) -> Self:
        """The same, with the identity as the purification's gradient (BPDA)."""
        twin = copy.copy(self)
        twin._straight_through = True
        return twin

    def _classify(self, images: Tensor, losses: Callable[[int, Tensor], Tensor]) -> Tensor:
        start = self.classifier.embed(images)
        embedding = start.detach() if self._straight_through else start
        for index in range(self._descent.steps):
            (gradient,) = inner_gradients(partial(losses, index), [embedding])
            embedding = functional.normalize(embedding - self._descent.step_size * functional.normalize(gradient))
        if self._straight_through:
            embedding = embedding.detach() + (start - start.detach())
        return self.classifier.logits(embedding)


class CosineCLIPure(CLIPure):
    """The loss is −cos(u, c), where c is the mean embedding of prompts that name no class."""

    def forward(self, images: Tensor) -> Tensor:
        return self._classify(images, lambda _, u: -functional.cosine_similarity(u, self.classifier.blank.to(u)))


class PriorCLIPure(CLIPure):
    """The loss is a diffusion prior's squared error, at a fresh time from 900 to 999 of the cosine schedule.

    `prior(noisy, t, c)` estimates √dimensions·u from its noised copy. Each argument has a row an image.
    """

    def __init__(self, classifier: nn.Module, prior: Prior, *, steps: int = 10, step_size: float = 30.0) -> None:
        super().__init__(classifier, steps=steps, step_size=step_size)
        self.prior = prior

    def forward(self, images: Tensor, key: Key | None = None) -> Tensor:
        return self._classify(images, partial(self._losses, key or Key()))

    def _losses(self, key: Key, index: int, embedding: Tensor) -> Tensor:
        chance = torch.special.ndtr(key.fold(index).fold("time").normal(embedding[:, 0]))
        time = (_FIRST_TIME + (_TIMES - _FIRST_TIME) * chance).long().clamp_max(_TIMES - 1)
        signal = (_cosine((time + 1).to(embedding)) / _cosine(embedding.new_zeros(())))[:, None]
        clean = math.sqrt(embedding.shape[1]) * embedding
        noisy = signal * clean + (1 - signal.square()).sqrt() * key.fold(index).normal(clean)
        estimate = self.prior(noisy, time, self.classifier.blank.to(clean).expand_as(clean))
        if not isinstance(estimate, Tensor) or estimate.shape != clean.shape:
            raise UnperturbError(f"the prior must return a tensor of shape {tuple(clean.shape)}")
        return (estimate - clean).square().mean(1)


def _cosine(time: Tensor) -> Tensor:
    return torch.cos((time / _TIMES + _COSINE_OFFSET) / (1 + _COSINE_OFFSET) * (math.pi / 2))
