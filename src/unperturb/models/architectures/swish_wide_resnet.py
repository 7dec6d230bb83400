"""The WideResNet with Swish of Gowal et al. 2020. Tensors have the names that RobustBench's files use."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional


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
