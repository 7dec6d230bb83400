"""The U-Net of the papers' checkpoints, in four families that differ in their layers.

They are DDPM++ and NCSN++ (Song et al. 2021), and Improved DDPM and ADM (Nichol and Dhariwal 2021).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from unperturb.errors import UnperturbError

Resampling = Literal["down", "up"] | None

SMALL_MAP = 256  # pixels. Up to here, a CPU multiplies whole attention matrices faster than in blocks
# From this many pixels, a block is recomputed in the backward pass. At 256 pixels a side, the activations
# of the two finest levels are most of the memory, and a step of Heun's method holds two calls' worth.
_LARGE_MAP = 128 * 128


@dataclass(frozen=True, kw_only=True)
class Family:
    """What tells the architectures apart. The defaults are those of DDPM++.

    Attributes:
        taps: The resampling filter along one axis.
        pyramid: Whether the input also reaches each lower level directly.
        gain: Multiplies each residual sum.
        narrowest_group: A normalisation has 32 groups, or fewer to give each this many channels.
        epsilon: Added to a normalisation's variance.
        cosines_first: The order of the time's features.
        modulated: Whether time scales and shifts a block's normalised activations, or is added before.
        projects_resampled: Whether a resampling block's shortcut has weights.
        attends_every_block: In the decoder. Otherwise only a level's last block is followed by attention.
        resamples_in_blocks: Otherwise a lone convolution leads from one level to the next.
    """

    taps: tuple[int, ...] = (1, 1)
    pyramid: bool = False
    gain: float = math.sqrt(0.5)
    narrowest_group: int = 4
    epsilon: float = 1e-6
    cosines_first: bool = False
    modulated: bool = False
    projects_resampled: bool = True
    attends_every_block: bool = False
    resamples_in_blocks: bool = True

    def norm(self, width: int) -> nn.GroupNorm:
        groups = min(32, width // self.narrowest_group)
        if not groups or width % groups:
            raise UnperturbError(f"a layer of {width} channels cannot be normalised in equal groups")
        return nn.GroupNorm(groups, width, self.epsilon)

    def merged(self, shortcut: Tensor, residual: Tensor) -> Tensor:
        return shortcut + residual if self.gain == 1 else (shortcut + residual).mul_(self.gain)

    def filter(self) -> list[list[float]]:
        return [[row * column / sum(self.taps) ** 2 for column in self.taps] for row in self.taps]

    def kernels(self, x: Tensor) -> Tensor:
        """The filter, once for each channel of `x`."""
        return x.new_tensor(self.filter()).repeat(x.shape[1], 1, 1, 1)

    def resampled(self, x: Tensor, resampling: Resampling) -> Tensor:
        if resampling is None:
            return x
        if self.taps == (1, 1):
            return (
                functional.avg_pool2d(x, 2) if resampling == "down" else functional.interpolate(x, scale_factor=2)
            )
        padding, groups = len(self.taps) // 2 - 1, x.shape[1]
        if resampling == "down":
            return functional.conv2d(x, self.kernels(x), stride=2, padding=padding, groups=groups)
        # Three quarters of the doubled grid are zeros before filtering.
        return functional.conv_transpose2d(x, 4 * self.kernels(x), stride=2, padding=padding, groups=groups)


DDPM_PP = Family()
NCSN_PP = Family(taps=(1, 3, 3, 1), pyramid=True)
ADM = Family(
    gain=1,
    narrowest_group=1,
    epsilon=1e-5,
    cosines_first=True,
    modulated=True,
    projects_resampled=False,
    attends_every_block=True,
)
IMPROVED_DDPM = replace(ADM, resamples_in_blocks=False)


class TimeEmbedding(nn.Module):
    """Its `frequencies` are not a buffer: angles reach hundreds of radians, which half precision would scramble."""

    def __init__(self, family: Family, frequencies: Sequence[float], width: int) -> None:
        super().__init__()
        self.family, self.frequencies = family, frequencies
        self.first = nn.Linear(2 * len(frequencies), width)
        self.second = nn.Linear(width, width)

    def forward(self, time: Tensor) -> Tensor:
        angles = time[:, None] * time.new_tensor(self.frequencies)
        waves = [angles.cos(), angles.sin()] if self.family.cosines_first else [angles.sin(), angles.cos()]
        hidden = self.first(torch.cat(waves, 1).to(self.first.weight))
        return functional.silu(self.second(functional.silu(hidden)))


class Block(nn.Module):
    def __init__(self, family: Family, width_in: int, width: int, embedding: int, resampling: Resampling) -> None:
        super().__init__()
        self.family, self.resampling = family, resampling
        self.norm_in = family.norm(width_in)
        self.conv_in = nn.Conv2d(width_in, width, 3, padding=1)
        self.time = nn.Linear(embedding, 2 * width if family.modulated else width)
        self.norm_out = family.norm(width)
        self.conv_out = nn.Conv2d(width, width, 3, padding=1)
        projects = width_in != width or (resampling is not None and family.projects_resampled)
        self.shortcut = nn.Conv2d(width_in, width, 1) if projects else None

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        hidden = self.conv_in(self.family.resampled(functional.silu(self.norm_in(x)), self.resampling))
        time = self.time(embedding)[:, :, None, None]
        if self.family.modulated:
            scale, shift = time.chunk(2, 1)
            hidden = (self.norm_out(hidden) * (1 + scale)).add_(shift)
        else:
            hidden = self.norm_out(hidden.add_(time))
        x = self.family.resampled(x, self.resampling)
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return self.family.merged(shortcut, self.conv_out(functional.silu(hidden)))


class ResamplingConvolution(nn.Conv2d):
    """Halves a map by its stride, or doubles it by repeating each pixel first."""

    def __init__(self, width: int, resampling: Resampling) -> None:
        super().__init__(width, width, 3, stride=2 if resampling == "down" else 1, padding=1)
        self.resampling = resampling

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(functional.interpolate(x, scale_factor=2) if self.resampling == "up" else x)


class Attention(nn.Module):
    """Over a map's pixels. The rows of `qkv` are all the queries, head by head, then the keys, then the values."""

    def __init__(self, family: Family, width: int, heads: int) -> None:
        super().__init__()
        if not heads or width % heads:
            raise UnperturbError(f"a layer of {width} channels cannot be split into equal attention heads")
        self.family, self.width, self.heads = family, width, heads
        self.norm = family.norm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).mT.contiguous()
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if x.is_cpu and self.heads == 1 and tokens.shape[1] <= SMALL_MAP:
            mixed = torch.softmax(query @ key.mT / math.sqrt(self.width), dim=-1) @ value
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value)
        return self.family.merged(x, self.out(mixed.transpose(1, 2).flatten(2)).mT.unflatten(2, x.shape[2:]))


class Pyramid(nn.Module):
    """Merges `above`, which has twice the resolution, into `x`."""

    def __init__(self, family: Family, width_above: int, width: int) -> None:
        super().__init__()
        self.family = family
        # The filter's padding comes before the convolution too, so that its border holds real values.
        self.conv = nn.Conv2d(width_above, width, 3, padding=len(family.taps) // 2)

    def forward(self, x: Tensor, above: Tensor) -> Tensor:
        halved = functional.conv2d(self.conv(above), self.family.kernels(x), stride=2, groups=x.shape[1])
        return self.family.merged(x, halved)


@dataclass(frozen=True, kw_only=True)
class ResearchUNetConfig:
    """A network's dimensions.

    Attributes:
        family: Its kind of layers.
        size: The side of the images that it was trained on.
        frequencies: Of the time's features, in radians.
        embedding: The width of the time's embedding.
        stem: The width of the first convolution.
        widths: The channels at each level. Each level has half the resolution of the one before.
        blocks: At each level on the way down. There is one more on the way up.
        attended: The levels that have attention, counted from 0. The middle always has it.
        head_width: The channels of an attention head, or None if their number is fixed.
        heads: That number.
        channels: Of the images.
        learned_variance: Whether the last convolution gives a variance too, which is dropped.
    """

    family: Family
    size: int
    frequencies: tuple[float, ...]
    embedding: int
    stem: int
    widths: tuple[int, ...]
    blocks: int
    attended: tuple[int, ...]
    head_width: int | None = None
    heads: int = 1
    channels: int = 3
    learned_variance: bool = False


def falling_frequencies(count: int, *, endpoint: bool) -> tuple[float, ...]:
    """A geometric series from 1 to 1/10,000, which is its last term only with `endpoint`."""
    return tuple(10_000 ** (-index / max(1, count - endpoint)) for index in range(count))


class ResearchUNet(nn.Module):
    """`(x, time) -> output` of x's shape.

    The stem and each stage of `encoder` leave their output on a stack. Each stage of `decoder` takes one back.
    """

    def __init__(self, config: ResearchUNetConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = TimeEmbedding(config.family, config.frequencies, config.embedding)
        self.stem = nn.Conv2d(config.channels, config.stem, 3, padding=1)
        stack, deepest, finest = [config.stem], config.widths[-1], config.widths[0]
        self.encoder = nn.ModuleList(self._encoder(stack))
        self.middle = nn.ModuleList(
            [self._block(deepest, deepest), self._attention(deepest), self._block(deepest, deepest)]
        )
        self.decoder = nn.ModuleList(self._decoder(stack))
        self.head_norm = config.family.norm(finest)
        self.head = nn.Conv2d(finest, config.channels * (2 if config.learned_variance else 1), 3, padding=1)

    def fingerprint_settings(self) -> ResearchUNetConfig:
        return self.config

    def _block(self, width_in: int, width: int, resampling: Resampling = None) -> Block:
        return Block(self.config.family, width_in, width, self.config.embedding, resampling)

    def _attention(self, width: int) -> Attention:
        config = self.config
        return Attention(config.family, width, width // config.head_width if config.head_width else config.heads)

    def _resampler(self, width: int, resampling: Resampling) -> nn.Module:
        if self.config.family.resamples_in_blocks:
            return self._block(width, width, resampling)
        return ResamplingConvolution(width, resampling)

    def _encoder(self, stack: list[int]) -> Iterator[nn.ModuleList]:
        """Leaves each stage's width on `stack`."""
        config, above = self.config, self.config.channels
        for level, width in enumerate(config.widths):
            if level:
                stage = nn.ModuleList([self._resampler(stack[-1], "down")])
                if config.family.pyramid:
                    stage.append(Pyramid(config.family, above, stack[-1]))
                    above = stack[-1]
                stack.append(stack[-1])
                yield stage
            for _ in range(config.blocks):
                stage = nn.ModuleList([self._block(stack[-1], width)])
                if level in config.attended:
                    stage.append(self._attention(width))
                stack.append(width)
                yield stage

    def _decoder(self, stack: list[int]) -> Iterator[nn.ModuleList]:
        config, current = self.config, self.config.widths[-1]
        for level, width in reversed(list(enumerate(config.widths))):
            for index in range(config.blocks + 1):
                stage, is_last = nn.ModuleList([self._block(current + stack.pop(), width)]), index == config.blocks
                if level in config.attended and (is_last or config.family.attends_every_block):
                    stage.append(self._attention(width))
                if level and is_last:
                    stage.append(self._resampler(width, "up"))
                current = width
                yield stage

    def layers(self) -> list[nn.Module]:
        """Every layer, in the order that they run."""
        stages = (self.embedding, *self.encoder, self.middle, *self.decoder)
        first, second, *rest = (layer for stage in stages for layer in stage.children())
        return [first, second, self.stem, *rest, self.head_norm, self.head]

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        embedding, above, stack = self.embedding(time), x, [self.stem(x)]
        for stage in self.encoder:
            x = stack[-1]
            for layer in stage.children():
                if isinstance(layer, Pyramid):
                    x = above = layer(x, above)
                else:
                    x = _run(layer, x, embedding)
            stack.append(x)
        for layer in self.middle:
            x = _run(layer, x, embedding)
        for stage in self.decoder:
            x = torch.cat([x, stack.pop()], 1)
            for layer in stage.children():
                x = _run(layer, x, embedding)
        return self.head(functional.silu(self.head_norm(x)))[:, : self.config.channels]


def _run(layer: nn.Module, x: Tensor, embedding: Tensor) -> Tensor:
    if not isinstance(layer, Block):
        return layer(x)
    if x.requires_grad and x.shape[2] * x.shape[3] >= _LARGE_MAP:
        return checkpoint(layer, x, embedding, use_reentrant=False)
    return layer(x, embedding)
