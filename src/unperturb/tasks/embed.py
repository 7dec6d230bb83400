"""A vector an image, as for search or for matching faces."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from unperturb.errors import UnperturbError
from unperturb.tasks.base import LossName, Names, Task
from unperturb.tasks.classify import Classify
from unperturb.tasks.outputs import EMBEDDING_KEYS, pick_rows

_SCALE = 20  # makes the cosines logits, so that the nearest rivals lead the loss
_NUDGE = 1e-3


class Embed(Classify):
    """The answer is the nearest of the run's clean embeddings by cosine, which should be the image's own."""

    name = "embed"
    takes_labels = False
    has_logits = False

    def __init__(self, gallery: Tensor | None = None) -> None:
        self._gallery = gallery

    @staticmethod
    def within(min_cosine: float) -> Task:
        return EmbedWithin(min_cosine)

    def read(self, returned: Any, count: int) -> Tensor:
        return pick_rows(returned, EMBEDDING_KEYS, count)

    def collapse(self, bare: Tensor, purified: Tensor) -> Tensor:
        """One less the cosine between the two."""
        return _cosine_distance(functional.normalize(bare), functional.normalize(purified))

    def fitted(self, outputs: Sequence[Tensor]) -> Self:
        if len(gallery := torch.cat(list(outputs))) < 2:
            raise UnperturbError(
                "the task embed needs two images or more, since it tells each from the others, or else --min-cosine"
            )
        return type(self)(functional.normalize(gallery.detach().cpu()))

    def logits(self, outputs: Tensor) -> Tensor:
        assert self._gallery is not None
        return _SCALE * functional.normalize(outputs) @ self._gallery.to(outputs).T

    def text(self, answer: Tensor, names: Names = None) -> str:
        return f"image-{int(answer)}"

    def label_count(self, outputs: Tensor) -> None:
        return None


class EmbedWithin(Task):
    """The answer is right while its cosine with the image's clean embedding is at least `min_cosine`."""

    name = "embed"
    collapse = Embed.collapse  # so that a gate's thresholds hold for both

    def __init__(self, min_cosine: float) -> None:
        if not (isinstance(min_cosine, int | float) and -1 < min_cosine < 1):
            raise UnperturbError(f"min_cosine must be above -1 and below 1, not {min_cosine!r}")
        self._furthest = 1 - min_cosine

    def read(self, returned: Any, count: int) -> Tensor:
        return pick_rows(returned, EMBEDDING_KEYS, count)

    def answers(self, outputs: Tensor) -> Tensor:
        return functional.normalize(outputs.detach()).float()

    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        return _cosine_distance(answers, reference) <= self._furthest

    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        if name == "dlr":
            raise self._refuse(name)
        unit = functional.normalize(outputs)
        if name == "margin":
            return _SCALE * (_cosine_distance(unit.float(), reference) - self._furthest)
        # The cosine has no gradient at the clean image, where some attacks start. A point beside it gives one.
        aside = torch.arange(1, unit.shape[1] + 1).sin().to(unit)
        distance = (unit - reference - _NUDGE * functional.normalize(aside, dim=0)).norm(dim=1)
        return _SCALE * (distance - math.sqrt(2 * self._furthest))

    def summary(self, answers: Tensor, reference: Tensor) -> Tensor:
        return 1 - _cosine_distance(answers, reference)

    def text(self, answer: Tensor, names: Names = None) -> str:
        return "embedding" if answer.ndim else f"cosine={float(answer):.3f}"

    def label_count(self, outputs: Tensor) -> None:
        return None


def _cosine_distance(first: Tensor, second: Tensor) -> Tensor:
    """One less the cosine of unit vectors, which in this form is exactly zero for equal ones."""
    return (first - second).square().sum(1) / 2
