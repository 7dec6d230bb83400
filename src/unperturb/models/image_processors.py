"""What an image processor of transformers does, found by trying it: each family reads its settings differently."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from unperturb.errors import UnperturbError, explained, foreign_code
from unperturb.models.classifier import Preprocessing, Sides, chosen_size
from unperturb.models.resizing import resized
from unperturb.models.specs import Repository

_SIDE = 512
# The grey levels that a ramp gains from top to bottom and from left to right. With primes, rounding evens out.
_RISE = (101, 149)
_ROUGHEST = 2.0  # grey levels. Rounding leaves a resized ramp much nearer to a plane than this
_ROUNDING = 1.5  # grey levels, by which two right resizings may differ
# The heights and widths on which our preprocessing must agree with the processor's: wide, tall and small.
_TRIALS = ((301, 703), (619, 211), (23, 35))
_USUAL_OPTIONS = ("do_resize", "do_rescale", "do_normalize", "do_convert_rgb")


class Processing(NamedTuple):
    """`sides` is as in `Pretrained`. `padded` is any size that the normalised image is padded to."""

    preprocessing: Preprocessing
    sides: Sides | None = None
    padded: tuple[int, int] | None = None


def read_processor(repository: Repository, config: Any, options: Mapping[str, Any], task: str | None) -> Processing:
    """`config` is the model's. With the option `size`, a processor that we cannot follow gives only its colours."""
    import transformers

    channels = 1 if getattr(config, "num_channels", 3) == 1 else 3
    if repository.config("preprocessor_config.json", "processor_config.json") is None:
        return Processing(_from_options(config, options, channels, crops=task != "segment"))
    with foreign_code():
        theirs = transformers.AutoImageProcessor.from_pretrained(repository.name, trust_remote_code=False)
    processor, size = _Processor(theirs, channels), chosen_size(options)
    plain = _colours(processor)
    shapes = tuple(processor(*trial) for trial in _TRIALS)
    is_whole = set(shapes) != {plain.size}
    guesses = [replace(plain, fit="whole")] if is_whole else list(_crops(processor, plain))
    errors = [[_error(processor, guess, trial) for trial in _TRIALS] for guess in guesses]
    best = min(errors, key=sum)
    if max(best) > _ROUNDING or not processor.pads_with_zeros():
        if size is None:
            raise UnperturbError(
                f"what its image processor does with {processor.unusual_options()} cannot be reproduced. "
                "To have images only resized, add a size to its name, as in NAME,size=224"
            )
        return Processing(plain)
    sides = processor if is_whole and shapes != _TRIALS else None
    return Processing(guesses[errors.index(best)], sides, None if size else processor.padded)


def _from_options(config: Any, options: Mapping[str, Any], channels: int, *, crops: bool) -> Preprocessing:
    if not options.keys() & {"mean", "std"}:
        raise UnperturbError(
            "it has no preprocessor_config.json. Save its image processor in the same folder, or add what it "
            "expects to its name, as in FOLDER,size=224,mean=imagenet"
        )
    stated = getattr(config, "image_size", None)
    size = chosen_size(options) or chosen_size(
        {"size": list(stated) if isinstance(stated, tuple) else stated} if stated else {}
    )
    plain = Preprocessing(
        size=size or (_SIDE, _SIDE), resize=size or (_SIDE, _SIDE), mean=[0] * channels, std=[1] * channels
    )
    if size is None:
        return replace(plain, fit="whole")
    return replace(plain, resize=size[0]) if crops and size[0] == size[1] else plain


class _Processor:
    """The library's processor, less any padding to a `pad_size`. Called, it gives the sides that an image gets."""

    def __init__(self, processor: Any, channels: int) -> None:
        self._processor, self._mode = processor, "L" if channels == 1 else "RGB"
        self._known: dict[tuple[int, int], tuple[int, int]] = {}
        self.padded = self.sides_of("pad_size") if self.option("do_pad") else None

    def option(self, name: str) -> Any:
        return getattr(self._processor, name, None)

    def sides_of(self, name: str) -> tuple[int, int] | None:
        size = self.option(name)
        return (size["height"], size["width"]) if hasattr(size, "get") and size.get("height") else None

    def edge(self, name: str) -> int | None:
        size = self.option("size")
        return size.get(name) if hasattr(size, "get") else None

    def unusual_options(self) -> str:
        settings = self._processor.to_dict()
        switches = [
            name for name, on in settings.items() if name.startswith("do_") and on and name not in _USUAL_OPTIONS
        ]
        return " and ".join([*switches, f"size={settings.get('size')}"])

    def values(self, pictures: Sequence[Image.Image], *, padded: bool = False) -> Tensor:
        changes = {"do_pad": False} if self.padded and not padded else {}
        with explained("run its image processor"), foreign_code():
            pictures = [picture.convert(self._mode) for picture in pictures]
            values = self._processor(pictures, return_tensors="pt", **changes)["pixel_values"]
        if values.ndim != 4:
            raise UnperturbError("its image processor does not give one picture for each image")
        return values.double()

    def pads_with_zeros(self) -> bool:
        if self.padded is None:
            return True
        pictures = [_ramp(min(self.padded), min(self.padded) * 3 // 4)]
        plain, padded = self.values(pictures), self.values(pictures, padded=True)
        margins = (0, self.padded[1] - plain.shape[3], 0, self.padded[0] - plain.shape[2])
        return torch.equal(functional.pad(plain, margins), padded)

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        if (height, width) not in self._known:
            found = self.values([Image.new("L", (width, height))]).shape
            self._known[height, width] = found[2], found[3]
        return self._known[height, width]

    @property
    def settings(self) -> dict[str, Any]:
        """Stored fingerprints tell a longest edge by its length alone."""
        longest = self.edge("longest_edge")
        return {"longest": longest} if longest else {"sides": [self(*trial) for trial in _TRIALS]}


def _colours(processor: _Processor) -> Preprocessing:
    """Its normalisation and its filter, behind a plain stretch to the size that it gives a square."""
    values = processor.values([Image.new("RGB", (_SIDE, _SIDE), colour) for colour in ("black", "white", "red")])
    height, width = values.shape[2:]
    black, white, red = values[:, :, height // 2, width // 2]
    bgr = len(red) == 3 and bool(red[0] < (black[0] + white[0]) / 2)
    if bgr:
        black, white = black.flip(0), white.flip(0)
    resample = processor.option("resample")
    if resample is not None and resample not in list(Image.Resampling):
        raise UnperturbError(f"its image processor's resample must be one of Pillow's filters, not {resample!r}")
    interpolation = "bilinear" if resample is None else Image.Resampling(resample).name.lower()
    if interpolation == "nearest" and processor.option("backend") == "torchvision":
        interpolation = "nearest-exact"
    return Preprocessing(
        size=(height, width),
        resize=(height, width),
        interpolation=interpolation,
        mean=(-black / (white - black)).tolist(),
        std=(1 / (white - black)).tolist(),
        bgr=bgr,
        rounds_down=True,
    )


def _crops(processor: _Processor, plain: Preprocessing) -> Iterator[Preprocessing]:
    """How it may bring every image to one size. The first is measured, and the rest are its settings."""
    ramps = (_levels(processor.values([_ramp(_SIDE, width)]), plain)[0, 0] for width in (_SIDE, 2 * _SIDE))
    square, wide = map(_resized_to, ramps)
    if square and wide:
        yield replace(plain, resize=square if square == wide else square[0])  # it stretches, or keeps the shape
    if resize := processor.edge("shortest_edge") or processor.sides_of("size"):
        pads = min(resize) < max(plain.size) if isinstance(resize, tuple) else resize < max(plain.size)
        yield replace(plain, resize=resize, fill=[0] if pads else None)
    yield replace(plain, fit="unscaled", fill=[0])


def _error(processor: _Processor, guess: Preprocessing, sides: tuple[int, int]) -> float:
    """How far our ramp is from the processor's, in grey levels, beyond what half a pixel's shift explains."""
    picture = _ramp(*sides)
    theirs, given = _levels(processor.values([picture]), guess), torch.tensor(np.asarray(picture))[None, None] / 255
    ours = resized(given, theirs.shape[2:], guess.interpolation) if guess.fit == "whole" else guess.at_size(given)
    return float((255 * ours - theirs).abs().mean()) - 128 / min(*sides, *theirs.shape[2:])


def _levels(values: Tensor, colours: Preprocessing) -> Tensor:
    """The processor's output as grey levels again."""
    mean, std = (values.new_tensor(each)[:, None, None] for each in (colours.mean, colours.std))
    return 255 * ((values.flip(1) if colours.bgr else values) * std + mean)


def _ramp(height: int, width: int) -> Image.Image:
    levels = np.add.outer(np.arange(height) * _RISE[0] / height, np.arange(width) * _RISE[1] / width)
    return Image.fromarray((2 + levels).round().astype(np.uint8))


def _resized_to(levels: Tensor) -> tuple[int, int] | None:
    """The whole ramp's height and width, from its slopes in this crop of it. None if it is no longer a ramp."""
    inner = levels[1:-1, 1:-1] - levels[1:-1, 1:-1].mean()  # a filter bends the edge
    rows, columns = (torch.arange(length) - (length - 1) / 2 for length in inner.shape)
    down = (inner.mean(1) * rows).sum() / rows.square().sum()
    across = (inner.mean(0) * columns).sum() / columns.square().sum()
    roughness = (inner - down * rows[:, None] - across * columns).std()
    if not (roughness < _ROUGHEST and down > 0 and across > 0):
        return None
    return round(_RISE[0] / float(down)), round(_RISE[1] / float(across))
