"""Frequencies in cycles per pixel, so that a radius means the same detail on any size and shape of image."""

import numpy as np
import torch
from torch import Tensor

from unperturb._util.tensors import queued, widest_float


def frequency_radius(height: int, width: int, columns: int | None = None) -> Tensor:
    """The radius of each coefficient of `rfft2`, or of those in its first `columns` columns, on the CPU."""
    # Whole numbers up to the root, so that a coefficient on a ring's edge falls alike everywhere. NumPy's root
    # is correctly rounded, and torch's is not on every CPU.
    rows = np.arange(height, dtype=np.float64)
    vertical = np.minimum(rows, height - rows) * width
    horizontal = np.arange(width // 2 + 1, dtype=np.float64)[:columns] * height
    return torch.from_numpy(np.sqrt(vertical[:, None] ** 2 + horizontal**2) / (height * width))


class Rings:
    """`count` rings of equal width, from frequency zero to the corner of an image's spectrum."""

    def __init__(self, height: int, width: int, count: int, device: torch.device) -> None:
        radius = frequency_radius(height, width)
        self.index = queued((count * radius / radius.max().clamp_min(1e-9)).long().clamp_max_(count - 1), device)
        radius = queued(radius.to(widest_float(device)), device)
        self._count = count
        # rfft2 leaves out the mirror image of these columns.
        self._multiplicity = radius.new_ones(radius.shape[1])
        self._multiplicity[1 : (width + 1) // 2] = 2
        self.sizes = self._sum(radius.new_ones(1, *radius.shape))[0]

    def mean(self, values: Tensor) -> Tensor:
        """Each ring's mean over the whole spectrum, from (batch, rfft2's shape) to (batch, rings)."""
        return (self._sum(values) / self.sizes.clamp_min(1)).to(values.dtype)

    def _sum(self, values: Tensor) -> Tensor:
        # In float64 where there is one: a photo's ring holds millions of terms, added one by one.
        terms = (values * self._multiplicity).flatten(1)
        sums = terms.new_zeros(values.shape[0], self._count)
        return sums.scatter_add(1, self.index.flatten().expand_as(terms), terms)
