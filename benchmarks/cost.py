"""What the default purifier costs on a CPU, as ratios within one run.

python benchmarks/cost.py photo|file
"""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cyclopts
import skimage.data
from memory import peak_bytes
from PIL import Image

app = cyclopts.App()


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


@app.command
def photo(*, repeats: int = 5) -> None:
    """Purifying at 224 pixels, against one float32 pass of ResNet-50 in the faster of its two memory layouts."""
    import torch  # here, since a child's peak memory in `file` starts from this process's size
    import torchvision
    from plain import matmul_peak, seconds
    from torch.utils.flop_counter import FlopCounterMode

    from unperturb import load_purifier

    torch.set_grad_enabled(False)
    layouts = (torch.contiguous_format, torch.channels_last)
    resnets = [torchvision.models.resnet50().eval().to(memory_format=layout) for layout in layouts]
    purifiers = [load_purifier(precision=precision, device="cpu") for precision in ("auto", "float32")]
    with FlopCounterMode(display=False) as counter:
        purifiers[1](torch.rand(1, 3, 224, 224))
    flop, peak = counter.get_total_flops(), matmul_peak(torch.float32, torch.device("cpu"), sizes=(1024, 2048))
    print(
        f"{torch.get_num_threads()} threads, {flop / 1e9:.1f} GFLOP a photo, float32 peak {peak / 1e9:.0f} GFLOP/s"
    )
    print("| Batch | Precision | ms a photo | Against ResNet-50 | Of the float32 matrix-multiply peak |")
    print("|--:|---|--:|---|--:|")
    for batch in (1, 16):
        images = torch.rand(batch, 3, 224, 224)
        runs = [partial(model, images) for model in (*resnets, *purifiers)]
        # They take turns, so that a busy moment on the machine slows all. The first turn warms up.
        turns = [[*map(seconds, runs)] for _ in range(1 + (repeats if batch > 1 else 4 * repeats))][1:]
        faster = min((0, 1), key=lambda column: statistics.median(turn[column] for turn in turns))
        for column, purifier in enumerate(purifiers, start=2):
            each = statistics.median(turn[column] for turn in turns) / batch
            ratios = spread([turn[column] / turn[faster] for turn in turns])
            name = purifier.describe()["precision"]
            print(f"| {batch} | {name} | {1000 * each:.1f} | {ratios} | {flop / each / peak:.0%} |", flush=True)


@app.command
def file(*, format: str = "keep") -> None:
    """`unperturb purify` on a 12-megapixel JPEG, with its start-up. Linux only."""
    print("| Options | Seconds | Times as fast as the last row | Peak, GB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        photo = Path(scratch, "photo.jpg")
        Image.fromarray(skimage.data.coffee()).resize((4000, 3000)).save(photo, quality=92)
        command = [
            sys.executable,
            "-m",
            "unperturb",
            "purify",
            str(photo),
            "--out",
            f"{scratch}/out",
            "--format",
            format,
        ]
        peak_bytes([*command, "--size", "224"])  # to bring the libraries into the page cache
        results = {}
        for options in ("--denoiser default", "--denoiser default@1 --precision float32"):
            start = time.perf_counter()
            peak = peak_bytes([*command, "--device", "cpu", *options.split()])
            results[options] = (taken := time.perf_counter() - start), peak
    for options, (own, peak) in results.items():
        print(f"| `{options}` | {own:.1f} | {taken / own:.2f}× | {peak / 1e9:.2f} |")


if __name__ == "__main__":
    app()
