"""Backpropagation through many steps, in bounded memory: activations that do not fit are recomputed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

from unperturb.keys import borrowed_generators
from unperturb.runtime.memory import free_memory

Tensors = tuple[Tensor, ...]

# A longer chain keeps nothing, since filling the memory would spare few of its steps.
LONGEST_KEPT = 20
_HOST_BUDGET = 4 * 2**30
_BLIND_BUDGET = 2**30  # where the free memory is unknown

# One budget for the whole process, since a caller may purify many times before it backpropagates.
# What is kept changes the time alone, and never a result.
_kept: "WeakSet[_Graph]" = WeakSet()
_lock = threading.Lock()


class Chain:
    """Calls `length` steps in turn, and keeps the activations of those that fit.

    Of the others it keeps only the arguments, and keyed noise makes their rerun exact. Torch's checkpoint drops
    activations too but keeps the graph, which takes megabytes a call of a large network.
    Without `global_noise`, the steps are known not to draw from torch's generators, which are left alone.
    """

    def __init__(self, length: int, *, global_noise: bool) -> None:
        self._keeping, self._global_noise = length <= LONGEST_KEPT, global_noise

    def __call__(self, function: Callable[..., Tensors], *tensors: Tensor, cheap: bool = False) -> Tensors:
        """A `cheap` function is always recomputed."""
        if not torch.is_grad_enabled():
            return function(*tensors)
        rerun, run = _as_now(function, tensors[0], self._global_noise), function
        # The graph is built even if it will not fit, since some kernels round differently without one.
        if self._keeping and not cheap and any(tensor.requires_grad for tensor in tensors):
            graph = _Graph(function, tensors)
            if graph.is_closed() and not graph.differentiates:
                results = tuple(result.detach() for result in graph.results)
                return _Rerun.apply(rerun, graph if _admit(graph) else None, [results], *tensors)
            del graph
            self._keeping, run = False, rerun
        results = run(*(tensor.detach() for tensor in tensors))
        if any(result.requires_grad for result in results):  # it has weights to train, which only a graph can reach
            del results
            return checkpoint(function, *tensors, use_reentrant=False, preserve_rng_state=self._global_noise)
        return _Rerun.apply(rerun, None, [results], *tensors)


class _Saved:
    """A tensor that autograd holds for the backward pass."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), tensor._version
        self.is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)


class _Graph:
    """One call's graph, cut off from those before and after it.

    Attributes:
        differentiates: Whether the call took a gradient of its own, which rounds otherwise inside a graph.
    """

    def __init__(self, function: Callable[..., Tensors], tensors: Tensors) -> None:
        self._saved = saved = WeakSet[_Saved]()

        read: set[int] = set()

        def pack(tensor: Tensor) -> _Saved:
            saved.add(packed := _Saved(tensor))
            return packed

        def unpack(packed: _Saved) -> Tensor:
            read.add(id(packed))
            return packed.tensor

        self.tensors = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        with saved_tensors_hooks(pack, unpack):
            self.results = function(*self.tensors)
        self.differentiates = bool(read)
        self.device, self.bytes = tensors[0].device, sum(dict(self._storages()).values())

    def _storages(self) -> Iterator[tuple[int, int]]:
        for tensor in (each.tensor for each in self._saved if not each.is_weight):
            if tensor.layout == torch.strided:
                yield (storage := tensor.untyped_storage())._cdata, storage.nbytes()

    def is_closed(self) -> bool:
        """Whether its arguments are all that gradients flow to."""
        own, seen = set(map(id, self.tensors)), set()
        nodes: list[Any] = [get_gradient_edge(result).node for result in self.results if result.requires_grad]
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                if hasattr(node, "variable") and id(node.variable) not in own:
                    return False
                nodes += (following for following, _ in node.next_functions)
        return True

    def is_intact(self) -> bool:
        """A later step may have reused a buffer that this one saved."""
        return all(each.tensor._version == each.version for each in self._saved)


def _admit(graph: _Graph) -> bool:
    """Whether it fits. Twice as much as is kept stays free, for a recomputed step and for other processes."""
    free = free_memory(graph.device)
    budget = _BLIND_BUDGET if free is None else free // 2
    if graph.device.type != "cuda":
        budget = min(budget, _HOST_BUDGET)
    with _lock:
        if fits := graph.bytes + sum(each.bytes for each in _kept if each.device == graph.device) <= budget:
            _kept.add(graph)
    return fits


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
    def forward(
        ctx: Any, rerun: Callable[..., Tensors], graph: _Graph | None, results: list[Tensors], *tensors: Tensor
    ) -> Tensors:
        ctx.rerun, ctx.graph = rerun, graph
        ctx.save_for_backward(*tensors)
        return results.pop()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        again, graph, ctx.graph = torch.is_grad_enabled(), ctx.graph, None
        # A kept graph serves once, and not for a second derivative, which must reach the steps before it.
        if graph and graph.is_intact() and not again:
            tensors, results = graph.tensors, graph.results
        else:
            del graph
            with torch.enable_grad():
                # Aliases, since one argument may have been computed from another.
                tensors = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
                results = ctx.rerun(*tensors)
        pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
        if not pairs:
            return (None,) * (3 + len(tensors))
        results, gradients = zip(*pairs, strict=True)
        wanted = [tensor for tensor in tensors if tensor.requires_grad]
        found = iter(torch.autograd.grad(results, wanted, gradients, create_graph=again, allow_unused=True))
        return None, None, None, *(next(found) if tensor.requires_grad else None for tensor in tensors)
