"""An exported purifier under ONNX Runtime against torch, on a CPU, each drawing its own noise.

python benchmarks/export.py
"""

import statistics
from functools import partial

import cyclopts
import torch
from plain import seconds

from unperturb import load_purifier
from unperturb.deploy.onnx.check import open_session
from unperturb.deploy.onnx.graph import build_graph
from unperturb.models.architectures.precision import choose_dtype

_BATCHES = ((1, 32), (64, 32), (1, 224), (4, 224))  # images, and their side


@torch.no_grad()
def main(*, method: str = "auto", denoiser: str = "default", repeats: int = 7) -> None:
    """A ratio above 1 means that ONNX Runtime is faster.

    Args:
        method: One that is exported with a free size.
        denoiser: Likewise.
    """
    exact, usual = (load_purifier(method, denoiser, precision=each, device="cpu") for each in ("float32", "auto"))
    session = open_session(build_graph(exact).model.SerializeToString())
    print(f"{torch.get_num_threads()} threads; torch's auto is {choose_dtype('auto', torch.device('cpu'))}")
    print("| Batch | ONNX Runtime, images a second | Ratio to torch float32 | Ratio to torch auto |")
    print("|---|--:|---|---|")
    for batch, side in _BATCHES:
        images = torch.rand(batch, exact.denoiser.channels, side, side)
        runs = (
            partial(session.run, None, {"images": images.numpy()}),
            partial(exact, images),
            partial(usual, images),
        )
        # They take turns, so that a busy moment on the machine slows all.
        turns = [[warm_seconds(run) for run in runs] for _ in range(repeats)]
        cells = [f"{batch} × {side}²", f"{batch / statistics.median(turn[0] for turn in turns):.4g}"]
        for column in (1, 2):
            ratios = sorted(turn[column] / turn[0] for turn in turns)
            cells.append(f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})")
        print(f"| {' | '.join(cells)} |")


def warm_seconds(run: partial[object]) -> float:
    """The other library's idle threads spin for a while, so each runs untimed until they have gone to sleep."""
    waited = 0.0
    while waited < 0.1:
        waited += seconds(run)
    return seconds(run)


if __name__ == "__main__":
    cyclopts.run(main)
