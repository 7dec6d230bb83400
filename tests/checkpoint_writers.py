"""Small checkpoints in the research formats, each with a second implementation to compare the loaded one with."""

import math
import pickle
import re
import sys
from contextlib import contextmanager
from types import ModuleType

import pytest
import torch
from diffusers import UNet2DModel
from diffusers.models.downsampling import FirDownsample2D, downsample_2d
from diffusers.models.embeddings import get_timestep_embedding
from diffusers.models.upsampling import upsample_2d
from torch import nn
from torch.nn import functional


class PlainSongUNet:
    """DDPM++ or NCSN++ for 8-pixel images. Its first call draws `tensors`, under EDM's names.

    The resampling is diffusers' own, from its NCSN++.
    """

    def __init__(self, *, ncsn):
        self.ncsn, self.taps, self.tensors = ncsn, (1, 3, 3, 1) if ncsn else (1, 1), {}
        self(torch.zeros(1, 3, 8, 8), torch.zeros(1))

    def drawn(self, name, *shape, mean=0.0):
        if f"{name}.weight" not in self.tensors:
            self.tensors[f"{name}.weight"] = mean + torch.randn(shape) / max(3, math.prod(shape[1:]) ** 0.5)
            self.tensors[f"{name}.bias"] = torch.randn(shape[0]) / 3
        return self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]

    def linear(self, name, x):
        return functional.linear(x, *self.drawn(name, 32, x.shape[1]))

    def conv(self, name, x, width, side=3):
        return functional.conv2d(x, *self.drawn(name, width, x.shape[1], side, side), padding=side // 2)

    def norm(self, name, x):
        return functional.group_norm(x, x.shape[1] // 4, *self.drawn(name, x.shape[1], mean=1), eps=1e-6)

    def store_filter(self, name):
        taps = torch.tensor(self.taps) / sum(self.taps)
        self.tensors[f"{name}.resample_filter"] = taps.outer(taps)[None, None]

    def block(self, name, x, embedding, width, resample=None, attend=False):
        hidden = functional.silu(self.norm(f"{name}.norm0", x))
        if resample:
            hidden, x = resample(hidden, self.taps), resample(x, self.taps)
            self.store_filter(f"{name}.conv0")
            self.store_filter(f"{name}.skip")
        hidden = self.conv(f"{name}.conv0", hidden, width)
        hidden = hidden + functional.linear(embedding, *self.drawn(f"{name}.affine", width, 32))[:, :, None, None]
        hidden = self.conv(f"{name}.conv1", functional.silu(self.norm(f"{name}.norm1", hidden)), width)
        if resample or x.shape[1] != width:
            x = self.conv(f"{name}.skip", x, width, 1)
        x = (x + hidden) / 2**0.5
        if not attend:
            return x
        rows = self.conv(f"{name}.qkv", self.norm(f"{name}.norm2", x), 3 * width, 1).flatten(2)
        weights = (rows[:, 0::3].mT @ rows[:, 1::3] / width**0.5).softmax(2)
        return (x + self.conv(f"{name}.proj", (rows[:, 2::3] @ weights.mT).view_as(x), width, 1)) / 2**0.5

    def halved(self, name, x, width):
        weight, bias = self.drawn(name, width, x.shape[1], 3, 3)
        self.store_filter(name)
        layer = FirDownsample2D(x.shape[1], width, use_conv=True, fir_kernel=self.taps)
        return torch.func.functional_call(layer, {"Conv2d_0.weight": weight, "Conv2d_0.bias": bias}, x)

    def __call__(self, image, time):
        features = get_timestep_embedding(time, 8)
        if self.ncsn:
            angles = math.tau * time.outer(self.tensors.setdefault("map_noise.freqs", 16 * torch.randn(8)))
            features = torch.cat([angles.sin(), angles.cos()], 1)
        embedding = functional.silu(self.linear("map_layer1", functional.silu(self.linear("map_layer0", features))))
        levels = [("8x8", 12), ("4x4", 16), ("2x2", 20)]
        stack, above = [self.conv("enc.8x8_conv", image, 8)], image
        for level, width in levels:
            if level != "8x8":
                x = self.block(f"enc.{level}_down", stack[-1], embedding, stack[-1].shape[1], downsample_2d)
                if self.ncsn:
                    x = above = (x + self.halved(f"enc.{level}_aux_residual", above, x.shape[1])) / 2**0.5
                stack.append(x)
            stack.append(self.block(f"enc.{level}_block0", stack[-1], embedding, width, attend=level == "4x4"))
        x = self.block(
            "dec.2x2_in1", self.block("dec.2x2_in0", stack[-1], embedding, 20, attend=True), embedding, 20
        )
        for level, width in reversed(levels):
            if level != "2x2":
                x = self.block(f"dec.{level}_up", x, embedding, x.shape[1], upsample_2d)
            for name in (f"dec.{level}_block0", f"dec.{level}_block1"):
                joined = torch.cat([x, stack.pop()], 1)
                x = self.block(name, joined, embedding, width, attend=name == "dec.4x4_block1")
        return self.conv("dec.8x8_aux_conv", functional.silu(self.norm("dec.8x8_aux_norm", x)), 3)


def _reconstruct_persistent_obj(record):
    exec(record["module_src"])


_reconstruct_persistent_obj.__module__ = "torch_utils.persistence"


@contextmanager
def edm_installed():
    """As where EDM's pickles are written and ordinarily read: loading one runs its source."""
    persistence = ModuleType("torch_utils.persistence")
    persistence._reconstruct_persistent_obj = _reconstruct_persistent_obj
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch_utils", ModuleType("torch_utils"))
        patch.setitem(sys.modules, persistence.__name__, persistence)
        yield


class Call:
    """Unpickling it calls `function`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def edm_pickle(tensors, wrapper="EDMPrecond", network="SongUNet", source="raise SystemExit", **attributes):
    """In protocol 3, whose names are plain lines that a test can rewrite."""

    def record(kind, tensors, **state):
        own = {name: nn.Parameter(value) for name, value in tensors.items() if "." not in name}
        children = {
            child: record(
                network if child == "model" else "Layer",
                {name.partition(".")[2]: value for name, value in tensors.items() if name.startswith(f"{child}.")},
            )
            for child in {name.partition(".")[0] for name in tensors.keys() - own.keys()}
        }
        state |= {"_parameters": own, "_buffers": {"unset": None}, "_modules": children | {"absent": None}}
        return Call(_reconstruct_persistent_obj, {"module_src": source, "class_name": kind, "state": state})

    tensors = {f"model.{name}": value for name, value in tensors.items()}
    with edm_installed():
        return pickle.dumps({"ema": record(wrapper, tensors, **{"sigma_data": 0.4} | attributes)}, protocol=3)


def diffusers_improved_ddpm():
    """ADM's forerunner resamples with lone convolutions, and has four heads."""
    return UNet2DModel(
        block_out_channels=(32, 64, 64),
        layers_per_block=1,
        out_channels=6,
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        resnet_time_scale_shift="scale_shift",
        attention_head_dim=16,
        attn_norm_num_groups=32,
    ).requires_grad_(False)


def diffusers_adm():
    """diffusers can express ADM. Unlike the fixture, this one changes width and doubles without attention."""
    return UNet2DModel(
        block_out_channels=(32, 64, 128),
        layers_per_block=1,
        out_channels=6,
        down_block_types=("ResnetDownsampleBlock2D", "ResnetDownsampleBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "ResnetUpsampleBlock2D", "ResnetUpsampleBlock2D"),
        upsample_type="resnet",
        resnet_time_scale_shift="scale_shift",
        attention_head_dim=64,
        attn_norm_num_groups=32,
    ).requires_grad_(False)


def adm_state_dict(unet):
    """Of either network above."""
    improved = unet.config.upsample_type == "conv"
    renames = {
        r"down_blocks.(\d).downsamplers.0.conv\.": lambda found: f"input_blocks.{2 * int(found[1]) + 2}.0.op.",
        r"time_embedding.linear_(\d)": lambda found: f"time_embed.{2 * int(found[1]) - 2}",
        r"down_blocks.(\d).resnets.0": lambda found: f"input_blocks.{2 * int(found[1]) + 1}.0",
        r"down_blocks.(\d).downsamplers.0": lambda found: f"input_blocks.{2 * int(found[1]) + 2}.0",
        r"mid_block.resnets.(\d)": lambda found: f"middle_block.{2 * int(found[1])}",
        r"up_blocks.(\d).resnets.(\d)": lambda found: f"output_blocks.{2 * int(found[1]) + int(found[2])}.0",
        r"up_blocks.(\d).attentions.(\d)": lambda found: f"output_blocks.{2 * int(found[1]) + int(found[2])}.1",
        r"down_blocks.(\d).attentions.0": lambda found: f"input_blocks.{2 * int(found[1]) + 1}.1",
        "mid_block.attentions.0": "middle_block.1",
        "up_blocks.0.upsamplers.0": "output_blocks.1.1" if improved else "output_blocks.1.2",
        "up_blocks.1.upsamplers.0": "output_blocks.3.2" if improved else "output_blocks.3.1",
        "conv_in": "input_blocks.0.0",
        "conv_norm_out": "out.0",
        "conv_out": "out.2",
        "norm1": "in_layers.0",
        "conv1": "in_layers.2",
        "time_emb_proj": "emb_layers.1",
        "norm2": "out_layers.0",
        "conv2": "out_layers.3",
        "conv_shortcut": "skip_connection",
        "group_norm": "norm",
        "to_out.0": "proj_out",
    }
    stored = {}
    for name, value in unet.state_dict().items():
        for old, new in renames.items():
            name = re.sub(old, new, name)
        stored[name] = value[..., None] if re.search(r"(proj_out|to_.)\.weight", name) else value
    for name in [name for name in stored if "to_q" in name]:
        heads = [
            stored.pop(name.replace("to_q", f"to_{part}")).split(unet.config.attention_head_dim) for part in "qkv"
        ]
        stored[name.replace("to_q", "qkv")] = torch.cat(
            [rows for head in zip(*heads, strict=True) for rows in head]
        )
    return stored


def score_sde_checkpoint(tensors, learning_rate):
    """From `PlainSongUNet`'s tensors, which it drew in the order of its layers. The raw weights are zeros."""
    parts = {
        "norm0": "GroupNorm_0",
        "conv0": "Conv_0",
        "affine": "Dense_0",
        "norm1": "GroupNorm_1",
        "conv1": "Conv_1",
        "skip": "Conv_2",
        "norm2": "GroupNorm_0",
    }
    numbers, averaged = {}, {}
    for name, value in tensors.items():
        path, _, leaf = name.rpartition(".")
        block, _, part = path.rpartition(".")
        layer = (block, part in ("norm2", "qkv", "proj")) if part in (*parts, "qkv", "proj") else path
        prefix = f"module.all_modules.{numbers.setdefault(layer, len(numbers))}"
        if part in ("qkv", "proj"):
            for index, rows in enumerate([value[start::3] for start in range(3)] if part == "qkv" else [value]):
                nin = f"{prefix}.NIN_{index if part == 'qkv' else 3}"
                averaged |= {f"{nin}.W": rows.flatten(1).T} if leaf == "weight" else {f"{nin}.b": rows}
        elif leaf != "resample_filter":
            averaged[f"{prefix}.{parts[part]}.{leaf}" if part in parts else f"{prefix}.{leaf}"] = value
    return {
        "model": {"module.sigmas": torch.ones(9)} | {name: 0 * value for name, value in averaged.items()},
        "ema": {"shadow_params": list(averaged.values())},
        "optimizer": {"param_groups": [{"lr": learning_rate}]},
    }
