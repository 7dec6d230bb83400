"""A model as an attack sees it: a loss and its gradient, averaged over draws of the model's noise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Protocol

import torch
from pydantic import Field
from torch import Tensor

from unperturb.attacks.losses import LOSSES, LossName
from unperturb.attacks.threat import Threat
from unperturb.keys import Key

Model = Callable[[Tensor, Key], Tensor]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def batched_draws(key: Key, images: int, draws: int, batch: int) -> Iterator[tuple[Tensor, Key]]:
    """Every draw of every image in turn, `batch` at a time: the images' rows, and a key for them."""
    ids = key.ids or range(images)
    for start in range(0, images * draws, batch):
        pairs = [divmod(index, draws) for index in range(start, min(start + batch, images * draws))]
        rows = torch.tensor([row for row, _ in pairs])
        yield rows, Key(key.seed, [f"{draw}/{ids[row]}" for row, draw in pairs], key.path)


class Reading(NamedTuple):
    """Means over draws, for each image. `right` is the share of draws that gave the true label."""

    loss: Tensor
    right: Tensor

    def beats(self, other: "Reading") -> Tensor:
        """Where this is as good for the attacker: wrong more often, or as often and with no lower a loss."""
        return (self.right < other.right) | ((self.right == other.right) & (self.loss >= other.loss))


class Passes(NamedTuple):
    """Runs of the model for one image, without and with a gradient."""

    forward: int
    backward: int


@dataclass
class Target:
    """One batch under attack. It also keeps what the report needs to judge the attack.

    Attributes:
        model: `(images, key) -> logits`.
        labels: The true classes.
        random: Whether the model has noise. If not, one draw stands for any number.
        batch: The most images in one call of the model.
        trace: A reading for each step, which the attack adds.
        zero: For each gradient taken, the images on which it was zero.
        non_finite: Likewise, those on which it held NaN or infinity.
    """

    model: Model
    labels: Tensor
    random: bool
    batch: int
    trace: list[Reading] = field(default_factory=list)
    zero: list[Tensor] = field(default_factory=list)
    non_finite: list[Tensor] = field(default_factory=list)

    @torch.no_grad()
    def read(self, x: Tensor, key: Key, loss: LossName, eot: int, rows: Tensor | None = None) -> Reading:
        """`rows` says which of the batch's images `x` holds, if not all."""
        labels, draws = self.labels if rows is None else self.labels[rows], eot if self.random else 1
        if rows is not None and key.ids:
            key = Key(key.seed, [key.ids[row] for row in rows.tolist()], key.path)
        logits = torch.cat([self.model(x[part], k) for part, k in batched_draws(key, len(x), draws, self.batch)])
        return _reading(logits, labels, loss)

    def gradient(self, x: Tensor, key: Key, loss: LossName, eot: int) -> tuple[Reading, Tensor]:
        draws = eot if self.random else 1
        total, non_finite, outputs = torch.zeros_like(x), x.new_zeros(len(x)), []
        for part, part_key in batched_draws(key, len(x), draws, self.batch):
            rows = part.to(x.device)
            with torch.enable_grad():
                copies = x.detach()[rows].requires_grad_()
                logits = self.model(copies, part_key)
                # The second term gives a model that detaches its input a gradient, of zero.
                summed = LOSSES[loss](logits, self.labels[rows]).sum() + 0 * copies.sum()
                (gradient,) = torch.autograd.grad(summed, copies)
            non_finite.index_add_(0, rows, (~gradient.isfinite()).flatten(1).any(1).to(x))
            total.index_add_(0, rows, gradient.nan_to_num(0, 0, 0))
            outputs.append(logits.detach())
        self.zero.append(~total.flatten(1).any(1) & (non_finite == 0))
        self.non_finite.append(non_finite > 0)
        return _reading(torch.cat(outputs), self.labels, loss), total / draws


def _reading(logits: Tensor, labels: Tensor, loss: LossName) -> Reading:
    repeated = labels.repeat_interleave(len(logits) // len(labels))
    values = (LOSSES[loss](logits, repeated), (logits.argmax(1) == repeated).float())
    return Reading(*(value.reshape(len(labels), -1).mean(1) for value in values))


class Algorithm(Protocol):
    """An attack's optimiser, as a dataclass of its settings."""

    @property
    def steps(self) -> int: ...

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor: ...

    def passes(self, random: bool) -> Passes:
        """The most that one image can cost."""
