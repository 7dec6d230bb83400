"""Images that a program already holds."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from unperturb._util.tensors import check_images
from unperturb.data.labels import unless_unlabelled
from unperturb.data.source import NO_LABEL, Source, row_numbers
from unperturb.errors import UnperturbError, explained


class InMemory(Source):
    def __init__(self, images: Tensor, labels: Any) -> None:
        self.labels = unless_unlabelled(checked_labels(images, labels).tolist())
        self.ids, self._images = row_numbers(len(images)), images.detach()
        self.dtype = images.dtype

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        return (self._images[index].float().clamp(0, 1).cpu() for index in indices)


def checked_labels(images: Tensor, labels: Any) -> Tensor:
    """One class index an image, with `NO_LABEL` where there is none."""
    check_images(images)
    if labels is None:
        return torch.full((len(images),), NO_LABEL)
    if isinstance(labels, list | tuple):
        labels = [NO_LABEL if label is None else label for label in labels]
    with explained("read the labels as class indices", TypeError, ValueError, RuntimeError):
        indices = torch.as_tensor(labels)
    if indices.shape != (len(images),) or (
        len(images) and (indices.is_floating_point() or indices.min() < NO_LABEL)
    ):
        raise UnperturbError(f"labels must be one class index an image ({len(images)}), or -1 where there is none")
    return indices.long()
