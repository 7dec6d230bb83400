"""Each defence against each attacker, and whether any refinement of a default makes things worse.

python benchmarks/defaults.py table cifar10 --store attacks/
python benchmarks/defaults.py refinements cifar10 --split train --store attacks/

Run it in a folder that has the data sets under data/. The attacks take most of the time, and are kept in --store.
Defaults are chosen on --split train. `refinements` exits with 1 if one costs an attacker's row over five points.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cyclopts
import torch
from attacked import Labelled, in_batches, percent, print_table, read, stored_attack
from torch import Tensor, nn
from torch.nn import functional

from unperturb import Key, load_classifier, load_defence, load_denoiser, screen
from unperturb._util.tensors import through_jpeg
from unperturb.attacks.registry import ATTACKS
from unperturb.attacks.threat import whole_levels
from unperturb.defences.base import Defence

app = cyclopts.App(help=__doc__)
MOST_LOSS = 5
WEAK = "insider at 2/255"
COLUMNS = ("clean", "honest", "queries", "public-model", "your-model", "insider", WEAK)
# Each refinement: the defence with it, and the same without it.
REFINEMENTS = {
    "auto: the remover raises the noise": ("auto", "auto,adaptive=false"),
    "auto: noise by exposure": ("auto,adaptive=false", "auto,by_exposure=false"),
    "gated: the subtraction": ("gated", "gated,share=0"),
    "gated: the faint noise": ("gated", "gated,faint_noise=0"),
    "gated: the remover": ("gated", "gated,remover=absent"),
    "gated: --shortcut 0.5, which is no default": ("gated,shortcut=0.5", "gated"),
}


class Setting(NamedTuple):
    """`levels` is the budget in grey levels. A gate's threshold comes from the last images of `calibration`."""

    data: str
    calibration: str
    classifier: str
    public: tuple[str, ...]
    levels: int


SETTINGS = {
    "cifar10": Setting(
        "data/cifar10#{}",
        "data/cifar10#{}",
        "data/classifiers/resnet56.safetensors",
        ("data/classifiers/resnet20.safetensors", "cifar10-wrn"),
        levels=8,
    ),
    "photos": Setting(
        "data/photos/{}", "data/photos/train", "timm/resnet50.a1_in1k", ("timm/resnet18.a1_in1k",), levels=4
    ),
}


def resized(images: Tensor) -> Tensor:
    smaller = functional.interpolate(images, scale_factor=0.75, mode="bicubic", antialias=True)
    return whole_levels(functional.interpolate(smaller, images.shape[2:], mode="bicubic"))


DELIVERIES = {"PNG": lambda x: x, "JPEG 85": lambda x: through_jpeg(x, 85)}
UNTUNED_DELIVERIES = {"JPEG 70": lambda x: through_jpeg(x, 70), "resized": resized}


class Row(NamedTuple):
    attacker: str
    name: str
    right: Tensor
    flagged: Tensor | None


@cyclopts.Parameter(name="*")
@dataclass
class Trial:
    """The images and the attacks. A count of 0 leaves its attacks out.

    Args:
        count: The images under the honest conditions, and for the attacks on the bare model.
        informed_count: Those for the attacker with a public model.
        query_count: Those for `rays`. The variant that repeats its queries takes half as many.
        insider_count: Those for the insider.
        clean_count: The other images that set a gate's threshold.
        precision: The classifiers'.
    """

    data: Literal["cifar10", "photos"]
    store: Path = Path("attacks")
    split: Literal["test", "train"] = "test"
    count: int = 1000
    informed_count: int = 1000
    query_count: int = 200
    insider_count: int = 200
    clean_count: int = 499
    classifier: str | None = None
    denoiser: str | None = None
    precision: str = "float32"

    @property
    def setting(self) -> Setting:
        return SETTINGS[self.data]

    @cached_property
    def model(self) -> nn.Module:
        return load_classifier(self.classifier or self.setting.classifier, precision=self.precision)

    @cached_property
    def labelled(self) -> Labelled:
        most = max(self.count, self.informed_count, self.query_count, self.insider_count)
        return read(self.setting.data.format(self.split), slice(most), self.model)

    def defence(self, word: str) -> Defence:
        """A gate's word may also have `screen`'s shortcut, or remover=absent."""
        name, *pairs = word.split(",")
        if name != "gated":
            return load_defence(word, self.model, denoiser=self.denoiser if name == "auto" else None)
        denoiser, options = load_denoiser(self.denoiser), dict(pair.split("=") for pair in pairs)
        method, shortcut = "auto", float(options.pop("shortcut", 0))
        if options.pop("remover", None):
            denoiser, method = WithoutRemover(denoiser), "auto,adaptive=false"
        clean = read(self.setting.calibration.format(self.split), slice(-self.clean_count, None), self.model)[0]
        own = [f"{setting}={value}" for setting, value in options.items()]
        found = screen(
            clean[:1], self.model, clean=clean, method=method, denoiser=denoiser, shortcut=shortcut, set=own, seed=0
        )
        return load_defence(model=self.model, **found.settings)

    def attacks(self, defence: Defence) -> Iterator[tuple[str, str, Tensor]]:
        """Each attacker's images, before they are delivered."""

        def made(word: str, model: nn.Module, count: int, levels: int = self.setting.levels) -> Tensor:
            images, labels = self.labelled
            return stored_attack(self.store, word, model, (images[:count], labels[:count]), levels)

        for word in ("pgd-transfer,steps=10", "mi-di-transfer") if self.count else ():
            yield "your-model", word, made(word, self.model, self.count)
        for spec in self.setting.public if self.informed_count else ():
            public = Defence(load_classifier(spec, precision=self.precision))
            informed = Defence(defence.around(public, same_classes=True))
            yield "public-model", Path(spec).name, made("mi-di-transfer,steps=20", informed, self.informed_count)
        if self.query_count:
            yield "queries", "rays", made("rays", defence, self.query_count)
        if self.query_count and defence.random:
            yield "queries", "rays,repeats=10", made("rays,repeats=10", defence, self.query_count // 2)
        words = ["pgd-eot,steps=20,eot=2", *(f"{name},steps=20" for name in defence.tailored_attacks)]
        for word in words if self.insider_count else ():
            for attacker, levels in (("insider", self.setting.levels), (WEAK, 2)):
                yield attacker, word, made(word, defence, self.insider_count, levels)

    def rows(self, word: str, draws: int = 1) -> list[Row]:
        """Each image counts by the share of the draws on which it stands."""
        defence, (images, labels) = self.defence(word), self.labelled
        given = [("clean", "clean", images[: self.count])] if self.count else []
        for name, entry in ATTACKS.items() if self.count else ():
            if entry.honest:
                given.append(("honest", name, whole_levels(entry.load()().apply(images[: self.count], Key(1)))))
        for attacker, name, x in self.attacks(defence):
            ways = DELIVERIES | (UNTUNED_DELIVERIES if name == "mi-di-transfer" else {})
            given += [(attacker, f"{name}, {way}", deliver(x)) for way, deliver in ways.items()]

        def decided(x: Tensor, key: Key) -> Tensor:
            outputs, _, _, flagged = defence.decide(x, key)
            return torch.stack([outputs.argmax(1), outputs.new_zeros(len(x)) if flagged is None else flagged], 1)

        rows = []
        for attacker, name, x in given:
            found = [in_batches(decided, x, seed=2 + draw) for draw in range(draws)]
            answers, flagged = torch.stack(found).unbind(2)
            right = (answers == labels[: len(x)]).double().mean(0)
            rows.append(Row(attacker, name, right, flagged.double().mean(0) if defence.screens else None))
        lines: list[list[Any]] = [
            [*row[:2], len(row.right), percent(row.right), "" if row.flagged is None else percent(row.flagged)]
            for row in rows
        ]
        print_table(f"`{word}`", ["Attacker", "Images", "Count", "Accuracy", "Flagged"], lines)
        return rows


class WithoutRemover(nn.Module):
    def __init__(self, denoiser: Any) -> None:
        super().__init__()
        self.denoiser, self.channels, self.suited_settings = denoiser, denoiser.channels, denoiser.suited_settings

    def forward(self, x: Tensor, sigma: Any) -> Tensor:
        return self.denoiser(x, sigma)


def lowest(rows: list[Row]) -> dict[str, Tensor]:
    """For each attacker, which images stood under its best attack."""
    ordered = sorted(rows, key=lambda row: -float(row.right.double().mean()))
    return {row.attacker: row.right for row in ordered}


@app.command
def table(trial: Trial, *, method: tuple[str, ...] = ("none", "auto", "gated")) -> None:
    """The lowest accuracy that each attacker reaches."""
    found = {word: lowest(trial.rows(word)) for word in method}
    lines = [
        [word, *(percent(own[name]) if name in own else "" for name in COLUMNS)] for word, own in found.items()
    ]
    print_table("In %, with 95% intervals", ["Defence", *COLUMNS], lines)


@app.command
def refinements(trial: Trial, *, only: str = "", draws: int = 8) -> None:
    """What each refinement, or each whose name holds --only, gains against each attacker.

    On a hundred images, the luck of a single draw moves a difference by as much as the rule allows.
    """
    chosen = {name: pair for name, pair in REFINEMENTS.items() if only in name}
    words = dict.fromkeys(word for pair in chosen.values() for word in pair)
    found, lines, worst = {word: lowest(trial.rows(word, draws)) for word in words}, [], 0.0
    for name, (refined, plain) in chosen.items():
        pairs = {attacker: (right, found[plain][attacker]) for attacker, right in found[refined].items()}
        gains = {attacker: 100 * float(a.double().mean() - b.double().mean()) for attacker, (a, b) in pairs.items()}
        lines.append([name, *(f"{gains[each]:+.1f}" if each in gains else "" for each in COLUMNS)])
        if "no default" not in name:
            worst = min(worst, *gains.values())
    print_table("The gain in points", ["Refinement", *COLUMNS], lines)
    sys.exit(worst < -MOST_LOSS)


if __name__ == "__main__":
    app()
