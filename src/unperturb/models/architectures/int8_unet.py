"""Our two U-Nets in int8. Between the stem and the head, every activation is a byte."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb.models.architectures.int8_layers import Grid, Int8Conv
from unperturb.models.architectures.light_unet import LightUNet
from unperturb.models.architectures.replacing import with_parts
from unperturb.models.architectures.unet import UNet, mirrored


class _Ranges:
    """The least and greatest value of each channel that enters, and that leaves, each layer of a network."""

    def __init__(self, network: nn.Module, example: Sequence[Tensor]) -> None:
        self._seen: dict[tuple[nn.Module, str], tuple[Tensor, Tensor]] = {}
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) or hasattr(layer, "second"):
                layer.register_forward_hook(self._note)
        network(*example)

    def _note(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        for side, values in (("in", inputs[0]), ("out", output)):
            self._seen[layer, side] = values.amin((0, 2, 3)), values.amax((0, 2, 3))

    def grid(self, layers: Iterable[nn.Module], side: str = "in") -> Grid:
        lows, highs = zip(*(self._seen[layer, side] for layer in layers), strict=True)
        low, high = torch.stack(lows).amin(0), torch.stack(highs).amax(0)
        # No channel gets less than the mean range: one that the examples hardly stirred may do more on a photo.
        return Grid(torch.minimum(low, low.mean()), torch.maximum(high, high.mean()))


class _ReluBlock(nn.Module):
    def __init__(self, block: Any, stream: Grid, ranges: _Ranges) -> None:
        super().__init__()
        hidden = ranges.grid([block.second])
        self.first = Int8Conv(block.first.weight, None, stream, hidden)
        self.second = Int8Conv(block.second.weight, None, hidden, stream)

    def forward(self, x: Tensor, _embedding: Tensor | None) -> Tensor:
        return self.second.add_to(x, self.first(x))


class _SiluBlock(nn.Module):
    def __init__(self, block: Any, stream: Grid, ranges: _Ranges) -> None:
        super().__init__()
        self.stream, self.modulation = stream, block.modulation
        self.before_first, self.before_second = ranges.grid([block.first]), ranges.grid([block.second])
        self.hidden = ranges.grid([block.first], "out")
        self.first = Int8Conv(block.first.weight, None, self.before_first, self.hidden)
        self.second = Int8Conv(block.second.weight, None, self.before_second, stream)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, 1)
        hidden = self.first(self.before_first.encode(functional.silu(self.stream.decode(x), inplace=True)))
        hidden = functional.silu(self.hidden.decode(hidden, 1 + scale, shift), inplace=True)
        return self.second.add_to(x, self.before_second.encode(hidden))


class _Int8Levels(nn.Module):
    """What the two U-Nets share. All the residual sums of a level are on one grid."""

    def __init__(self, network: Any, ranges: _Ranges, block: type[_ReluBlock | _SiluBlock]) -> None:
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
            x = _through(self.decoders[level], _from_cells(up.add_to(_to_cells(levels.pop()), x)), embedding)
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


def _to_cells(x: Tensor) -> Tensor:
    """Each 2 × 2 cell as one position. Unlike `pixel_unshuffle`, it keeps a pixel's channels together."""
    batch, channels, height, width = x.shape
    rows = x.permute(0, 2, 3, 1).reshape(batch, height // 2, 2, width // 2, 2 * channels)
    return rows.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)


def _from_cells(x: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    rows = x.permute(0, 2, 3, 1).reshape(batch, height, width, 2, channels // 2).transpose(2, 3)
    return rows.reshape(batch, 2 * height, 2 * width, channels // 4).permute(0, 3, 1, 2)


class _Int8LightUNet(_Int8Levels):
    def __init__(self, network: LightUNet, ranges: _Ranges) -> None:
        super().__init__(network, ranges, _ReluBlock)

    def forward(self, x: Tensor, shift: Tensor | None = None) -> Tensor:
        return self.run(x, shift)


class _Int8UNet(_Int8Levels):
    def __init__(self, network: UNet, ranges: _Ranges) -> None:
        super().__init__(network, ranges, _SiluBlock)
        self.time_scale, self.embedding, self.log_gain = network.time_scale, network.embedding, network.log_gain

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        embedding = UNet.embed(cast(UNet, self), time)
        return self.run(x * self.log_gain(embedding).exp()[:, :, None, None], embedding=embedding)


_IN_INT8: dict[type, Any] = {LightUNet: _Int8LightUNet, UNet: _Int8UNet}


def can_quantise(network: nn.Module) -> bool:
    return any(type(part) in _IN_INT8 for part in network.modules())


def quantised(network: nn.Module, example: Sequence[Tensor]) -> nn.Module:
    """A copy whose U-Nets run in int8, on grids that hold what the arguments in `example` bring about."""
    network = copy.deepcopy(network)  # to take the hooks
    ranges = _Ranges(network, example)
    return with_parts(network, lambda part: kind(part, ranges) if (kind := _IN_INT8.get(type(part))) else None)
