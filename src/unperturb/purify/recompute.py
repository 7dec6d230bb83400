"""Backpropagation through many steps, in the memory of one."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

from unperturb.keys import borrowed_generators

Tensors = tuple[Tensor, ...]


def recomputed(function: Callable[..., Tensors], *tensors: Tensor, global_noise: bool = True) -> Tensors:
    """Call `function`, keeping only its arguments for backpropagation. Keyed noise makes the rerun exact.

    Torch's checkpoint drops activations but keeps the graph, which takes megabytes a call of a large network.
    Without `global_noise`, the function is known not to draw from torch's generators, and they are left alone.
    """
    if not torch.is_grad_enabled():
        return function(*tensors)
    rerun = _as_now(function, tensors[0], global_noise)
    results = function(*(tensor.detach() for tensor in tensors))
    if any(result.requires_grad for result in results):  # it has weights to train, which only a graph can reach
        del results
        return checkpoint(function, *tensors, use_reentrant=False, preserve_rng_state=global_noise)
    return _Rerun.apply(rerun, [results], *tensors)


def _as_now(function: Callable[..., Tensors], like: Tensor, global_noise: bool) -> Callable[..., Tensors]:
    """`function` under the present autocast and global random state, which a user's own parts may depend on."""
    kind, cpu_state, (devices, states) = like.device.type, torch.get_rng_state(), get_device_states(like)
    like_device = like.device  # and not the tensor, which this would keep alive
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def rerun(*tensors: Tensor) -> Tensors:
        with (
            borrowed_generators(like_device) if global_noise else nullcontext(),
            torch.autocast(kind, dtype, enabled),
        ):
            if global_noise:
                torch.set_rng_state(cpu_state)
            if global_noise and devices:
                set_device_states(devices, states, device_type=kind)
            return function(*tensors)

    return rerun


class _Rerun(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rerun: Callable[..., Tensors], results: list[Tensors], *tensors: Tensor) -> Tensors:
        ctx.rerun = rerun
        ctx.save_for_backward(*tensors)
        return results.pop()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, since one argument may have been computed from another.
            tensors = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            pairs = [pair for pair in zip(ctx.rerun(*tensors), gradients, strict=True) if pair[0].requires_grad]
        if not pairs:
            return (None,) * (2 + len(tensors))
        results, gradients = zip(*pairs, strict=True)
        wanted = [tensor for tensor in tensors if tensor.requires_grad]
        found = iter(torch.autograd.grad(results, wanted, gradients, create_graph=again, allow_unused=True))
        return None, None, *(next(found) if tensor.requires_grad else None for tensor in tensors)
