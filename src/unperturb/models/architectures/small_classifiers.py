"""The small classifiers that `train` makes quickly."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# The shallow, wide classifier of Jordan 2024 ("94% on CIFAR-10 in 3.29 seconds"), which learns in few epochs.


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


# The guard: a shallow residual classifier, cheap enough to train on attacks with a CPU.


USUAL_WIDTH = 64
_PEAK_SHARE = 1 / 4


def _layer(width_in: int, width: int) -> nn.Sequential:
    # A smooth activation gives the training's attack better gradients (Xie et al. 2020).
    return nn.Sequential(nn.Conv2d(width_in, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.SiLU())


class _Stage(nn.Module):
    """Halves the resolution, widens, and adds a residual branch of `depth` layers."""

    def __init__(self, width_in: int, width: int, depth: int) -> None:
        super().__init__()
        self.widen = _layer(width_in, width)
        self.branch = nn.Sequential(*(_layer(width, width) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.widen(functional.avg_pool2d(x, 2, ceil_mode=True))
        return x + self.branch(x)


class GuardNet(nn.Module):
    """Normalised images to logits. Its first layers work on 2 × 2 cells."""

    def __init__(self, classes: int, channels: int = 3, width: int = USUAL_WIDTH) -> None:
        super().__init__()
        first, second, third = width, 2 * width, 4 * width
        self.stem = nn.Sequential(_layer(4 * channels, first), _layer(first, first))
        self.stages = nn.Sequential(_Stage(first, second, 2), _Stage(second, third, 1))
        self.head = nn.Linear(third, classes)

    def forward(self, x: Tensor) -> Tensor:
        cells = functional.pixel_unshuffle(functional.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2)), 2)
        features = self.stages(self.stem(cells))
        return self.head(features.mean((2, 3)) + _PEAK_SHARE * features.amax((2, 3)))


# LeNet in the form that Madry et al. 2018 use for MNIST: two convolutions and two dense layers.


_HIDDEN = 256


class LeNet(nn.Module):
    def __init__(self, classes: int, channels: int, size: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 32, 5, padding=2)
        self.conv2 = nn.Conv2d(32, 64, 5, padding=2)
        self.hidden = nn.Linear(64 * (size // 4) ** 2, _HIDDEN)
        self.fc = nn.Linear(_HIDDEN, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.conv1(x), 2).relu()
        x = functional.max_pool2d(self.conv2(x), 2).relu()
        return self.fc(self.hidden(x.flatten(1)).relu())
