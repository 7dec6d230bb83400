"""How an evaluation's memory and time grow with the defence's steps and with the images. Linux only.

python benchmarks/scaling.py --data CIFAR10 --classifier RESNET20
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
from memory import peak_bytes

# In a process of its own, to have a peak of its own.
BACKPROPAGATE = """
import sys, torch, unperturb
images = torch.rand(int(sys.argv[2]), 3, 32, 32, requires_grad=True)
purifier = unperturb.load_purifier("ddpm", "google/ddpm-cifar10-32", steps=int(sys.argv[1]), device="cpu")
purifier(images).square().sum().backward()
"""
# A denoiser that costs nothing, so that what else grows can show.
EVALUATE = "--denoiser unperturb.parts:GaussianDenoiser --method ddpm --attack pgd-eot --steps 2 --eot 1 --draws 1"


def main(*, data: str, classifier: str, batch: int = 2, count: int = 256) -> None:
    few, many = (peak_bytes([sys.executable, "-c", BACKPROPAGATE, str(steps), str(batch)]) for steps in (5, 100))
    print(f"Backpropagation: 5 steps {few / 1e9:.2f} GB, 100 steps {many / 1e9:.2f} GB, {many / few:.2f}×")
    measured = []
    for images in (1, count, 10 * count):
        with tempfile.TemporaryDirectory() as out:
            options = ["--data", data, "--classifier", classifier, "--count", str(images), "--out", out]
            start = time.perf_counter()
            peak = peak_bytes([sys.executable, "-m", "unperturb", "evaluate", *options, *EVALUATE.split()])
            measured.append((time.perf_counter() - start, peak))
            assert json.loads(Path(out, "report.json").read_bytes())["data"]["count"] == images
        print(f"evaluate --count {images}: {measured[-1][0]:.0f} s, {peak / 1e9:.2f} GB", flush=True)
    (start_up, _), (short, small), (long, large) = measured
    slower = (long - start_up) / (short - start_up)
    print(f"Ten times the images: {slower:.1f}× the time after start-up, {large / small:.2f}× the memory")


if __name__ == "__main__":
    cyclopts.run(main)
