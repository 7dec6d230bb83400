"""Gives pyautoattack a generator of its own. It would otherwise reseed and draw from its host's, in any thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
from pyautoattack import autopgd_base, fab_base, square

from unperturb.keys import Key, batch_seed

_generator: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


class _Torch:
    """Stands for torch inside pyautoattack. Outside `private_noise` it is torch, for the host's own attacks."""

    def __getattr__(self, name: str) -> Any:
        if (generator := _generator.get()) is None:
            return getattr(torch, name)
        if name in ("rand", "randn"):  # it draws on the CPU, and moves the result
            return lambda *shape: getattr(torch, name)(*shape, generator=generator)
        if name == "random":
            return generator  # for `torch.random.manual_seed`
        if name == "cuda":
            return SimpleNamespace(random=SimpleNamespace(manual_seed=lambda _seed: None))
        return getattr(torch, name)


autopgd_base.torch = fab_base.torch = square.torch = _Torch()


@contextmanager
def private_noise(key: Key) -> Iterator[None]:
    token = _generator.set(torch.Generator().manual_seed(batch_seed(key)))
    try:
        yield
    finally:
        _generator.reset(token)
