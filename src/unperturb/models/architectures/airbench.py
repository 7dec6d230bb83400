"""The shallow, wide classifier of Jordan 2024 ("94% on CIFAR-10 in 3.29 seconds"), which learns in few epochs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_WIDTHS = (64, 256, 256)
_LOGIT_SCALE = 1 / 8
# The variance below which a patch component is not amplified: about four grey levels, squared.
_WHITENING_FLOOR = 4e-3


class _Whitening(nn.Module):
    """Decorrelates 2 × 2 patches, and gives each component with both signs.

    Photos' principal components are close to Haar's wavelets in opponent colours, so only their scale is measured.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        haar = torch.tensor([[1.0, 1], [1, -1]])
        colours = torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]] if channels == 3 else [[1.0]])
        basis = functional.normalize(torch.kron(colours, torch.kron(haar, haar)), dim=1)
        self.register_buffer("basis", basis.view(-1, channels, 2, 2))
        self.basis: Tensor
        self.scale = nn.BatchNorm2d(4 * channels, eps=_WHITENING_FLOOR, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        white = self.scale(functional.conv2d(x, self.basis))
        return functional.gelu(torch.cat([white, -white], 1))


def _convolution(width_in: int, width: int) -> nn.Conv2d:
    """It starts by passing its input on, so that the network starts shallow."""
    layer = nn.Conv2d(width_in, width, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[:width_in])
    return layer


def _stage(width_in: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        _convolution(width_in, width),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.BatchNorm2d(width),
        nn.GELU(),
        _convolution(width, width),
        nn.BatchNorm2d(width),
        nn.GELU(),
    )


class AirbenchNet(nn.Module):
    """Normalised images to logits. With `mirror`, a trained one averages over the image and its mirror image."""

    def __init__(self, classes: int, channels: int = 3, *, mirror: bool = False) -> None:
        super().__init__()
        self.mirror = mirror
        self.whitening = _Whitening(channels)
        self.stages = nn.Sequential(*map(_stage, (8 * channels, *_WIDTHS), _WIDTHS))
        self.head = nn.Linear(_WIDTHS[-1], classes)

    def fingerprint_settings(self) -> dict[str, bool]:
        return {"mirror": self.mirror}

    def forward(self, x: Tensor) -> Tensor:
        logits = self._logits(x)
        return (logits + self._logits(x.flip(3))) / 2 if self.mirror and not self.training else logits

    def _logits(self, x: Tensor) -> Tensor:
        return _LOGIT_SCALE * self.head(self.stages(self.whitening(x)).amax((2, 3)))
