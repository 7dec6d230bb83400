"""The DDPM++ network in a training checkpoint from yang-song/score_sde_pytorch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from unperturb.errors import UnperturbError, warn
from unperturb.models.architectures.research_layers import DDPM_PP, Attention, Block
from unperturb.models.architectures.research_unet import ResearchUNet, ResearchUNetConfig, falling_frequencies
from unperturb.models.formats.checkpoint_files import state_dict_in
from unperturb.models.formats.stored_tensors import StoredTensors, assign

# Of checkpoint_8.pth.
DEEP_CIFAR10 = ResearchUNetConfig(
    family=DDPM_PP,
    size=32,
    frequencies=falling_frequencies(64, endpoint=True),
    embedding=512,
    stem=128,
    widths=(128, 256, 256, 256),
    blocks=8,
    attended=(1,),
)
_BLOCK = {
    "norm_in": "GroupNorm_0",
    "conv_in": "Conv_0",
    "time": "Dense_0",
    "norm_out": "GroupNorm_1",
    "conv_out": "Conv_1",
    "shortcut": "Conv_2",
}
_ATTENDED_SIDE = 16  # the file does not hold the images' size, so this gives it


def is_score_sde(content: Any) -> bool:
    return isinstance(content, dict) and any(
        name.startswith("all_modules.") for name in state_dict_in(content.get("model"))
    )


def score_sde_network(content: Mapping[str, Any]) -> ResearchUNet:
    tensors = StoredTensors(_averaged_weights(content), "score-SDE's DDPM++ network")
    config = _config(tensors)
    with torch.device("meta"):
        network = ResearchUNet(config)

    ahead = (network.embedding.first, network.embedding.second, network.stem)
    for number, layer in enumerate((*ahead, *network.layers(), network.head_norm, network.head)):
        prefix = f"all_modules.{number}."
        if isinstance(layer, Attention):
            _fill_attention(tensors, layer, prefix)
        elif isinstance(layer, Block):
            tensors.fill_parts(layer, prefix, _BLOCK)
        else:
            tensors.fill(layer, prefix)
    tensors.require_all_taken()
    if config != DEEP_CIFAR10:
        warn(
            "this score-SDE checkpoint is not the public CIFAR-10 one, and does not say how it was trained: "
            f"assuming the continuous VP SDE on {config.size}-pixel images in [-1, 1]"
        )
    return network


def _averaged_weights(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """They are stored without names, in the order of the raw weights."""
    names = [name for name in state_dict_in(content["model"]) if name != "sigmas"]
    if "all_modules.0.W" in names:
        raise UnperturbError("expected score-SDE's DDPM++ network, but it has the Fourier embedding of NCSN++")
    ema = content.get("ema")
    averaged = ema.get("shadow_params", ()) if isinstance(ema, dict) else ()
    if not (isinstance(averaged, list | tuple) and all(isinstance(weight, Tensor) for weight in averaged)):
        raise UnperturbError("expected a list of averaged weights in its ema")
    if len(averaged) != len(names):
        raise UnperturbError(f"expected {len(names)} averaged weights in its ema, and found {len(averaged)}")
    return dict(zip(names, averaged, strict=True))


def _config(tensors: StoredTensors) -> ResearchUNetConfig:
    embedding, features = tensors.lengths("all_modules.0.weight", 2)
    stem, channels = tensors.lengths("all_modules.2.weight", 4)[:2]
    widths: list[int] = []
    attended: list[bool] = []
    resampling, number = 0, 3
    while f"all_modules.{number}.Conv_0.weight" in tensors:
        width, width_in = tensors.lengths(f"all_modules.{number}.Conv_0.weight", 4)[:2]
        # A block that keeps its width has a shortcut with weights only if it resamples.
        resampling += width == width_in and f"all_modules.{number}.Conv_2.weight" in tensors
        widths.append(width)
        attended.append(f"all_modules.{number + 1}.NIN_0.W" in tensors)
        number += 1 + attended[-1]
    levels = resampling // 2 + 1
    blocks, rest = divmod(len(widths) - 3 * levels, 2 * levels)
    if rest or blocks < 1:
        raise tensors.error(f"its {len(widths)} blocks do not make {levels} levels")
    attended_levels = tuple(level for level in range(levels) if attended[level * (blocks + 1)])
    return ResearchUNetConfig(
        family=DDPM_PP,
        size=max(_ATTENDED_SIDE << min(attended_levels, default=1), 1 << levels),
        frequencies=falling_frequencies(features // 2, endpoint=True),
        embedding=embedding,
        stem=stem,
        widths=tuple(widths[level * (blocks + 1)] for level in range(levels)),
        blocks=blocks,
        attended=attended_levels,
        channels=channels,
    )


def _fill_attention(tensors: StoredTensors, layer: Attention, prefix: str) -> None:
    tensors.fill(layer.norm, f"{prefix}GroupNorm_0.")
    # Stored as inputs by outputs, unlike a linear layer's.
    weights = [tensors.take(f"{prefix}NIN_{index}.W", layer.width, layer.width).T for index in range(4)]
    biases = [tensors.take(f"{prefix}NIN_{index}.b", layer.width) for index in range(4)]
    assign(layer.qkv, torch.cat(weights[:3]), torch.cat(biases[:3]))
    assign(layer.out, weights[3], biases[3])
