"""What the benchmarks compare with: purification as diffusers' documentation would have it written."""

import copy
import time
from collections.abc import Callable

import torch
from diffusers import DDPMScheduler, UNet2DModel
from torch import Tensor, nn
from torchvision.transforms import Normalize

HUB_DENOISER = "google/ddpm-cifar10-32"


class PlainPurifier(nn.Module):
    """Ancestral steps from t = 100 in float32. `load_purifier("ddpm", steps=steps)` computes the same."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.unet, self.steps = UNet2DModel.from_pretrained(HUB_DENOISER), steps

    def forward(self, images: Tensor) -> Tensor:
        scheduler = DDPMScheduler(timestep_spacing="trailing", clip_sample=False)
        scheduler.set_timesteps(10 * self.steps)
        x = scheduler.add_noise(2 * images - 1, torch.randn_like(images), torch.tensor([99]))
        for index in scheduler.timesteps[-self.steps :]:
            x = scheduler.step(self.unet(x, index).sample, index, x).prev_sample
        return ((x + 1) / 2).clamp(0, 1)


class PlainClassifier(nn.Module):
    """The network of a loaded CIFAR classifier behind its normalisation, in torch's usual layout."""

    def __init__(self, loaded: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(loaded.network.network).to(memory_format=torch.contiguous_format)
        self.normalise = Normalize(loaded.preprocessing.mean, loaded.preprocessing.std)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalise(images))


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(function: Callable[[], object]) -> float:
    start = now()
    function()
    return now() - start
