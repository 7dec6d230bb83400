"""Frequencies in cycles per pixel, so that a radius means the same detail on any size and shape of image."""

import torch
from torch import Tensor

# Decides the side of a coefficient that lies exactly on a circle. Square roots round differently on each CPU.
ON_EDGE = 1e-12


def frequency_radius(height: int, width: int, device: torch.device, columns: int | None = None) -> Tensor:
    """The radius of each coefficient of `rfft2`, or of those in its first `columns` columns."""
    rows = torch.arange(height, dtype=torch.float64, device=device)
    vertical = torch.minimum(rows, height - rows) * width
    horizontal = torch.arange(width // 2 + 1, dtype=torch.float64, device=device)[:columns] * height
    return (vertical[:, None] ** 2 + horizontal**2).sqrt_().div_(height * width)


class Rings:
    """`count` rings of equal width, from frequency zero to the corner of an image's spectrum."""

    def __init__(self, height: int, width: int, count: int, device: torch.device) -> None:
        radius = frequency_radius(height, width, device)
        self.index = (count * (1 + ON_EDGE) * radius / radius.max().clamp_min(1e-9)).long().clamp_max_(count - 1)
        self._count = count
        # rfft2 leaves out the mirror image of these columns.
        self._multiplicity = radius.new_ones(radius.shape[1])
        self._multiplicity[1 : (width + 1) // 2] = 2
        self.sizes = self._sum(radius.new_ones(1, *radius.shape))[0]

    def mean(self, values: Tensor) -> Tensor:
        """Each ring's mean over the whole spectrum, from (batch, rfft2's shape) to (batch, rings)."""
        return (self._sum(values) / self.sizes.clamp_min(1)).to(values.dtype)

    def _sum(self, values: Tensor) -> Tensor:
        # In float64: a photo's ring holds millions of terms, added one by one.
        terms = (values * self._multiplicity).flatten(1)
        sums = terms.new_zeros(len(values), self._count)
        return sums.scatter_add(1, self.index.flatten().expand_as(terms), terms)
