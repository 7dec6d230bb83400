"""The classifiers that papers' checkpoints hold and that `train` makes. Each takes normalised images to logits.

The ResNets' tensors have the names that their public checkpoints use.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_Block = Callable[[int, int, int], nn.Module]


def _blocks(block: _Block, width_in: int, width: int, stride: int, count: int) -> nn.Sequential:
    """One stage of a ResNet. Only its first block widens and strides."""
    return nn.Sequential(block(width_in, width, stride), *(block(width, width, 1) for _ in range(count - 1)))


def _wide_stages(block: _Block, name: str, depth: int, widening: int) -> list[nn.Module]:
    """The three stages of a WideResNet of 6n + 4 layers. Each keeps its blocks under `name`."""
    width = 16 * widening
    stages = ((16, width, 1), (width, 2 * width, 2), (2 * width, 4 * width, 2))
    return [nn.Sequential(OrderedDict({name: _blocks(block, *each, (depth - 4) // 6)})) for each in stages]


class _BasicBlock(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.added = width - width_in
        self.conv1 = nn.Conv2d(width_in, width, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.added:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added // 2, self.added // 2))
        return (x + residual).relu()


class CifarResNet(nn.Module):
    """Of He et al. 2015, §4.2, with 6n + 2 layers and shortcuts that have no weights. `blocks` is n."""

    def __init__(self, blocks: int, classes: int = 10, channels: int = 3) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _blocks(_BasicBlock, 16, 16, 1, blocks)
        self.layer2 = _blocks(_BasicBlock, 16, 32, 2, blocks)
        self.layer3 = _blocks(_BasicBlock, 32, 64, 2, blocks)
        self.linear = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())))
        return self.linear(x.mean((2, 3)))


class _Bottleneck(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        narrow = width // 4
        self.conv1 = nn.Conv2d(width_in, narrow, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(narrow)
        self.conv2 = nn.Conv2d(narrow, narrow, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(narrow)
        self.conv3 = nn.Conv2d(narrow, width, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(width)
        self.shortcut = nn.Sequential()
        if width_in != width:
            self.shortcut.extend([nn.Conv2d(width_in, width, 1, stride, bias=False), nn.BatchNorm2d(width)])

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.shortcut(x) + self.bn3(self.conv3(hidden))).relu()


class BottleneckResNet(nn.Module):
    """ResNet-50 as it is used on CIFAR: a 3 × 3 stem, and no pooling until the end. `blocks` counts each stage."""

    def __init__(self, blocks: Sequence[int], classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = _blocks(_Bottleneck, 64, 256, 1, blocks[0])
        self.layer2 = _blocks(_Bottleneck, 256, 512, 2, blocks[1])
        self.layer3 = _blocks(_Bottleneck, 512, 1024, 2, blocks[2])
        self.layer4 = _blocks(_Bottleneck, 1024, 2048, 2, blocks[3])
        self.linear = nn.Linear(2048, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer1(self.bn1(self.conv1(x)).relu())
        return self.linear(self.layer4(self.layer3(self.layer2(x))).mean((2, 3)))


class _WideBlock(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(width_in)
        self.conv1 = nn.Conv2d(width_in, width, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.convShortcut = None if width_in == width else nn.Conv2d(width_in, width, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu()
        shortcut = x if self.convShortcut is None else self.convShortcut(activated)
        return shortcut + self.conv2(self.bn2(self.conv1(activated)).relu())


class WideResNet(nn.Module):
    """Of Zagoruyko and Komodakis 2016. WRN-28-10 has `depth` 28 and `widening` 10."""

    def __init__(self, depth: int, widening: int, classes: int, channels: int = 3) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1, bias=False)
        self.block1, self.block2, self.block3 = _wide_stages(_WideBlock, "layer", depth, widening)
        self.bn1 = nn.BatchNorm2d(64 * widening)
        self.fc = nn.Linear(64 * widening, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(self.bn1(x).relu().mean((2, 3)))


class _SwishBlock(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        # As in TensorFlow, a convolution with stride 2 pads only the right and the bottom.
        self.padding = (1, 1, 1, 1) if stride == 1 else (0, 1, 0, 1)
        self.batchnorm_0 = nn.BatchNorm2d(width_in)
        self.conv_0 = nn.Conv2d(width_in, width, 3, stride, bias=False)
        self.batchnorm_1 = nn.BatchNorm2d(width)
        self.conv_1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.shortcut = None if width_in == width else nn.Conv2d(width_in, width, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        activated = functional.silu(self.batchnorm_0(x))
        hidden = self.conv_0(functional.pad(activated, self.padding))
        residual = self.conv_1(functional.silu(self.batchnorm_1(hidden)))
        return residual + (x if self.shortcut is None else self.shortcut(activated))


class SwishWideResNet(nn.Module):
    """The WideResNet with Swish of Gowal et al. 2020, as RobustBench's files name it."""

    def __init__(self, depth: int, widening: int, classes: int) -> None:
        super().__init__()
        self.init_conv = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.layer = nn.Sequential(*_wide_stages(_SwishBlock, "block", depth, widening))
        self.batchnorm = nn.BatchNorm2d(64 * widening)
        self.logits = nn.Linear(64 * widening, classes)

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"activation": "swish"}  # its tensors have the shapes of the ReLU network's

    def forward(self, x: Tensor) -> Tensor:
        return self.logits(functional.silu(self.batchnorm(self.layer(self.init_conv(x)))).mean((2, 3)))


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


def _airbench_stage(width_in: int, width: int) -> nn.Sequential:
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
    """With `mirror`, a trained one averages over the image and its mirror image."""

    def __init__(self, classes: int, channels: int = 3, *, mirror: bool = False) -> None:
        super().__init__()
        self.mirror = mirror
        self.whitening = _Whitening(channels)
        self.stages = nn.Sequential(*map(_airbench_stage, (8 * channels, *_WIDTHS), _WIDTHS))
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


class _GuardStage(nn.Module):
    """Halves the resolution, widens, and adds a residual branch of `depth` layers."""

    def __init__(self, width_in: int, width: int, depth: int) -> None:
        super().__init__()
        self.widen = _layer(width_in, width)
        self.branch = nn.Sequential(*(_layer(width, width) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.widen(functional.avg_pool2d(x, 2, ceil_mode=True))
        return x + self.branch(x)


class GuardNet(nn.Module):
    """Its first layers work on 2 × 2 cells."""

    def __init__(self, classes: int, channels: int = 3, width: int = USUAL_WIDTH) -> None:
        super().__init__()
        first, second, third = width, 2 * width, 4 * width
        self.stem = nn.Sequential(_layer(4 * channels, first), _layer(first, first))
        self.stages = nn.Sequential(_GuardStage(first, second, 2), _GuardStage(second, third, 1))
        self.head = nn.Linear(third, classes)

    def forward(self, x: Tensor) -> Tensor:
        cells = functional.pixel_unshuffle(functional.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2)), 2)
        features = self.stages(self.stem(cells))
        return self.head(features.mean((2, 3)) + _PEAK_SHARE * features.amax((2, 3)))


class LeNet(nn.Module):
    """In the form that Madry et al. 2018 use for MNIST: two convolutions and two dense layers."""

    def __init__(self, classes: int, channels: int, size: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 32, 5, padding=2)
        self.conv2 = nn.Conv2d(32, 64, 5, padding=2)
        self.hidden = nn.Linear(64 * (size // 4) ** 2, 256)
        self.fc = nn.Linear(256, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.conv1(x), 2).relu()
        x = functional.max_pool2d(self.conv2(x), 2).relu()
        return self.fc(self.hidden(x.flatten(1)).relu())
