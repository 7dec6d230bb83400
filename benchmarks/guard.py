"""Clean accuracy and the floor of `guarded` as the bonus grows, with and without a purifier before the model.

python benchmarks/guard.py --out guard/

The floor is the share of images on which no attack brought the guard's lead down to the bonus, so it holds for any
model behind the guard. The bonus is chosen on the last 1,000 test images, and the figures are from the first.
"""

from pathlib import Path

import cyclopts
import torch
from attacked import Labelled, in_batches, percent, print_table, read, stored_attack
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor
from torch.nn import functional

from unperturb import Key, attack, load_classifier, load_defence
from unperturb.defences.guarded import Guarded
from unperturb.evaluation.reports.figures import save_figure, tidy
from unperturb.tasks.classify import margin

BONUSES = (0, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3)
LEVELS = 8


def right(guard: Tensor, model: Tensor, bonus: float, labels: Tensor) -> Tensor:
    return (guard + bonus * functional.one_hot(model.argmax(1), guard.shape[1])).argmax(1) == labels


def logits_of(model: torch.nn.Module, images: Tensor) -> Tensor:
    return in_batches(lambda x, _key: model(x), images)


def least_bonus(defence: Guarded, data: Labelled, max_drop: float) -> float:
    """The smallest, in steps of 0.05, that loses no more clean accuracy than that."""
    (images, labels), bonuses = data, (step / 20 for step in range(20_000))
    guard, model = logits_of(defence.guard, images), logits_of(defence.classifier, images)
    wanted = (model.argmax(1) == labels).double().mean() - max_drop
    return next(bonus for bonus in bonuses if right(guard, model, bonus, labels).double().mean() >= wanted)


def least_leads(alone: Guarded, chosen: Guarded, data: Labelled, words: list[str]) -> dict[str, Tensor]:
    """The right class's least lead in the guard's logits, as each attack is added.

    The later attacks face the guard with the worst possible model, on the images that stand at the chosen bonus.
    """
    images, labels = data
    batch = 1000 if images.is_cuda else 64
    leads = {"none": (lead := -margin(logits_of(alone.guard, images), labels))}
    for word, target, least in [("guard-margin", alone, 0), *((w, chosen.floor(), chosen.bonus) for w in words)]:
        rows, lead = lead > least, lead.clone()
        if rows.any():
            x = attack(word, target, images[rows], labels[rows], eps=LEVELS / 255, key=Key(0), batch_size=batch)
            lead[rows] = lead[rows].minimum(-margin(logits_of(alone.guard, x), labels[rows]))
        leads[word] = lead
    return leads


def draw(clean: dict[str, list[Tensor]], floors: list[Tensor], path: Path) -> None:
    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    axes, y = figure.subplots(), [float(each.double().mean()) for each in floors]
    for order, (name, hits) in enumerate(clean.items()):
        x = [float(each.double().mean()) for each in hits]
        axes.plot(x, y, marker="o", markersize=4, label=name, zorder=3 - order)
        for bonus, point in zip(BONUSES, zip(x, y, strict=True), strict=True) if order == 0 else ():
            axes.annotate(f"{bonus:g}", point, xytext=(4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="clean accuracy", ylabel=f"floor at ℓ∞ {LEVELS}/255", ylim=(0, None))
    axes.set_title(f"Each point is a bonus, and 0 is the guard alone: {len(floors[0]):,} images", fontsize=10)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(frameon=False, loc="lower left")
    tidy(axes)
    save_figure(figure, path)


def main(
    *,
    out: Path,
    data: str = "data/cifar10#test",
    classifier: str = "data/classifiers/resnet56.safetensors",
    guard: str | None = None,
    count: int = 1000,
    transfer_count: int = 160,
    exact_count: int = 48,
    max_drop: float = 0.06,
    steps: int = 30,
    queries: int = 300,
    store: Path | None = None,
    device: str = "auto",
) -> None:
    """--store may be that of defaults.py, whose PGD is the same. --exact-count images face the whole."""
    model = load_classifier(classifier, device=device, precision="float32")

    def defence(bonus: float, purifier: str = "none") -> Guarded:
        settings = {"guard": guard, "bonus": bonus, "purifier": purifier}
        return load_defence("guarded", model, **settings, device=device, precision="float32")

    alone, (images, labels) = defence(0), read(data, slice(-1000), model)
    images, labels = images[:count], labels[:count]
    bonus = least_bonus(alone, read(data, slice(-1000, None), model), max_drop)
    whole = {"guarded": defence(bonus), "guarded, with the purifier": defence(bonus, "auto")}
    words = [f"apgd-eot,steps={steps}", f"square,steps={queries}"]
    leads = least_leads(alone, whole["guarded"], (images, labels), words)
    floors, own = [leads[words[-1]] > each for each in BONUSES], logits_of(alone.guard, images)
    behind = {
        name: in_batches(lambda x, key, d=each: model(d.model_input(x, key)), images)
        for name, each in whole.items()
    }
    clean = {name: [right(own, logits, each, labels) for each in BONUSES] for name, logits in behind.items()}
    rows = [[f"{b:g}", *map(percent, hits)] for b, *hits in zip(BONUSES, *clean.values(), floors, strict=True)]
    title = f"In % of {len(images):,} images, with 95% intervals. The bare model has "
    title += percent(behind["guarded"].argmax(1) == labels)
    print_table(title, ["Bonus", "Clean", "Clean, with the purifier", "Floor"], rows)
    draw(clean, floors, out / "guard-curve.png")
    rows = [[word, percent(lead > bonus)] for word, lead in leads.items()]
    print_table(f"The floor at the chosen bonus, {bonus:g}, as each attack is added", ["Attack", "Floor"], rows)

    some = images[:transfer_count], labels[:transfer_count]
    transferred, rows = stored_attack(store or out, "pgd-transfer,steps=10", model, some, LEVELS), []
    exact = f"pgd-eot,steps={2 * steps},eot=4"  # APGD with one draw a step flatters the purifier by far
    for name, each in whole.items():
        x = attack(exact, each, images[:exact_count], labels[:exact_count], eps=LEVELS / 255, key=Key(0))
        attacked = (in_batches(each, side, seed=1).argmax(1) == labels[: len(side)] for side in (transferred, x))
        floor = leads[words[-1]][:exact_count] > bonus
        rows.append([name, *map(percent, (right(own, behind[name], bonus, labels), *attacked, floor))])
    header = [f"Clean, {len(images):,}", f"Transferred PGD, {transfer_count}", f"{exact}, {exact_count}"]
    print_table(f"The whole defence at bonus {bonus:g}", ["Defence", *header, f"Floor, {exact_count}"], rows)


if __name__ == "__main__":
    cyclopts.run(main)
