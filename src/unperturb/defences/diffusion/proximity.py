"""GDMP's guide (Wang et al. 2022)."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from unperturb._util.checked import checked
from unperturb.defences.diffusion.guides import NonNegative
from unperturb.diffusion.step import Step

_STRENGTHS = {"mse": 200, "ssim": 20}
_WINDOW, _DEVIATION = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2


@checked
class Proximity:
    """Moves the VP state x/√(1 + σ²) by −strength·σ·v·∇distance, where v is the DDPM step's variance.

    Args:
        distance: The squared error or −SSIM, summed over an image's values.
        strength: 3a/(2ε·B·n) in the terms of the original, which averages over B images of n values.
            By default, what suits the distance.
        noisy_target: Whether the input is first noised afresh to the step's level.
    """

    distance: Literal["mse", "ssim"] = "mse"
    strength: NonNegative | None = None
    noisy_target: bool = True

    def __call__(self, step: Step) -> Tensor:
        scale, scale_next = math.hypot(1, step.sigma), math.hypot(1, step.sigma_next)
        variance = (step.sigma_next / scale_next) ** 2 * (1 - (step.sigma_next / step.sigma) ** 2)
        strength = _STRENGTHS[self.distance] if self.strength is None else self.strength
        rate = strength * step.sigma * variance * scale_next
        if self.noisy_target:
            target = step.key.normal(step.x).mul_(step.sigma).add_(step.reference)
        else:
            target = step.reference.mul_(scale)
        if self.distance == "mse":
            # A long step would otherwise overshoot the target.
            return target.sub_(step.x).mul_(min(1, 2 * rate / scale))
        channels = zip(step.x.split(1, 1), target.split(1, 1), strict=True)
        return torch.cat([ssim_gradient(x / scale, y / scale) for x, y in channels], 1).mul_(rate)


def ssim_gradient(x: Tensor, y: Tensor) -> Tensor:
    """Of the sum of the SSIM map, in `x`. Both have one channel; the window is zero-padded, so self-adjoint."""
    mean_x, mean_y = _blur(x), _blur(y)
    brightness_scale = mean_x.square() + mean_y.square() + _C1
    structure_scale = _blur(x.square() + y.square()) - brightness_scale + (_C1 + _C2)
    brightness = (2 * mean_x * mean_y + _C1) / brightness_scale
    structure = (2 * (_blur(x * y) - mean_x * mean_y) + _C2) / structure_scale
    # The map's derivatives in the local means of x·y, x² and x.
    by_product = 2 * brightness / structure_scale
    by_square = -by_product * structure / 2
    by_mean = 2 * structure * (mean_y - brightness * mean_x) / brightness_scale
    by_mean = by_mean - by_product * mean_y - 2 * by_square * mean_x
    return _blur(by_mean) + 2 * x * _blur(by_square) + y * _blur(by_product)


def _blur(plane: Tensor) -> Tensor:
    offsets = torch.arange(_WINDOW, dtype=plane.dtype, device=plane.device) - _WINDOW // 2
    window = (-offsets.square() / (2 * _DEVIATION**2)).softmax(0)
    with torch.autocast(plane.device.type, enabled=False):  # variances are small differences of these sums
        rows = functional.conv2d(plane, window.reshape(1, 1, 1, -1), padding="same")
        return functional.conv2d(rows, window.reshape(1, 1, -1, 1), padding="same")
