"""Accuracy on clean images and under PGD on the bare classifier, an attack that does not know of the defence.

python benchmarks/accuracy.py --data test.parquet --classifier resnet56.safetensors --eps 8/255
"""

import io
from fractions import Fraction
from pathlib import Path

import cyclopts
import pyarrow.parquet
import torch
from PIL import Image
from scipy.stats import binomtest
from timm.data import ImageNetInfo
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor

from unperturb import Defended, Key, load_classifier, load_denoiser, load_purifier
from unperturb.attacks.pgd import pgd

BATCH = 16


def read(data: Path, count: int, classifier: nn.Module) -> tuple[Tensor, Tensor]:
    """The first rows of a CIFAR-10 Parquet file, or an even sample of folders named by WordNet id."""
    if data.is_file():
        rows = pyarrow.parquet.read_table(data).slice(0, count).to_pylist()
        samples = [(io.BytesIO(row["img"]["bytes"]), row["label"]) for row in rows]
    else:
        paths, classes = sorted(data.glob("*/*")), ImageNetInfo().label_names()
        paths = paths[:: max(1, len(paths) // count)][:count]
        samples = [(path, classes.index(path.parent.name)) for path in paths]
    images = [classifier.resize(to_tensor(Image.open(file).convert("RGB"))[None]) for file, _ in samples]
    return torch.cat(images), torch.tensor([label for _, label in samples])


@torch.no_grad()
def accuracy(model: Defended | nn.Module, images: Tensor, labels: Tensor, seed: int) -> str:
    """One draw an image, with a 95% Wilson interval."""
    right = 0
    for ids in torch.arange(len(images)).split(BATCH):
        key = {"key": Key(seed, ids).fold("defence")} if isinstance(model, Defended) else {}
        right += int((model(images[ids], **key).argmax(1) == labels[ids]).sum())
    low, high = binomtest(right, len(images)).proportion_ci(method="wilson")
    return f"{100 * right / len(images):.1f} ({100 * low:.0f}–{100 * high:.0f})"


def main(
    *,
    data: Path,
    classifier: str,
    eps: str,
    count: int = 256,
    method: tuple[str, ...] = ("one-shot", "ddpm", "mani-pure", "purify++"),
    clean: bool = True,
    precision: str = "auto",
    attack_steps: int = 40,
    seed: int = 0,
) -> None:
    bare, denoiser = load_classifier(classifier), load_denoiser(precision=precision)
    images, labels = read(data, count, bare)
    budget = float(Fraction(eps))
    attacked = torch.cat(
        [
            pgd(bare, images[ids], labels[ids], eps=budget, steps=attack_steps, key=Key(seed, ids))
            for ids in torch.arange(len(images)).split(BATCH)
        ]
    )
    print(f"{len(images)} images, PGD-{attack_steps} at ℓ∞ {eps}, precision {precision}\n")
    print("| Method | Calls | Clean | Transferred |\n|---|---|---|---|")
    for name in ("none", *method):
        model = bare if name == "none" else Defended(load_purifier(name, denoiser), bare)
        calls = 0 if name == "none" else model.purifier.calls
        before = accuracy(model, images, labels, seed) if clean or name == "none" else "not measured"
        print(f"| `{name}` | {calls} | {before} | {accuracy(model, attacked, labels, seed)} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
