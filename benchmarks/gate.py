"""What `screen` catches and `gated` recovers, what they cost, and how attacks that know the gate beat it.

python benchmarks/gate.py cifar10 --store attacks/
python benchmarks/gate.py photos --store attacks/

The thresholds, the share and the figures come from three separate sets of images. The attacks on the bare model
take most of the time, and are kept in --store.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import cyclopts
import torch
from attacked import Labelled, in_batches, percent, print_table, read, stored_attack
from torch import Tensor, nn
from torchvision.transforms.v2.functional import gaussian_blur

from unperturb import Key, attack, load_classifier, load_defence, load_purifier
from unperturb.defences.gated import Gated
from unperturb.deploy.calibration import CORRECTIONS_PART, calibrate, correction_under_noise
from unperturb.deploy.options import ScreenConfig

SHARES = (0, 0.15, 0.3, 0.45, 0.6)
SHORTCUTS = (0.5, 0.8, 0.95)
ON_THE_MODEL = {
    "PGD": "pgd-transfer,steps=10",
    "MI-DI": "mi-di-transfer",
    "Targeted PGD": "pgd-transfer,steps=10,target=random",
    "Targeted MI-DI": "mi-di-transfer,target=random",
    "PGD on the margin": "pgd-transfer,steps=10,loss=margin",
}


class Setting(NamedTuple):
    """`levels` is the budget in grey levels. The last `calibration` test images set the thresholds."""

    test: str
    train: str
    classifier: str
    other: str
    levels: int
    weak_levels: tuple[int, ...]
    calibration: int
    counts: tuple[int, int, int, int]


SETTINGS = {
    "cifar10": Setting(
        "data/cifar10#test",
        "data/cifar10#train",
        "data/classifiers/resnet56.safetensors",
        "data/classifiers/resnet20.safetensors",
        levels=8,
        weak_levels=(2, 1),
        calibration=499,
        counts=(160, 1000, 48, 16),
    ),
    "photos": Setting(
        "data/photos/test",
        "data/photos/train",
        "timm/resnet50.a1_in1k",
        "timm/resnet18.a1_in1k",
        levels=4,
        weak_levels=(1,),
        calibration=99,
        counts=(12, 100, 0, 2),
    ),
}


class Found(NamedTuple):
    """A gate's inspection of some images, from which its answer at any thresholds and share follows."""

    bare: Tensor
    purified: Tensor
    collapse: Tensor
    correction: Tensor

    def flagged(self, gate: Gated) -> Tensor:
        return gate.score(self) > 1

    def right(self, gate: Gated, share: float, labels: Tensor) -> Tensor:
        return (
            torch.where(self.flagged(gate)[:, None], self.purified - share * self.bare, self.bare).argmax(1)
            == labels
        )


def inspected(gate: Gated, images: Tensor, seed: int) -> Found:
    def joined(x: Tensor, key: Key) -> Tensor:
        found = gate.with_settings(gate.thresholds, 0).inspect(x, key)
        return torch.column_stack([found.collapse, found.correction, found.bare, found.corrected])

    table = in_batches(joined, images, seed)
    return Found(*table[:, 2:].chunk(2, 1), table[:, 0], table[:, 1])


def six_attacks(setting: Setting, model: nn.Module, data: Labelled, store: Path) -> Iterator[tuple[str, Tensor]]:
    for name, word in ON_THE_MODEL.items():
        yield name, stored_attack(store, word, model, data, setting.levels)
    other = load_classifier(setting.other, device=data[0].device, precision="float32")
    yield "Another model's MI-DI", stored_attack(store, "mi-di-transfer", other, data, setting.levels)


def chosen_share(gate: Gated, attacked: list[Found], labels: Tensor) -> float:
    lowest = {s: min(float(each.right(gate, s, labels).double().mean()) for each in attacked) for s in SHARES}
    rows = [["Lowest of six", *(f"{100 * each:.1f}" for each in lowest.values())]]
    print_table(f"Choosing the share on {len(labels)} training images", ["Share", *map(str, SHARES)], rows)
    return max(SHARES, key=lambda s: (lowest[s], -abs(s - gate.share)))  # a tie keeps the default


def honest_variants(images: Tensor) -> dict[str, Tensor]:
    def noisy(levels: int) -> Tensor:
        return (255 * images + levels * Key(levels).normal(images)).round().clamp(0, 255) / 255

    jpeg = load_purifier("jpeg", quality=75)(images)
    sharpened = (255 * (2 * images - gaussian_blur(images, [5, 5], [1.0]))).round().clamp(0, 255) / 255
    return {
        "Clean": images,
        "Noise of 2/255": noisy(2),
        "Noise of 5/255": noisy(5),
        "JPEG at quality 75": jpeg,
        "Sharpened": sharpened,
    }


def print_results(gate: Gated, found: dict[str, Found], labels: Tensor, six: list[str]) -> None:
    rows, right = [], {}
    for name, each in found.items():
        own = labels[: len(each.bare)]
        right[name] = [model.argmax(1) == own for model in each[:2]] + [each.right(gate, gate.share, own)]
        alone = (f"{100 * (multiple > 1).double().mean():.1f}" for multiple in gate.multiples(each))
        rows.append([name, len(own), percent(each.flagged(gate)), *alone, *map(percent, right[name])])
    columns = [torch.stack([right[name][column] for name in six]) for column in range(3)]
    blank = [columns[0].shape[1], "", "", ""]
    rows.append(["Lowest of the six", *blank, *(percent(each[each.sum(1).argmin()]) for each in columns)])
    rows.append(["Right under all six", *blank, *(percent(each.all(0)) for each in columns)])
    header = ["Images", "Count", "Flagged", "By collapse", "By correction", "Bare", "Purified", "Gated"]
    print_table(f"In %, with 95% intervals, at share {gate.share:g} and {gate.thresholds}", header, rows)


def processor_seconds(model: nn.Module, images: Tensor) -> float:
    model(images[:2])
    start = time.process_time()
    in_batches(lambda x, _key: model(x), images)
    return time.process_time() - start


@torch.no_grad()
def print_shortcuts(gates: dict[float, Gated], found: dict[str, Found], attacks: list[str], clean: Tensor) -> None:
    bare = processor_seconds(gates[0].classifier, clean)
    rows = [
        [f"{share:g}", f"{processor_seconds(gate, clean) / bare:.2f}×" if clean.is_cpu else ""]
        + [f"{100 * found[name].flagged(gate).double().mean():.0f}" for name in attacks]
        for share, gate in gates.items()
    ]
    title = f"The shortcut: time on {len(clean)} clean images against the bare model, and the % flagged"
    print_table(title, ["Shortcut", "Time", *attacks], rows)


def print_adaptive(gate: Gated, data: Labelled, budgets: list[int], steps: int) -> None:
    """An image that an attack won at a smaller budget is not attacked again."""
    rows = []
    for name in ("gate-evade", "gate-trip"):
        (images, labels), cells = data, []
        standing = in_batches(gate, images).argmax(1) == labels
        for levels in budgets:
            if standing.any():
                options = {"eps": levels / 255, "steps": steps, "eot": 1, "key": Key(levels)}
                x = (255 * attack(name, gate, images[standing], labels[standing], **options)).round() / 255
                standing[standing.clone()] = in_batches(gate, x, levels).argmax(1) == labels[standing]
            cells.append(percent(standing))
        rows.append([name, *cells])
    title = f"Accuracy of gated on {len(data[0])} images under {steps} steps of the attacks that know it"
    print_table(title, ["Attack", *(f"{levels}/255" for levels in budgets)], rows)


def main(
    data: Literal["cifar10", "photos"],
    *,
    store: Path,
    count: int | None = None,
    clean_count: int | None = None,
    tuning_count: int | None = None,
    adaptive_count: int | None = None,
    adaptive_steps: int = 20,
    false_alarms: float = 0.02,
    corrections_part: float = CORRECTIONS_PART,
    sensor_noise: float = ScreenConfig.sensor_noise,
    share: float | None = None,
    sigma: float | None = None,
    denoiser: str | None = None,
    precision: str = "auto",
    device: str = "auto",
) -> None:
    """A --tuning-count of 0 takes --share or the default, and an --adaptive-count of 0 leaves those attacks out."""
    setting, given = SETTINGS[data], (count, clean_count, tuning_count, adaptive_count)
    count, clean_count, tuning_count, adaptive_count = (
        a if b is None else b for a, b in zip(setting.counts, given, strict=True)
    )
    model = load_classifier(setting.classifier, device=device, precision="float32")
    settings = {"max_collapse": 1} | ({} if sigma is None else {"sigma": sigma})
    gate = load_defence("gated", model, denoiser=denoiser, precision=precision, device=device, **settings)
    images, labels = read(setting.test, slice(-setting.calibration), model)
    clean = read(setting.test, slice(-setting.calibration, None), model)[0]
    known = inspected(gate, clean, seed=1)
    noisy = None
    if sensor_noise:
        noisy = in_batches(lambda x, key: correction_under_noise(gate.preprocessor, x, sensor_noise, key), clean)
    limits = {
        each: calibrate(known.collapse, known.correction, false_alarms, each, corrections_part, noisy)
        for each in (0, *SHORTCUTS)
    }
    gate = gate.with_settings(limits[0], share)
    if tuning_count:
        tuning = read(setting.train, slice(tuning_count), model)
        attacked = [inspected(gate, x, seed=2) for _, x in six_attacks(setting, model, tuning, store)]
        share = chosen_share(gate, attacked, tuning[1])
    gates = {shortcut: gate.with_settings(thresholds, share) for shortcut, thresholds in limits.items()}

    test = images[:count], labels[:count]
    six = dict(six_attacks(setting, model, test, store))
    weak = {
        f"PGD at {n}/255": stored_attack(store, ON_THE_MODEL["PGD"], model, test, n) for n in setting.weak_levels
    }
    everything = honest_variants(images[:clean_count]) | six | weak
    found = {name: inspected(gate, x, seed=3) for name, x in everything.items()}
    print_results(gates[0], found, labels, list(six))
    if sensor_noise:
        strict = calibrate(known.collapse, known.correction, false_alarms, 0, corrections_part)
        rows = [[name, percent(each.flagged(gate.with_settings(strict, share)))] for name, each in found.items()]
        print_table("With no allowance for sensor noise", ["Images", "Flagged"], rows)
    print_shortcuts(gates, found, [*six, *weak], images[: clean_count // 4])
    if adaptive_count:
        budgets = [levels for levels in (1, 2, 4, 8) if levels <= setting.levels]
        print_adaptive(gates[0], (images[:adaptive_count], labels[:adaptive_count]), budgets, adaptive_steps)


if __name__ == "__main__":
    cyclopts.run(main)
