"""Faster layers for a diffusers U-Net: some that compute the same in floats, and some in int8.

In int8 its wide layers multiply bytes, and all that lies between them stays in float32. Group normalisation needs
floats, and so does the residual stream, whose small sums the last layer magnifies.
"""

import math
from collections.abc import Sequence
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.downsampling import downsample_2d
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D, upsample_2d
from torch import Tensor, nn
from torch.nn import functional

from unperturb.models.architectures.int8_layers import Int8Conv, Quantiser, Ranges, from_cells
from unperturb.models.architectures.research_unet import SMALL_MAP
from unperturb.runtime.modules import with_attributes, with_parts
from unperturb.runtime.precision import choose_dtype

_FIR_TAPS = (1, 3, 3, 1)
# Which taps of a 3-wide kernel land on one source pixel after doubling, for each of 4 output offsets.
_MERGED_TAPS = ((0, 0, 1), (0, 1, 1), (1, 1, 0), (1, 0, 0))
# The layers at both ends touch the image's few channels. They are cheap, and rounding there does the most harm.
_NARROWEST = 8
# A photo reaches beyond the ranges of the synthetic examples, and clipping costs more accuracy than rounding does.
_HEADROOM = 1.8
_THREAD_PIXELS = 4 * 32 * 32


def rewrite(unet: Any) -> None:
    """Makes it cheaper, safe in half precision, and able to be pickled. It computes what it did."""
    for module in list(unet.modules()):
        if isinstance(module, Upsample2D) and module.use_conv and module.interpolate and module.name == "conv":
            module.conv, module.interpolate = _doubling_convolution(module.conv), False
        elif isinstance(module, Attention) and type(module.processor) is AttnProcessor2_0:
            module.set_processor(_SelfAttention())
        elif isinstance(module, ResnetBlock2D):
            for name, resample in (("upsample", upsample_2d), ("downsample", downsample_2d)):
                if isinstance(getattr(module, name), FunctionType):  # NCSN++ holds its resampling as lambdas
                    setattr(module, name, partial(resample, kernel=_FIR_TAPS))
    if unet.config.time_embedding_type == "fourier":
        unet.time_proj = _FourierFeatures(unet.time_proj.weight)


def _doubling_convolution(conv: nn.Conv2d) -> nn.ConvTranspose2d:
    """Repeating each pixel 2×2 and then convolving 3×3 is one transposed convolution, with 4/9 of the work."""
    merged = nn.ConvTranspose2d(conv.in_channels, conv.out_channels, 4, stride=2, padding=1, device="meta")
    taps = conv.weight.new_tensor(_MERGED_TAPS)
    merged.weight = nn.Parameter((taps @ conv.weight @ taps.T).transpose(0, 1).contiguous())
    merged.bias = conv.bias
    return merged


class _FourierFeatures(nn.Module):
    """As diffusers' own, but no cast reaches `frequencies`: half precision would scramble hundreds of radians."""

    def __init__(self, frequencies: Tensor) -> None:
        super().__init__()
        self.set_extra_state(frequencies)

    def get_extra_state(self) -> Tensor:
        return self.frequencies

    def set_extra_state(self, state: Tensor) -> None:
        self.frequencies = state.detach().to("cpu", copy=True)

    def forward(self, sigma: Tensor) -> Tensor:
        angles = sigma.log()[:, None] * self.frequencies.to(sigma.device) * math.tau
        return torch.cat([angles.sin(), angles.cos()], 1)


def _attend(qkv: Sequence[Tensor], heads: int, scale: float, *, whole: bool) -> Tensor:
    """On queries, keys and values of (batch, pixels, channels). `whole` forms the full matrix of one head."""
    if whole:
        query, key, value = qkv
        return torch.softmax((query @ key.mT).mul_(scale), 2) @ value
    query, key, value = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in qkv)
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class _SelfAttention:
    """Attention over a map's pixels that stays channels-last, where diffusers' own transposes twice."""

    # diffusers passes a processor only the arguments that its signature names, and warns of the rest.
    def __call__(
        self,
        layer: Any,
        x: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: None = None,
        temb: Any = None,
    ) -> Tensor:
        tokens = (x if layer.group_norm is None else layer.group_norm(x)).flatten(2).mT.contiguous()
        qkv = [project(tokens) for project in (layer.to_q, layer.to_k, layer.to_v)]
        whole = x.is_cpu and layer.heads == 1 and tokens.shape[1] <= SMALL_MAP
        output = layer.to_out[0](_attend(qkv, layer.heads, layer.scale, whole=whole)).mT.unflatten(2, x.shape[2:])
        return (x + output if layer.residual_connection else output) / layer.rescale_output_factor


# In int8.


def int8_diffusers_unet(unet: Any, ranges: Ranges) -> nn.Module:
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
        whole = self.heads == 1 and tokens.shape[1] <= SMALL_MAP and not torch.compiler.is_exporting()
        qkv = (tokens.to(self._dtype) if whole else tokens).chunk(3, 2)
        mixed = _attend(qkv, self.heads, self._scale, whole=whole).float()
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
