"""Gradients that a defence takes as part of its own work."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def inner_gradients(
    losses: Callable[..., Tensor], points: Sequence[Tensor], *given: Tensor | None
) -> tuple[Tensor, ...]:
    """The gradient of `losses(*points, *given).sum()` in each point, in any grad mode.

    The results can be differentiated in turn, in `points` and in `given`. Treating them as constants would
    hide a part of the defence from an attacker's gradient.
    """
    again = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (*points, *given))
    # The fused attention kernels have no second derivative.
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        # Copies, because a tensor made in inference mode cannot enter a graph.
        own = [(point if again else point.detach()).clone().requires_grad_() for point in points]
        others = [each if again or each is None else each.detach().clone() for each in given]
        return torch.autograd.grad(losses(*own, *others).sum(), own, create_graph=again)
