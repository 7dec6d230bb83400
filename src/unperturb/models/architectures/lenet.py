"""LeNet in the form that Madry et al. 2018 use for MNIST: two convolutions and two dense layers."""

from torch import Tensor, nn
from torch.nn import functional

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
