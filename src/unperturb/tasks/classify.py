"""One class an image."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unperturb.errors import UnperturbError
from unperturb.tasks.base import LossName, Names, Task, class_name
from unperturb.tasks.outputs import LOGIT_KEYS, pick_rows, with_picked

# The losses that attacks raise: one value an image, from logits and true labels.


def _true_and_others(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return logits.gather(1, labels[:, None])[:, 0], logits.scatter(1, labels[:, None], -torch.inf)


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """log((1 − p) / p). Its gradient points as the cross-entropy's does, and never saturates."""
    true, others = _true_and_others(logits, labels)
    return others.logsumexp(1) - true


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    # Through the softmax, 1 − p rounds to zero on a confident model.
    return functional.softplus(log_odds(logits, labels))


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    true, others = _true_and_others(logits, labels)
    return others.amax(1) - true


def dlr(logits: Tensor, labels: Tensor) -> Tensor:
    """The difference of logits ratio (Croce and Hein 2020)."""
    if logits.shape[1] < 3:
        raise UnperturbError("the dlr loss needs three classes or more")
    top = logits.topk(3).values
    return margin(logits, labels) / (top[:, 0] - top[:, 2] + 1e-12)


LOSSES: dict[LossName, Callable[[Tensor, Tensor], Tensor]] = {
    "log-odds": log_odds,
    "ce": cross_entropy,
    "margin": margin,
    "dlr": dlr,
}


class Classify(Task):
    """The answer is the class with the largest logit."""

    name = "classify"
    has_classes = True
    takes_labels = True
    has_logits = True

    def read(self, returned: Any, count: int) -> Tensor:
        """A lone logit z becomes the pair (−z/2, z/2), whose softmax is its sigmoid."""
        logits = pick_rows(returned, LOGIT_KEYS, count)
        return torch.cat([-logits, logits], 1) / 2 if logits.shape[1] == 1 else logits

    def written(self, returned: Any, outputs: Tensor) -> Any:
        is_lone = pick_rows(returned, LOGIT_KEYS, outputs.shape[0]).shape[1] == 1
        return with_picked(returned, LOGIT_KEYS, outputs[:, 1] - outputs[:, 0] if is_lone else outputs)

    def collapse(self, bare: Tensor, purified: Tensor) -> Tensor:
        """The largest drop in the log-odds of the bare answer against any class."""
        gain = purified - bare
        return gain.amax(1) - gain.gather(1, bare.argmax(1, keepdim=True))[:, 0]

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def answers(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs).argmax(1)

    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        return answers == reference

    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        return LOSSES[name](self.logits(outputs), reference)

    def text(self, answer: Tensor, names: Names = None) -> str:
        return class_name(int(answer), names)

    def majority_agrees(self, answers: Tensor, reference: Tensor) -> float:
        classes, votes = answers.unique(return_counts=True)
        return float((classes[votes == votes.max()] == reference).cpu().double().mean())


class Binary(Classify):
    """One logit, which is positive for class 1."""

    name = "binary"

    def read(self, returned: Any, count: int) -> Tensor:
        logits = super().read(returned, count)
        if logits.shape[1] != 2:
            raise UnperturbError(f"the task binary needs one logit an image, and the model gives {logits.shape[1]}")
        return logits
