"""Keeps CUDA from rounding float32 to TF32, which has 10 bits of mantissa and is torch's default in convolutions.

Torch's switches belong to the whole process. They are turned only while one of our networks runs.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_lock = threading.RLock()
_holders = 0
_restore = ExitStack()


@contextmanager
def tf32_off() -> Iterator[None]:
    """Any number of threads may be inside. The last to leave puts the user's settings back."""
    global _holders
    with _lock:
        _holders += 1
        if _holders == 1:
            _turn_off()
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _restore.close()


def _turn_off() -> None:
    """A switch that was never set reads as its parent, and must go on following it afterwards."""
    backends: Any = torch.backends
    for switch in (backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
        if (before := switch.fp32_precision) != "ieee":
            inherited = switch is backends.cudnn and before == backends.fp32_precision
            _restore.callback(setattr, switch, "fp32_precision", "none" if inherited else before)
            switch.fp32_precision = "ieee"


def call_exactly(network: Callable[..., Any], x: Tensor, *conditions: Any) -> Any:
    """`network(x, *conditions)`, without TF32 wherever that could be used."""
    if x.is_cuda and x.dtype == torch.float32:
        return call_without_tf32(network, x, *conditions)
    return network(x, *conditions)


def call_without_tf32(network: Callable[..., Any], x: Tensor, *conditions: Any) -> Any:
    """`network(x, *conditions)`, with TF32 off now and while the gradient passes back to `x`."""
    entry = x.view_as(x)
    with tf32_off():
        output = network(entry, *conditions)
    if entry.requires_grad:
        # If backpropagation fails half-way, the switches go back when the graph is freed, and this with it.
        backward = ExitStack()
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _gradient: backward.enter_context(tf32_off()))
        entry.register_hook(lambda _gradient: backward.close())
    return output
