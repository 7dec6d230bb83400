"""Speed and memory of the research networks at their real sizes, with random weights.

python benchmarks/checkpoints.py speed
python benchmarks/checkpoints.py memory
"""

import copy
import resource
import statistics
from dataclasses import replace
from functools import partial

import cyclopts
import torch
from plain import seconds

from unperturb import Key, load_purifier
from unperturb.models.architectures.research_unet import ResearchUNet, ResearchUNetConfig
from unperturb.models.paper_denoisers import DEEP_CIFAR10, IMAGENET_256, as_denoiser, guided_diffusion_denoiser
from unperturb.purify.denoisers import EDMDenoiser
from unperturb.runtime.devices import choose_device
from unperturb.runtime.precision import choose_dtype

EDM_CIFAR10 = replace(DEEP_CIFAR10, widths=(256, 256, 256), blocks=4)

app = cyclopts.App(help=__doc__)


def build(config: ResearchUNetConfig, *, tiny: bool) -> ResearchUNet:
    network = ResearchUNet(replace(config, size=32, stem=32, widths=(32, 64), blocks=1) if tiny else config)
    print(f"{sum(weight.numel() for weight in network.parameters()):,} parameters, {network.config.size} pixels")
    return network


@app.command
@torch.no_grad()
def speed(*, batch: int = 16, repeats: int = 7, device: str = "auto", tiny: bool = False) -> None:
    """EDM's CIFAR-10 network: the fast path against float32, as ratios within one run.

    Args:
        tiny: Shrink the network, to try this script.
    """
    target, network = choose_device(device), build(EDM_CIFAR10, tiny=tiny)
    dtype, edm = choose_dtype("auto", target), partial(EDMDenoiser, sigma_data=0.5, prediction="epsilon")
    slower = {
        "float32 in torch's default layout": edm(copy.deepcopy(network).to(target)),
        'precision="float32"': as_denoiser(copy.deepcopy(network), edm, torch.float32, target),
    }
    fast, x = as_denoiser(network, edm, dtype, target), torch.randn(batch, 3, 32, 32, device=target)
    # They take turns, so that a busy moment on the machine slows all. The first turn warms up.
    turns = [[seconds(partial(each, x, 0.3)) for each in (*slower.values(), fast)] for _ in range(repeats + 1)][1:]
    print(f"{target}, {torch.get_num_threads()} threads, batch {batch}; the fast path is {dtype}")
    print(f"Images a second on the fast path: {batch / statistics.median(turn[-1] for turn in turns):.1f}")
    for index, name in enumerate(slower):
        ratios = sorted(turn[index] / turn[-1] for turn in turns)
        print(f"Ratio to {name}: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


@app.command
def memory(*, steps: int = 3, precision: str = "auto", device: str = "auto", tiny: bool = False) -> None:
    """The peak of one exact gradient of purify++ through guided-diffusion's ImageNet network. Linux only.

    Args:
        steps: Each further step repeats the first one's allocations, and keeps one more image.
        tiny: Shrink the network, to try this script.
    """
    target, network = choose_device(device), build(IMAGENET_256, tiny=tiny)
    dtype, size = choose_dtype(precision, target), network.config.size
    purifier = load_purifier(
        "purify++", as_denoiser(network, guided_diffusion_denoiser, dtype, target), steps=steps
    )
    image = torch.rand(1, 3, size, size, device=target, requires_grad=True)
    (gradient,) = torch.autograd.grad(purifier(image, key=Key(0)).square().sum(), image)
    if not (gradient.isfinite().all() and gradient.any()):
        raise SystemExit("the gradient is zero or not finite")
    print(f"{target}, {dtype}, {purifier.calls} network calls")
    print(f"Peak of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
    if target.type == "cuda":
        print(f"Peak on the device: {torch.cuda.max_memory_allocated(target) / 1e9:.2f} GB")


if __name__ == "__main__":
    app()
