"""An exported purifier under ONNX Runtime against torch, on a CPU, each drawing its own noise.

python benchmarks/export.py
"""

import statistics
from functools import partial

import cyclopts
import torch
from plain import seconds

from unperturb import load_purifier
from unperturb.deploy.onnx.export import open_session
from unperturb.deploy.onnx.graph import build_graph


@torch.no_grad()
def main(*, denoiser: str = "photo", side: int = 224, repeats: int = 5) -> None:
    """A ratio above 1 means that ONNX Runtime is faster."""
    print(f"{torch.get_num_threads()} threads, {side} pixels")
    print(
        "| Precision | Batch | ONNX Runtime, images a second | Against torch in that precision |\n|---|--:|--:|---|"
    )
    for precision in ("float32", "int8"):
        purifier = load_purifier("auto", denoiser, precision=precision, device="cpu")
        session = open_session(build_graph(purifier, size=(side, side)).model.SerializeToString())
        for batch in (1, 4):
            images = torch.rand(batch, purifier.denoiser.channels, side, side)
            runs = partial(session.run, None, {"images": images.numpy()}), partial(purifier, images)
            # They take turns, so that a busy moment on the machine slows both.
            turns = [[warm_seconds(run) for run in runs] for _ in range(repeats)]
            rate, ratios = batch / statistics.median(turn[0] for turn in turns), sorted(b / a for a, b in turns)
            spread = f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"| {precision} | {batch} | {rate:.3g} | {spread} |", flush=True)


def warm_seconds(run: partial[object]) -> float:
    """The other library's idle threads spin for a while, so each runs untimed until they have gone to sleep."""
    waited = 0.0
    while waited < 0.1:
        waited += seconds(run)
    return seconds(run)


if __name__ == "__main__":
    cyclopts.run(main)
