"""The wide residual network of Zagoruyko and Komodakis 2016. Tensors have the names that its public files use."""

from torch import Tensor, nn


class _Block(nn.Module):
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
        rest = (_Block(width, width, 1) for _ in range(blocks - 1))
        self.layer = nn.Sequential(_Block(width_in, width, stride), *rest)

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
