"""A look at a whole data set: its readable images, their usual shape, and what tells it from other sets."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unperturb.data.source import Source, UnreadableImageError
from unperturb.errors import UnperturbError, warn

_SURVEYED = 64


class Survey(NamedTuple):
    """`identity` is the same wherever the data lies, and another if its names, labels or surveyed images change."""

    shapes: list[torch.Size]
    identity: str


def readable(source: Source, indices: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
    """Passes over damaged pictures with a warning, since one in a million must not end hours of training."""
    done = skipped = 0
    while done < len(indices):
        try:
            for image in source.read(indices[done:]):
                done += 1
                yield indices[done - 1], image
            break
        except UnreadableImageError as error:
            done, skipped = done + 1, skipped + 1
            if skipped == len(indices):
                raise UnperturbError(f"too few of the images can be read: {error}") from error
            warn(f"{error}. It is left out")


def survey(source: Source) -> Survey:
    """Reads some images from all over the set."""
    chosen = sorted(np.random.default_rng(0).permutation(len(source))[:_SURVEYED].tolist())
    shapes, digest = [], hashlib.sha256()
    for _, image in readable(source, chosen):
        shapes.append(image.shape)
        digest.update(image.contiguous().numpy().data)
    for values in (source.ids, source.labels or ()):
        for value in values:
            digest.update(f"{value}\0".encode(errors="backslashreplace"))
    return Survey(shapes, f"{len(source):,} images ({digest.hexdigest()[:12]})")
