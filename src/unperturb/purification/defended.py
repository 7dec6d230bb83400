"""A classifier behind a purifier."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb.errors import UnperturbError
from unperturb.keys import Key


class Defended(nn.Module):
    """Images in [0, 1] to logits, through the purifier. Differentiable, so attacks can see the defence."""

    def __init__(self, purifier: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.purifier = purifier
        self.classifier = classifier
        self.training = getattr(classifier, "training", False)

    def forward(self, images: Tensor, key: Key | None = None) -> Tensor:
        return self.classifier(self.purifier(images) if key is None else self.purifier(images, key=key))

    @torch.no_grad()
    def vote(self, images: Tensor, draws: int = 10, key: Key | None = None) -> Tensor:
        """Each image's most frequent class over `draws` calls. A tie goes to the higher mean probability."""
        if type(draws) is not int or draws < 1:
            raise UnperturbError(f"draws must be a whole number from 1 up, not {draws!r}")
        logits = torch.stack([self(images, key and key.fold("vote").fold(draw)) for draw in range(draws)])
        return tally(logits).winners


class Tally(NamedTuple):
    """Each image's winning class, and for every class its votes and mean probability."""

    winners: Tensor
    votes: Tensor
    probabilities: Tensor


def tally(logits: Tensor) -> Tally:
    """Of (draws, images, classes)."""
    votes = functional.one_hot(logits.argmax(2), logits.shape[2]).sum(0)
    probabilities = logits.double().softmax(2).mean(0)
    return Tally((votes + probabilities).argmax(1), votes, probabilities)
