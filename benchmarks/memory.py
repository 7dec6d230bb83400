"""Peak memory of `unperturb purify`, by photo size and by number of files. Linux only.

python benchmarks/memory.py

Unless a case names one, the denoiser is a small diffusers UNet with random weights, so that the loader and
the tiles are the real ones.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
import skimage.data
from PIL import Image

# In a process of its own: a child's peak starts from its parent's size, so this one must stay small.
SAVE_DENOISER = """
import sys
from diffusers import DDPMScheduler, UNet2DModel
UNet2DModel(
    sample_size=32, block_out_channels=(8,), norm_num_groups=4, layers_per_block=1, add_attention=False,
    down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
).save_pretrained(sys.argv[1])
DDPMScheduler().save_pretrained(sys.argv[1])
"""
PURIFY = "--method purify++ --steps 3"  # each further step repeats the second one's allocations
CASES = [
    ((32, 32), 1, PURIFY),
    ((4000, 3000), 1, "--denoiser default"),
    ((4000, 3000), 1, "--method one-shot"),
    ((4000, 3000), 1, PURIFY),
    ((4000, 3000), 1, "--method mani-pure --steps 3 --classifier timm/resnet50.a1_in1k"),
    ((4000, 3000), 4, "--method one-shot"),
    ((224, 224), 50, "--method one-shot"),
    ((224, 224), 500, "--method one-shot"),
]


def peak_bytes(command: list[str]) -> int:
    with tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            errors.seek(0)
            raise SystemExit(f"{errors.read()}\nthis failed with status {status}: {' '.join(command)}")
    return usage.ru_maxrss * 1024


def main(*, first: int = len(CASES)) -> None:
    """Runs the `first` so many cases."""
    print("| Pixels | Files | Options | Peak, GB | Against the first row | Seconds |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        denoiser, floor = f"{scratch}/denoiser", 0
        subprocess.run([sys.executable, "-c", SAVE_DENOISER, denoiser], check=True)
        for size, files, options in CASES[:first]:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            Image.fromarray(skimage.data.coffee()).resize(size).save(folder / "0.jpg")
            for number in range(1, files):
                shutil.copy(folder / "0.jpg", folder / f"{number}.jpg")
            command = [sys.executable, "-m", "unperturb", "purify", str(folder), "--out", str(folder / "out")]
            if "--denoiser" not in options:
                command += ["--denoiser", denoiser]
            start = time.perf_counter()
            peak = peak_bytes([*command, "--device", "cpu", *options.split()])
            floor = floor or peak
            print(
                f"| {size[0]} × {size[1]} | {files} | `{options}` | {peak / 1e9:.2f} | {peak / floor:.2f}× "
                f"| {time.perf_counter() - start:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    cyclopts.run(main)
