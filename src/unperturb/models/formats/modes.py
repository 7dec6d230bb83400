"""Keeps the torch modes that a caller happens to be in out of the weights that are loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from unperturb.keys import borrowed_generators


@contextmanager
def ordinary_modes() -> Iterator[None]:
    """Weights made in inference mode could never enter an attacker's graph, and autocast would round some.

    Building a network also draws random weights, which must not move the caller's generator.
    """
    with (
        borrowed_generators(torch.device("cpu")),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
