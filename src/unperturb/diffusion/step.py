"""What a solver or a guide is given."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from unperturb.keys import Key

Denoiser = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step down from `sigma` to `sigma_next`. Tensors are NCHW; clean pixels are in [-1, 1], except in `image`.

    Attributes:
        x: The state, at noise level `sigma`.
        estimate: `denoiser(x, sigma)`, already computed.
        sigma: The level that the step leaves.
        sigma_next: The level that it reaches; 0 on the last step.
        image: What the purifier was given, in [0, 1].
        denoiser: For further calls.
        key: Noise for this solver or guide alone, on this step alone.
        index: The step's place in its round, from 0.
        memory: What this guide returned beside its displacement on the step before, if anything.
    """

    x: Tensor
    estimate: Tensor
    sigma: float
    sigma_next: float
    image: Tensor
    denoiser: Denoiser
    key: Key
    index: int = 0
    memory: Tensor | None = None

    @property
    def reference(self) -> Tensor:
        """`image` in [-1, 1], to compare with `x` and `estimate`. Made on demand, to save a photo's memory."""
        return (2 * self.image).sub_(1)
