"""Noise as a pure function of a seed, an image's id and a path of labels."""

import hashlib
import json
import operator
import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import SupportsIndex

import numpy as np
import torch
from torch import Tensor

from unperturb._util.errors import UnperturbError

_GLOBAL_GENERATORS = threading.RLock()


@dataclass(frozen=True, init=False)
class Key:
    """Names a stream of noise. Drawing does not advance it: `fold` in a label to get another stream.

    Args:
        seed: Any integer. Without one, 128 bits come from the operating system.
        ids: An integer or string for each image of the batch; by default its position. An image keeps
            its noise in any batch as long as it keeps its id.
        path: The labels folded in so far.
    """

    seed: int
    ids: tuple[int | str, ...] | None
    path: tuple[int | str, ...]

    def __init__(
        self,
        seed: SupportsIndex | None = None,
        ids: Iterable[SupportsIndex | str] | None = None,
        path: Iterable[SupportsIndex | str] = (),
    ) -> None:
        object.__setattr__(self, "seed", secrets.randbits(128) if seed is None else operator.index(seed))
        object.__setattr__(self, "ids", None if ids is None else _plain(ids))
        object.__setattr__(self, "path", _plain(path))

    def fold(self, label: SupportsIndex | str) -> "Key":
        """An independent key for the same images."""
        return Key(self.seed, self.ids, (*self.path, label))

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal noise with the shape, dtype and device of `like`, whose first axis is the batch."""
        ids = range(len(like)) if self.ids is None else self.ids
        if len(ids) != len(like):
            raise UnperturbError(f"the key has {len(ids)} image ids, but the batch has {len(like)} images")
        # NumPy draws it: torch's CPU generator keeps only 32 bits of a seed, and CUDA's gives other numbers.
        noise = np.empty((len(like), like.shape[1:].numel()), dtype=np.float32)
        for row, image_id in zip(noise, ids, strict=True):
            digest = hashlib.sha256(json.dumps([self.seed, image_id, self.path]).encode()).digest()
            generator = np.random.Generator(np.random.PCG64(int.from_bytes(digest)))
            generator.standard_normal(out=row, dtype=np.float32)
        return torch.from_numpy(noise).reshape(like.shape).to(like.device, like.dtype)


@contextmanager
def borrowed_generators(device: torch.device) -> Iterator[list[torch.Generator]]:
    """Torch's global generators, for one of our threads at a time. They are put back as they were."""
    cuda = [device.index or 0] if device.type == "cuda" else []
    with _GLOBAL_GENERATORS, torch.random.fork_rng(cuda):
        yield [torch.default_generator, *(torch.cuda.default_generators[index] for index in cuda)]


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
