"""The layouts in which detectors give their boxes, and one form for them all.

That form is (images, boxes, 6): x1, y1, x2, y2, the class, and its log-odds. Where we suppress duplicates, a
seventh column pools each box's log-odds with theirs, since they would take its place if it alone were lowered.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import batched_nms, box_convert, box_iou

from unperturb._util.tensors import at_least_float32
from unperturb.errors import UnperturbError
from unperturb.tasks.outputs import fields, in_unit_range, log_odds_of, tensors_in

BOX, CLASS, LOG_ODDS, POOLED = slice(4), 4, 5, -1
NO_BOX = -30.0  # the log-odds of a row that only pads
_MOST_BOXES, _MOST_CANDIDATES = 100, 300  # the second is what YOLO and RT-DETR keep
_SEVERAL = 8  # fewer boxes may look like another layout by chance
_SOFTMAX_OUTPUTS = ("DetrObjectDetection", "TableTransformerObjectDetection", "YolosObjectDetection")

Layout = Callable[[Tensor], Tensor]


class BoxReader:
    """Reads one model's boxes. It keeps the first layout that they prove, so that no attack can change it."""

    def __init__(self, model: Any = None) -> None:
        modules = model.modules() if isinstance(model, nn.Module) else ()
        configs = (each.config for each in modules if type(each).__name__.endswith("ForObjectDetection"))
        self._config: Any = next(configs, None)
        self._layout: Layout | None = None
        self._by_sigmoid: bool | None = None

    def __call__(self, returned: Any, count: int) -> Tensor:
        named = fields(returned)
        if "pred_boxes" in named and (logits := named.get("logits", named.get("pred_logits"))) is not None:
            if self._by_sigmoid is None:
                self._by_sigmoid = _scores_by_sigmoid(logits, type(returned).__name__, self._config)
            boxes = (_sigmoid_queries if self._by_sigmoid else _softmax_queries)(logits, named["pred_boxes"])
        elif isinstance(returned, list | tuple) and returned and all(map(_is_listed, returned)):
            boxes = torch.stack([_listed(**fields(each)) for each in returned])
        elif _is_listed(returned) and named["boxes"].shape[:-1] == named["scores"].shape:
            parts = (named[name] if named["boxes"].ndim == 3 else [named[name]] for name in _LISTED)
            boxes = torch.stack([_listed(*each) for each in zip(*parts, strict=True)])
        elif (table := table_in(returned)) is not None:
            layout, is_proved = (self._layout, True) if self._layout else _layout_of(table.detach())
            self._layout = layout if is_proved else None
            boxes = layout(table)
        else:
            raise UnperturbError(
                "a detector must return logits and pred_boxes as DETR does, a list of boxes, labels and scores as "
                "torchvision's do, one tensor as YOLO's network does, or a tensor (images, boxes, 6) of x1, y1, "
                "x2, y2, class and log-odds"
            )
        if len(boxes) != count:
            raise UnperturbError(f"the detector gave boxes for {len(boxes)} images, and was shown {count}")
        return boxes


def table_in(returned: Any) -> Tensor | None:
    """The one output with three axes. YOLO's come with feature maps, which have more."""
    tables = [part for part in tensors_in(returned) if part.ndim == 3 and part.is_floating_point()]
    return at_least_float32(tables[0]) if len(tables) == 1 else None


def holds_boxes(returned: Any) -> bool:
    """Whether a tensor can be nothing else. Without classes or pixels in it, it might be a mask or tokens."""
    if (table := table_in(returned)) is None or not table.numel():
        return False
    if table.shape[2] == 6 and (_is_whole(table[..., 4]) or _is_whole(table[..., 5])):
        return True
    return any(_has_scores(rows) and bool(rows[..., BOX].max() > 2) for rows in (table, table.mT))


def _likeliest(boxes: Tensor, most: int = _MOST_BOXES) -> Tensor:
    """The same number of boxes for every image, so that batches join."""
    padded = functional.pad(boxes, (0, 0, 0, most), value=NO_BOX)
    return padded.take_along_dim(padded[..., LOG_ODDS, None].topk(most, 1).indices, 1)


# A list of boxes, labels and scores, as in torchvision.

_LISTED = ("boxes", "labels", "scores")


def _is_listed(returned: Any) -> bool:
    return all(isinstance(fields(returned).get(name), Tensor) for name in _LISTED)


def _listed(boxes: Tensor, labels: Tensor, scores: Tensor, **_: Any) -> Tensor:
    if not in_unit_range(scores.nan_to_num()):
        raise UnperturbError("a detector's scores must be confidences from 0 to 1: apply its sigmoid")
    boxes, log_odds = at_least_float32(boxes), at_least_float32(scores).logit(1e-7)
    return _likeliest(torch.cat([boxes, labels[:, None].to(boxes), log_odds[:, None]], 1)[None])[0]


# A box and logits for each query, as in DETR and its descendants.


def _scores_by_sigmoid(logits: Tensor, output_name: str, config: Any) -> bool:
    """Otherwise the classes compete in a softmax, whose last column means that there is no object."""
    if config is not None:
        return logits.shape[2] == config.num_labels and getattr(config, "use_focal_loss", True)
    if "ObjectDetectionOutput" in output_name:
        return not output_name.startswith(_SOFTMAX_OUTPUTS)
    if logits.shape[2] == 1:
        return True
    # Most queries are empty: by a sigmoid all of their logits are negative, and by a softmax the last one wins.
    if (negative := logits.amax(2) < 0).float().mean() <= 0.5:
        return False
    if (logits.argmax(2)[negative] == logits.shape[2] - 1).float().mean() <= 0.5:
        return True
    raise UnperturbError(
        "the detector's logits could be each class's own, for a sigmoid, or end in a column for no object. Pass "
        "the transformers model itself, or return a list of boxes, labels and scores"
    )


def _softmax_queries(logits: Tensor, boxes: Tensor) -> Tensor:
    best, classes = logits[..., :-1].max(2, keepdim=True)
    log_odds = best - logits.scatter(2, classes, -torch.inf).logsumexp(2, keepdim=True)
    return _likeliest(torch.cat([box_convert(boxes, "cxcywh", "xyxy"), classes.to(boxes), log_odds], 2))


def _sigmoid_queries(logits: Tensor, boxes: Tensor) -> Tensor:
    """A query may be found in several classes, as in transformers' own post-processing."""
    flat, classes = at_least_float32(logits).flatten(1), logits.shape[2]
    log_odds, places = (each[..., None] for each in flat.topk(min(_MOST_CANDIDATES, flat.shape[1])))
    corners = box_convert(boxes.to(flat), "cxcywh", "xyxy").take_along_dim(places // classes, 1)
    return _likeliest(torch.cat([corners, (places % classes).to(flat), log_odds], 2), _MOST_CANDIDATES)


# One tensor, whose values must show what its columns mean.


def _layout_of(table: Tensor) -> tuple[Layout, bool]:
    """How to read it, and whether that is proved. A table in which nothing is found may prove nothing."""
    if table.isnan().any():
        raise UnperturbError("the detector's output holds NaN")
    if table.shape[2] == 6 and (found := _six_columns(table)):
        return found
    ways = [by_column for by_column in (False, True) if _has_scores(table.mT if by_column else table)]
    if not ways:
        raise UnperturbError(
            f"the detector's output of shape {tuple(table.shape)} is in no layout that is known. YOLO's has a box "
            "and then only scores from 0 to 1: apply its sigmoid, and leave out any masks, keypoints or angles"
        )
    by_column = ways[0] if len(ways) == 1 else table.shape[2] > table.shape[1]
    rows = table.mT if by_column else table
    if not (corners := _are_corners(rows)) and rows[..., 2:4].min() < 0:
        raise UnperturbError("the detector's boxes have negative sizes: decode them with its grid and strides")
    objectness = _has_objectness(rows[..., 4:], usually_not=by_column)
    layout = partial(_before_suppression, by_column=by_column, corners=corners, objectness=bool(objectness))
    return layout, objectness is not None


def _six_columns(table: Tensor) -> tuple[Layout, bool] | None:
    """Ours ends in the class and its log-odds, and end-to-end YOLO's in the confidence and the class."""
    fifth, sixth = table[..., 4], table[..., 5]
    is_ours, is_yolos = _is_whole(fifth), in_unit_range(fifth) and _is_whole(sixth) and bool((sixth >= -1).all())
    if is_ours and is_yolos:  # only padding, or confidences that round to 1
        is_long = table.shape[1] >= _SEVERAL and bool(fifth.any())
        return partial(_after_suppression, corners=True) if is_long else _likeliest, False
    if is_ours and in_unit_range(sixth) and ((sixth > 0).sum(1) >= _SEVERAL).any():
        if (fifth == 1).all():  # YOLOv6's objectness
            return None
        raise UnperturbError(
            "the detector's last column looks like a confidence. After the class it must be log-odds: apply logit "
            "to it, or put it before the class as end-to-end YOLO does"
        )
    if is_ours:
        return _likeliest, not in_unit_range(sixth)
    # Ultralytics' RT-DETR gives centres and sizes, as shares of the image.
    if is_yolos and ((corners := _are_corners(table)) or in_unit_range(table[..., BOX])):
        return partial(_after_suppression, corners=corners), True
    if is_yolos and not (sixth == 1).all():  # which is the score of YOLOv5's only class
        raise UnperturbError("the detector's boxes before its confidence and class must be x1, y1, x2 and y2")
    return None


def _has_objectness(scores: Tensor, *, usually_not: bool) -> bool | None:
    """Whether the first score says if there is an object at all, as in YOLOv5 and v7, or is the first class's.

    Nearly all boxes are empty. Behind an objectness they still have a likely class, and otherwise they have none.
    """
    first, others = scores[..., 0], scores[..., 1:]
    if not others.shape[2] or (usually_not and scores.shape[1] < _SEVERAL):
        return False
    claimed = float(others.sum(2).median())
    if (first == 1).all() or (claimed > 0.25 and first.median() < min(0.1, 0.25 * claimed / others.shape[2])):
        return True
    if usually_not:
        return False
    if first.median() + claimed > 0.25:
        raise UnperturbError(
            "the detector's fifth column could be YOLOv5's objectness or the first class's score. Multiply any "
            "objectness into the classes, and return (images, 4 + classes, boxes) as YOLOv8 does"
        )
    found = scores.amax(2) > 0.5
    return bool((first.minimum(others.amax(2))[found] > 0.25).all()) if found.any() else None


def _is_whole(values: Tensor) -> bool:
    return bool((values == values.round()).all())


def _has_scores(rows: Tensor) -> bool:
    return rows.shape[2] > 4 and in_unit_range(rows[..., 4:])


def _are_corners(rows: Tensor) -> bool:
    """A width is seldom larger than the centre's x. A few unlikely boxes may have crossed corners."""
    used = rows[rows[..., BOX].any(2)]
    return not (used[:, 2:4] < used[:, :2]).any(1).float().mean() > 0.1


def _corners(rows: Tensor, corners: bool) -> Tensor:
    return rows[..., BOX] if corners else box_convert(rows[..., BOX], "cxcywh", "xyxy")


def _after_suppression(table: Tensor, *, corners: bool) -> Tensor:
    log_odds = log_odds_of(table[..., 4:5]).clamp_min(NO_BOX)
    return _likeliest(torch.cat([_corners(table, corners), table[..., 5:], log_odds], 2), _MOST_CANDIDATES)


def _before_suppression(table: Tensor, *, by_column: bool, corners: bool, objectness: bool) -> Tensor:
    rows = table.mT if by_column else table
    scores, classes = rows[..., 4 + objectness :].max(2, keepdim=True)
    log_odds = log_odds_of(scores * rows[..., 4:5] if objectness else scores).clamp_min(NO_BOX)
    boxes = torch.cat([_corners(rows, corners), classes.to(rows), log_odds], 2)
    overlap = 0.45 if objectness else 0.7  # the defaults of YOLOv5 and of ultralytics
    return torch.cat([_likeliest(_suppressed(each, overlap)[None], _MOST_CANDIDATES) for each in boxes])


def _suppressed(boxes: Tensor, overlap: float) -> Tensor:
    """One image's boxes after non-maximum suppression within each class, with their pooled log-odds."""
    likely = int((boxes[:, LOG_ODDS] > -1).sum())  # all of these compete, however many are duplicates
    boxes = boxes[boxes[:, LOG_ODDS].topk(min(len(boxes), likely + _MOST_CANDIDATES)).indices]
    plain = boxes.detach().cpu().float()
    kept = batched_nms(plain[:, BOX], plain[:, LOG_ODDS], plain[:, CLASS].long(), overlap)[:_MOST_CANDIDATES]
    duplicates = box_iou(plain[kept, BOX], plain[:, BOX]) > overlap
    duplicates &= plain[kept, CLASS, None] == plain[:, CLASS]
    duplicates[torch.arange(len(kept)), kept] = True  # even if it has no area
    pooled = torch.where(duplicates.to(boxes.device), boxes[:, LOG_ODDS], -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([boxes[kept.to(boxes.device)], pooled], 1)
