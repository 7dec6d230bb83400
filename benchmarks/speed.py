"""Purify++ and its networks against plain float32 diffusers, as ratios within one run.

python benchmarks/speed.py

To stand in for a CPU with AVX2 alone, set
ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 ATEN_CPU_CAPABILITY=avx2.
"""

import statistics
from collections.abc import Callable

import cyclopts
import torch
from plain import HUB_DENOISER, PlainPurifier, seconds

from unperturb import load_denoiser, load_purifier
from unperturb.runtime.devices import choose_device
from unperturb.runtime.precision import float_twin

# What `purify++` meant in release 1025ef6, where its denoiser ran in floats.
HEUN = "purify++,solver=heun,steps=8,sigma=0.288"
_DIFFPURE_STEPS, _TIMED_STEPS = 100, 2


@torch.no_grad()
def main(*, batch: int = 16, repeats: int = 7, device: str = "auto") -> None:
    """DiffPure's steps all cost the same, so only a few of them are run, and their time is scaled up."""
    target = choose_device(device)
    images, photo = torch.rand(batch, 3, 32, 32, device=target), torch.rand(1, 3, 224, 224, device=target)
    plain, hub = PlainPurifier(_TIMED_STEPS).to(target), load_denoiser(HUB_DENOISER, device=target)
    on_hub, before = load_purifier("purify++", hub), float_twin(load_purifier(HEUN, device=target))
    purify, mani = (load_purifier(method, device=target) for method in ("purify++", "mani-pure"))

    def compare(
        work: str, count: int, slow: Callable[[], object], fast: Callable[[], object], scale: float = 1
    ) -> None:
        # The two take turns, so that a busy moment on the machine slows both. The first turn warms up.
        _, *pairs = [(scale * seconds(slow), seconds(fast)) for _ in range(repeats + 1)]
        ratios = sorted(theirs / ours for theirs, ours in pairs)
        theirs, ours = (count / statistics.median(times) for times in zip(*pairs, strict=True))
        ratio = f"{statistics.median(ratios):.1f}× ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        print(f"| {work} | {theirs:.3g} | {ours:.3g} | {ratio} |", flush=True)

    print(f"{target}, {torch.get_num_threads()} threads, {on_hub.describe()['precision']}")
    print("| Work | Theirs, a second | Ours | Ratio |\n|---|--:|--:|---|")
    compare(f"A call, at batch {batch}", batch, lambda: plain.unet(images, 50), lambda: hub(images, 0.2))
    compare("A call, at batch 1", 1, lambda: plain.unet(images[:1], 50), lambda: hub(images[:1], 0.2))
    scale = _DIFFPURE_STEPS / _TIMED_STEPS
    compare("`purify++` against DiffPure", batch, lambda: plain(images), lambda: on_hub(images), scale)
    compare("`purify++` on a photo, against Heun", 1, lambda: before(photo), lambda: purify(photo))
    compare("`mani-pure` on a photo, against Heun", 1, lambda: before(photo), lambda: mani(photo))


if __name__ == "__main__":
    cyclopts.run(main)
