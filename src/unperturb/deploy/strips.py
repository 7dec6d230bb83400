"""Purifies a large picture in overlapping strips, so that it is never held in floats, at 12 bytes a pixel."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from unperturb.deploy.preprocessing import preprocess
from unperturb.keys import Key
from unperturb.purify.noise import WhiteNoise
from unperturb.purify.preprocessor import Preprocessor
from unperturb.purify.removal import adapted_sigma
from unperturb.runtime.modules import with_attributes

_MOST_WHOLE_PIXELS = 2**21
# The same as the tiles of a trained denoiser, so a strip is one row of them.
_ROWS, _OVERLAP = 384, 32
_NOISE_ROWS = 16
_SAMPLED_BANDS, _SAMPLED_ROWS = 4, 96


def strips(preprocessor: Preprocessor, height: int, width: int) -> list[range]:
    """The rows of each strip. There is only one if the picture is small, or the method needs all of it."""
    if height * width <= _MOST_WHOLE_PIXELS or not _is_local(preprocessor):
        return [range(height)]
    count = max(1, math.ceil((height - _OVERLAP) / (_ROWS - _OVERLAP)))
    starts = [number * (height - _OVERLAP) // count for number in range(count + 1)]
    return [range(start, end + _OVERLAP) for start, end in itertools.pairwise(starts)]


def _is_local(preprocessor: Preprocessor) -> bool:
    """One step from white noise: tiles already cut that up. Further steps would let the strips drift apart."""
    if len(preprocessor.rounds) != 1 or preprocessor.runs_users_code:
        return False
    (only,) = preprocessor.rounds
    is_one_step = len(only.sigmas) == 2 and only.sigmas[1] == 0
    return is_one_step and type(only.noise) is WhiteNoise and not (only.guides or only.resize)


def purified_strips(
    preprocessor: Preprocessor, read: Callable[[range], Tensor], rows: Sequence[range], key: Key
) -> Iterator[tuple[int, Tensor]]:
    """The first row and the pixels of each finished part. `read` gives the images' floats in some rows."""
    if len(rows) == 1:
        yield 0, preprocess(preprocessor, read(rows[0]), key)
        return
    preprocessor = _at_one_level(preprocessor, read, rows)
    fade, shared = ((torch.arange(_OVERLAP) + 0.5) / _OVERLAP)[:, None], None
    for each in rows:
        strip = preprocess(preprocessor, read(each), _StripKey(key, each))
        if shared is not None:
            strip[:, :, :_OVERLAP] = torch.lerp(shared, strip[:, :, :_OVERLAP], fade)
        shared = strip[:, :, -_OVERLAP:].clone()
        yield each.start, strip if each is rows[-1] else strip[:, :, :-_OVERLAP]
        del strip


def _at_one_level(
    preprocessor: Preprocessor, read: Callable[[range], Tensor], rows: Sequence[range]
) -> Preprocessor:
    """An adaptive sigma is chosen once, from a few bands. Chosen for each strip, it would show as stripes."""
    (only,) = preprocessor.rounds
    if not only.adaptive:
        return preprocessor
    bands = [each[:_SAMPLED_ROWS] for each in rows[:: math.ceil(len(rows) / _SAMPLED_BANDS)]]
    with torch.no_grad():
        found: list[Any] = [preprocessor.correction(read(band)) for band in bands]
    sigma = float(adapted_sigma(only.sigmas[0], preprocessor.denoiser, 2 * torch.cat(found, 2)).max())
    return with_attributes(preprocessor, rounds=(replace(only, sigmas=(sigma, 0), adaptive=False),))


class _StripKey(Key):
    """Gives a row of the picture the same noise in any strip. Blending two noises would cancel part of them."""

    _whole: Key
    _rows: range

    def __init__(self, whole: Key, rows: range) -> None:
        vars(self).update(vars(whole), _whole=whole, _rows=rows)

    def fold(self, label: SupportsIndex | str) -> Key:
        return _StripKey(self._whole.fold(label), self._rows)

    def normal(self, like: Tensor) -> Tensor:
        first, skipped = divmod(self._rows.start, _NOISE_ROWS)
        block = like[:, :, :1].expand(-1, -1, _NOISE_ROWS, -1)
        numbers = range(first, math.ceil(self._rows.stop / _NOISE_ROWS))
        noise = torch.cat([self._whole.fold("rows").fold(number).normal(block) for number in numbers], 2)
        return noise[:, :, skipped : skipped + len(self._rows)]
