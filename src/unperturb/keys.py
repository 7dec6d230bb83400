"""Noise as a pure function of a seed, an image's id and a path of labels.

A hash of the three chooses a SplitMix64 stream, and Box and Muller's transform makes its words normal, up to 6.66
from zero. The noise is the same in any batch, but a network's rounding is not, least of all in half precision.
"""

import hashlib
import json
import operator
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import SupportsIndex

import numpy as np
import torch
from torch import Tensor

from unperturb._util import splitmix
from unperturb.errors import UnperturbError

GENERATOR, FIRST_GENERATOR = "splitmix64", "pcg64"
_GLOBAL_GENERATORS = threading.RLock()


def _splitmix64(digests: Sequence[bytes], length: int, device: torch.device) -> Tensor:
    return splitmix.normal([*map(splitmix.stream, digests)], length, device)


def _pcg64(digests: Sequence[bytes], length: int, device: torch.device) -> Tensor:
    noise = np.empty((len(digests), length), dtype=np.float32)
    for row, digest in zip(noise, digests, strict=True):
        np.random.Generator(np.random.PCG64(int.from_bytes(digest))).standard_normal(out=row, dtype=np.float32)
    return torch.from_numpy(noise).to(device)


# Not torch's own: its CPU generator keeps only 32 bits of a seed, and CUDA's gives other numbers.
_GENERATORS = {GENERATOR: _splitmix64, FIRST_GENERATOR: _pcg64}


@dataclass(frozen=True, init=False)
class Key:
    """Names a stream of noise. Drawing does not advance it: `fold` in a label to get another stream.

    Args:
        seed: Any integer. Without one, 128 bits come from the operating system.
        ids: An integer or string for each image of the batch; by default its position. An image keeps
            its noise in any batch as long as it keeps its id.
        path: The labels folded in so far.
        generator: "splitmix64" draws on the images' device, and gives the same values on each, up to rounding.
            "pcg64" draws on the CPU, and gives the values of the first release.
    """

    seed: int
    ids: tuple[int | str, ...] | None
    path: tuple[int | str, ...]
    generator: str

    def __init__(
        self,
        seed: SupportsIndex | None = None,
        ids: Iterable[SupportsIndex | str] | None = None,
        path: Iterable[SupportsIndex | str] = (),
        *,
        generator: str = GENERATOR,
    ) -> None:
        if generator not in _GENERATORS:
            raise UnperturbError(f"generator must be {' or '.join(_GENERATORS)}, not {generator!r}")
        object.__setattr__(self, "generator", generator)
        object.__setattr__(self, "seed", secrets.randbits(128) if seed is None else operator.index(seed))
        object.__setattr__(self, "ids", None if ids is None else _plain(ids))
        object.__setattr__(self, "path", _plain(path))

    def fold(self, label: SupportsIndex | str) -> "Key":
        """An independent key for the same images."""
        return Key(self.seed, self.ids, (*self.path, label), generator=self.generator)

    def with_ids(self, ids: Iterable[SupportsIndex | str] | None) -> "Key":
        """The same key for other images."""
        return Key(self.seed, ids, self.path, generator=self.generator)

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal noise with the shape, dtype and device of `like`, whose first axis is the batch."""
        ids = range(len(like)) if self.ids is None else self.ids
        if len(ids) != len(like):
            raise UnperturbError(f"the key has {len(ids)} image ids, but the batch has {len(like)} images")
        digests = [hashlib.sha256(json.dumps([self.seed, each, self.path]).encode()).digest() for each in ids]
        noise = _GENERATORS[self.generator](digests, like.shape[1:].numel(), like.device)
        return noise.reshape(like.shape).to(like.dtype)


def key_for_rows(key: Key, rows: Tensor, count: int) -> Key:
    """For these rows of a batch of `count` images, so that each keeps the noise that it has in the whole."""
    ids = key.ids or range(count)
    return key.with_ids([ids[row] for row in rows.tolist()])


@contextmanager
def borrowed_generators(device: torch.device) -> Iterator[list[torch.Generator]]:
    """Torch's global generators, for one of our threads at a time. They are put back as they were."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()  # which makes its generators
        generators.append(
            torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
        )
    elif device.type == "mps":
        generators.append(torch.mps._get_default_mps_generator())  # it has no public name
    with _GLOBAL_GENERATORS, ExitStack() as restore:
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
        yield generators


@contextmanager
def global_noise(key: Key, device: torch.device) -> Iterator[list[torch.Generator]]:
    """Seeds the borrowed generators from `key`, for code that knows no keys."""
    with borrowed_generators(device) as generators:
        for generator in generators:
            generator.manual_seed(batch_seed(key))
        yield generators


def batch_seed(key: Key) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps([key.seed, key.ids, key.path]).encode()).digest()[:7])


def _plain(labels: Iterable[SupportsIndex | str]) -> tuple[int | str, ...]:
    return tuple(label if isinstance(label, str) else operator.index(label) for label in labels)
