"""Data as a program holds it: tensors, NumPy arrays, a pair of images and labels, a Dataset or a DataLoader."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler

from unperturb._util.tensors import check_images
from unperturb.data.arrays import ImageArray
from unperturb.data.source import LABEL_NAMES, NO_LABEL, Source, plain_labels, row_numbers, unless_unlabelled
from unperturb.errors import UnperturbError, explained, foreign_code

_IMAGE_NAMES = ("image", "images", "img", "pixel_values", "x")


def as_source(data: Any) -> Source:
    if isinstance(data, Dataset):
        data = DataLoader(data)
    if isinstance(data, DataLoader):
        with explained("read the DataLoader"):
            return _Loaded(data)
    if isinstance(data, Tensor | np.ndarray):
        data = data, None
    if not (isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], Tensor | np.ndarray)):
        raise UnperturbError(
            "data must be a path, a name, images, a pair of images and labels, or a DataLoader, "
            f"not {type(data).__name__}"
        )
    return _batch(*data)


def _batch(images: Any, labels: Any) -> Source:
    """Floats in a tensor are NCHW, as everywhere in torch. Any other images are read as they are from a file."""
    if isinstance(images, Tensor) and images.is_floating_point():
        return InMemory(images, labels)
    with explained("use the images"):
        return ImageArray(
            "the array",
            np.asarray(images.cpu() if isinstance(images, Tensor) else images),
            _labels(labels, len(images)),
        )


def _labels(labels: Any, count: int) -> Sequence[int | str] | None:
    if labels is None:
        return None
    if isinstance(labels, list | tuple):
        labels = [NO_LABEL if label is None else label for label in labels]
    with explained("read the labels", TypeError, ValueError, RuntimeError):
        values = np.asarray(labels.detach().cpu().double() if isinstance(labels, Tensor) else labels)
        if values.shape[:1] != (count,) or (values.dtype.kind in "if" and count and values.min() < NO_LABEL):
            raise UnperturbError(f"labels must be one class index an image ({count}), or -1 where there is none")
        return plain_labels(values)


def label_indices(images: Tensor, labels: Any) -> Tensor:
    """One class index an image, with `NO_LABEL` where there is none."""
    check_images(images)
    found = _labels(labels, len(images)) or [NO_LABEL] * len(images)
    if any(isinstance(label, str) for label in found):
        raise UnperturbError("labels must be class indices here, not names")
    return torch.tensor(found, dtype=torch.long)


class InMemory(Source):
    def __init__(self, images: Tensor, labels: Any) -> None:
        check_images(images)
        self.labels, self.ids = _labels(labels, len(images)), row_numbers(len(images))
        self._images, self.dtype = images.detach(), images.dtype

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        return (self._images[index].float().clamp(0, 1).cpu() for index in indices)


class _Loaded(Source):
    """A DataLoader's images in its data set's order, however it shuffles them.

    Only those that a run takes are kept, so that a random transform gives each one form throughout.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        dataset: Any = loader.dataset
        self._kept: dict[int, Tensor] = {}
        labels: list[int | str] = []
        if isinstance(dataset, IterableDataset) or loader.batch_sampler is None:  # it cannot be read out of order
            for batch in _batches(loader):
                self._kept |= enumerate(batch.read(range(len(batch))), len(self._kept))
                labels += batch.labels or [NO_LABEL] * len(batch)
            self._rows = list(self._kept)
        else:
            sampler: Any = getattr(loader.batch_sampler, "sampler", None)
            is_plain_order = type(sampler) in (SequentialSampler, RandomSampler)
            is_whole = is_plain_order and len(sampler.data_source) == len(dataset)
            self._rows = [*range(len(dataset))] if is_whole else sorted({*chain(*loader.batch_sampler)})
            targets: Any = getattr(dataset, "targets", ())  # torchvision's, which saves reading each image
            is_plain = len(targets) and isinstance(targets[0], int | Tensor)
            if is_plain and getattr(dataset, "target_transform", True) is None:
                labels = [int(targets[row]) for row in self._rows]
            else:
                labels = [(batch.labels or [NO_LABEL])[0] for batch in self._each(self._rows, loader.num_workers)]
        self.ids, self.labels = [*map(str, self._rows)], unless_unlabelled(labels)

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        for index in indices:
            if index not in self._kept:
                with explained("read the DataLoader"):
                    self._kept[index] = next(next(self._each([self._rows[index]])).read([0]))
            yield self._kept[index]

    def _each(self, rows: Sequence[int], workers: int = 0) -> Iterator[Source]:
        options: Any = {
            "collate_fn": self._loader.collate_fn,
            "num_workers": workers,
            "generator": torch.Generator(),
        }
        return _batches(DataLoader(self._loader.dataset, sampler=rows, **options))


def _batches(loader: Iterable[Any]) -> Iterator[Source]:
    with foreign_code():
        for batch in loader:
            if isinstance(batch, Mapping):
                batch = [
                    next((batch[name] for name in names if name in batch), None)
                    for names in (_IMAGE_NAMES, LABEL_NAMES)
                ]
            images, labels, *_ = (*batch, None) if isinstance(batch, tuple | list) else (batch, None)
            if not isinstance(images, Tensor | np.ndarray):
                raise UnperturbError("each batch must be images, a pair of images and labels, or a dict of those")
            yield _batch(images, None if getattr(labels, "ndim", 0) > 2 else labels)  # a mask is no class
