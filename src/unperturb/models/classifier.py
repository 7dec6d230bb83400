"""A network behind its preprocessing, which runs in torch so that gradients reach the image.

A reader gives either a `Pretrained` network, whose library states its preprocessing, or a graph with a
`GraphInput`. The options `size`, `mean`, `std` and `channels` amend the one and complete the other.
"""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from unperturb._util.tensors import at_least_float32, check_images, device_of, sent_to
from unperturb.errors import UnperturbError, explained, foreign_code
from unperturb.models.resizing import INTERPOLATIONS, centre_crop, centre_pad, resized
from unperturb.runtime.modules import map_tensors
from unperturb.runtime.precision import Frozen

_LUMA = (0.299, 0.587, 0.114)
WIDEST = 4  # a longer strip is cropped before it is resized, so that enlarging it stays cheap
_LONGEST_STRIP = 32  # the same, for an image that keeps more than its central square
_LARGEST_SIDE = 4096
NORMALISATIONS = {
    "imagenet": {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "cifar10": {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)},
    "cifar100": {"mean": (0.5071, 0.4865, 0.4409), "std": (0.2673, 0.2564, 0.2762)},
}
CIFAR10_LABELS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """What a network expects.

    Attributes:
        size: Its input's height and width. An image of exactly this size is neither resized nor cropped.
        resize: Before the centre crop to `size`: the length of the shorter side, or a height and width.
        interpolation: The name of one of Pillow's filters, or torch's "nearest-exact".
        mean: One for each channel of the image (so red first), on the [0, 1] scale.
        std: Likewise.
        bgr: Whether the channels are then reversed.
        fit: How an image meets a `resize` of height and width. It may "stretch" to it, or keep its proportions and
            "cover" it or lie "inside" it, or be cropped "unscaled". A "whole" image is never cropped, and `size` is
            then only what a square becomes.
        fill: The colour around an image that ends up smaller than `size`. Without one, it is enlarged.
        rounds_down: Whether a crop that cannot be centred lies up and to the left, as in transformers.
    """

    size: tuple[int, int]
    resize: int | tuple[int, int]
    interpolation: str = "bicubic"
    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool = False
    fit: Literal["stretch", "cover", "inside", "unscaled", "whole"] = "stretch"
    fill: Sequence[float] | None = None
    rounds_down: bool = False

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
        if self.interpolation not in INTERPOLATIONS:
            raise UnperturbError(
                f"its interpolation must be one of {', '.join(INTERPOLATIONS)}, not {self.interpolation!r}"
            )

    def settings(self) -> dict[str, Any]:
        """For the fingerprint. Stored ones lack the last fields, and half a pixel does not make another model."""
        usual = {"fit": "stretch", "fill": None, "rounds_down": self.rounds_down}
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if (name, value) not in usual.items()}

    def at_size(self, images: Tensor) -> Tensor:
        """The images resized, and then cropped or padded to `size`."""
        if images.shape[2:] == self.size:
            return images
        if isinstance(self.resize, int):
            short = min(images.shape[2:])
            images = centre_crop(images, (WIDEST * short, WIDEST * short))
            target = [self.resize * side // short for side in images.shape[2:]]
        elif self.fit in ("cover", "inside"):
            ratios = (side / wanted for side, wanted in zip(images.shape[2:], self.resize, strict=True))
            ratio = min(ratios) if self.fit == "cover" else max(ratios)
            images = centre_crop(images, [math.ceil(_LONGEST_STRIP * ratio * side) for side in self.resize])
            target = [max(1, round(side / ratio)) for side in images.shape[2:]]
        else:
            target = list(images.shape[2:] if self.fit == "unscaled" else self.resize)
        if self.fill is None:
            target = list(map(max, target, self.size))
        images = centre_crop(resized(images, target, self.interpolation), self.size, rounds_down=self.rounds_down)
        return images if self.fill is None else centre_pad(images, self.size, self.fill)


class Classifier(nn.Module):
    """Grey or colour images of any size, in [0, 1], to logits or whatever else the network returns.

    Attributes:
        labels: The names of the classes, if they are known.
        task: None for a classifier; otherwise "embed", "multilabel", "detect" or "segment".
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
            "preprocessing": self.preprocessing.settings(),
            "labels": self.labels,
            "task": self.task,
            "config": self._config,
        }

    def renormalised(self, mean: Sequence[float], std: Sequence[float], bgr: bool = False) -> Self:
        """The same network behind another normalisation. As in a spec, with `bgr` the numbers start with blue's."""
        other = copy.copy(self)
        other.preprocessing = replace(self.preprocessing, mean=_turned(mean, bgr), std=_turned(std, bgr), bgr=bgr)
        return other

    def resize(self, images: Tensor) -> Tensor:
        """The images as the network will see them, still in [0, 1]."""
        return self.preprocessing.at_size(images)

    def _at_network_size(self, images: Tensor) -> Tensor:
        return self.resize(images)

    def network_input(self, images: Tensor) -> Tensor:
        """The images resized and normalised, on the network's device."""
        check_images(images)
        x = self._at_network_size(at_least_float32(images)).to(device_of(self))
        return normalise(x, self.preprocessing.mean, self.preprocessing.std, self.preprocessing.bgr)

    def forward(self, images: Tensor) -> Any:
        return map_tensors(lambda tensor: tensor.to(images.device), self.network(self.network_input(images)))


class Sides(Protocol):
    """A library's rule for the height and width that an image is resized to. `settings` tell it from others."""

    @property
    def settings(self) -> Mapping[str, Any]: ...

    def __call__(self, height: int, width: int) -> tuple[int, int]: ...


class WholeImageClassifier(Classifier):
    """Its network sees all of an image, in about its own proportions.

    For a detector, `resize` still gives squares, so that photos of different shapes can share a batch.
    """

    def __init__(self, *arguments: Any, sides: Sides, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._sides = sides

    def fingerprint_settings(self) -> dict[str, Any]:
        return {**super().fingerprint_settings(), **self._sides.settings}

    def resize(self, images: Tensor) -> Tensor:
        return self._at_network_size(images) if self.preprocessing.fit == "whole" else super().resize(images)

    def _at_network_size(self, images: Tensor) -> Tensor:
        if (given := images.shape[2:]) == self.preprocessing.size:
            return images
        size = self._sides(*(max(side, max(given) // _LONGEST_STRIP) for side in given))
        return images if size == given else resized(images, size, self.preprocessing.interpolation)


class AnySizeClassifier(nn.Module):
    """A classifier whose network states no size. It normalises images, and leaves their size as it is."""

    def __init__(
        self,
        network: nn.Module,
        mean: Sequence[float],
        std: Sequence[float],
        labels: Sequence[str] | None,
        bgr: bool = False,
        *,
        task: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.mean, self.std, self.labels, self.bgr = mean, std, labels, bgr
        self.task, self._config = task, config

    def fingerprint_settings(self) -> dict[str, Any]:
        others = {"bgr": self.bgr, "task": self.task, "config": self._config}
        return {"mean": self.mean, "std": self.std, "labels": self.labels} | {
            name: value for name, value in others.items() if value
        }

    def renormalised(self, mean: Sequence[float], std: Sequence[float], bgr: bool = False) -> Self:
        """As `Classifier.renormalised`."""
        other = copy.copy(self)
        other.mean, other.std, other.bgr = _turned(mean, bgr), _turned(std, bgr), bgr
        return other

    def network_input(self, images: Tensor) -> Tensor:
        """The images normalised, on the network's device."""
        check_images(images)
        return normalise(at_least_float32(images).to(device_of(self)), self.mean, self.std, self.bgr)

    def forward(self, images: Tensor) -> Any:
        return map_tensors(lambda tensor: tensor.to(images.device), self.network(self.network_input(images)))


def normalise(x: Tensor, mean: Sequence[float], std: Sequence[float], bgr: bool) -> Tensor:
    """(x − mean) / std, with grey or colour images first given as many channels as `mean` has."""
    if (x.shape[1], len(mean)) == (3, 1):
        x = (x * x.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
    if x.shape[1] not in (1, len(mean)):
        raise UnperturbError(f"the classifier takes images of {len(mean)} channels, not {x.shape[1]}")
    x = (x - sent_to(x, mean)[:, None, None]) / sent_to(x, std)[:, None, None]
    return torch.flip(x, [1]) if bgr else x


def _turned(values: Sequence[float], bgr: bool) -> Sequence[float]:
    """From the image's order of channels to the network's, or back."""
    return values[::-1] if bgr else values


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


# The options `size`, `mean`, `std` and `channels`, which say what a model's file cannot.


def chosen_size(options: Mapping[str, Any]) -> tuple[int, int] | None:
    """The height and width from `size=224`, `size=224x320` or `size=[224,320]`, if there is one."""
    if "size" not in options:
        return None
    given = options["size"]
    sides = given if isinstance(given, list) else [given, given]
    if isinstance(given, str) and (both := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", given)):
        sides = [int(both[1]), int(both[2])]
    if len(sides) != 2 or not all(type(side) is int and 1 <= side <= _LARGEST_SIDE for side in sides):
        raise UnperturbError(
            f"size must be a side or HEIGHTxWIDTH, from 1 to {_LARGEST_SIDE} pixels, not {given!r}"
        )
    return sides[0], sides[1]


def chosen_normalisation(
    options: Mapping[str, Any], mean: Sequence[float], std: Sequence[float]
) -> tuple[Sequence[float], Sequence[float]]:
    """The mean and deviation in `options`, or else those given. A named mean brings its deviation with it.

    Those given start with red's. With `channels=bgr`, a list in `options` and the results start with blue's.
    """
    if isinstance(options.get("mean"), str):
        options = {"std": options["mean"], **options}
    return _per_channel(options, "mean", mean), _per_channel(options, "std", std)


def _per_channel(options: Mapping[str, Any], name: str, default: Sequence[float]) -> Sequence[float]:
    bgr = options.get("channels") == "bgr"
    if name not in options:
        return _turned(default, bgr)
    given, channels, lowest = options[name], len(default), 0 if name == "std" else -math.inf
    values = given if isinstance(given, list) else [given] * channels
    if isinstance(given, str) and given.lower() in NORMALISATIONS:
        values = list(_turned(NORMALISATIONS[given.lower()][name], bgr))
    if len(values) != channels or not all(type(each) in (int, float) and lowest < each < 1e9 for each in values):
        number = "a positive number" if name == "std" else "a number"
        names = f", {' or '.join(NORMALISATIONS)}" if channels == 3 else ""
        raise UnperturbError(f"{name} must be {number}, a list of {channels} in brackets{names}, not {given!r}")
    return tuple(map(float, values))


class Colours(NamedTuple):
    """The arguments of `normalise`."""

    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool = False

    def amended(self, options: Mapping[str, Any]) -> "Colours":
        if (order := str(options.get("channels", "rgb")).lower()) not in ("rgb", "bgr"):
            raise UnperturbError(f"channels must be rgb or bgr, not {options['channels']!r}")
        if (bgr := order == "bgr") and len(self.mean) != 3:
            raise UnperturbError("it takes grey images: leave out channels")
        mean, std = chosen_normalisation({**options, "channels": order}, self.mean, self.std)
        return Colours(_turned(mean, bgr), _turned(std, bgr), bgr if "channels" in options else self.bgr)


def with_options(preprocessing: Preprocessing, options: Mapping[str, Any]) -> Preprocessing:
    """A library's preprocessing as the user amends it. At another size, the crop keeps its share of the image."""
    mean, std, bgr = Colours(preprocessing.mean, preprocessing.std, preprocessing.bgr).amended(options)
    size, resize = chosen_size(options) or preprocessing.size, preprocessing.resize
    if size != preprocessing.size:
        if not isinstance(resize, int):
            resize = (resize[0] * size[0] // preprocessing.size[0], resize[1] * size[1] // preprocessing.size[1])
        else:
            resize = resize * size[0] // min(preprocessing.size) if size[0] == size[1] else size
    if "size" in options and preprocessing.fit == "whole":
        preprocessing = replace(preprocessing, fit="stretch")
    return replace(preprocessing, size=size, resize=resize, mean=mean, std=std, bgr=bgr)


# What the readers give.


@dataclass(frozen=True)
class Pretrained:
    """A network with what its library knows about it.

    Attributes:
        task: None for a classifier.
        config: What decides the output beside the weights and the preprocessing.
        channels_last: Whether the network is known to take that layout, and to gain by it on a CPU.
        sides: For a network that sees whole images, how they are resized. Without it, they are not.
    """

    network: nn.Module
    preprocessing: Preprocessing
    labels: Sequence[str] | None
    task: str | None = None
    config: Mapping[str, Any] | None = None
    channels_last: bool = False
    sides: Sides | None = None

    def as_classifier(self, options: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> nn.Module:
        preprocessing = with_options(self.preprocessing, options)
        if preprocessing.size != self.preprocessing.size:
            require_size(self.network.eval(), len(preprocessing.mean), preprocessing.size)
        frozen = Frozen(self.network, dtype, device, channels_last=self.channels_last and device.type == "cpu")
        known: dict[str, Any] = {"task": self.task, "config": self.config}
        if self.sides and "size" not in options:
            return WholeImageClassifier(frozen, preprocessing, self.labels, sides=self.sides, **known)
        if preprocessing.fit == "whole":
            return AnySizeClassifier(
                frozen, preprocessing.mean, preprocessing.std, self.labels, preprocessing.bgr, **known
            )
        return Classifier(frozen, preprocessing, self.labels, **known)


def require_size(network: nn.Module, channels: int, size: tuple[int, int]) -> None:
    """Tries the network once, so that a size which it cannot take is refused before any work starts."""
    image = next(network.parameters(), torch.empty(0)).new_zeros(1, channels, *size)
    with explained(f"run it on images of {size[0]} × {size[1]} pixels"), foreign_code(), torch.no_grad():
        network(image)


class GraphInput(NamedTuple):
    """The images that an ONNX, TorchScript or .pt2 graph takes. `batch` and `size` are None if it takes any."""

    batch: int | None = None
    channels: int = 3
    size: tuple[int, int] | None = None
    channels_last: bool = False

    @classmethod
    def of_shape(cls, shape: Sequence[Any]) -> Self:
        """In a declared shape, anything but a positive whole number is a free length."""
        lengths = [length if type(length) is int and length > 0 else None for length in shape]
        if len(lengths) != 4:
            raise UnperturbError(f"its input must be a batch of images, with 4 axes, but has shape {tuple(shape)}")
        channels_last = lengths[3] in (1, 3) and lengths[1] not in (1, 3)
        batch, channels, height, width = (lengths[axis] for axis in ((0, 3, 1, 2) if channels_last else range(4)))
        if channels not in (None, 1, 3):
            raise UnperturbError(f"its input must have 1 or 3 channels, but has shape {tuple(shape)}")
        return cls(batch, channels or 3, (height, width) if height and width else None, channels_last)

    def arranged(self, x: Tensor) -> Tensor:
        """NCHW images in the graph's order of axes."""
        return (x.permute(0, 2, 3, 1) if self.channels_last else x).contiguous()


def graph_classifier(
    network: Any,
    labels: Sequence[str] | None,
    options: Mapping[str, Any],
    sized: type[Classifier] = Classifier,
    any_size: type[AnySizeClassifier] = AnySizeClassifier,
    graph: GraphInput | None = None,
) -> Classifier | AnySizeClassifier:
    """Wraps a network that takes `graph`, or else its own `input`. By default it is given pixels in [0, 1]."""
    graph = graph or network.input
    size = chosen_size(options) or graph.size
    if graph.size and graph.size != size:
        raise UnperturbError(f"it takes only images of {graph.size[0]} × {graph.size[1]} pixels: leave out size")
    mean, std, bgr = Colours([0.0] * graph.channels, [1.0] * graph.channels).amended(options)
    if size is None:
        return any_size(network, mean, std, labels, bgr)
    resize = size[0] if size[0] == size[1] else size  # images are cropped to a square, and stretched to others
    return sized(network, Preprocessing(size=size, resize=resize, mean=mean, std=std, bgr=bgr), labels)
