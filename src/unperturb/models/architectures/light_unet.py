"""A U-Net of convolutions, ReLUs and additions alone, which is cheap on photos and quantises well."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from unperturb.models.architectures.unet import mirrored


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        if not self.first.weight.is_meta:  # where it would import torch's compiler, for seconds
            nn.init.kaiming_normal_(self.first.weight)
        nn.init.zeros_(self.second.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x).relu_())


class LightUNet(nn.Module):
    """Images of any size to `outputs` planes of that size. Its first level works on 2 × 2 cells.

    Args:
        inputs: The channels that it takes.
        outputs: The channels that it gives.
        widths: The channels at each level. Each level has half the resolution of the one before.
        blocks: The residual blocks at each level, on the way down and again on the way up.
    """

    def __init__(self, inputs: int, outputs: int, widths: Sequence[int], blocks: Sequence[int]) -> None:
        super().__init__()
        self.stem = nn.Conv2d(4 * inputs, widths[0], 3, padding=1)
        levels = list(zip(widths, blocks, strict=True))
        self.encoders, self.decoders = (
            nn.ModuleList(nn.Sequential(*(_Block(width) for _ in range(count))) for width, count in side)
            for side in (levels, levels[:-1])
        )
        self.downs = nn.ModuleList(nn.Conv2d(a, b, 2, stride=2) for a, b in itertools.pairwise(widths))
        self.ups = nn.ModuleList(
            nn.ConvTranspose2d(b, a, 2, stride=2, bias=False) for a, b in itertools.pairwise(widths)
        )
        # A bias here, or in the ups, would be a pattern that repeats over the whole image.
        self.head = nn.Conv2d(widths[0], 4 * outputs, 3, padding=1, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, x: Tensor, shift: Tensor | None = None) -> Tensor:
        """`shift` is (batch, first width), and is added to the stem's output."""
        height, width = x.shape[2:]
        x = self.stem(functional.pixel_unshuffle(mirrored(x, 2 ** len(self.encoders)), 2))
        levels = [self.encoders[0](x if shift is None else x + shift[:, :, None, None])]
        for level, down in enumerate(self.downs):
            levels.append(self.encoders[level + 1](down(levels[-1])))
        x = levels.pop()
        for level in reversed(range(len(self.ups))):
            x = self.decoders[level](levels.pop() + self.ups[level](x))
        return functional.pixel_shuffle(self.head(x), 2)[:, :, :height, :width]


class LightDenoiser(nn.Module):
    """`(x, time) -> output` of x's shape. Only its first layer is told `time`, so it suits a few noise levels."""

    def __init__(self, channels: int, widths: Sequence[int], blocks: Sequence[int], time_scale: float) -> None:
        super().__init__()
        self.time_scale = time_scale
        self.shift = nn.Linear(1, widths[0], bias=False)
        self.unet = LightUNet(channels, channels, widths, blocks)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.unet(x, self.shift((self.time_scale * time[:, None]).to(x)))
