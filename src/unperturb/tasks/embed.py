"""A vector an image, as for search or for matching faces."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from unperturb.errors import UnperturbError
from unperturb.tasks.base import Names
from unperturb.tasks.classify import Classify
from unperturb.tasks.outputs import EMBEDDING_KEYS, pick_rows

_SCALE = 20  # makes the cosines logits, so that the nearest rivals lead the loss


class Embed(Classify):
    """The answer is the nearest of the run's clean embeddings by cosine, which should be the image's own."""

    name = "embed"
    takes_labels = False
    has_logits = False

    def __init__(self, gallery: Tensor | None = None) -> None:
        self._gallery = gallery

    def read(self, returned: Any, count: int) -> Tensor:
        return pick_rows(returned, EMBEDDING_KEYS, count)

    def collapse(self, bare: Tensor, purified: Tensor) -> Tensor:
        """One less the cosine between the two."""
        return (functional.normalize(bare) - functional.normalize(purified)).square().sum(1) / 2

    def fitted(self, outputs: Sequence[Tensor]) -> Self:
        if len(gallery := torch.cat(list(outputs))) < 2:
            raise UnperturbError("the task embed needs two images or more, since it tells each from the others")
        return type(self)(functional.normalize(gallery.detach().cpu()))

    def logits(self, outputs: Tensor) -> Tensor:
        assert self._gallery is not None
        return _SCALE * functional.normalize(outputs) @ self._gallery.to(outputs).T

    def text(self, answer: Tensor, names: Names = None) -> str:
        return f"image-{int(answer)}"

    def label_count(self, outputs: Tensor) -> None:
        return None

    def are_probabilities(self, outputs: Tensor) -> bool:
        return False
