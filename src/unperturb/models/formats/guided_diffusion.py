"""The network in a state dict from openai/guided-diffusion, or from its forerunner openai/improved-diffusion."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError, warn
from unperturb.models.architectures.research_layers import ADM, IMPROVED_DDPM, Attention, ResamplingConvolution
from unperturb.models.architectures.research_unet import ResearchUNet, ResearchUNetConfig, falling_frequencies
from unperturb.models.formats.stored_tensors import StoredTensors, assign
from unperturb.purify.denoisers import DiscreteDenoiser
from unperturb.purify.schedules import ddpm_sigma

# Of 256x256_diffusion_uncond.pt.
IMAGENET_256 = ResearchUNetConfig(
    family=ADM,
    size=256,
    frequencies=falling_frequencies(128, endpoint=False),
    embedding=1024,
    stem=256,
    widths=(256, 256, 512, 512, 1024, 1024),
    blocks=2,
    attended=(3, 4, 5),
    head_width=64,
    learned_variance=True,
)
_COSINE_STEPS = 4000
# Improved DDPM's network is told its step as if there were 1,000, which is the same as turning more slowly.
_TIME_SCALE = 1000 / _COSINE_STEPS
# Of cifar10_uncond_50M_500K.pt.
IMPROVED_CIFAR10 = ResearchUNetConfig(
    family=IMPROVED_DDPM,
    size=32,
    frequencies=tuple(_TIME_SCALE * each for each in falling_frequencies(64, endpoint=False)),
    embedding=512,
    stem=128,
    widths=(128, 256, 256, 256),
    blocks=3,
    attended=(1, 2),
    heads=4,
    learned_variance=True,
)
_EMBEDDING = {"first": "0", "second": "2"}
_BLOCK = {
    "norm_in": "in_layers.0",
    "conv_in": "in_layers.2",
    "time": "emb_layers.1",
    "norm_out": "out_layers.0",
    "conv_out": "out_layers.3",
    "shortcut": "skip_connection",
}


def is_guided_diffusion(stored: Mapping[str, Tensor]) -> bool:
    return "time_embed.0.weight" in stored and "input_blocks.0.0.weight" in stored


def guided_diffusion_denoiser(network: nn.Module) -> DiscreteDenoiser:
    return DiscreteDenoiser(network, [ddpm_sigma(t) for t in range(1, 1001)], "epsilon")


def improved_ddpm_denoiser(network: nn.Module) -> DiscreteDenoiser:
    """On the cosine schedule of Nichol and Dhariwal 2021, whose last step keeps a thousandth of the signal."""
    angles = [(step / _COSINE_STEPS + 0.008) / 1.008 * math.pi / 2 for step in range(_COSINE_STEPS)]
    kept = [(math.cos(angle) / math.cos(angles[0])) ** 2 for angle in angles[1:]]
    sigmas = [math.sqrt(1 / share - 1) for share in (*kept, kept[-1] / 1000)]
    return DiscreteDenoiser(network, sigmas, "epsilon", {"schedule": "cosine", "steps": _COSINE_STEPS})


def guided_diffusion_network(stored: Mapping[str, Tensor]) -> ResearchUNet:
    if "label_emb.weight" in stored:
        raise UnperturbError("it needs a class label, which a purifier lacks; use an unconditional model")
    if any(name.endswith(".op.weight") for name in stored):
        tensors = StoredTensors(stored, "Improved DDPM's network")
        config = _improved_ddpm_config(tensors)
    else:
        tensors = StoredTensors(stored, "guided-diffusion's ADM network")
        config = _config(tensors, "in_layers.2")
    with torch.device("meta"):
        network = ResearchUNet(config)

    tensors.fill_parts(network.embedding, "time_embed.", _EMBEDDING)
    tensors.fill(network.stem, "input_blocks.0.0.")
    stages = {
        **{f"input_blocks.{number}": stage for number, stage in enumerate(network.encoder, start=1)},
        "middle_block": network.middle,
        **{f"output_blocks.{number}": stage for number, stage in enumerate(network.decoder)},
    }
    for name, stage in stages.items():
        for index, layer in enumerate(stage.children()):
            if isinstance(layer, Attention):
                _fill_attention(tensors, layer, f"{name}.{index}.")
            elif isinstance(layer, ResamplingConvolution):
                tensors.fill(layer, f"{name}.{index}.{'op' if layer.resampling == 'down' else 'conv'}.")
            else:
                tensors.fill_parts(layer, f"{name}.{index}.", _BLOCK)
    tensors.fill(network.head_norm, "out.0.")
    tensors.fill(network.head, "out.2.")
    tensors.require_all_taken()
    if config.family == IMPROVED_DDPM and config != IMPROVED_CIFAR10:
        warn(
            "this Improved DDPM checkpoint is not the public CIFAR-10 one, and does not say how it was trained: "
            f"assuming {config.size}-pixel images, {config.heads} attention heads, "
            f"and that it predicts the noise on the cosine schedule of {_COSINE_STEPS:,} steps"
        )
    if config.family == ADM and config != IMAGENET_256:
        warn(
            "this guided-diffusion checkpoint is not the public ImageNet one, and does not say how it was trained: "
            f"assuming {config.size}-pixel images, attention heads of {config.head_width} channels, "
            "and that it predicts the noise on DDPM's linear schedule"
        )
    return network


def _improved_ddpm_config(tensors: StoredTensors) -> ResearchUNetConfig:
    """Its public models have their first attention at 16 pixels."""
    config = _config(tensors, "conv")
    return replace(
        config,
        family=IMPROVED_DDPM,
        size=16 << config.attended[0] if config.attended else config.size,
        frequencies=tuple(_TIME_SCALE * each for each in config.frequencies),
        head_width=None,
        heads=IMPROVED_CIFAR10.heads,
    )


def _config(tensors: StoredTensors, doubler: str) -> ResearchUNetConfig:
    """`doubler` names a layer that only the stages which double the resolution have after their first block."""
    embedding, features = tensors.lengths("time_embed.0.weight", 2)
    stem, channels = tensors.lengths("input_blocks.0.0.weight", 4)[:2]
    # A block that halves has the shapes of one that does not, so count those that double.
    stages = tensors.count("output_blocks.{}.0.in_layers.2.weight")
    levels = 1 + sum(
        f"output_blocks.{number}.{index}.{doubler}.weight" in tensors
        for number in range(stages)
        for index in (1, 2)
    )
    if stages % levels or stages < 2 * levels:
        raise tensors.error(f"its {stages} output blocks do not make {levels} levels")
    firsts = [f"input_blocks.{1 + level * stages // levels}" for level in range(levels)]
    widths = tuple(tensors.lengths(f"{first}.0.in_layers.2.weight", 4)[0] for first in firsts)
    attended = tuple(level for level, first in enumerate(firsts) if f"{first}.1.qkv.weight" in tensors)
    # The file holds neither the size nor the heads. The public model is 8 pixels wide at its coarsest level.
    return ResearchUNetConfig(
        family=ADM,
        size=max(32, 4 << levels),
        frequencies=falling_frequencies(features // 2, endpoint=False),
        embedding=embedding,
        stem=stem,
        widths=widths,
        blocks=stages // levels - 1,
        attended=attended,
        head_width=8 if any(widths[level] % 64 for level in (*attended, -1)) else 64,
        channels=channels,
        learned_variance=tensors.lengths("out.2.weight", 4)[0] == 2 * channels,
    )


def _fill_attention(tensors: StoredTensors, layer: Attention, prefix: str) -> None:
    width, order = layer.width, (layer.heads, 3, -1)  # each head's queries, keys and values are stored together
    tensors.fill(layer.norm, f"{prefix}norm.")
    weight = tensors.take(f"{prefix}qkv.weight", 3 * width, width, 1).flatten(1)
    bias = tensors.take(f"{prefix}qkv.bias", 3 * width)
    assign(layer.qkv, *(rows.unflatten(0, order).transpose(0, 1).flatten(0, 2) for rows in (weight, bias)))
    weight = tensors.take(f"{prefix}proj_out.weight", width, width, 1).flatten(1)
    assign(layer.out, weight, tensors.take(f"{prefix}proj_out.bias", width))
