"""Keeps the torch modes that a caller happens to be in out of the weights that are loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def ordinary_modes() -> Iterator[None]:
    """Weights made in inference mode could never enter an attacker's graph, and autocast would round some."""
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
