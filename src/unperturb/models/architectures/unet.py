"""The denoisers and the remover that `train` makes: small, and convolutional throughout, so they take any size."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.tensors import at_least_float32, sent_to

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


def through(blocks: nn.Module, x: Tensor, embedding: Tensor | None) -> Tensor:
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
        levels = [through(self.encoders[0], self.stem(functional.pixel_unshuffle(x, 2)), embedding)]
        for level, down in enumerate(self.downs):
            levels.append(through(self.encoders[level + 1], down(levels[-1]), embedding))
        return levels, embedding

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        height, width = x.shape[2:]
        levels, embedding = self.encode(x, time)
        x = levels.pop()
        for level in reversed(range(len(self.ups))):
            x = through(self.decoders[level], levels.pop() + self.ups[level](x), embedding)
        return functional.pixel_shuffle(self.head(x), 2)[:, :, :height, :width]


def mirrored(x: Tensor, multiple: int) -> Tensor:
    """Extended to sides that are multiples. Torch's own reflection refuses to add more than the side."""
    for axis in (2, 3):
        length = x.shape[axis]
        if not isinstance(length, torch.SymInt) and (missing := -length % multiple) <= length:
            x = torch.cat([x, x.narrow(axis, length - missing, missing).flip(axis)], axis) if missing else x
        else:  # slower, but it serves every length, as a graph must
            # Gathering is slow, so it starts at the last pixel. With that one, there is always some to gather.
            places = torch.arange(length - 1, (length + multiple - 1) // multiple * multiple, device=x.device)
            folded = places % places.new_full((), 2 * length)  # the ONNX exporter has no `%` by a free length
            end = x.index_select(axis, torch.minimum(folded, 2 * length - 1 - folded))
            x = torch.cat([x.narrow(axis, 0, length - 1), end], axis)
    return x


# A U-Net of convolutions, ReLUs and additions alone, which is cheap on photos and quantises well.


class _LightBlock(nn.Module):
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
            nn.ModuleList(nn.Sequential(*(_LightBlock(width) for _ in range(count))) for width, count in side)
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


# The remover: a network that sees an image with no noise added, and estimates the attack in it.

# Brightness and two colour differences. Photos have little fine detail in colour, and attacks have much.
_COLOUR_GAINS = ((5.0, 5.0, 5.0), (16.0, 0.0, -16.0), (9.0, -18.0, 9.0))
_GREY_GAIN = ((12.0,),)
_MOST_DETAIL = 4.0
_USUAL_ATTACK = 0.05


class Remover(nn.Module):
    """Images in [-1, 1] to the attack that is thought to be in them, in the same units.

    An attack is a few grey levels, so the network is also given the image's fine detail, amplified. That makes it
    learn faster, and keeps the attack above the rounding of int8.
    """

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.unet = LightUNet(2 * channels, channels, widths, [1] * len(widths))

    def forward(self, x: Tensor) -> Tensor:
        return _USUAL_ATTACK * self.unet(torch.cat([x, fine_detail(x)], 1))


def fine_detail(x: Tensor) -> Tensor:
    """Each pixel less the mean of the 3 × 3 around it, in opponent colours, amplified and clipped."""
    # Sums, since a convolution's last bits depend on the batch, and rounding to int8 would magnify that.
    padded = functional.pad(at_least_float32(x), (1, 1, 1, 1), mode="replicate")
    rows = padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]
    fine = x - (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9
    gains = sent_to(fine, _GREY_GAIN if x.shape[1] == 1 else _COLOUR_GAINS)[:, :, None, None]
    first, *rest = (gains[:, plane] * fine[:, plane : plane + 1] for plane in range(x.shape[1]))
    return sum(rest, first).clamp(-_MOST_DETAIL, _MOST_DETAIL).to(x)


class WithRemover(nn.Module):
    """A denoising network and its remover, which are trained and stored together. A call goes to the first."""

    def __init__(self, denoising: nn.Module, remover: Remover) -> None:
        super().__init__()
        self.denoising, self.remover = denoising, remover

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.denoising(x, time)
