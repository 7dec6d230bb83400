"""The accuracy that int8 loses against float32, on the same images with the same noise.

python benchmarks/int8_accuracy.py --data CIFAR10 --classifier RESNET56 [--method purify++]
"""

import cyclopts
import numpy as np
import torch

from unperturb import Key, attack, load_classifier, load_purifier
from unperturb.data.loading import open_data
from unperturb.evaluation.sample import draw_sample
from unperturb.evaluation.statistics import paired_interval

_BATCH_PIXELS = 2**17


def main(
    *,
    data: str,
    classifier: str,
    method: str = "auto",
    denoiser: str | None = None,
    count: int = 1000,
    draws: int = 2,
    eps: str = "8/255",
    steps: int = 10,
) -> None:
    """MI-DI attacks the bare classifier, whose answer on the clean image counts as the right one."""
    model, source = load_classifier(classifier, device="cpu"), open_data(data)
    purifiers = [load_purifier(method, denoiser, precision=each, device="cpu") for each in ("float32", "int8")]
    indices = draw_sample(source, count, seed=0)
    images = torch.cat([model.resize(image[None]) for image in source.read(indices)])
    right, gaps = [], []
    for number, clean in enumerate(images.split(max(1, _BATCH_PIXELS // images[0, 0].numel()))):
        labels, key = model(clean).argmax(1), Key(number)
        attacked = attack("mi-di-transfer", model, clean, labels, eps=eps, steps=steps, key=key.fold("attack"))
        # (clean or attacked, precision, draw, image, ...)
        purified = torch.stack(
            [each(x, key.fold(draw)) for x in (clean, attacked) for each in purifiers for draw in range(draws)]
        ).unflatten(0, (2, 2, draws))
        answers = torch.stack([model(each).argmax(1) for each in purified.flatten(0, 2)]).unflatten(
            0, (2, 2, draws)
        )
        right.append((answers == labels).double().mean(2).numpy())
        gaps.append((purified[:, 0] - purified[:, 1]).square().mean((1, 3, 4, 5)).numpy())

    print(f"{len(images)} images, {draws} draws, MI-DI with {steps} steps at ℓ∞ {eps}")
    print("| Images | float32 | int8 | Paired difference, in points | RMS difference, in grey levels |")
    print("|---|--:|--:|---|--:|")
    rows = zip(("Clean", "Attacked"), np.concatenate(right, 2), np.concatenate(gaps, 1), strict=True)
    for name, (exact, rounded), gap in rows:
        low, high = paired_interval(rounded, exact)
        change = f"{100 * (rounded - exact).mean():+.2f} ({100 * low:+.1f} to {100 * high:+.1f})"
        accuracies = f"{100 * exact.mean():.1f} | {100 * rounded.mean():.1f}"
        print(f"| {name} | {accuracies} | {change} | {255 * gap.mean() ** 0.5:.2f} |")


if __name__ == "__main__":
    cyclopts.run(main)
