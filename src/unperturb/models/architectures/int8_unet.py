"""Our two U-Nets in int8. Between the stem and the head, every activation is a byte."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from unperturb.models.architectures.int8_layers import Int8Conv, Quantiser, Ranges, from_cells, to_cells
from unperturb.models.architectures.unet import LightUNet, UNet, mirrored


class _ReluBlock(nn.Module):
    def __init__(self, block: Any, stream: Quantiser, ranges: Ranges) -> None:
        super().__init__()
        hidden = ranges.grid([block.second])
        self.first = Int8Conv(block.first.weight, None, stream, hidden)
        self.second = Int8Conv(block.second.weight, None, hidden, stream)

    def forward(self, x: Tensor, _embedding: Tensor | None) -> Tensor:
        return self.second.add_to(x, self.first(x))


class _SiluBlock(nn.Module):
    def __init__(self, block: Any, stream: Quantiser, ranges: Ranges) -> None:
        super().__init__()
        self.stream, self.modulation = stream, block.modulation
        self.before_first, self.before_second = ranges.grid([block.first]), ranges.grid([block.second])
        self.hidden = ranges.grid([block.first], "out")
        self.first = Int8Conv(block.first.weight, None, self.before_first, self.hidden)
        self.second = Int8Conv(block.second.weight, None, self.before_second, stream)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, 1)
        hidden = self.first(self.before_first.encode_silu(self.stream.decode(x)))
        return self.second.add_to(x, self.before_second.encode_silu(self.hidden.decode(hidden, 1 + scale, shift)))


class _Int8Levels(nn.Module):
    """What the two U-Nets share. All the residual sums of a level are on one grid."""

    def __init__(self, network: Any, ranges: Ranges, block: type[_ReluBlock | _SiluBlock]) -> None:
        super().__init__()
        sides = network.encoders, network.decoders
        streams = []
        for level in range(len(network.encoders)):
            blocks = [each for side in sides for group in side[level : level + 1] for each in group]
            readers = [*network.downs[level : level + 1], network.ups[level - 1] if level else network.head]
            streams.append(ranges.grid([*blocks, *readers]))
        self.entry, self.top = ranges.grid([network.stem]), streams[0]
        self.stem = Int8Conv(network.stem.weight, network.stem.bias, self.entry, self.top)
        self.stem_to_floats = Int8Conv(network.stem.weight, network.stem.bias, self.entry, None)
        self.encoders, self.decoders = (
            nn.ModuleList(
                nn.ModuleList(block(each, stream, ranges) for each in group)
                for group, stream in zip(side, streams, strict=False)
            )
            for side in sides
        )
        self.downs, self.ups = nn.ModuleList(), nn.ModuleList()
        for down, up, fine, coarse in zip(network.downs, network.ups, streams, streams[1:], strict=False):
            self.downs.append(Int8Conv(down.weight, down.bias, fine, coarse, stride=2))
            # The transposed convolution is one of 1 × 1 that gives a cell of 2 × 2.
            weight, bias = (
                up.weight.permute(2, 3, 1, 0).flatten(0, 2),
                None if up.bias is None else up.bias.repeat(4),
            )
            self.ups.append(Int8Conv(weight[:, :, None, None], bias, coarse, fine))
        self.head = Int8Conv(network.head.weight, network.head.bias, self.top, None)

    def run(self, x: Tensor, shift: Tensor | None = None, embedding: Tensor | None = None) -> Tensor:
        height, width = x.shape[2:]
        cells = self.entry.encode(_unshuffled(mirrored(x, 2 ** len(self.encoders))))
        if shift is None:
            x = self.stem(cells)
        else:  # rounded by itself, the shift would err alike in every cell, and that shows as a grid
            x = self.top.encode(self.stem_to_floats(cells) + shift[:, :, None, None])
        levels = [_through(self.encoders[0], x, embedding)]
        for level, down in enumerate(self.downs):
            levels.append(_through(self.encoders[level + 1], down(levels[-1]), embedding))
        x = levels.pop()
        for level in reversed(range(len(self.ups))):
            up: Any = self.ups[level]
            x = _through(self.decoders[level], from_cells(up.add_to(to_cells(levels.pop()), x)), embedding)
        return _shuffled(self.head(x))[:, :, :height, :width]


def _through(blocks: nn.Module, x: Tensor, embedding: Tensor | None) -> Tensor:
    for block in blocks.children():
        x = block(x, embedding)
    return x


def _unshuffled(x: Tensor) -> Tensor:
    """`pixel_unshuffle`, into the layout of the kernels. This and its inverse take half the time of torch's."""
    cells = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    return cells if torch.compiler.is_exporting() else cells.contiguous(memory_format=torch.channels_last)


def _shuffled(x: Tensor) -> Tensor:
    return x.unflatten(1, (-1, 2, 2)).permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)


class Int8LightUNet(_Int8Levels):
    def __init__(self, network: LightUNet, ranges: Ranges) -> None:
        super().__init__(network, ranges, _ReluBlock)

    def forward(self, x: Tensor, shift: Tensor | None = None) -> Tensor:
        return self.run(x, shift)


class Int8UNet(_Int8Levels):
    def __init__(self, network: UNet, ranges: Ranges) -> None:
        super().__init__(network, ranges, _SiluBlock)
        self.time_scale, self.embedding, self.log_gain = network.time_scale, network.embedding, network.log_gain

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        embedding = UNet.embed(cast(UNet, self), time)
        return self.run(x * self.log_gain(embedding).exp()[:, :, None, None], embedding=embedding)
