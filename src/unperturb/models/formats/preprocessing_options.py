"""The options `size`, `mean` and `std`, which say what a model's file cannot."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from unperturb.errors import UnperturbError
from unperturb.models.architectures.classifier import Preprocessing

_LARGEST_SIDE = 4096
NORMALISATIONS = {
    "imagenet": {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "cifar10": {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)},
    "cifar100": {"mean": (0.5071, 0.4865, 0.4409), "std": (0.2673, 0.2564, 0.2762)},
}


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
    """The mean and deviation in `options`, or else those given. A named mean brings its deviation with it."""
    if isinstance(options.get("mean"), str):
        options = {"std": options["mean"], **options}
    return _per_channel(options, "mean", mean), _per_channel(options, "std", std)


def _per_channel(options: Mapping[str, Any], name: str, default: Sequence[float]) -> Sequence[float]:
    if name not in options:
        return default
    given, channels, lowest = options[name], len(default), 0 if name == "std" else -math.inf
    values = given if isinstance(given, list) else [given] * channels
    if isinstance(given, str) and given.lower() in NORMALISATIONS:
        values = list(NORMALISATIONS[given.lower()][name])
    if len(values) != channels or not all(type(each) in (int, float) and lowest < each < 1e9 for each in values):
        number = "a positive number" if name == "std" else "a number"
        names = f", {' or '.join(NORMALISATIONS)}" if channels == 3 else ""
        raise UnperturbError(f"{name} must be {number}, a list of {channels} in brackets{names}, not {given!r}")
    return tuple(map(float, values))


def at_size(size: tuple[int, int], mean: Sequence[float], std: Sequence[float]) -> Preprocessing:
    """Images are resized and cropped at the centre to fill a square, and stretched to fill any other shape."""
    return Preprocessing(size=size, resize=size[0] if size[0] == size[1] else size, mean=mean, std=std)


def with_options(preprocessing: Preprocessing, options: Mapping[str, Any]) -> Preprocessing:
    """A library's preprocessing as the user amends it. At another size, the crop keeps its share of the image."""
    mean, std = chosen_normalisation(options, preprocessing.mean, preprocessing.std)
    size, resize = chosen_size(options) or preprocessing.size, preprocessing.resize
    if size != preprocessing.size:
        if not isinstance(resize, int):
            resize = (resize[0] * size[0] // preprocessing.size[0], resize[1] * size[1] // preprocessing.size[1])
        else:
            resize = resize * size[0] // min(preprocessing.size) if size[0] == size[1] else size
    return replace(preprocessing, size=size, resize=resize, mean=mean, std=std)
