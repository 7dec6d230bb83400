"""What the benchmarks of the defaults and the guard share: labelled images in memory, and attacks that are kept."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unperturb import Key, attack
from unperturb._util.tensors import device_of
from unperturb.data.loading import open_data
from unperturb.evaluation.sample import Resize, usual_batch
from unperturb.evaluation.statistics import interval
from unperturb.identity import as_data, fingerprint, short_hash
from unperturb.purify.purifier import Purifier

Labelled = tuple[Tensor, Tensor]


def read(data: str, rows: slice, model: nn.Module) -> Labelled:
    """Those rows of a data set, at the model's size and in 8 bits, on its device."""
    source, device = open_data(data), device_of(model)
    indices = range(len(source))[rows]
    images = torch.stack([*map(Resize("auto", model, colour=True), source.read(indices))])
    return images.to(device), torch.tensor([source.labels[index] for index in indices], device=device)


def batches(images: Tensor) -> list[slice]:
    size = usual_batch(images.shape[1:], images.device)
    return [slice(start, start + size) for start in range(0, len(images), size)]


@torch.no_grad()
def in_batches(function: Callable[[Tensor, Key], Tensor], images: Tensor, seed: int = 0) -> Tensor:
    return torch.cat([function(images[rows], Key(seed).fold(rows.start)) for rows in batches(images)])


def stored_attack(folder: Path, word: str, model: nn.Module, data: Labelled, levels: int) -> Tensor:
    """An ℓ∞ attack in 8 bits as an upload is. Each batch is made once, so a count can grow."""
    rounds = [
        as_data(part.for_size(*data[0].shape[2:]).rounds) for part in model.modules() if type(part) is Purifier
    ]
    made, weights = [], short_hash([fingerprint(model), rounds])
    for rows in batches(data[0]):
        images, labels = (each[rows] for each in data)
        content = f"{word} {levels} {weights} {rows.start}".encode() + images.cpu().numpy().tobytes()
        if not (path := folder / f"{hashlib.sha256(content).hexdigest()[:20]}.npy").exists():
            x = attack(word, model, images, labels, eps=levels / 255, key=Key(rows.start))
            folder.mkdir(parents=True, exist_ok=True)
            np.save(path, (255 * x).round().byte().cpu().numpy())
        made.append(torch.from_numpy(np.load(path)) / 255)
    return torch.cat(made).to(data[0].device)


def percent(hits: Tensor) -> str:
    """The share, with its 95% interval."""
    low, high = interval(hits.double().cpu().numpy())
    return f"{100 * hits.double().mean():.1f} ({100 * low:.0f}–{100 * high:.0f})"


def print_table(title: str, header: list[str], rows: list[list[Any]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)
