"""The network and the preconditioning in a pickle from NVlabs/edm."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError
from unperturb.models.architectures.research_layers import DDPM_PP, NCSN_PP, Attention, Block, Family, Pyramid
from unperturb.models.architectures.research_unet import ResearchUNet, ResearchUNetConfig, falling_frequencies
from unperturb.models.formats.checkpoint_files import PickledModule
from unperturb.models.formats.stored_tensors import StoredTensors, assign
from unperturb.purify.denoisers import EDMDenoiser, Preconditioned, VEDenoiser, VPDenoiser

_EMBEDDING = {"first": "map_layer0", "second": "map_layer1"}
_BLOCK = {
    "norm_in": "norm0",
    "conv_in": "conv0",
    "time": "affine",
    "norm_out": "norm1",
    "conv_out": "conv1",
    "shortcut": "skip",
}
_VP_SCHEDULE = {"beta_min": 0.1, "beta_d": 19.9, "M": 1000}


def edm_preconditioning(wrapper: PickledModule) -> Callable[[nn.Module], Preconditioned]:
    """Refuses a model of another kind."""
    settings = wrapper.settings()
    if not isinstance(labels := settings.get("label_dim"), int | None) or labels:
        raise UnperturbError("it needs a class label, which a purifier lacks; use an unconditional model")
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
    config = _config(tensors, size=max((int(stem[1]) for stem in stems if stem), default=32))
    with torch.device("meta"):
        network = ResearchUNet(config)

    finest = _sides(config.size, 0)
    tensors.drop("map_augment.")  # it tells the network how an image was augmented, and is zero for none
    tensors.fill_parts(network.embedding, "", _EMBEDDING)
    tensors.fill(network.stem, f"enc.{finest}_conv.")
    names, name = _block_names(config), ""
    for layer in network.layers():
        if isinstance(layer, Block):
            name = next(names)
            tensors.fill_parts(layer, f"{name}.", _BLOCK)
            for part in ("conv0", "skip") if layer.resampling else ():
                _check_filter(tensors, f"{name}.{part}", config.family)
        elif isinstance(layer, Attention):
            _fill_attention(tensors, layer, name)  # it is stored inside the block that it follows
        elif isinstance(layer, Pyramid):
            name = name.replace("_down", "_aux_residual")
            tensors.fill(layer.conv, f"{name}.")
            _check_filter(tensors, name, config.family)
    tensors.fill(network.head_norm, f"dec.{finest}_aux_norm.")
    tensors.fill(network.head, f"dec.{finest}_aux_conv.")
    tensors.require_all_taken()
    return network


def _sides(size: int, level: int) -> str:
    return f"{size >> level}x{size >> level}"


def _config(tensors: StoredTensors, size: int) -> ResearchUNetConfig:
    stem, channels = tensors.lengths(f"enc.{_sides(size, 0)}_conv.weight", 4)[:2]
    embedding, features = tensors.lengths("map_layer0.weight", 2)
    if "map_noise.freqs" in tensors:
        cycles = tensors.take("map_noise.freqs", features // 2).tolist()
        family, frequencies = NCSN_PP, tuple(math.tau * each for each in cycles)
    else:
        family, frequencies = DDPM_PP, falling_frequencies(features // 2, endpoint=True)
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


def _block_names(config: ResearchUNetConfig) -> Iterator[str]:
    """In the order that the blocks run."""
    levels = [_sides(config.size, level) for level in range(len(config.widths))]
    for level in levels:
        if level != levels[0]:
            yield f"enc.{level}_down"
        yield from (f"enc.{level}_block{index}" for index in range(config.blocks))
    for level in reversed(levels):
        yield from (f"dec.{level}_{name}" for name in (("in0", "in1") if level == levels[-1] else ("up",)))
        yield from (f"dec.{level}_block{index}" for index in range(config.blocks + 1))


def _fill_attention(tensors: StoredTensors, layer: Attention, name: str) -> None:
    width = layer.width
    tensors.fill(layer.norm, f"{name}.norm2.")
    weight = tensors.take(f"{name}.qkv.weight", 3 * width, width, 1, 1).flatten(1)
    bias = tensors.take(f"{name}.qkv.bias", 3 * width)
    # The stored rows take turns: a query's, a key's, a value's.
    assign(layer.qkv, *(rows.unflatten(0, (width, 3)).transpose(0, 1).flatten(0, 1) for rows in (weight, bias)))
    weight = tensors.take(f"{name}.proj.weight", width, width, 1, 1).flatten(1)
    assign(layer.out, weight, tensors.take(f"{name}.proj.bias", width))


def _check_filter(tensors: StoredTensors, name: str, family: Family) -> None:
    found = tensors.take(f"{name}.resample_filter", 1, 1, len(family.taps), len(family.taps))
    if not torch.allclose(found, found.new_tensor(family.filter())):
        raise tensors.error(f"its {name} does not resample with the filter {family.taps}")
