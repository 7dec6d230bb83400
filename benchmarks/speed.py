"""The fast path against a plain float32 diffusers loop, as ratios within one run.

python benchmarks/speed.py
"""

import statistics

import cyclopts
import skimage.data
import torch
from plain import HUB_DENOISER, PlainPurifier, matmul_peak, now, seconds
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms.functional import to_tensor

from unperturb import Key, Purifier, load_denoiser, load_purifier
from unperturb.models.architectures.precision import Frozen, choose_device


def timed(purifier: Purifier, network: nn.Module, images: Tensor) -> tuple[float, float, int]:
    """Seconds in all, seconds inside the network, and the images or tiles that it was called on."""
    starts, ends, counts = [], [], []

    def enter(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        counts.append(len(inputs[0]))
        starts.append(now())

    with network.register_forward_pre_hook(enter), network.register_forward_hook(lambda *_: ends.append(now())):
        total = seconds(lambda: purifier(images))
    return total, sum(ends) - sum(starts), sum(counts)


def psnr(estimate: Tensor, clean: Tensor) -> float:
    return -10 * (estimate - clean).square().mean().log10().item()


@torch.no_grad()
def main(*, batch: int = 16, repeats: int = 15, methods: bool = True, device: str = "auto") -> None:
    target = choose_device(device)
    plain = PlainPurifier(steps=5).to(target)
    denoiser = load_denoiser(HUB_DENOISER, device=target)
    network = next(module for module in denoiser.modules() if isinstance(module, Frozen))
    photo = to_tensor(skimage.data.astronaut()).to(target)[None]
    small = nn.functional.avg_pool2d(photo, 4)[0]
    crops = small.unfold(1, 32, 32).unfold(2, 32, 32).flatten(1, 2).transpose(0, 1)
    images = crops[torch.arange(batch) % len(crops)]

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        denoiser(images[:1], 0.3)
    flop = counter.get_total_flops()

    # The two take turns, so that a busy moment on the machine slows both. The first turn warms up.
    ours = load_purifier("ddpm", denoiser)
    pairs = [(seconds(lambda: plain(images)), seconds(lambda: ours(images))) for _ in range(repeats + 1)]
    ratios = sorted(slow / fast for slow, fast in pairs[1:])
    plain_rate, fast_rate = (5 * batch / statistics.median(times) for times in zip(*pairs[1:], strict=True))
    peak = matmul_peak(network.dtype, target, sizes=(1024, 2048, 4096) if target.type == "cpu" else (4096, 8192))
    exact = load_purifier("ddpm", HUB_DENOISER, precision="float32", device=target)
    print(f"{target}, {torch.get_num_threads()} threads, {network.dtype}, batch {batch}, {flop / 1e9:.1f} GFLOP")
    print(f"Calls a second: plain {plain_rate:.1f}, fast path {fast_rate:.1f}")
    print(f"Ratio: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f} over {repeats} pairs)")
    print(f"Share of the matrix-multiply peak ({peak / 1e9:.0f} GFLOP/s): {fast_rate * flop / peak:.0%}")
    print(
        "PSNR of ddpm: float32 {:.2f} dB, fast path {:.2f} dB".format(
            *(psnr(p(images, key=Key(0)), images) for p in (exact, ours))
        )
    )
    if not methods:
        return

    print("\n| Method | Pixels | Calls an image | Images a second | Outside the network |")
    print("|---|---|---|---|---|")
    cases = [(name, images) for name in ("one-shot", "ddpm", "mani-pure", "purify++", "freqpure", "diffpure")]
    cases += [(name, photo[..., :224, :224]) for name in ("one-shot", "mani-pure", "purify++")]
    for name, inputs in cases:
        total, inside, calls = timed(load_purifier(name, denoiser), network, inputs)
        print(
            f"| `{name}` | {inputs.shape[3]} | {calls // len(inputs):,} | {len(inputs) / total:.3g} "
            f"| {1 - inside / total:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    cyclopts.run(main)
