"""A class for each pixel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unperturb._util.tensors import at_least_float32
from unperturb.errors import UnperturbError
from unperturb.tasks.base import LossName, Names, Task, class_name
from unperturb.tasks.outputs import LOGIT_KEYS, fields, in_unit_range, log_odds_of, tensors_in

_TINY = 1e-30


class Segment(Task):
    """An answer is right by the share of its pixels that keep their class, at the resolution of the model's output.

    Outputs are logits (images, classes, height, width), and answers are (images, height, width). Where a run's
    images differ in size, its references are padded below and on the right with -1.
    """

    name = "segment"

    def __init__(self) -> None:
        # The model's first output settles these, so that every image is read alike.
        self._channels_last: bool | None = None
        self._is_sigmoid = False

    def read(self, returned: Any, count: int) -> Tensor:
        maps = _maps_in(returned, count)
        if is_first := self._channels_last is None:
            self._channels_last = _has_channels_last(maps)
        maps = maps.permute(0, 3, 1, 2) if self._channels_last else maps
        is_bounded = in_unit_range(maps)
        if maps.shape[1] == 1:
            self._is_sigmoid = is_bounded if is_first else self._is_sigmoid
            if self._is_sigmoid and not is_bounded:
                raise UnperturbError(
                    "the model's mask lay from 0 to 1 on the first image and not on another, so it could be "
                    "probabilities or logits: end the model in a sigmoid"
                )
            logit = log_odds_of(maps) if self._is_sigmoid else maps
            return torch.cat([-logit, logit], 1) / 2
        if is_bounded and _sums_to_one(maps, 1):
            return maps.clamp_min(_TINY).log()
        if is_first and is_bounded and (maps.amax(1) < 0.1).float().mean() > 0.25:
            raise UnperturbError(
                "the model seems to give a sigmoid for each class, by which a pixel may have none or several. "
                "Return one of its masks, or add a channel of 0.5 for the background"
            )
        return maps

    def answers(self, outputs: Tensor) -> Tensor:
        """In the smallest type that fits, since a run stores one for every draw."""
        return outputs.max(1).indices.to(torch.int8 if outputs.shape[1] <= 128 else torch.int16)

    def kept(self, outputs: Tensor) -> Tensor:
        return self.answers(outputs)

    def reference(self, outputs: Tensor) -> Tensor:
        return self.answers(outputs) if outputs.is_floating_point() else outputs

    def joined(self, answers: Sequence[Tensor]) -> Tensor:
        height, width = (max(each.shape[axis] for each in answers) for axis in (1, 2))
        paddings = ((0, width - each.shape[2], 0, height - each.shape[1]) for each in answers)
        return torch.cat([functional.pad(*pair, value=-1) for pair in zip(answers, paddings, strict=True)])

    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        return (answers == _at_size(reference, answers)).sum((1, 2)) / answers.shape[1:].numel()

    def majority_agrees(self, answers: Tensor, reference: Tensor) -> float:
        """Each pixel has a vote of its own."""
        votes = torch.stack([(answers == draw).sum(0) for draw in answers])
        winning, right = votes == votes.amax(0), answers == _at_size(reference[None], answers)
        return float(((winning & right).sum(0) / winning.sum(0)).cpu().double().mean())

    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        """A pixel that is won counts as a constant, above any that stands.

        The margin is positive only once every pixel is won. From there each loss raises the narrowest wins.
        """
        if name == "dlr":
            raise self._refuse(name)
        classes = _at_size(reference, outputs).long()[:, None]
        true, others = outputs.gather(1, classes)[:, 0], outputs.scatter(1, classes, -torch.inf)
        margin, standing = others.amax(1) - true, outputs.max(1).indices == classes[:, 0]
        if name == "margin":
            own, won, beyond = margin - 1, 0.0, margin.amin((1, 2)).clamp_min(_TINY)
        else:
            own, won = others.logsumexp(1) - true, math.log(outputs.shape[1])
            own, beyond = functional.softplus(own) if name == "ce" else own, margin.relu().log1p().mean((1, 2))
        return torch.where(standing.flatten(1).any(1), torch.where(standing, own, won).mean((1, 2)), won + beyond)

    def collapse(self, bare: Tensor, purified: Tensor) -> Tensor:
        """The mean over pixels of the probability that moved to other classes."""
        return (bare.softmax(1) - purified.softmax(1)).relu().sum(1).mean((1, 2))

    def summary(self, answers: Tensor, reference: Tensor) -> Tensor:
        return torch.stack([*map(_percentiles, answers)])

    def text(self, answer: Tensor, names: Names = None) -> str:
        """The classes by their shares of the image, the largest first."""
        classes, shares = _percentiles(answer).unique(return_counts=True)
        pairs = sorted(zip(shares.tolist(), classes.tolist(), strict=True), key=lambda pair: -pair[0])
        return "+".join(f"{class_name(index, names)}:{share}%" for share, index in pairs)

    def is_empty(self, reference: Tensor) -> Tensor:
        return (reference <= 0).flatten(1).all(1)


def _maps_in(returned: Any, count: int) -> Tensor:
    """With four axes. Among unnamed outputs the main one comes first, and an auxiliary one has as many classes."""
    named, parts = fields(returned), tensors_in(returned)
    parts = [named[key] for key in LOGIT_KEYS if isinstance(named.get(key), Tensor)][:1] or parts
    if not parts or (named and len({part.shape[:2] for part in parts}) > 1):
        raise UnperturbError("the task segment needs one tensor of each pixel's logits, alone or named logits")
    if not (maps := parts[0]).is_floating_point():
        raise UnperturbError(f"the model must return each pixel's logits, not {maps.dtype}: remove any argmax")
    if maps.ndim not in (3, 4) or len(maps) != count:
        raise UnperturbError(f"the task segment needs (images, classes, height, width), not {tuple(maps.shape)}")
    if maps.isnan().any():
        raise UnperturbError("the logits hold NaN")
    return at_least_float32(maps if maps.ndim == 4 else maps[:, None])


def _has_channels_last(maps: Tensor) -> bool:
    """As from Keras. A softmax shows the axis, and so does a last one that is too short to be a width."""
    _, first, second, last = maps.shape
    if in_unit_range(maps) and _sums_to_one(maps, 1) != _sums_to_one(maps, 3):
        return _sums_to_one(maps, 3)
    return first == second > last or 4 * last <= min(first, second)


def _sums_to_one(maps: Tensor, axis: int) -> bool:
    return bool(((maps.sum(axis) - 1).abs() < 0.02).all())  # bfloat16 is this coarse


def _at_size(reference: Tensor, like: Tensor) -> Tensor:
    """Without its padding, and resampled if a defence has changed the images' size."""
    for axis, line in ((-2, reference[0, :, 0]), (-1, reference[0, 0])):
        own, wanted = int((line >= 0).sum()), like.shape[axis]
        places = (2 * torch.arange(wanted, device=reference.device) + 1) * own // (2 * wanted)
        reference = reference.index_select(axis, places)
    return reference


def _percentiles(answer: Tensor) -> Tensor:
    """A hundred classes, among which each has its share of the pixels."""
    ranked = answer[answer >= 0].sort().values
    return ranked[(2 * torch.arange(100, device=ranked.device) + 1) * len(ranked) // 200]
