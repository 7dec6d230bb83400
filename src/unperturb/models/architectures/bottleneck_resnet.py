"""The ResNet-50 of He et al. 2015 as it is used on CIFAR: a 3 × 3 stem, and no pooling until the end."""

from collections.abc import Sequence

from torch import Tensor, nn

_EXPANSION = 4


class _Block(nn.Module):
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


def _stage(width_in: int, narrow: int, stride: int, blocks: int) -> nn.Sequential:
    rest = (_Block(_EXPANSION * narrow, narrow, 1) for _ in range(blocks - 1))
    return nn.Sequential(_Block(width_in, narrow, stride), *rest)


class BottleneckResNet(nn.Module):
    """Normalised images to logits. `blocks` counts each of four stages: 3, 4, 6 and 3 in ResNet-50."""

    def __init__(self, blocks: Sequence[int], classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = _stage(64, 64, 1, blocks[0])
        self.layer2 = _stage(256, 128, 2, blocks[1])
        self.layer3 = _stage(512, 256, 2, blocks[2])
        self.layer4 = _stage(1024, 512, 2, blocks[3])
        self.linear = nn.Linear(2048, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer1(self.bn1(self.conv1(x)).relu())
        return self.linear(self.layer4(self.layer3(self.layer2(x))).mean((2, 3)))
