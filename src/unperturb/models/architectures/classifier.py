"""A classifier with its preprocessing inside, in torch, so that gradients reach the image."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from unperturb._util.tensors import antialiased, at_least_float32, check_images, device_of, sent_to
from unperturb.errors import UnperturbError
from unperturb.runtime.modules import map_tensors

_LUMA = (0.299, 0.587, 0.114)
WIDEST = 4  # a longer strip is cropped before it is resized, so that enlarging it stays cheap


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """What a network expects.

    Attributes:
        size: Its input's height and width. An image of exactly this size is neither resized nor cropped.
        resize: Before the centre crop to `size`: the length of the shorter side, or a height and width.
        interpolation: "bicubic" or "bilinear", both antialiased.
        mean: One for each channel, on the [0, 1] scale.
        std: Likewise.
        bgr: Whether the channels are then reversed.
    """

    size: tuple[int, int]
    resize: int | tuple[int, int]
    interpolation: str = "bicubic"
    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool = False

    def __post_init__(self) -> None:
        """The values come from a model's config, which may be damaged."""
        if not all(isinstance(side, int) and side > 0 for side in self.size):
            raise UnperturbError(f"the size of its images must be positive whole numbers, not {self.size}")
        for name, values in (("mean", self.mean), ("std", self.std)):
            numbers = isinstance(values, Sequence) and all(isinstance(each, int | float) for each in values)
            if not (numbers and values and all(abs(each) < 1e30 for each in values)):
                raise UnperturbError(f"its {name} must be one number for each channel, not {values!r}")
        if 0 in self.std:
            raise UnperturbError("its std must not be zero")


class Classifier(nn.Module):
    """Grey or colour images of any size, in [0, 1], to logits or whatever else the network returns.

    Attributes:
        labels: The names of the classes, if they are known.
        task: None for a classifier; otherwise "embed", "multilabel" or "detect".
    """

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        labels: Sequence[str] | None,
        *,
        task: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        """`config` holds the network's settings that its weights do not show, for the fingerprint."""
        super().__init__()
        self.network = network
        self.preprocessing = preprocessing
        self.labels = labels
        self.task = task
        self._config = config

    def fingerprint_settings(self) -> dict[str, Any]:
        return {
            "preprocessing": self.preprocessing,
            "labels": self.labels,
            "task": self.task,
            "config": self._config,
        }

    def renormalised(self, mean: Sequence[float], std: Sequence[float]) -> Self:
        """The same network behind another normalisation."""
        other = copy.copy(self)
        other.preprocessing = replace(self.preprocessing, mean=mean, std=std)
        return other

    def resize(self, images: Tensor) -> Tensor:
        """The images as the network will see them, still in [0, 1]."""
        size, target = self.preprocessing.size, self.preprocessing.resize
        if images.shape[2:] == size:
            return images
        if isinstance(target, int):
            short = min(images.shape[2:])
            images = _centre_crop(images, (WIDEST * short, WIDEST * short))
            target = (target * images.shape[2] // short, target * images.shape[3] // short)
        target = (max(target[0], size[0]), max(target[1], size[1]))
        resized = antialiased(images, target, self.preprocessing.interpolation)
        return _centre_crop(resized, size).clamp(0, 1)

    def _at_network_size(self, images: Tensor) -> Tensor:
        return self.resize(images)

    def network_input(self, images: Tensor) -> Tensor:
        """The images resized and normalised, on the network's device."""
        check_images(images)
        x = self._at_network_size(at_least_float32(images)).to(device_of(self))
        x = _normalise(x, self.preprocessing.mean, self.preprocessing.std)
        return torch.flip(x, [1]) if self.preprocessing.bgr else x

    def forward(self, images: Tensor) -> Any:
        return map_tensors(lambda tensor: tensor.to(images.device), self.network(self.network_input(images)))


class AnySizeClassifier(nn.Module):
    """A classifier whose network states no size. It normalises images, and leaves their size as it is."""

    def __init__(
        self, network: nn.Module, mean: Sequence[float], std: Sequence[float], labels: Sequence[str] | None
    ) -> None:
        super().__init__()
        self.network = network
        self.mean, self.std, self.labels = mean, std, labels

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std, "labels": self.labels}

    def renormalised(self, mean: Sequence[float], std: Sequence[float]) -> Self:
        """The same network behind another normalisation."""
        other = copy.copy(self)
        other.mean, other.std = mean, std
        return other

    def network_input(self, images: Tensor) -> Tensor:
        """The images normalised, on the network's device."""
        check_images(images)
        return _normalise(at_least_float32(images).to(device_of(self)), self.mean, self.std)

    def forward(self, images: Tensor) -> Any:
        return map_tensors(lambda tensor: tensor.to(images.device), self.network(self.network_input(images)))


def _normalise(x: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """(x − mean) / std, with grey or colour images first given as many channels as `mean` has."""
    if (x.shape[1], len(mean)) == (3, 1):
        x = (x * x.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
    if x.shape[1] not in (1, len(mean)):
        raise UnperturbError(f"the classifier takes images of {len(mean)} channels, not {x.shape[1]}")
    return (x - sent_to(x, mean)[:, None, None]) / sent_to(x, std)[:, None, None]


def _centre_crop(images: Tensor, size: tuple[int, int]) -> Tensor:
    top, left = (max(0, round((have - want) / 2)) for have, want in zip(images.shape[2:], size, strict=True))
    return images[:, :, top : top + size[0], left : left + size[1]]


def class_names(classifier: nn.Module) -> list[str] | None:
    """A user's module may keep its `labels` in a list, an array, or a mapping from index to name."""
    labels = getattr(classifier, "labels", None)
    if isinstance(labels, Mapping):
        by_index = {str(index): name for index, name in labels.items()}
        if by_index.keys() != set(map(str, range(len(labels)))):
            raise UnperturbError(
                "the classifier's labels must be a list of names, or map 0, 1, 2 and so on to names"
            )
        labels = [by_index[str(index)] for index in range(len(labels))]
    return None if labels is None else [str(name) for name in labels] or None
