"""Muon (Jordan et al. 2024): momentum whose update is made orthogonal.

Torch's takes no convolutions, and always multiplies in bfloat16, which many CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_STEPS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near one, by five Newton–Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / x.norm().clamp_min(1e-12)
    a, b, c = _QUINTIC
    if x.dtype == torch.float32 and x.shape[1] > 2 * len(x):
        # The same steps on the small Gram matrix, at under half the cost. Half precision is too coarse for it.
        gram, total = x @ x.T, None
        for step in range(_STEPS):
            factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal().add_(a)
            total = factor if total is None else factor @ total
            gram = factor @ gram @ factor if step < _STEPS - 1 else gram
        x = total @ x
    else:
        for _ in range(_STEPS):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
                ahead = weight.grad.lerp(momentum, _MOMENTUM).to(self._dtype)
                update = orthogonalised(ahead.flatten(1)).reshape(weight.shape)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"])
