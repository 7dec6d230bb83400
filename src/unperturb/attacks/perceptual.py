"""A budget on how different an image looks, in place of one on a norm."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from unperturb._util.errors import UnperturbError, foreign_code
from unperturb._util.user_code import imported
from unperturb.attacks.threat import Threat, whole_levels

SSIM = "ssim"
_WINDOW = 7
_STABILISERS = 0.01**2, 0.03**2


def dissimilarity(x: Tensor, images: Tensor) -> Tensor:
    """1 − SSIM of each pair, with scikit-image's conventions: a flat window of 7 pixels, a channel at a time."""
    if min(x.shape[2:]) < _WINDOW:
        raise UnperturbError(f"SSIM needs images of {_WINDOW} pixels a side or more")

    def mean(values: Tensor) -> Tensor:
        return functional.avg_pool2d(functional.avg_pool2d(values, (_WINDOW, 1), 1), (1, _WINDOW), 1)

    def variance(values: Tensor, its_mean: Tensor) -> Tensor:
        return (mean(values.square()) - its_mean.square()) * _WINDOW**2 / (_WINDOW**2 - 1)

    # Written with the difference of the images, so that it is exactly zero for equal ones.
    ours, theirs = mean(x), mean(images)
    luminance = (ours - theirs).square() / (ours.square() + theirs.square() + _STABILISERS[0])
    spread = variance(x, ours) + variance(images, theirs)
    structure = variance(x - images, ours - theirs) / (spread + _STABILISERS[1])
    return (luminance + structure - luminance * structure).mean((1, 2, 3))


@dataclass(frozen=True)
class PerceptualThreat(Threat):
    """Its `norm` is "ssim", or a `package.module:function` that gives a distance for each pair of images."""

    def __str__(self) -> str:
        return f"{'1 − SSIM' if self.norm == SSIM else self.norm} ≤ {self.eps:g}"

    def distance(self, x: Tensor, images: Tensor) -> Tensor:
        if self.norm == SSIM:
            return dissimilarity(x, images)
        with imported(self.norm) as function, foreign_code():
            found = function(x, images)
        if not isinstance(found, Tensor) or found.numel() != len(x) or not found.isfinite().all():
            raise UnperturbError(f"{self.norm} must return a tensor with one finite distance an image")
        return found.flatten().to(x)

    @torch.no_grad()
    def project(self, x: Tensor, images: Tensor) -> Tensor:
        """An allowed point on the way from the image to `x`."""
        return self._shrunk(x, images, lambda point: point.clamp(0, 1))

    @torch.no_grad()
    def to_8_bits(self, x: Tensor, images: Tensor) -> Tensor:
        return self._shrunk(x, images, whole_levels)
