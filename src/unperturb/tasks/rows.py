"""Mixes what a model returned for two versions of a batch, image by image, whatever form that has."""

from typing import Any

import torch
from torch import Tensor

from unperturb.tasks.outputs import fields, map_outputs


def where_rows(chosen: Tensor, first: Any, second: Any) -> Any:
    """`first` for the images that are `chosen`, and `second` for the others."""
    if _has_an_item_an_image(first):
        return [a if is_chosen else b for is_chosen, a, b in zip(chosen.tolist(), first, second, strict=True)]

    def where(a: Tensor, b: Tensor) -> Tensor:
        # A tensor without the batch's axis is one image's after `squeeze()`, or else is the same in both.
        has_rows = a.shape[:1] == chosen.shape
        return torch.where((chosen.reshape(-1, *[1] * (a.ndim - 1)) if has_rows else chosen[0]).to(a.device), a, b)

    return map_outputs(where, first, second)


def with_rows(whole: Any, count: int, rows: Tensor, part: Any) -> Any:
    """`whole`, which is for `count` images, with `part` in place of its `rows`."""
    if len(rows) == count:
        return part
    if _has_an_item_an_image(whole):
        replaced = dict(zip(rows.tolist(), part, strict=True))
        return [replaced.get(row, item) for row, item in enumerate(whole)]

    def placed(a: Tensor, b: Tensor) -> Tensor:
        has_rows = a.shape[:1] == (count,)
        return a.index_copy(0, rows.to(a.device), b.reshape(len(rows), *a.shape[1:])) if has_rows else a

    return map_outputs(placed, whole, part)


def _has_an_item_an_image(returned: Any) -> bool:
    """As torchvision's detectors return a dict for each."""
    return isinstance(returned, list) and all(map(fields, returned))
