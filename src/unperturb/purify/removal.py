"""What a remover's estimate of the attack decides: the attack's size, what is subtracted, and the noise level."""

import torch
from torch import Tensor

from unperturb._util.tensors import at_least_float32

# In grey levels. The bundled removers find less in most images without sensor noise, and far more in attacks.
ALARM = 0.4


def correction_size(estimate: Tensor) -> Tensor:
    """For each image in [0, 1], the root mean square in grey levels."""
    return 255 * at_least_float32(estimate).square().mean((1, 2, 3)).clamp_min(1e-20).sqrt()


def without_attack(x: Tensor, attack: Tensor, gain: float, limit: float | None, *, secant: bool) -> Tensor:
    """`x` less `gain` times the remover's estimate, within `limit` grey levels. Pixels are in [-1, 1].

    The remover is timid where an attack looks like the image. The gain makes up for that, and the limit keeps it
    from overshooting where the remover was sure. A limited pixel's slope is zero, which hides from an attacker how
    to escape the remover. With `secant`, the values are the same, and that slope is the one of the line from zero.
    """
    if limit is not None:
        bound = 2 * limit / 255 / gain
        if secant:
            attack = attack * (bound / attack.detach().abs().clamp_min(bound))
        else:
            attack = attack.clamp(-bound, bound)
    return x.sub(attack, alpha=gain)


def adapted_sigma(sigma: float, factors: tuple[float, float], attack: Tensor) -> Tensor:
    """One of the denoiser's two levels for each image, given the remover's estimate for pixels in [-1, 1].

    They are on the CPU, where our denoisers read sigma.
    """
    size, (honest, attacked) = correction_size(attack.detach()).cpu() / 2, factors
    return torch.full_like(size, sigma * attacked).masked_fill(size <= ALARM, sigma * honest)
