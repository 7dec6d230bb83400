"""The papers' checkpoints by name: where each is published, its hash and its licence."""

import os
from dataclasses import dataclass
from pathlib import Path

_OPENAI = "https://openaipublic.blob.core.windows.net/diffusion"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A file that its authors publish.

    Attributes:
        summary: What it is.
        url: Where it is.
        sha256: Its hash, if one is known.
        licence: Its terms, as the end of a sentence that starts "Its licence is".
        non_commercial: Whether those terms are repeated as a warning whenever it is loaded.
    """

    summary: str
    url: str
    sha256: str | None
    licence: str
    non_commercial: bool = False

    @property
    def path(self) -> Path:
        """Beside the weights that torchvision downloads."""
        import torch.hub

        return Path(torch.hub.get_dir(), "checkpoints", self.url.rpartition("/")[2])


CHECKPOINTS = {
    "edm-cifar10": Checkpoint(
        summary="EDM's CIFAR-10 model",
        url="https://nvlabs-fi-cdn.nvidia.com/edm/pretrained/edm-cifar10-32x32-uncond-vp.pkl",
        sha256="4d5dcc1f1d0d41c8934ad21626eeddbdc0460182becf9fc059a0631b1eedb4da",
        licence="CC BY-NC-SA 4.0, which allows no commercial use",
        non_commercial=True,
    ),
    "guided-diffusion-imagenet": Checkpoint(
        summary="guided-diffusion's ImageNet model for 256 pixels",
        url=f"{_OPENAI}/jul-2021/256x256_diffusion_uncond.pt",
        sha256="a37c32fffd316cd494cf3f35b339936debdc1576dad13fe57c42399a5dbc78b1",
        licence="MIT for the code; for the weights, see openai/guided-diffusion on GitHub",
    ),
    "improved-ddpm-cifar10": Checkpoint(
        summary="Improved DDPM's CIFAR-10 model",
        url=f"{_OPENAI}/march-2021/cifar10_uncond_50M_500K.pt",
        sha256=None,
        licence="MIT for the code; for the weights, see openai/improved-diffusion on GitHub",
    ),
}


def is_published(spec: object) -> bool:
    """A file or folder of the same name comes first."""
    return isinstance(spec, str) and spec in CHECKPOINTS and not os.path.exists(spec)
