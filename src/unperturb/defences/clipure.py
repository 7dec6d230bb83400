"""CLIPure (Zhang et al. 2025), which purifies CLIP's embedding and so wraps the classifier."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.checked import checked
from unperturb._util.choices import is_function
from unperturb._util.tensors import device_of
from unperturb.defences.adapter import Adapter
from unperturb.defences.base import Decision, Defence, adapted_model
from unperturb.errors import UnperturbError, explained, warn
from unperturb.keys import Key
from unperturb.models.clip import ZeroShotClassifier
from unperturb.models.loading import from_factory
from unperturb.purify.guides import NonNegative, inner_gradients
from unperturb.purify.preprocessor import with_identity_gradient
from unperturb.tasks.base import Task

Prior = Callable[[Tensor, Tensor, Tensor], Tensor]
_TIMES, _FIRST_TIME = 1000, 900
_COSINE_OFFSET = 0.008
_OVERSHOOTS = 10  # a step of 84°, which passes the prompts from any embedding whose cosine with them is over 0.1


@checked
class Descent:
    steps: Annotated[int, Field(ge=1, le=10_000)]
    step_size: NonNegative


class CLIPure(Defence):
    """Images to logits. The unit embedding u becomes normalise(u − step_size·g/‖g‖), for a loss's gradient g."""

    classifier: ZeroShotClassifier

    def __init__(self, classifier: nn.Module, *, steps: int = 10, step_size: float = 30.0) -> None:
        if not isinstance(classifier, ZeroShotClassifier):
            raise UnperturbError("CLIPure needs a CLIP classifier, such as open_clip/RN50")
        super().__init__(classifier)
        self.labels, self.training = classifier.labels, False
        self._descent, self._straight_through = Descent(steps=steps, step_size=step_size), False

    def straight_through(self) -> Self:
        """The same, with the identity as the purification's gradient (BPDA)."""
        return self._with(_straight_through=True)

    def decide(self, images: Tensor, key: Key | None = None) -> Decision:
        return Decision(self(images, key), images)

    def forward(self, images: Tensor, key: Key | None = None) -> Tensor:
        raise NotImplementedError

    def adapted(self, image: Tensor, task: Task) -> Defence:
        views = (adapted_model(model, image, task) for model in (self, self.straight_through(), self.classifier))
        return _AdaptedCLIPure(*views)

    def _classify(self, images: Tensor, losses: Callable[[int, Tensor], Tensor]) -> Tensor:
        start = self.classifier.embed(images)
        embedding = start.detach() if self._straight_through else start
        for index in range(self._descent.steps):
            (gradient,) = inner_gradients(partial(losses, index), [embedding])
            embedding = functional.normalize(embedding - self._descent.step_size * functional.normalize(gradient))
        if self._straight_through:
            embedding = with_identity_gradient(embedding, start)
        return self.classifier.logits(embedding)


class _AdaptedCLIPure(Defence):
    def __init__(self, exact: Adapter, straight_through: Adapter, bare: Adapter) -> None:
        super().__init__(exact)
        self._bpda, self._bare = Defence(straight_through), Defence(bare)

    def bpda(self) -> Defence:
        return self._bpda

    def bare(self) -> Defence:
        return self._bare


class CosineCLIPure(CLIPure):
    """The loss is −cos(u, c), where c is the mean embedding of prompts that name no class."""

    def adapted(self, image: Tensor, task: Task) -> Defence:
        adapted = super().adapted(image, task)
        for adapter in (part for part in adapted.modules() if isinstance(part, Adapter)):
            adapter.random = False  # it takes a key, as every defence does, but draws nothing
        return adapted

    def forward(self, images: Tensor, key: Key | None = None) -> Tensor:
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


def clipure(classifier: Any, *, prior: str | None = None, steps: int = 10, step_size: float = 30.0) -> CLIPure:
    """CLIPure (Zhang et al. 2025) moves the image's embedding inside a CLIP classifier, and so gives no image.

    Unlike the original, it treats each image alone and passes gradients through its steps. Without a prior, the
    published settings then change nothing, because every second step turns the embedding back.

    Args:
        prior: A `package.module:function` that makes a diffusion prior. Without one, the loss is the cosine.
        steps: How many times the embedding moves.
        step_size: The length of each move, beside the embedding's length of one.
    """
    if prior is None:
        defence = CosineCLIPure(classifier, steps=steps, step_size=step_size)
        if steps % 2 == 0 and step_size >= _OVERSHOOTS:
            warn("clipure's long steps undo each other, so it is the bare classifier: tune its step_size")
        return defence
    with explained(f"load the prior {prior}"):
        if not is_function(prior):
            raise UnperturbError("name a factory, as package.module:function")
        network = from_factory(prior, "auto", device_of(classifier) or torch.device("cpu"))
    return PriorCLIPure(classifier, network, steps=steps, step_size=step_size)


def _cosine(time: Tensor) -> Tensor:
    return torch.cos((time / _TIMES + _COSINE_OFFSET) / (1 + _COSINE_OFFSET) * (math.pi / 2))
