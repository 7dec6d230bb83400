"""A diffusers UNet in int8. Its wide layers multiply bytes, and all that lies between them stays in float32.

Group normalisation needs floats, and so does the residual stream, whose small sums the last layer magnifies.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb.models.architectures.int8_layers import Int8Conv, Quantiser, Ranges, from_cells
from unperturb.models.architectures.research_layers import SMALL_MAP
from unperturb.runtime.modules import with_attributes, with_parts
from unperturb.runtime.precision import choose_dtype

# The layers at both ends touch the image's few channels. They are cheap, and rounding there does the most harm.
_NARROWEST = 8
# A photo reaches beyond the ranges of the synthetic examples, and clipping costs more accuracy than rounding does.
_HEADROOM = 1.8
_THREAD_PIXELS = 4 * 32 * 32


class _Conv(nn.Module):
    """From floats to floats."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, grid: Quantiser, stride: int = 1, padding: int = 0
    ) -> None:
        super().__init__()
        self.grid, self.conv = grid, Int8Conv(weight, bias, grid, None, stride, padding)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.grid.encode(x))

    def after_silu(self, x: Tensor) -> Tensor:
        return self.conv(self.grid.encode_silu(x))


class _Doubling(_Conv):
    """A transposed convolution of 4 × 4 with stride 2, as a plain one of 2 × 2 that gives a cell of 2 × 2."""

    def __init__(self, layer: Any, grid: Quantiser) -> None:
        taps = layer.weight.unflatten(3, (2, 2)).unflatten(2, (2, 2)).flip(2, 4)
        super().__init__(taps.permute(3, 5, 1, 0, 2, 4).flatten(0, 2), layer.bias.repeat(4), grid, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return from_cells(super().forward(x))[:, :, 1:-1, 1:-1].contiguous(memory_format=torch.channels_last)


class _Residual(nn.Module):
    """diffusers' block at one resolution, with its sums in place."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block: Any = block

    def forward(self, x: Tensor, temb: Tensor) -> Tensor:
        block = self.block
        hidden = block.conv1.after_silu(block.norm1(x))
        hidden += block.time_emb_proj(functional.silu(temb))[:, :, None, None]
        hidden = block.conv2.after_silu(block.norm2(hidden))
        return hidden.add_(x if block.conv_shortcut is None else block.conv_shortcut(x))


class _Attention(nn.Module):
    """Self-attention whose queries, keys and values come from one convolution."""

    def __init__(self, layer: Any, ranges: Ranges) -> None:
        super().__init__()
        self.norm, self.heads, self.factor = layer.group_norm, layer.heads, layer.rescale_output_factor
        parts, last = (layer.to_q, layer.to_k, layer.to_v), layer.to_out[0]
        weight, bias = torch.cat([each.weight for each in parts]), torch.cat([each.bias for each in parts])
        self.project = _Conv(weight[:, :, None, None], bias, ranges.grid(parts, headroom=_HEADROOM))
        self.out = _Conv(last.weight[:, :, None, None], last.bias, ranges.grid([last], headroom=_HEADROOM))
        self._scale, self._dtype = layer.scale, choose_dtype("auto", torch.device("cpu"))

    def forward(self, x: Tensor, **_unused: Any) -> Tensor:
        tokens = self.project(self.norm(x)).flatten(2).mT
        is_small = self.heads == 1 and tokens.shape[1] <= SMALL_MAP
        if is_small and not torch.compiler.is_exporting():
            query, key, value = tokens.to(self._dtype).chunk(3, 2)
            mixed = (torch.softmax((query @ key.mT).mul_(self._scale), 2) @ value).float()
        else:
            heads = tokens.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(*heads.unbind()).transpose(1, 2).flatten(2)
        total = self.out(mixed.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)).add_(x)
        return total if self.factor == 1 else total.div_(self.factor)


class _OneTime(nn.Module):
    """Embeds the time that the whole batch shares once, so that no last bit depends on the batch's size."""

    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.embedding = embedding

    def forward(self, times: Tensor) -> Tensor:
        return self.embedding(times[:1])


class _FewAtATime(nn.Module):
    """Larger activations leave the cache, and the allocator returns their pages to the system after each layer."""

    def __init__(self, unet: nn.Module) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, x: Tensor, time: Tensor) -> Any:
        if torch.compiler.is_exporting():
            return self.unet(x, time)
        parts = x.split(max(1, _THREAD_PIXELS * torch.get_num_threads() // x.shape[2:].numel()))
        return SimpleNamespace(sample=torch.cat([self.unet(part, time).sample for part in parts]))


def int8_diffusers_unet(unet: Any, ranges: Ranges) -> nn.Module:
    from diffusers.models.attention_processor import Attention
    from diffusers.models.resnet import ResnetBlock2D

    def wide_layer(part: nn.Module) -> nn.Module | None:
        if not isinstance(part, nn.Conv2d | nn.ConvTranspose2d) or min(part.weight.shape[:2]) < _NARROWEST:
            return None
        if part not in ranges:  # its block reads the weights, and never calls it
            return None
        grid = ranges.grid([part], headroom=_HEADROOM)
        if isinstance(part, nn.ConvTranspose2d):
            return _Doubling(part, grid)
        return _Conv(part.weight, part.bias, grid, part.stride[0], int(part.padding[0]))

    def substitute(part: Any) -> nn.Module | None:
        if isinstance(part, Attention) and part.group_norm is not None:
            return _Attention(part, ranges)
        if isinstance(part, ResnetBlock2D) and _is_plain(part):
            return _Residual(with_parts(part, wide_layer))
        return wide_layer(part)

    return _FewAtATime(with_attributes(with_parts(unet, substitute), time_embedding=_OneTime(unet.time_embedding)))


def _is_plain(block: Any) -> bool:
    is_scaled = block.time_embedding_norm != "default" or block.output_scale_factor != 1
    is_wide = min(block.in_channels, block.out_channels) >= _NARROWEST
    return is_wide and isinstance(block.nonlinearity, nn.SiLU) and not (block.up or block.down or is_scaled)
