"""A low-frequency attack, after the idea of DiffBreak (arXiv 2411.16598)."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from unperturb._util.checked import checked
from unperturb._util.choices import imported, is_function
from unperturb.attacks.ascent import ascend
from unperturb.attacks.target import Count, Passes, Positive, Target
from unperturb.attacks.threat import Threat, unit_rms, whole_levels
from unperturb.errors import UnperturbError, foreign_code
from unperturb.keys import Key
from unperturb.tasks.base import LossName

# A budget on how different an image looks, in place of one on a norm.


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


_RESCALINGS = 3
_FILTER_RATE = 0.1


@checked
class LowFrequency:
    """Learns x = F_n(…F_1(image + δ)), where each filter F has a smoothing kernel of its own at every pixel.

    A purifier's noise drowns fine detail first, so a smooth change that is large, and yet hard to see, survives it.
    It follows DiffBreak's idea, but was not checked against that paper or its code, so their figures do not
    compare. That paper's budget is in LPIPS. SSIM needs no weights, but is lenient to shifts of colour.

    Args:
        steps: Steps of Adam, on δ and on the kernels.
        eot: Draws averaged in each.
        loss: What is raised.
        budget: The largest perceptual distance from the clean image. It takes the place of eps.
        distance: "ssim" for 1 − SSIM, or a `package.module:function` of two batches, such as LPIPS.
        step_size: Adam's first rate for δ. It falls to zero along a cosine.
        kernels: The side of each filter's kernels.
        colour_sigma: A filter mixes the pixels whose clean colours are about this close, and so keeps edges.
    """

    steps: Count = 100
    eot: Count = 8
    loss: LossName = "log-odds"
    budget: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.05
    distance: str = SSIM
    step_size: Positive = 0.02
    kernels: Annotated[tuple[Annotated[int, Field(ge=3, le=15)], ...], Field(min_length=1, max_length=8)] = (
        5,
        5,
        3,
    )
    colour_sigma: Positive = 0.05

    def __post_init__(self) -> None:
        if self.distance != SSIM and not is_function(self.distance):
            raise UnperturbError(f"distance must be ssim or a package.module:function, not {self.distance!r}")
        if not all(side % 2 for side in self.kernels):
            raise UnperturbError(f"kernels must have odd sides, such as [5,3], not {list(self.kernels)}")

    @property
    def own_threat(self) -> Threat:
        return PerceptualThreat(self.distance, self.budget)

    @torch.enable_grad()
    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        priors = [colour_prior(images, side, self.colour_sigma) for side in self.kernels]
        change, *logits = (torch.zeros_like(each, requires_grad=True) for each in (images, *priors))
        groups = [{"params": [change], "lr": self.step_size}, {"params": logits, "lr": _FILTER_RATE}]
        adam = torch.optim.Adam(groups, maximize=True)
        rates = torch.optim.lr_scheduler.CosineAnnealingLR(adam, self.steps)

        def candidate() -> Tensor:
            x = images + change
            for own, prior in zip(logits, priors, strict=True):
                x = filtered(x, (own + prior).softmax(1))
            return _within(threat, x.clamp(0, 1), images)

        def update(x: Tensor, gradient: Tensor, _step: int) -> Tensor:
            adam.zero_grad()
            x.backward(unit_rms(gradient), inputs=[change, *logits])
            adam.step()
            rates.step()
            return candidate()

        gradient = partial(target.gradient, loss=self.loss, eot=self.eot)
        return ascend(candidate(), gradient, update, self.steps, key).detach()

    def passes(self, random: bool) -> Passes:
        return Passes(0, self.steps * (self.eot if random else 1))


def colour_prior(images: Tensor, side: int, sigma: float) -> Tensor:
    """The log weights of a bilateral filter, as (images, side², height, width)."""
    distances = [(each - images).square().sum(1) for each in _neighbours(images, side)]
    return -torch.stack(distances, 1) / (2 * sigma**2)


def filtered(x: Tensor, weights: Tensor) -> Tensor:
    """Each pixel as the weighted sum of its neighbours. `weights` is (images, side², height, width)."""
    pairs = zip(weights.split(1, 1), _neighbours(x, math.isqrt(weights.shape[1])), strict=True)
    return sum((weight * neighbour for weight, neighbour in pairs), torch.zeros_like(x))


def _neighbours(x: Tensor, side: int) -> list[Tensor]:
    """The image under each shift. These are views, where `unfold` would copy it side² times."""
    (height, width), padded = x.shape[2:], functional.pad(x, [side // 2] * 4, mode="replicate")
    return [padded[:, :, top : top + height, left : left + width] for top in range(side) for left in range(side)]


def _within(threat: Threat, x: Tensor, images: Tensor) -> Tensor:
    """Scales the change to about the budget, differentiably, taking the distance for quadratic in it."""
    for _ in range(_RESCALINGS):
        share = threat.eps**0.5 * threat.distance(x, images).clamp_min(max(threat.eps, 1e-12)).rsqrt()
        x = torch.lerp(images, x, share[:, None, None, None])
    return x
