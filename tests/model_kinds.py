"""A small model in each format that can be loaded. Each function writes one to a folder, and returns its spec."""

import json
from functools import partial
from pathlib import Path

import open_clip
import timm
import torch
import torchvision
import transformers
from checkpoint_writers import PlainSongUNet, adm_state_dict, diffusers_adm, edm_pickle, score_sde_checkpoint
from diffusers import DDPMScheduler, EDMEulerScheduler, ScoreSdeVeScheduler
from safetensors.torch import save_file
from small_models import tiny_unet
from torch import nn

from unperturb.models.architectures.classifiers import BottleneckResNet, CifarResNet, WideResNet

_NCSN = {
    "time_embedding_type": "fourier",
    "down_block_types": ("SkipDownBlock2D", "AttnSkipDownBlock2D"),
    "up_block_types": ("AttnSkipUpBlock2D", "SkipUpBlock2D"),
    "block_out_channels": (32, 32),
}


class OwnDenoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 3, 1))

    def forward(self, x, sigma):
        return x - sigma * self.layers(x)


class Rows(nn.Module):
    """A recurrent classifier of 4 × 4 images."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.rows = nn.LSTM(12, 3, batch_first=True)

    def forward(self, x):
        return self.rows(x.transpose(1, 2).flatten(2))[0][:, -1]


def own_denoiser():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return OwnDenoiser()


def own_classifier():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(144, 5))


def _diffusers(scheduler, folder, **changes):
    tiny_unet(**changes).save_pretrained(folder)
    scheduler().save_pretrained(folder)
    return folder


def _file(content, folder):
    torch.save(content(), folder / "model.pt")
    return folder / "model.pt"


def _edm(folder):
    (folder / "model.pkl").write_bytes(edm_pickle(PlainSongUNet(ncsn=True).tensors))
    return folder / "model.pkl"


def _timm(name, folder):
    network = timm.create_model(name, num_classes=3, **({"img_size": 32} if "vit" in name else {}))
    network.pretrained_cfg = network.pretrained_cfg | {"input_size": (3, 32, 32)}
    arguments = {"img_size": 32} if "vit" in name else None
    timm.models._hub.save_for_hf(network, folder, model_args=arguments, safe_serialization=True)
    return folder


def _torchvision(_):
    """Where torchvision would have downloaded it: the caller sets TORCH_HOME."""
    cache = Path(torch.hub.get_dir(), "checkpoints")
    cache.mkdir(parents=True)
    name = Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name
    torch.save(torchvision.models.squeezenet1_1().state_dict(), cache / name)
    return "torchvision/squeezenet1_1"


def _transformers(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, hidden_dropout_prob=0.5, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def _clip(folder, **vision):
    text = {"context_length": 16, "width": 8, "heads": 2, "layers": 1}
    config = {"embed_dim": 12, "vision_cfg": {"image_size": 32, **vision}, "text_cfg": text}
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"{folder},classes=cifar10"


DENOISERS = {
    **{name: lambda _, name=name: name for name in ("default", "robust", "mnist-vp", "mnist-ve", "mnist-edm")},
    "diffusers-ddpm": partial(_diffusers, DDPMScheduler),
    "diffusers-edm": partial(_diffusers, EDMEulerScheduler),
    "diffusers-ncsn": partial(_diffusers, ScoreSdeVeScheduler, **_NCSN),
    "edm": _edm,
    "score-sde": partial(_file, lambda: score_sde_checkpoint(PlainSongUNet(ncsn=False).tensors, 2e-4)),
    "guided-diffusion": partial(_file, lambda: adm_state_dict(diffusers_adm())),
    "own-denoiser": lambda _: "model_kinds:own_denoiser",
}
CLASSIFIERS = {
    **{name: lambda _, name=name: name for name in ("cifar10-wrn", "mnist-lenet")},
    "timm-resnet": partial(_timm, "test_resnet"),
    "timm-vit": partial(_timm, "test_vit"),
    "torchvision": _torchvision,
    "transformers": _transformers,
    "clip-vit": partial(_clip, layers=1, width=16, head_width=8, patch_size=8),
    "clip-resnet": partial(_clip, layers=[1, 1, 1, 1], width=4, head_width=16),
    "cifar-resnet": partial(_file, lambda: CifarResNet(1, classes=10).state_dict()),
    "wide-resnet": partial(_file, lambda: WideResNet(10, 1, 10).state_dict()),
    "resnet-50": partial(_file, lambda: BottleneckResNet([1, 1, 1, 1], 10).state_dict()),
    "own-classifier": lambda _: "model_kinds:own_classifier",
}
