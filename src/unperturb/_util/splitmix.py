"""Normal noise from a counter, in array operations, so that any device can draw it and all draw the same.

The bits are SplitMix64's (Steele, Lea and Flood, 2014): word `n` of a stream is a hash of `start + n * increment`.
Box and Muller's transform turns each word into two normal values. `xp` is NumPy or torch, as in the array API.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unperturb._util.tensors import queued

# Words made at a time. A CPU is fastest while they stay in its cache, and a GPU with few, large operations.
_CPU_WORDS, _GPU_WORDS = 2**14, 2**23
_FEWEST_BIT_CHANGES = 24

Stream = tuple[int, int]


def stream(digest: bytes) -> Stream:
    """The start and the increment that 16 random bytes choose, as signed 64-bit integers."""
    start, increment = int.from_bytes(digest[:8]), int.from_bytes(digest[8:16]) | 1
    if (increment ^ (increment >> 1)).bit_count() < _FEWEST_BIT_CHANGES:  # long runs of one bit mix badly
        increment ^= 0xAAAAAAAAAAAAAAAA
    return _signed(start), _signed(increment)


def normal(streams: Sequence[Stream], length: int, device: torch.device) -> Tensor:
    """The first `length` values of each stream, as the rows of a float32 tensor."""
    if device.type == "cpu":  # where NumPy's operations cost half as much to start
        return torch.from_numpy(draw(np, streams, length, "cpu", _CPU_WORDS)).contiguous()
    return draw(torch, streams, length, device, _GPU_WORDS).contiguous()


def draw(xp: ModuleType, streams: Sequence[Stream], length: int, device: Any, most_words: int) -> Any:
    pairs = (length + 1) // 2
    noise = xp.empty((len(streams), pairs, 2), dtype=xp.float32, device=device)
    table = xp.asarray(streams, dtype=xp.int64, device="cpu")
    if xp is torch:
        table = queued(table, noise.device)
    columns = max(1, min(pairs, most_words))
    rows = most_words // columns
    for left in range(0, pairs, columns):
        counters = xp.arange(left + 1, min(left + columns, pairs) + 1, dtype=xp.int64, device=device)
        for top in range(0, len(streams), rows):
            bits = words(table[top : top + rows, :1], table[top : top + rows, 1:], counters)
            box_muller(xp, bits, out=noise[top : top + rows, left : left + columns])
    return noise.reshape(len(streams), 2 * pairs)[:, :length]


def words(starts: Any, increments: Any, counters: Any) -> Any:
    """Torch has little arithmetic for unsigned integers, and signed ones wrap around to the same bits."""
    state = counters * increments
    state += starts
    for places, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= _shifted(state, places)
        state *= _signed(factor)
    state ^= _shifted(state, 31)
    return state


def box_muller(xp: ModuleType, bits: Any, out: Any) -> None:
    """A word's low 31 bits give the radius, which is at most 6.66, and its high 32 bits give the angle."""
    low, high = _as_float32(xp, bits & 0x7FFFFFFF), _as_float32(xp, bits >> 32)
    radius = xp.sqrt(-2 * xp.log((low + 0.5) * 2.0**-31))
    angle = high * (math.pi * 2.0**-31)
    xp.multiply(radius, xp.cos(angle), out=out[..., 0])
    xp.multiply(radius, xp.sin(angle), out=out[..., 1])


def _as_float32(xp: ModuleType, half: Any) -> Any:
    """By way of int32, which a CPU converts several times faster than int64."""
    narrow = xp.asarray(half, dtype=xp.int32, device=half.device)
    return xp.asarray(narrow, dtype=xp.float32, device=half.device)


def _shifted(state: Any, places: int) -> Any:
    """The mask clears the copies of the sign that a signed shift brings in."""
    shifted = state >> places
    shifted &= 2 ** (64 - places) - 1
    return shifted


def _signed(word: int) -> int:
    return word - 2**64 * (word >> 63)
