"""The guard: a shallow residual classifier, cheap enough to train on attacks with a CPU."""

from torch import Tensor, nn
from torch.nn import functional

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
