"""Cheaper ways to compute exactly what two layers of a diffusers UNet compute."""

from typing import Any

import torch
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn import functional

# Which taps of a 3-wide kernel land on one source pixel after doubling, for each of 4 output offsets.
_MERGED_TAPS = ((0, 0, 1), (0, 1, 1), (1, 1, 0), (1, 0, 0))
_SMALL_MAP = 256  # pixels. Up to here, a CPU multiplies whole attention matrices faster than in blocks


def rewrite(unet: nn.Module) -> None:
    for module in list(unet.modules()):
        if isinstance(module, Upsample2D) and module.use_conv and module.interpolate and module.name == "conv":
            module.conv, module.interpolate = _doubling_convolution(module.conv), False
        elif isinstance(module, Attention) and type(module.processor) is AttnProcessor2_0:
            module.set_processor(_SelfAttention())


def _doubling_convolution(conv: nn.Conv2d) -> nn.ConvTranspose2d:
    """Repeating each pixel 2×2 and then convolving 3×3 is one transposed convolution, with 4/9 of the work."""
    merged = nn.ConvTranspose2d(conv.in_channels, conv.out_channels, 4, stride=2, padding=1, device="meta")
    taps = conv.weight.new_tensor(_MERGED_TAPS)
    merged.weight = nn.Parameter((taps @ conv.weight @ taps.T).transpose(0, 1).contiguous())
    merged.bias = conv.bias
    return merged


class _SelfAttention:
    """Attention over a map's pixels that stays channels-last, where diffusers' own transposes twice."""

    def __call__(
        self,
        layer: Any,
        x: Tensor,
        encoder_hidden_states: None = None,
        attention_mask: None = None,
        temb: Any = None,
    ) -> Tensor:
        tokens = (x if layer.group_norm is None else layer.group_norm(x)).flatten(2).mT.contiguous()
        query, key, value = (
            project(tokens).unflatten(2, (layer.heads, -1)).transpose(1, 2)
            for project in (layer.to_q, layer.to_k, layer.to_v)
        )
        if x.is_cpu and layer.heads == 1 and tokens.shape[1] <= _SMALL_MAP:
            mixed = torch.softmax(query @ key.mT * layer.scale, dim=-1) @ value
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value)
        output = layer.to_out[0](mixed.transpose(1, 2).flatten(2)).mT.unflatten(2, x.shape[2:])
        return (x + output if layer.residual_connection else output) / layer.rescale_output_factor
