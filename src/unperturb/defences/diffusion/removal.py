"""What a remover's estimate of the attack decides: how large the attack is, and how much noise an image gets."""

from typing import Any

import torch
from torch import Tensor

from unperturb._util.tensors import at_least_float32

# In grey levels. The bundled removers find less in most images without sensor noise, and far more in attacks.
ALARM = 0.4


def correction_size(estimate: Tensor) -> Tensor:
    """For each image in [0, 1], the root mean square in grey levels."""
    return 255 * at_least_float32(estimate).square().mean((1, 2, 3)).clamp_min(1e-20).sqrt()


def adapted_sigma(sigma: float, denoiser: Any, attack: Tensor) -> Tensor:
    """One of the denoiser's two levels for each image, given the remover's estimate for pixels in [-1, 1].

    They are on the CPU, where our denoisers read sigma.
    """
    size, (honest, attacked) = correction_size(attack.detach()).cpu() / 2, denoiser.sigma_factors(attack)
    return torch.full_like(size, sigma * attacked).masked_fill(size <= ALARM, sigma * honest)
