"""Boxes around objects."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert, box_iou

from unperturb.errors import UnperturbError
from unperturb.tasks.base import LossName, Names, Task, class_name
from unperturb.tasks.outputs import fields

_BOX, _CLASS, _LOG_ODDS = slice(4), 4, 5
_MOST_BOXES = 100
_OVERLAP = 0.5
_NO_BOX = -30.0  # the log-odds of a row that only pads
# A box is found from a confidence of 0.5. The gaps keep a borderline box from deciding the image.
_REFERENCE = math.log(0.7 / 0.3)
_INVENTED = math.log(0.9 / 0.1)


class Detect(Task):
    """The answer is right if every confident clean box is still found, in its class and at an IoU of 0.5 or more.

    For an image with no such box, it is right unless a very confident one appears. Outputs are (images, boxes, 6):
    x1, y1, x2, y2, the class, and its log-odds.
    """

    name = "detect"

    def read(self, returned: Any, count: int) -> Tensor:
        named = fields(returned)
        if {"logits", "pred_boxes"} <= named.keys():
            returned = _from_queries(named["logits"], named["pred_boxes"])
        elif isinstance(returned, list) and all(
            {"boxes", "labels", "scores"} <= fields(r).keys() for r in returned
        ):
            returned = torch.stack([_from_detections(**fields(each)) for each in returned])
        if not isinstance(returned, Tensor) or returned.ndim != 3 or returned.shape[::2] != (count, 6):
            raise UnperturbError(
                "a detector must return logits and pred_boxes as DETR does, a list of boxes, labels and scores as "
                "torchvision's do, or a tensor (images, boxes, 6) of x1, y1, x2, y2, class and log-odds"
            )
        return _likeliest(returned)

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.detach().float()

    def reference(self, outputs: Tensor) -> Tensor:
        reference = self.answers(outputs).clone()
        reference[..., _LOG_ODDS][reference[..., _LOG_ODDS] < _REFERENCE] = _NO_BOX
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
        found = Counter(class_name(int(box[_CLASS]), names) for box in answer if box[_LOG_ODDS] > 0)
        return "+".join(name if n == 1 else f"{name}×{n}" for name, n in sorted(found.items())) or "nothing"

    def is_empty(self, reference: Tensor) -> Tensor:
        return (reference[..., _LOG_ODDS] <= 0).all(1)

    def label_count(self, outputs: Tensor) -> None:
        return None


def _matches(boxes: Tensor, reference: Tensor) -> Tensor:
    """For each confident clean box, which of the boxes have its class and overlap it."""
    wanted = reference[reference[:, _LOG_ODDS] > 0]
    return (box_iou(wanted[:, _BOX], boxes[:, _BOX]) >= _OVERLAP) & (wanted[:, _CLASS, None] == boxes[:, _CLASS])


def _unmatched_share(first: Tensor, second: Tensor) -> Tensor:
    found, kept = [], []
    for own, other in ((first, second), (second, first)):
        found.append(own[own[:, _LOG_ODDS] > 0, _LOG_ODDS].sigmoid())
        kept.append(torch.where(_matches(other, own), other[:, _LOG_ODDS].sigmoid(), 0).amax(1))
    # The added 1 keeps a lone box at the border of being found from scoring as high as any attack.
    return (torch.cat(found) - torch.cat(kept)).clamp_min(0).sum() / (1 + torch.cat(found).sum())


def _margin(boxes: Tensor, reference: Tensor) -> Tensor:
    """Positive if a clean box is lost, or if a box is invented where there was none."""
    if not len(same := _matches(boxes, reference)):
        return boxes[:, _LOG_ODDS].amax() - _INVENTED
    return -torch.where(same, boxes[:, _LOG_ODDS], _NO_BOX).amax(1).amin()


def _smooth_loss(boxes: Tensor, reference: Tensor) -> Tensor:
    """It lowers the clean boxes that are left, the weakest most, and once one is gone it raises the wrong ones.

    The margin is flat from the first box that is gone, which would end an attack before it could transfer.
    """
    log_odds = boxes[:, _LOG_ODDS]
    if not len(same := _matches(boxes, reference)):
        return log_odds.logsumexp(0) - _INVENTED
    gone = ~same.any(1)
    left = torch.where(same, log_odds, _NO_BOX).amax(1).masked_fill(gone, -_NO_BOX)
    wrong = log_odds.masked_fill(same.any(0), _NO_BOX).logsumexp(0)
    return (-left).logsumexp(0) + gone.sum() * -2 * _NO_BOX + gone.any() * (wrong - _NO_BOX)


def _from_queries(logits: Tensor, boxes: Tensor) -> Tensor:
    """DETR's last class means that there is no object."""
    best, classes = logits[..., :-1].max(2, keepdim=True)
    log_odds = best - logits.scatter(2, classes, -torch.inf).logsumexp(2, keepdim=True)
    return torch.cat([box_convert(boxes, "cxcywh", "xyxy"), classes.to(boxes), log_odds], 2)


def _from_detections(boxes: Tensor, labels: Tensor, scores: Tensor, **_: Any) -> Tensor:
    return _likeliest(torch.cat([boxes, labels[:, None].to(boxes), scores[:, None].logit(1e-7)], 1)[None])[0]


def _likeliest(boxes: Tensor) -> Tensor:
    """The same number of boxes for every image, so that batches join."""
    padded = functional.pad(boxes, (0, 0, 0, _MOST_BOXES), value=_NO_BOX)
    return padded.take_along_dim(padded[..., _LOG_ODDS, None].topk(_MOST_BOXES, 1).indices, 1)
