"""Projected gradient descent in ℓ∞ (Madry et al. 2018)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from unperturb.keys import Key


def pgd(
    model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, *, eps: float, steps: int, key: Key
) -> Tensor:
    """Raise the cross-entropy within `eps` of `images` and within [0, 1], from a uniform random start."""
    low, high = (images - eps).clamp_min(0), (images + eps).clamp_max(1)
    uniform = torch.special.erf(key.normal(images) / 2**0.5)
    x = (images + eps * uniform).clamp(low, high)
    step_size = eps * max(0.25, 2.5 / steps)
    for _ in range(steps):
        with torch.enable_grad():
            x.requires_grad_()
            loss = functional.cross_entropy(model(x), labels, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, x)
        x = (x.detach() + step_size * gradient.sign()).clamp(low, high)
    return x
