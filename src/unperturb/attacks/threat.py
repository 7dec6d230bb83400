"""What an attacker may do to an image."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from unperturb._util.tensors import widest_float
from unperturb.attacks.registry import parse_budget
from unperturb.keys import Key

_ROUNDING = 1 + 1e-6  # so that projecting twice changes nothing


@dataclass(frozen=True)
class Threat:
    """Images in [0, 1] within `eps` of the original, in the norm "linf" or "l2"."""

    norm: str
    eps: float

    @classmethod
    def parse(cls, norm: str, eps: str | float | None) -> Self:
        return cls(*parse_budget(norm, eps))

    @property
    def eps_text(self) -> str:
        """`eps` as text that `parse` reads back exactly: 8/255, not 0.031."""
        levels = round(self.eps * 255)
        return f"{levels}/255" if levels / 255 == self.eps and len(repr(self.eps)) > 6 else repr(self.eps)

    def __str__(self) -> str:
        return f"{'ℓ∞' if self.norm == 'linf' else 'ℓ2'} {self.eps_text}"

    def per_pixel(self, values: int) -> float:
        """The budget spread evenly over an image of this many values."""
        return self.eps if self.norm == "linf" else self.eps / math.sqrt(values)

    def distance(self, x: Tensor, images: Tensor) -> Tensor:
        order = math.inf if self.norm == "linf" else 2
        return torch.linalg.vector_norm((x - images).flatten(1), order, dim=1, dtype=widest_float(x.device))

    def direction(self, gradient: Tensor) -> Tensor:
        """The steepest way up in this norm, with a root mean square of one."""
        return gradient.sign() if self.norm == "linf" else unit_rms(gradient)

    def random_point(self, images: Tensor, key: Key) -> Tensor:
        normal = key.normal(images)
        offset = torch.special.erf(normal / 2**0.5) if self.norm == "linf" else unit_rms(normal)
        return self.project(images + self.per_pixel(images[0].numel()) * offset, images)

    def project(self, x: Tensor, images: Tensor) -> Tensor:
        """The nearest point that is allowed."""
        if self.norm == "linf":
            return x.clamp(images - self.eps, images + self.eps).clamp(0, 1)
        return self._shrunk(x, images, lambda point: point.clamp(0, 1))

    def within(self, offset: Tensor) -> Tensor:
        """The nearest change that the budget allows, whatever the pixels' range."""
        if self.norm == "linf":
            return offset.clamp(-self.eps, self.eps)
        return offset.renorm(2, 0, self.eps)

    def to_8_bits(self, x: Tensor, images: Tensor) -> Tensor:
        """A point near `x` that a PNG holds exactly, and that is still allowed if any is."""
        if self.norm == "l2":
            return self._shrunk(x, images, whole_levels)
        low, high = (255 * (images - self.eps) - 1e-4).ceil(), (255 * (images + self.eps) + 1e-4).floor()
        return (255 * x).round().clamp(low, high).clamp(0, 255) / 255

    def _shrunk(self, x: Tensor, images: Tensor, snap: Callable[[Tensor], Tensor]) -> Tensor:
        """Bisects towards the image until snap(x) fits. Scaling first and clipping after would waste budget."""
        fits = self.distance(snap(x), images) <= self.eps * _ROUNDING
        share = x.new_zeros(len(x), 1, 1, 1)
        for halving in range(1, 25):
            more = share + 0.5**halving
            inside = self.distance(snap(torch.lerp(images, x, more)), images) <= self.eps
            share = torch.where(inside[:, None, None, None], more, share)
        return snap(torch.where(fits[:, None, None, None], x, torch.lerp(images, x, share)))


NO_BUDGET = Threat("linf", 1)


def whole_levels(x: Tensor) -> Tensor:
    return (255 * x).round().clamp(0, 255) / 255


def unit_rms(x: Tensor) -> Tensor:
    """Each image scaled to a root mean square of one. Zero stays zero."""
    x = x / x.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-37)  # or tiny gradients would square to zero
    return x * x.square().mean((1, 2, 3), keepdim=True).clamp_min(1e-12).rsqrt()
