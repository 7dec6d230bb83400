"""The losses of classification, which attacks raise: one value an image, from logits and true labels."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from unperturb.errors import UnperturbError

LossName = Literal["log-odds", "ce", "margin", "dlr"]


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
