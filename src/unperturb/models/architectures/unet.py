"""The denoising network that `train` makes: small, and convolutional throughout, so it takes any size."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

_FREQUENCIES = 16
_EMBEDDING = 64


class _Block(nn.Module):
    """It has no normalisation, whose statistics would depend on the image's size and differ from tile to tile."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.modulation = nn.Linear(_EMBEDDING, 2 * width)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        for weight in (self.second.weight, *self.modulation.parameters()):
            nn.init.zeros_(weight)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, 1)
        hidden = self.first(functional.silu(x)) * (1 + scale) + shift
        return x + self.second(functional.silu(hidden))


def _run(blocks: nn.Module, x: Tensor, embedding: Tensor) -> Tensor:
    for block in blocks.children():
        x = block(x, embedding)
    return x


class UNet(nn.Module):
    """`(x, time) -> output` of x's shape. Its first level works on 2 × 2 cells, a quarter of the positions.

    Args:
        channels: Of the images.
        widths: The channels at each level. Each level has half the resolution of the one before.
        blocks: The residual blocks at each level, on the way down and again on the way up.
        time_scale: Brings the convention's `time` to a range of about one.
    """

    def __init__(self, channels: int, widths: Sequence[int], blocks: Sequence[int], time_scale: float) -> None:
        super().__init__()
        self.time_scale = time_scale
        self.embedding = nn.Sequential(
            nn.Linear(2 * _FREQUENCIES, _EMBEDDING), nn.SiLU(), nn.Linear(_EMBEDDING, _EMBEDDING), nn.SiLU()
        )
        # The VE convention does not scale its input, and nothing else here would.
        self.log_gain = nn.Linear(_EMBEDDING, 1)
        self.stem = nn.Conv2d(4 * channels, widths[0], 3, padding=1)
        levels = list(zip(widths, blocks, strict=True))
        self.encoders, self.decoders = (
            nn.ModuleList(nn.ModuleList(_Block(width) for _ in range(count)) for width, count in side)
            for side in (levels, levels[:-1])
        )
        self.downs = nn.ModuleList(nn.Conv2d(a, b, 2, stride=2) for a, b in itertools.pairwise(widths))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, stride=2) for a, b in itertools.pairwise(widths))
        self.head = nn.Conv2d(widths[0], 4 * channels, 3, padding=1)
        for weight in (*self.head.parameters(), *self.log_gain.parameters()):
            nn.init.zeros_(weight)

    def embed(self, time: Tensor) -> Tensor:
        frequencies = torch.logspace(0, 5, _FREQUENCIES, base=2, device=time.device, dtype=time.dtype)
        angles = self.time_scale * time[:, None] * frequencies
        return self.embedding(torch.cat([angles.cos(), angles.sin()], 1).to(self.log_gain.weight))

    def encode(self, x: Tensor, time: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each level's activations on the way down, and the embedding of `time`."""
        embedding = self.embed(time)
        x = mirrored(x, 2 ** len(self.encoders)) * self.log_gain(embedding).exp()[:, :, None, None]
        levels = [_run(self.encoders[0], self.stem(functional.pixel_unshuffle(x, 2)), embedding)]
        for level, down in enumerate(self.downs):
            levels.append(_run(self.encoders[level + 1], down(levels[-1]), embedding))
        return levels, embedding

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        height, width = x.shape[2:]
        levels, embedding = self.encode(x, time)
        x = levels.pop()
        for level in reversed(range(len(self.ups))):
            x = _run(self.decoders[level], levels.pop() + self.ups[level](x), embedding)
        return functional.pixel_shuffle(self.head(x), 2)[:, :, :height, :width]


def mirrored(x: Tensor, multiple: int) -> Tensor:
    """Extended to sides that are multiples. Torch's own reflection refuses to add more than the side."""
    for axis in (2, 3):
        length = x.shape[axis]
        if not torch.compiler.is_exporting() and (missing := -length % multiple) <= length:
            x = torch.cat([x, x.narrow(axis, length - missing, missing).flip(axis)], axis) if missing else x
        else:  # slower, but it serves every length, as a graph must
            places = torch.arange((length + multiple - 1) // multiple * multiple, device=x.device)
            folded = places % places.new_full((), 2 * length)  # the ONNX exporter has no `%` by a free length
            x = x.index_select(axis, torch.minimum(folded, 2 * length - 1 - folded))
    return x
