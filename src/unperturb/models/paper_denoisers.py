"""The denoisers that the papers publish as one file. Each format's reader turns its tensors into a `ResearchUNet`.

The real weights have not been tried, only small files of the same formats, so check a model's clean accuracy.
Class-conditional models are refused. Only an EDM pickle records how it was trained. For the others the public
file's settings are assumed, so a model of the same dimensions that was trained otherwise gives wrong estimates.

- **An EDM pickle** holds DDPM++ or NCSN++, with VP, VE or EDM preconditioning. Its Python source is never run.
- **A score-SDE checkpoint**, such as DiffPure's `checkpoint_8.pth`, holds the averaged weights of a DDPM++. It is
  taken to follow the continuous VP SDE, with β from 0.1 to 20.
- **A guided-diffusion state dict** is taken to predict the noise on DDPM's linear schedule of 1,000 steps.
- **An Improved DDPM state dict** is taken to predict the noise on the cosine schedule of 4,000 steps.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError, warn
from unperturb.models.architectures import research_unet as layers
from unperturb.models.architectures.research_unet import ResearchUNet, ResearchUNetConfig, falling_frequencies
from unperturb.models.torch_files import PickledModule, StoredTensors, read_checkpoint, state_dict_in
from unperturb.purify.denoisers import DiscreteDenoiser, EDMDenoiser, Preconditioned, VEDenoiser, VPDenoiser
from unperturb.purify.schedules import ddpm_sigma
from unperturb.purify.tiling import Tiled
from unperturb.runtime.precision import Frozen

Preconditioning = Callable[[nn.Module], Preconditioned]

_EXPECTED = "an EDM pickle, a score-SDE checkpoint or a guided-diffusion or Improved DDPM state dict"
_CONDITIONAL = "it needs a class label, which a purifier lacks; use an unconditional model"
_NOT_PUBLIC = "this {} checkpoint is not the public {} one, and does not say how it was trained: assuming"
_BLOCK_PARTS = ("norm_in", "conv_in", "time", "norm_out", "conv_out", "shortcut")


def load_checkpoint(path: Path, dtype: torch.dtype, device: torch.device) -> Tiled:
    # Nothing holds the file's content by the time that the weights are cast, so each is freed as it goes.
    return as_denoiser(*_recognise(read_checkpoint(path, _EXPECTED)), dtype, device)


def _recognise(content: Any) -> tuple[ResearchUNet, Preconditioning]:
    parts = content if isinstance(content, dict) else {}
    if isinstance(wrapper := parts.get("ema"), PickledModule):
        preconditioning = _edm_preconditioning(wrapper)
        return edm_network(state_dict_in(wrapper.tensors())), preconditioning
    if any(name.startswith("all_modules.") for name in state_dict_in(parts.get("model"))):
        return score_sde_network(parts), VPDenoiser
    stored = state_dict_in(parts)
    if "time_embed.0.weight" in stored and "input_blocks.0.0.weight" in stored:
        network = guided_diffusion_network(stored)
        return network, guided_diffusion_denoiser if network.config.family == layers.ADM else _cosine_denoiser
    raise UnperturbError(f"expected {_EXPECTED}. For another model, give the folder that has its config.json")


def as_denoiser(
    network: ResearchUNet, preconditioning: Preconditioning, dtype: torch.dtype, device: torch.device
) -> Tiled:
    fast = Frozen(network, dtype, device, channels_last=device.type == "cpu")
    return Tiled(preconditioning(fast), network.config.size, network.config.channels)


def _empty(config: ResearchUNetConfig) -> ResearchUNet:
    with torch.device("meta"):
        return ResearchUNet(config)


def _fill(
    network: ResearchUNet,
    tensors: StoredTensors,
    names: Iterable[str],
    block_parts: tuple[str, ...],
    fill_attention: Callable[[StoredTensors, layers.Attention, str], None],
) -> None:
    """`names` are the stored ones of the network's `layers()`, and `block_parts` those of `_BLOCK_PARTS`."""
    for layer, name in zip(network.layers(), names, strict=True):
        if isinstance(layer, layers.Attention):
            fill_attention(tensors, layer, name)
        elif isinstance(layer, layers.Block):
            for part, module in layer.named_children():
                tensors.fill(module, f"{name}.{block_parts[_BLOCK_PARTS.index(part)]}.")
        else:
            tensors.fill(layer.conv if isinstance(layer, layers.Pyramid) else layer, f"{name}.")
    tensors.require_all_taken()


def _fill_convolutions(
    tensors: StoredTensors, layer: layers.Attention, qkv: str, out: str, turns: int, kernel: tuple[int, ...]
) -> None:
    """For attention that is stored as two convolutions. Queries, keys and values take `turns` in the first."""
    width = layer.width
    weight = tensors.take(f"{qkv}.weight", 3 * width, width, *kernel).flatten(1)
    stored = weight, tensors.take(f"{qkv}.bias", 3 * width)
    _assign(layer.qkv, *(rows.unflatten(0, (turns, 3, -1)).transpose(0, 1).flatten(0, 2) for rows in stored))
    weight = tensors.take(f"{out}.weight", width, width, *kernel).flatten(1)
    _assign(layer.out, weight, tensors.take(f"{out}.bias", width))


def _assign(layer: nn.Module, weight: Tensor, bias: Tensor) -> None:
    layer.load_state_dict({"weight": weight.contiguous(), "bias": bias.contiguous()}, assign=True)


# A pickle from NVlabs/edm.

_VP_SCHEDULE = {"beta_min": 0.1, "beta_d": 19.9, "M": 1000}
_RESAMPLING_PARTS = {"down": (".conv0", ".skip"), "up": (".conv0", ".skip"), "aux_residual": ("",)}


def _edm_preconditioning(wrapper: PickledModule) -> Preconditioning:
    """Refuses a model of another kind."""
    settings = wrapper.settings()
    if not isinstance(labels := settings.get("label_dim"), int | None) or labels:
        raise UnperturbError(_CONDITIONAL)
    if (found := getattr(settings["_modules"].get("model"), "kind", "none")) != "SongUNet":
        raise UnperturbError(f"expected EDM's DDPM++ or NCSN++ network (SongUNet), and found {found}")
    if wrapper.kind == "EDMPrecond":
        sigma_data = settings.get("sigma_data")
        if not (isinstance(sigma_data, int | float) and 0 < sigma_data < 1e9):
            raise UnperturbError("expected its sigma_data to be a positive number")
        return partial(EDMDenoiser, sigma_data=sigma_data, prediction="epsilon")
    if wrapper.kind == "VEPrecond":
        return VEDenoiser
    if wrapper.kind != "VPPrecond":
        raise UnperturbError(f"expected VP, VE or EDM preconditioning, and found {wrapper.kind}")
    for name, usual in _VP_SCHEDULE.items():
        if not isinstance(value := settings.get(name, usual), int | float) or value != usual:
            raise UnperturbError(f"expected the usual VP schedule, with {name} = {usual}, not {value}")
    return VPDenoiser


def edm_network(stored: Mapping[str, Tensor]) -> ResearchUNet:
    tensors = StoredTensors(stored, "EDM's DDPM++ or NCSN++ network")
    stems = (re.fullmatch(r"enc\.([1-9][0-9]{0,4})x\1_conv\.weight", name) for name in stored)
    config = _edm_config(tensors, size=max((int(stem[1]) for stem in stems if stem), default=32))
    tensors.drop("map_augment.")  # it tells the network how an image was augmented, and is zero for none
    for name in _edm_names(config):
        for part in _RESAMPLING_PARTS.get(name.partition("_")[2], ()):
            _check_filter(tensors, name + part, config.family)
    parts = ("norm0", "conv0", "affine", "norm1", "conv1", "skip")
    network = _empty(config)
    _fill(network, tensors, _edm_names(config), parts, _fill_edm_attention)
    return network


def _check_filter(tensors: StoredTensors, name: str, family: layers.Family) -> None:
    found = tensors.take(f"{name}.resample_filter", 1, 1, len(family.taps), len(family.taps))
    if not torch.allclose(found, found.new_tensor(family.filter())):
        raise tensors.error(f"its {name} does not resample with the filter {family.taps}")


def _sides(size: int, level: int) -> str:
    return f"{size >> level}x{size >> level}"


def _edm_config(tensors: StoredTensors, size: int) -> ResearchUNetConfig:
    stem, channels = tensors.lengths(f"enc.{_sides(size, 0)}_conv.weight", 4)[:2]
    embedding, features = tensors.lengths("map_layer0.weight", 2)
    if "map_noise.freqs" in tensors:
        cycles = tensors.take("map_noise.freqs", features // 2).tolist()
        family, frequencies = layers.NCSN_PP, tuple(math.tau * each for each in cycles)
    else:
        family, frequencies = layers.DDPM_PP, falling_frequencies(features // 2, endpoint=True)
    levels = 1 + sum(f"enc.{_sides(size, level)}_down.conv0.weight" in tensors for level in range(1, 12))
    firsts = [f"enc.{_sides(size, level)}_block0" for level in range(levels)]
    return ResearchUNetConfig(
        family=family,
        size=size,
        frequencies=frequencies,
        embedding=embedding,
        stem=stem,
        widths=tuple(tensors.lengths(f"{first}.conv0.weight", 4)[0] for first in firsts),
        blocks=tensors.count(f"enc.{_sides(size, 0)}_block{{}}.conv0.weight"),
        attended=tuple(level for level, first in enumerate(firsts) if f"{first}.qkv.weight" in tensors),
        channels=channels,
    )


def _edm_names(config: ResearchUNetConfig) -> Iterator[str]:
    """A layer is named after the size of its map. Attention is stored inside the block that it follows."""
    sides = [_sides(config.size, level) for level in range(len(config.widths))]
    yield from ("map_layer0", "map_layer1", f"enc.{sides[0]}_conv")
    for level, side in enumerate(sides):
        if level:
            yield f"enc.{side}_down"
            yield from [f"enc.{side}_aux_residual"] * config.family.pyramid
        for index in range(config.blocks):
            yield from [f"enc.{side}_block{index}"] * (1 + (level in config.attended))
    for level, side in reversed(list(enumerate(sides))):
        yield from (f"dec.{side}_{name}" for name in (("in0", "in0", "in1") if side == sides[-1] else ("up",)))
        yield from (f"dec.{side}_block{index}" for index in range(config.blocks + 1))
        yield from [f"dec.{side}_block{config.blocks}"] * (level in config.attended)
    yield from (f"dec.{sides[0]}_aux_norm", f"dec.{sides[0]}_aux_conv")


def _fill_edm_attention(tensors: StoredTensors, layer: layers.Attention, name: str) -> None:
    tensors.fill(layer.norm, f"{name}.norm2.")
    _fill_convolutions(tensors, layer, f"{name}.qkv", f"{name}.proj", turns=layer.width, kernel=(1, 1))


# A training checkpoint from yang-song/score_sde_pytorch.

# Of checkpoint_8.pth.
DEEP_CIFAR10 = ResearchUNetConfig(
    family=layers.DDPM_PP,
    size=32,
    frequencies=falling_frequencies(64, endpoint=True),
    embedding=512,
    stem=128,
    widths=(128, 256, 256, 256),
    blocks=8,
    attended=(1,),
)
_ATTENDED_SIDE = 16  # the file does not hold the images' size, so this gives it


def score_sde_network(content: Mapping[str, Any]) -> ResearchUNet:
    tensors = StoredTensors(_averaged_weights(content), "score-SDE's DDPM++ network")
    network = _empty(config := _score_sde_config(tensors))
    parts = ("GroupNorm_0", "Conv_0", "Dense_0", "GroupNorm_1", "Conv_1", "Conv_2")
    names = [f"all_modules.{number}" for number in range(len(network.layers()))]
    _fill(network, tensors, names, parts, _fill_score_sde_attention)
    if config != DEEP_CIFAR10:
        notice = _NOT_PUBLIC.format("score-SDE", "CIFAR-10")
        warn(f"{notice} the continuous VP SDE on {config.size}-pixel images in [-1, 1]")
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


def _score_sde_config(tensors: StoredTensors) -> ResearchUNetConfig:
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
        family=layers.DDPM_PP,
        size=max(_ATTENDED_SIDE << min(attended_levels, default=1), 1 << levels),
        frequencies=falling_frequencies(features // 2, endpoint=True),
        embedding=embedding,
        stem=stem,
        widths=tuple(widths[level * (blocks + 1)] for level in range(levels)),
        blocks=blocks,
        attended=attended_levels,
        channels=channels,
    )


def _fill_score_sde_attention(tensors: StoredTensors, layer: layers.Attention, name: str) -> None:
    tensors.fill(layer.norm, f"{name}.GroupNorm_0.")
    # Stored as inputs by outputs, unlike a linear layer's.
    weights = [tensors.take(f"{name}.NIN_{index}.W", layer.width, layer.width).T for index in range(4)]
    biases = [tensors.take(f"{name}.NIN_{index}.b", layer.width) for index in range(4)]
    _assign(layer.qkv, torch.cat(weights[:3]), torch.cat(biases[:3]))
    _assign(layer.out, weights[3], biases[3])


# A state dict from openai/guided-diffusion, or from its forerunner openai/improved-diffusion.

# Of 256x256_diffusion_uncond.pt.
IMAGENET_256 = ResearchUNetConfig(
    family=layers.ADM,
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
    family=layers.IMPROVED_DDPM,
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


def guided_diffusion_denoiser(network: nn.Module) -> DiscreteDenoiser:
    return DiscreteDenoiser(network, [ddpm_sigma(t) for t in range(1, 1001)], "epsilon")


def _cosine_denoiser(network: nn.Module) -> DiscreteDenoiser:
    """On Improved DDPM's cosine schedule, whose last step keeps a thousandth of the signal."""
    angles = [(step / _COSINE_STEPS + 0.008) / 1.008 * math.pi / 2 for step in range(_COSINE_STEPS)]
    kept = [(math.cos(angle) / math.cos(angles[0])) ** 2 for angle in angles[1:]]
    sigmas = [math.sqrt(1 / share - 1) for share in (*kept, kept[-1] / 1000)]
    return DiscreteDenoiser(network, sigmas, "epsilon", {"schedule": "cosine", "steps": _COSINE_STEPS})


def guided_diffusion_network(stored: Mapping[str, Tensor]) -> ResearchUNet:
    if "label_emb.weight" in stored:
        raise UnperturbError(_CONDITIONAL)
    if any(name.endswith(".op.weight") for name in stored):
        tensors = StoredTensors(stored, "Improved DDPM's network")
        config, notice = _improved_ddpm_config(tensors), _NOT_PUBLIC.format("Improved DDPM", "CIFAR-10")
        heads, schedule = f"{config.heads} attention heads", f"the cosine schedule of {_COSINE_STEPS:,} steps"
    else:
        tensors = StoredTensors(stored, "guided-diffusion's ADM network")
        config, notice = _adm_config(tensors, "in_layers.2"), _NOT_PUBLIC.format("guided-diffusion", "ImageNet")
        heads, schedule = f"attention heads of {config.head_width} channels", "DDPM's linear schedule"
    parts = ("in_layers.0", "in_layers.2", "emb_layers.1", "out_layers.0", "out_layers.3", "skip_connection")
    network = _empty(config)
    _fill(network, tensors, _adm_names(network), parts, _fill_adm_attention)
    if config not in (IMPROVED_CIFAR10, IMAGENET_256):
        warn(f"{notice} {config.size}-pixel images, {heads}, and that it predicts the noise on {schedule}")
    return network


def _improved_ddpm_config(tensors: StoredTensors) -> ResearchUNetConfig:
    """Its public models have their first attention at 16 pixels."""
    config = _adm_config(tensors, "conv")
    return replace(
        config,
        family=layers.IMPROVED_DDPM,
        size=16 << config.attended[0] if config.attended else config.size,
        frequencies=tuple(_TIME_SCALE * each for each in config.frequencies),
        head_width=None,
        heads=IMPROVED_CIFAR10.heads,
    )


def _adm_config(tensors: StoredTensors, doubler: str) -> ResearchUNetConfig:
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
        family=layers.ADM,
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


def _adm_names(network: ResearchUNet) -> Iterator[str]:
    yield from ("time_embed.0", "time_embed.2", "input_blocks.0.0")
    stages = {
        **{f"input_blocks.{number}": stage for number, stage in enumerate(network.encoder, start=1)},
        "middle_block": network.middle,
        **{f"output_blocks.{number}": stage for number, stage in enumerate(network.decoder)},
    }
    for name, stage in stages.items():
        for index, layer in enumerate(stage.children()):
            if isinstance(layer, layers.ResamplingConvolution):
                yield f"{name}.{index}.{'op' if layer.resampling == 'down' else 'conv'}"
            else:
                yield f"{name}.{index}"
    yield from ("out.0", "out.2")


def _fill_adm_attention(tensors: StoredTensors, layer: layers.Attention, name: str) -> None:
    tensors.fill(layer.norm, f"{name}.norm.")
    _fill_convolutions(tensors, layer, f"{name}.qkv", f"{name}.proj_out", turns=layer.heads, kernel=(1,))
