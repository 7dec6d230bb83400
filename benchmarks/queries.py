"""The attacks on labels alone, on CIFAR-10.

python benchmarks/queries.py bare|peers|repeats --data CIFAR10 --classifier RESNET56

The peers are ART's. torchattacks has none: its Square, SPSA, Pixle and OnePixel all read scores.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import cyclopts
import numpy as np
import torch
from against_peers import sample
from art.attacks import evasion
from art.estimators.classification import BlackBoxClassifier
from torch import Tensor, nn

from unperturb import Defended, Key, attack, load_classifier, load_purifier
from unperturb.attacks.threat import Threat
from unperturb.evaluation.reports.tables import percent
from unperturb.evaluation.statistics import interval

app = cyclopts.App()
OURS = {"linf": "rays", "l2": "hop-skip-jump"}
ENDLESS = {"max_iter": 10**4, "verbose": False}
# ART's HopSkipJump spends 100 queries on its first estimate, which is a lot out of 1,000, so fewer are tried too.
PEERS = {
    "linf": {
        "HopSkipJump": partial(evasion.HopSkipJump, norm="inf", **ENDLESS),
        "GeoDA": partial(evasion.GeoDA, norm=np.inf, max_iter=1000, verbose=False),
    },
    "l2": {
        "HopSkipJump": partial(evasion.HopSkipJump, **ENDLESS),
        "HopSkipJump, init_eval=20": partial(evasion.HopSkipJump, init_eval=20, **ENDLESS),
        "GeoDA": partial(evasion.GeoDA, max_iter=1000, verbose=False),
        "Sign-OPT": partial(evasion.SignOPTAttack, targeted=False, **ENDLESS),
        "Boundary": partial(evasion.BoundaryAttack, targeted=False, **ENDLESS),
    },
}


def shown(right: Tensor) -> str:
    values = right.float().cpu().numpy()
    return percent({"accuracy": values.mean(), "interval": interval(values)})


@app.command
@torch.no_grad()
def bare(*, data: str, classifier: str, norm: str = "linf", count: int = 100, steps: int = 1000) -> None:
    """Through a function that returns only labels, and counts them."""
    model, (images, labels), asked = load_classifier(classifier), sample(data, count), []

    def service(x: Tensor) -> Tensor:
        asked.append(len(x))
        return model(x).argmax(1)

    x = attack(OURS[norm], service, images, labels, norm=norm, steps=steps, key=Key(0))
    print(f"{count} images, {OURS[norm]} at {Threat.parse(norm, None)}, {sum(asked) / count:.0f} queries an image")
    print(f"clean {shown(service(images) == labels)}, attacked {shown(service(x) == labels)}")


class SpentError(Exception):
    pass


class Meter:
    """Answers so many queries about one image, and keeps the distance of the nearest that it answered wrongly."""

    def __init__(self, model: nn.Module, image: Tensor, label: Tensor, threat: Threat, queries: int) -> None:
        self.model, self.image, self.label, self.threat = model, image, label, threat
        self.left, self.nearest = queries, math.inf

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if not self.left:
            raise SpentError
        allowed = torch.as_tensor(x[: self.left]).to(self.image).clamp(0, 1)
        answers = self.model(allowed).argmax(1)
        self.left -= len(allowed)
        self.nearest = min(
            [self.nearest, *self.threat.distance(allowed[answers != self.label], self.image).tolist()]
        )
        if len(allowed) < len(x):
            raise SpentError
        return np.eye(10, dtype=np.float32)[answers.cpu().numpy()]


def nearest_of_peer(peer: Callable[..., evasion.HopSkipJump], meter: Meter) -> float:
    service = BlackBoxClassifier(meter, meter.image.shape[1:], 10, clip_values=(0, 1))
    service.channels_first = True
    with suppress(SpentError):
        peer(service).generate(meter.image.cpu().numpy(), np.eye(10)[[int(meter.label)]])
    return meter.nearest


def nearest_of_ours(model: nn.Module, images: Tensor, labels: Tensor, threat: Threat, steps: int) -> Tensor:
    """Under a budget that it cannot reach, it asks to the end. A query counts for the image nearest to it."""
    nearest = images.new_full((len(images),), math.inf)

    def service(x: Tensor) -> Tensor:
        answers, rows = model(x).argmax(1), torch.cdist(x.flatten(1), images.flatten(1)).argmin(1)
        distances = threat.distance(x, images[rows]).to(nearest).where(answers != labels[rows], math.inf)
        nearest.scatter_reduce_(0, rows, distances, "amin")
        return answers

    def counted(x: Tensor) -> Tensor:  # single images are the product's own trials, and not the attack's queries
        return service(x) if len(x) > 1 else model(x).argmax(1)

    attack(OURS[threat.norm], counted, images, labels, norm=threat.norm, eps=1e-6, steps=steps, key=Key(0))
    return nearest.cpu()


@app.command
@torch.no_grad()
def peers(*, data: str, classifier: str, norm: str = "linf", count: int = 12, steps: int = 1000) -> None:
    """The nearest wrong answer among each attack's first `steps` queries, on the images that start out right."""
    np.random.seed(0)
    np.mat = np.asmatrix  # which ART's GeoDA calls, and NumPy 2 removed
    model, (images, labels), threat = load_classifier(classifier), sample(data, count), Threat.parse(norm, None)
    right = model(images).argmax(1) == labels
    images, labels = images[right], labels[right]
    ours = nearest_of_ours(model, images, labels, threat, steps)
    print(f"{len(images)} images, {steps} queries")
    print(f"| Attack | Right at {threat} | Median distance | Ours is nearer on |")
    print(f"|---|---|---|---|\n| {OURS[norm]} | {shown(ours > threat.eps)} | {ours.median():.3f} | |", flush=True)
    for name, peer in PEERS[norm].items():
        meters = (Meter(model, x[None], y, threat, steps) for x, y in zip(images, labels, strict=True))
        theirs = torch.tensor([nearest_of_peer(peer, meter) for meter in meters])
        figures = f"{shown(theirs > threat.eps)} | {theirs.median():.3f} | {int((ours < theirs).sum())}"
        print(f"| ART's {name} | {figures} |", flush=True)


@app.command
@torch.no_grad()
def repeats(
    *, data: str, classifier: str, defence: str = "noise", count: int = 96, values: tuple[int, ...] = (1, 10)
) -> None:
    """`defence` is a method, or noise of 2/255. Choose a value on training images, not on test images."""
    model, (images, labels) = load_classifier(classifier), sample(data, count)

    def noise(x: Tensor, key: Key) -> Tensor:
        return (x + 2 / 255 * key.normal(x)).clamp(0, 1)

    defended = Defended(noise if defence == "noise" else load_purifier(defence), model)
    for times in (0, *values):
        x = attack("rays", defended, images, labels, repeats=times, key=Key(0)) if times else images
        right = torch.stack([defended(x, Key(1 + draw)).argmax(1) == labels for draw in range(10)]).float().mean(0)
        print(f"repeats={times}" if times else "clean", shown(right), flush=True)


if __name__ == "__main__":
    app()
