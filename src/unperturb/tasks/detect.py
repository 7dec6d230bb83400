"""Boxes around objects."""

import math
from collections import Counter
from typing import Any, Self

import torch
from torch import Tensor
from torchvision.ops import box_iou

from unperturb.tasks.base import LossName, Names, Task, class_name
from unperturb.tasks.boxes import BOX, CLASS, LOG_ODDS, NO_BOX, POOLED, BoxReader, holds_boxes

_OVERLAP = 0.5
# A box is found from a confidence of 0.5. The gaps keep a borderline box from deciding the image.
_REFERENCE = math.log(0.7 / 0.3)
_INVENTED = math.log(0.9 / 0.1)


class Detect(Task):
    """The answer is right if every confident clean box is still found, in its class and at an IoU of 0.5 or more.

    For an image with no such box, it is right unless a very confident one appears. Outputs are as in `boxes`.
    """

    name = "detect"
    has_dense_outputs = False

    def __init__(self, model: Any = None) -> None:
        self._reader = BoxReader(model)

    @classmethod
    def for_model(cls, model: Any) -> Self:
        return cls(model)

    recognises = staticmethod(holds_boxes)

    def read(self, returned: Any, count: int) -> Tensor:
        return self._reader(returned, count)

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs[..., :6].detach().float()

    def reference(self, outputs: Tensor) -> Tensor:
        reference = self.answers(outputs).clone()
        reference[..., LOG_ODDS][reference[..., LOG_ODDS] < _REFERENCE] = NO_BOX
        return reference

    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        return self.loss("margin", answers, reference) <= 0

    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        if name not in ("log-odds", "margin"):
            raise self._refuse(name)
        of_image = _margin if name == "margin" else _smooth_loss
        return torch.stack([of_image(*pair) for pair in zip(outputs, reference.to(outputs), strict=True)])

    def collapse(self, bare: Tensor, purified: Tensor) -> Tensor:
        """The share of the found boxes' confidence that the other side lacks. An attack may hide or invent them."""
        return torch.stack([_unmatched_share(*pair) for pair in zip(bare, purified, strict=True)])

    def text(self, answer: Tensor, names: Names = None) -> str:
        found = Counter(class_name(int(box[CLASS]), names) for box in answer if box[LOG_ODDS] > 0)
        return "+".join(name if n == 1 else f"{name}×{n}" for name, n in sorted(found.items())) or "nothing"

    def is_empty(self, reference: Tensor) -> Tensor:
        return (reference[..., LOG_ODDS] <= 0).all(1)

    def label_count(self, outputs: Tensor) -> None:
        return None


def _matches(boxes: Tensor, reference: Tensor) -> Tensor:
    """For each confident clean box, which of the boxes have its class and overlap it."""
    wanted = reference[reference[:, LOG_ODDS] > 0]
    return (box_iou(wanted[:, BOX], boxes[:, BOX]) >= _OVERLAP) & (wanted[:, CLASS, None] == boxes[:, CLASS])


def _unmatched_share(first: Tensor, second: Tensor) -> Tensor:
    found, kept = [], []
    for own, other in ((first, second), (second, first)):
        found.append(own[own[:, LOG_ODDS] > 0, LOG_ODDS].sigmoid())
        kept.append(torch.where(_matches(other, own), other[:, LOG_ODDS].sigmoid(), 0).amax(1))
    # The added 1 keeps a lone box at the border of being found from scoring as high as any attack.
    return (torch.cat(found) - torch.cat(kept)).clamp_min(0).sum() / (1 + torch.cat(found).sum())


def _margin(boxes: Tensor, reference: Tensor) -> Tensor:
    """Positive if a clean box is lost, or if a box is invented where there was none."""
    if not len(same := _matches(boxes, reference)):
        return boxes[:, LOG_ODDS].amax() - _INVENTED
    return -torch.where(same, boxes[:, LOG_ODDS], NO_BOX).amax(1).amin()


def _smooth_loss(boxes: Tensor, reference: Tensor) -> Tensor:
    """It lowers the clean boxes that are left, the weakest most, and once one is gone it raises the wrong ones.

    The margin is flat from the first box that is gone, which would end an attack before it could transfer.
    """
    log_odds = boxes[:, POOLED]
    if not len(same := _matches(boxes, reference)):
        return log_odds.logsumexp(0) - _INVENTED
    gone = ~same.any(1)
    left = torch.where(same, log_odds, NO_BOX).amax(1).masked_fill(gone, -NO_BOX)
    wrong = log_odds.masked_fill(same.any(0), NO_BOX).logsumexp(0)
    return (-left).logsumexp(0) + gone.sum() * -2 * NO_BOX + gone.any() * (wrong - NO_BOX)
