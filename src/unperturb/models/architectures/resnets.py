"""The residual classifiers of purification papers. Tensors have the names that their checkpoints use."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

# The CIFAR ResNet of He et al. 2015, §4.2: 6n + 2 layers, with shortcuts that have no weights.


class _BasicBlock(nn.Module):
    def __init__(self, width_in: int, width: int) -> None:
        super().__init__()
        self.added = width - width_in
        self.conv1 = nn.Conv2d(width_in, width, 3, stride=2 if self.added else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.added:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added // 2, self.added // 2))
        return (x + residual).relu()


def _basic_stage(width_in: int, width: int, blocks: int) -> nn.Sequential:
    return nn.Sequential(_BasicBlock(width_in, width), *(_BasicBlock(width, width) for _ in range(blocks - 1)))


class CifarResNet(nn.Module):
    """Normalised images to logits. `blocks` is n: 3 for ResNet-20, 9 for ResNet-56."""

    def __init__(self, blocks: int, classes: int = 10, channels: int = 3) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _basic_stage(16, 16, blocks)
        self.layer2 = _basic_stage(16, 32, blocks)
        self.layer3 = _basic_stage(32, 64, blocks)
        self.linear = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())))
        return self.linear(x.mean((2, 3)))


# The ResNet-50 of He et al. 2015 as it is used on CIFAR: a 3 × 3 stem, and no pooling until the end.


_EXPANSION = 4


class _Bottleneck(nn.Module):
    def __init__(self, width_in: int, narrow: int, stride: int) -> None:
        super().__init__()
        width = _EXPANSION * narrow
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


def _bottleneck_stage(width_in: int, narrow: int, stride: int, blocks: int) -> nn.Sequential:
    rest = (_Bottleneck(_EXPANSION * narrow, narrow, 1) for _ in range(blocks - 1))
    return nn.Sequential(_Bottleneck(width_in, narrow, stride), *rest)


class BottleneckResNet(nn.Module):
    """Normalised images to logits. `blocks` counts each of four stages: 3, 4, 6 and 3 in ResNet-50."""

    def __init__(self, blocks: Sequence[int], classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = _bottleneck_stage(64, 64, 1, blocks[0])
        self.layer2 = _bottleneck_stage(256, 128, 2, blocks[1])
        self.layer3 = _bottleneck_stage(512, 256, 2, blocks[2])
        self.layer4 = _bottleneck_stage(1024, 512, 2, blocks[3])
        self.linear = nn.Linear(2048, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer1(self.bn1(self.conv1(x)).relu())
        return self.linear(self.layer4(self.layer3(self.layer2(x))).mean((2, 3)))


# The wide residual network of Zagoruyko and Komodakis 2016. Tensors have the names that its public files use.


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


class _Group(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int, blocks: int) -> None:
        super().__init__()
        rest = (_WideBlock(width, width, 1) for _ in range(blocks - 1))
        self.layer = nn.Sequential(_WideBlock(width_in, width, stride), *rest)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


class WideResNet(nn.Module):
    """Normalised images to logits. `depth` is 6n + 4: WRN-28-10 has depth 28 and `widening` 10."""

    def __init__(self, depth: int, widening: int, classes: int, channels: int = 3) -> None:
        super().__init__()
        blocks, width = (depth - 4) // 6, 16 * widening
        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1, bias=False)
        self.block1 = _Group(16, width, 1, blocks)
        self.block2 = _Group(width, 2 * width, 2, blocks)
        self.block3 = _Group(2 * width, 4 * width, 2, blocks)
        self.bn1 = nn.BatchNorm2d(4 * width)
        self.fc = nn.Linear(4 * width, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(self.bn1(x).relu().mean((2, 3)))


# The WideResNet with Swish of Gowal et al. 2020. Tensors have the names that RobustBench's files use.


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


class _SwishGroup(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int, blocks: int) -> None:
        super().__init__()
        rest = (_SwishBlock(width, width, 1) for _ in range(blocks - 1))
        self.block = nn.Sequential(_SwishBlock(width_in, width, stride), *rest)

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x)


class SwishWideResNet(nn.Module):
    """Normalised images to logits. `depth` is 6n + 4: WRN-70-16 has depth 70 and `widening` 16."""

    def __init__(self, depth: int, widening: int, classes: int) -> None:
        super().__init__()
        blocks, width = (depth - 4) // 6, 16 * widening
        self.init_conv = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.layer = nn.Sequential(
            _SwishGroup(16, width, 1, blocks),
            _SwishGroup(width, 2 * width, 2, blocks),
            _SwishGroup(2 * width, 4 * width, 2, blocks),
        )
        self.batchnorm = nn.BatchNorm2d(4 * width)
        self.logits = nn.Linear(4 * width, classes)

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"activation": "swish"}  # its tensors have the shapes of the ReLU network's

    def forward(self, x: Tensor) -> Tensor:
        return self.logits(functional.silu(self.batchnorm(self.layer(self.init_conv(x)))).mean((2, 3)))
