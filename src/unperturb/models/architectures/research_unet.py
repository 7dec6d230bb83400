"""The U-Net of the EDM, score-SDE, Improved DDPM and guided-diffusion checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from unperturb.models.architectures.research_layers import (
    Attention,
    Block,
    Family,
    Pyramid,
    Resampling,
    ResamplingConvolution,
    TimeEmbedding,
)

# From this many pixels, a block is recomputed in the backward pass. At 256 pixels a side, the activations
# of the two finest levels are most of the memory, and a step of Heun's method holds two calls' worth.
_LARGE_MAP = 128 * 128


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
        """Everything between the stem and the head, in the order that it runs."""
        return [layer for stage in (*self.encoder, self.middle, *self.decoder) for layer in stage.children()]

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
