"""Class logits read off a denoiser's lowest level, so that it can be taught the classes directly.

A frozen classifier's gradient is so noisy that a denoiser takes very long to learn them from it alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from unperturb.models.architectures.unet import UNet

_GAIN = 4  # lets the logits grow without drowning what else the level holds


def _logits(lowest: Tensor, classes: int) -> Tensor:
    """The first channels serve, so the network needs no head that its file would have to carry."""
    return _GAIN * lowest[:, :classes].float().mean((2, 3))


class Recogniser(nn.Module):
    """`(x, time) -> logits`, at the cost of the U-Net's way down."""

    def __init__(self, network: UNet, classes: int) -> None:
        super().__init__()
        self.network, self._classes = network, classes

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return _logits(self.network.encode(x, time)[0][-1], self._classes)


@contextmanager
def recognised(network: UNet, classes: int) -> Iterator[list[Tensor]]:
    """Collects the logits of each whole pass that is made meanwhile."""
    found: list[Tensor] = []
    *_, last = network.encoders[-1].children()
    with last.register_forward_hook(lambda _, __, lowest: found.append(_logits(lowest, classes))):
        yield found
