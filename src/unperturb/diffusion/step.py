"""What a solver or a guide is given."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from unperturb.keys import Key

Denoiser = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step down from `sigma` to `sigma_next`. Images are NCHW, with clean pixels in [-1, 1].

    Attributes:
        x: The state, at noise level `sigma`.
        estimate: `denoiser(x, sigma)`, already computed.
        sigma: The level that the step leaves.
        sigma_next: The level that it reaches; 0 on the last step.
        reference: The image that the purifier was given, without added noise.
        denoiser: For further calls.
        key: Noise for this solver or guide alone, on this step alone.
    """

    x: Tensor
    estimate: Tensor
    sigma: float
    sigma_next: float
    reference: Tensor
    denoiser: Denoiser
    key: Key
