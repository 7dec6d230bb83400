"""Layers from bytes to bytes, and our own U-Nets made of them.

They run by oneDNN's kernels in torch, and become quantised operators in an ONNX graph.
"""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb.models.architectures.unet import UNet, mirrored, through

# Without VNNI, a CPU adds two products of a byte and a weight in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64
_MIDDLE = 128
_SHAPES_KEPT = 4
_USUAL_BATCH = 16  # its layout of the weights suits every batch of several images


class Quantiser(nn.Module):
    """What bytes stand for: `value = step * (byte - zero)`, with a step for each channel and one zero."""

    step: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        """The finest grid that holds each channel from `low` to `high`."""
        super().__init__()
        below, above = (-low).clamp_min(0), high.clamp_min(1e-6)
        share = (below.sum() / (below + above).sum()).nan_to_num().item()
        self.zero = min(max(round(255 * share), 1), 254) if share else 0
        step = torch.maximum(above / (255 - self.zero), below / max(self.zero, 1))
        self.register_buffer("step", step[:, None, None])
        self._per_step, self._half_past_zero = 1 / self.step, torch.full_like(self.step, self.zero + 0.5)

    def encode(self, values: Tensor, *, overwrite: bool = False) -> Tensor:
        """With `overwrite`, `values` serve as its scratch space."""
        if torch.compiler.is_exporting():
            return _quantise(values * self._per_step, self.zero)
        levels = torch.addcmul(
            self._half_past_zero, values, self._per_step, out=values if overwrite else None
        ).clamp_(0, 255)
        return levels.to(torch.int16).to(torch.uint8)  # three times as fast as one cast

    def encode_silu(self, values: Tensor) -> Tensor:
        """It overwrites `values`."""
        return self.encode(functional.silu(values, inplace=True), overwrite=True)

    def decode(self, x: Tensor, gain: Tensor | float = 1, shift: Tensor | float = 0) -> Tensor:
        """`gain * value + shift`."""
        factor = gain * self.step
        if torch.compiler.is_exporting():
            return _dequantise(x, self.zero) * factor + shift
        values = x.float()
        return torch.addcmul(shift - self.zero * factor, values, factor, out=values)


class Ranges:
    """The least and greatest value of each channel that enters, and that leaves, each layer of a network."""

    def __init__(self, network: nn.Module, example: Sequence[Tensor]) -> None:
        self._seen: dict[tuple[nn.Module, str], tuple[Tensor, Tensor]] = {}
        with ExitStack() as hooks:
            for layer in network.modules():
                if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear) or hasattr(layer, "second"):
                    hooks.enter_context(layer.register_forward_hook(self._note))
            network(*example)

    def _note(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        for side, values in (("in", inputs[0]), ("out", output)):
            rows = (values if isinstance(layer, nn.Linear) else values.movedim(1, -1)).flatten(0, -2)
            self._seen[layer, side] = rows.amin(0), rows.amax(0)

    def __contains__(self, layer: nn.Module) -> bool:
        return (layer, "in") in self._seen

    def grid(self, layers: Iterable[nn.Module], side: str = "in", headroom: float = 1) -> Quantiser:
        lows, highs = zip(*(self._seen[layer, side] for layer in layers), strict=True)
        low, high = headroom * torch.stack(lows).amin(0), headroom * torch.stack(highs).amax(0)
        # No channel gets less than the mean range: one that the examples hardly stirred may do more on a photo.
        return Quantiser(torch.minimum(low, low.mean()), torch.maximum(high, high.mean()))


class Int8Conv(nn.Module):
    """A convolution from bytes on the grid `source` to bytes on `target`, or to floats if there is none.

    Results beyond the grid are clipped, so a target whose zero is 0 applies a ReLU.
    """

    weight: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        source: Quantiser,
        target: Quantiser | None,
        stride: int = 1,
        padding: int | None = None,
    ) -> None:
        super().__init__()
        self._stride, self._padding = stride, (weight.shape[2] - 1) // 2 if padding is None else padding
        self._source_zero, self._target_zero = source.zero, None if target is None else target.zero
        # The grids' steps go into the weights, so the kernel needs only one factor for each output channel.
        weight = weight * source.step
        unit = weight.abs().amax((1, 2, 3)).clamp_min(1e-12) / _LARGEST_WEIGHT
        whole = _rounded(weight / unit[:, None, None, None]).to(torch.int8).contiguous()
        offset = torch.zeros_like(unit) if bias is None else (bias / unit).round().clamp(-(2**30), 2**30)
        self.register_buffer("weight", whole)
        # A convolution that gives whole cells has each channel of its target several times.
        steps = 1 if target is None else target.step.flatten().repeat(len(unit) // len(target.step))
        self.register_buffer("scale", unit / steps)
        self.register_buffer("bias", offset.int())
        # The kernel is a sixth faster if it knows of no zeros, so they are in its bias.
        self._added = self.scale * (offset - source.zero * whole.sum((1, 2, 3)))
        self._biased = self._added + (self._target_zero or 0)
        self._geometry = [stride] * 2, [0 if source.zero else self._padding] * 2, [1, 1], 1
        self._kernel = lru_cache(_SHAPES_KEPT)(partial(_packed, whole, self.scale, self._geometry))

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            values = self._in_graph(x)
            return values if self._target_zero is None else _quantise(values, self._target_zero)
        dtype = torch.float32 if self._target_zero is None else torch.uint8
        return torch.ops.onednn.qconv_pointwise(
            *self._operands(x), self._biased, *self._geometry, 1.0, 0, dtype, "none", [], ""
        )

    def add_to(self, total: Tensor, x: Tensor) -> Tensor:
        """`total` plus the convolution of `x`. It may overwrite `total`, which is on the target's grid."""
        assert self._target_zero is not None
        if torch.compiler.is_exporting():
            term = _dequantise(_quantise(self._in_graph(x), _MIDDLE), _MIDDLE)
            return _quantise(_dequantise(total, self._target_zero) + term, self._target_zero)
        total = total.contiguous(memory_format=torch.channels_last)
        summed: tuple[Any, ...] = (1.0, 0, torch.uint8, 1.0, 0, "sum", 1.0, "none", [], "")
        return torch.ops.onednn.qconv2d_pointwise.binary(
            *self._operands(x), total, self._added, *self._geometry, *summed
        )

    def _operands(self, x: Tensor) -> tuple[Any, ...]:
        x = x.contiguous(memory_format=torch.channels_last)
        if self._source_zero and self._padding:
            x = functional.pad(x, [self._padding] * 4, value=self._source_zero)
        return x, *self._kernel((1 if len(x) == 1 else _USUAL_BATCH, *x.shape[1:]))

    def _in_graph(self, x: Tensor) -> Tensor:
        weight, bias = (
            _onnx("DequantizeLinear", each, self.scale, None, axis=0) for each in (self.weight, self.bias)
        )
        return functional.conv2d(_dequantise(x, self._source_zero), weight, bias, self._stride, self._padding)


def _packed(weight: Tensor, scale: Tensor, geometry: Sequence[Any], shape: Sequence[int]) -> tuple[Any, ...]:
    """oneDNN's layout of the weights depends on the input's shape. Another layout is converted in each call."""
    packed = torch.ops.onednn.qconv_prepack(weight, scale, 1.0, 0, *geometry, list(shape))
    return 1.0, 0, packed, scale, torch.zeros(len(scale), dtype=torch.long)


@cache
def kernels_work() -> bool:
    """`torch.ops.onednn` is private, so a convolution with a known result is tried before any is relied on."""
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        x, weight = torch.arange(72).reshape(1, 2, 6, 6), (torch.arange(36.0) % 3 - 1).reshape(2, 2, 3, 3) * 64
        source, target = (
            Quantiser(torch.full((2,), -128.0 * step), torch.full((2,), 127.0 * step)) for step in (1, 2048)
        )
        expected, given = functional.conv2d(x - 128.0, weight, padding=1), x.to(torch.uint8)
        try:
            floats, bytes_ = Int8Conv(weight, None, source, None), Int8Conv(weight, None, source, target)
            added = bytes_.add_to(torch.full_like(given, 100), given)
            errors = (
                floats(given) - expected,
                bytes_(given) - expected / 2048 - 128,
                added - expected / 2048 - 100,
            )
        except (AttributeError, RuntimeError, TypeError):
            return False
    return all(error.abs().max() <= 0.51 for error in errors)


def to_cells(x: Tensor) -> Tensor:
    """Each 2 × 2 cell as one position. Unlike `pixel_unshuffle`, it keeps a pixel's channels together."""
    batch, channels, height, width = x.shape
    rows = x.permute(0, 2, 3, 1).reshape(batch, height // 2, 2, width // 2, 2 * channels)
    return rows.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)


def from_cells(x: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    rows = x.permute(0, 2, 3, 1).reshape(batch, height, width, 2, channels // 2).transpose(2, 3)
    return rows.reshape(batch, 2 * height, 2 * width, channels // 4).permute(0, 3, 1, 2)


def _rounded(weight: Tensor) -> Tensor:
    """Whole numbers that keep each kernel's sum, so that the errors cancel where neighbouring pixels are alike."""
    taps = weight.flatten(2).clamp(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
    below = taps.floor()
    remainders = taps - below
    # The largest remainders go up. For so few taps, comparing each pair is far faster than sorting.
    planes = remainders.movedim(2, 0).contiguous()
    ranks = torch.zeros_like(planes, dtype=torch.uint8)
    for first, second in itertools.combinations(range(len(planes)), 2):
        is_ahead = (planes[first] >= planes[second]).view(torch.uint8)
        ranks[first] += 1 - is_ahead
        ranks[second] += is_ahead
    return (below + (ranks.movedim(0, 2) < remainders.sum(2, keepdim=True).round())).view(weight.shape)


def _quantise(values: Tensor, zero: int) -> Tensor:
    return _onnx("QuantizeLinear", values, torch.tensor(1.0), torch.tensor(zero, dtype=torch.uint8))


def _dequantise(x: Tensor, zero: int) -> Tensor:
    return _onnx("DequantizeLinear", x, torch.tensor(1.0), torch.tensor(zero, dtype=torch.uint8))


def _onnx(operator: str, x: Tensor, scale: Tensor, zero: Tensor | None, **attributes: int) -> Tensor:
    dtype = torch.uint8 if operator == "QuantizeLinear" else torch.float32
    inputs = [x, scale, torch.zeros_like(scale, dtype=x.dtype) if zero is None else zero]
    return torch.onnx.ops.symbolic(operator, inputs, dict(attributes), dtype=dtype, shape=x.shape)


# Our two U-Nets. Between the stem and the head, every activation is a byte.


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


class Int8Levels(nn.Module):
    """A `LightUNet`, or the levels of a `UNet`. All the residual sums of a level are on one grid.

    `shifted` says whether each call brings a shift to add to the stem's output.
    """

    def __init__(self, network: Any, ranges: Ranges, *, shifted: bool = False) -> None:
        super().__init__()
        block = _SiluBlock if isinstance(network, UNet) else _ReluBlock
        sides = network.encoders, network.decoders
        streams = []
        for level in range(len(network.encoders)):
            blocks = [each for side in sides for group in side[level : level + 1] for each in group]
            readers = [*network.downs[level : level + 1], network.ups[level - 1] if level else network.head]
            streams.append(ranges.grid([*blocks, *readers]))
        self.entry, self.top = ranges.grid([network.stem]), streams[0]
        # Rounded by itself, a shift would err alike in every cell, and that shows as a grid. So it joins floats.
        self.stem = Int8Conv(network.stem.weight, network.stem.bias, self.entry, None if shifted else self.top)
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
            weight = up.weight.permute(2, 3, 1, 0).flatten(0, 2)[:, :, None, None]
            self.ups.append(Int8Conv(weight, None if up.bias is None else up.bias.repeat(4), coarse, fine))
        self.head = Int8Conv(network.head.weight, network.head.bias, self.top, None)

    def forward(self, x: Tensor, shift: Tensor | None = None, embedding: Tensor | None = None) -> Tensor:
        height, width = x.shape[2:]
        x = self.stem(self.entry.encode(_unshuffled(mirrored(x, 2 ** len(self.encoders)))))
        if shift is not None:
            x = self.top.encode(x + shift[:, :, None, None])
        levels = [through(self.encoders[0], x, embedding)]
        for level, down in enumerate(self.downs):
            levels.append(through(self.encoders[level + 1], down(levels[-1]), embedding))
        x = levels.pop()
        for level in reversed(range(len(self.ups))):
            up: Any = self.ups[level]
            x = through(self.decoders[level], from_cells(up.add_to(to_cells(levels.pop()), x)), embedding)
        return _shuffled(self.head(x))[:, :, :height, :width]


class Int8UNet(nn.Module):
    def __init__(self, network: UNet, ranges: Ranges) -> None:
        super().__init__()
        self.levels = Int8Levels(network, ranges)
        self.time_scale, self.embedding, self.log_gain = network.time_scale, network.embedding, network.log_gain

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        embedding = UNet.embed(cast(UNet, self), time)
        return self.levels(x * self.log_gain(embedding).exp()[:, :, None, None], embedding=embedding)


def _unshuffled(x: Tensor) -> Tensor:
    """`pixel_unshuffle`, into the layout of the kernels. This and its inverse take half the time of torch's."""
    if torch.compiler.is_exporting():
        return functional.pixel_unshuffle(x, 2)
    cells = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 1, 3, 5, 2, 4).flatten(1, 3)
    return cells.contiguous(memory_format=torch.channels_last)


def _shuffled(x: Tensor) -> Tensor:
    if torch.compiler.is_exporting():
        return functional.pixel_shuffle(x, 2)
    return x.unflatten(1, (-1, 2, 2)).permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)
