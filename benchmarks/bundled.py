"""The default purifier against DiffPure as published: 100 float32 calls of a diffusers UNet for each image.

python benchmarks/bundled.py
"""

import statistics

import cyclopts
import torch
from plain import PlainPurifier, seconds

from unperturb import load_purifier
from unperturb.runtime.devices import choose_device


@torch.no_grad()
def main(*, batch: int = 16, repeats: int = 3, steps: int = 5, device: str = "auto") -> None:
    """DiffPure's 100 steps all cost the same, so only `steps` of them are run, and their time is scaled up."""
    target = choose_device(device)
    few, many = (torch.rand(count, 3, 32, 32, device=target) for count in (batch, 32 * batch))
    PlainPurifier(steps=1).to(target)(few)  # to warm up
    diffpure = PlainPurifier(steps).to(target)
    ours = {name: load_purifier(denoiser=name, device=target) for name in ("default", "default@1")}
    for purifier in ours.values():
        purifier(many)

    # They take turns, so that a busy moment on the machine slows all.
    turns = [
        [len(few) * steps / 100 / seconds(lambda: diffpure(few))]
        + [len(many) / seconds(lambda p=p: p(many)) for p in ours.values()]
        for _ in range(repeats)
    ]
    print(f"{target}, {torch.get_num_threads()} threads\n| Purifier | Images a second | Ratio |\n|---|---|---|")
    for column, name in enumerate(("DiffPure", *ours)):
        rate, ratios = statistics.median(turn[column] for turn in turns), sorted(t[column] / t[0] for t in turns)
        print(
            f"| {name} | {rate:.4g} | {statistics.median(ratios):,.0f}× ({ratios[0]:,.0f} to {ratios[-1]:,.0f}) |"
        )


if __name__ == "__main__":
    cyclopts.run(main)
