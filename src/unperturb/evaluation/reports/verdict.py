"""A report's answer in plain sentences: how vulnerable the model is, what a defence recovers, and at what cost."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from unperturb._util.words import plural
from unperturb.attacks.registry import CLEAN, WORST
from unperturb.defences.registry import BARE
from unperturb.evaluation.reports.tables import budget_curve, measure, threat_text
from unperturb.tasks.registry import TASKS

Report = Mapping[str, Any]
Result = Mapping[str, Any]

_MOST_METHODS = 3
_FEW_IMAGES = 100
_DEAR, _LITTLE = 0.3, 0.1  # shares of the images: lost when clean, and recovered under attack
_BROKEN_MODEL = ("near-chance",)
_BROKEN_ATTACK = ("zero-gradient", "non-finite-gradient", "unbounded", "weaker-view-wins", "hidden-noise")


class RowsByAttacker(NamedTuple):
    """A method's clean row, and its lowest row under each kind of attacker that was tried."""

    clean: Result
    worst: Result | None
    unaware: Result | None
    querying: Result | None
    aware: Result | None
    saved: Result | None


def rows_by_attacker(report: Report, method: str) -> RowsByAttacker:
    rows = {row["attack"]: row for row in report["results"] if row["method"] == method and "own_budget" not in row}
    clean, worst = rows.pop(CLEAN), rows.pop(WORST, None)

    def lowest(kind: str) -> Result | None:
        kinds = {"transfer": "unaware", "black box": "querying", None: "saved"}
        own = (row for row in rows.values() if kinds.get(row["view"], "aware") == kind)
        return min(own, key=_accuracy, default=None)

    # An attacker who knows the defence can also run every other attack.
    aware = min((row for row in (lowest("aware"), worst) if row), key=_accuracy) if lowest("aware") else None
    return RowsByAttacker(clean, worst, lowest("unaware"), lowest("querying"), aware, lowest("saved"))


def _accuracy(row: Result) -> float:
    return row["accuracy"]


def verdict(report: Report, methods: Sequence[str] | None = None, *, advise: bool = True) -> list[str]:
    """Its paragraphs, with the answer first. `methods` are the defences to speak of, by default the best few."""
    by_method = {name: rows_by_attacker(report, name) for name in report["methods"]}
    bare = by_method.pop(BARE, None)
    ranked = sorted(by_method, key=lambda name: _rank(by_method[name]))
    paragraphs: list[Iterable[str]] = [_bare(report, bare)] if bare else []
    if methods is None and len(ranked) > _MOST_METHODS:
        paragraphs.append([f"These are the best {_MOST_METHODS} of the {len(ranked)} defences."])
    for name in ranked[:_MOST_METHODS] if methods is None else methods:
        own = by_method[name]
        paragraphs.append([*_defended(report, name, own, bare), *_cost(report, name, own, bare)])
    spoken = [name for name in report["methods"] if name == BARE or name in (methods or ranked[:_MOST_METHODS])]
    if other_budgets := [*_sweep(report, spoken), *_perceptual(report, spoken)]:
        paragraphs.append(other_budgets)
    if advise:
        paragraphs.append(_advice(report, bare, by_method[ranked[0]] if ranked else None))
    return [" ".join(sentences) for sentences in (*paragraphs, _scope(report))]


def rounding_sentence(report: Report) -> str:
    """What the PNGs of `attack` kept of it."""
    floats = report["results"][-1]
    return (
        f"Rounded to whole grey levels, the PNG files leave {_share(report['pngs'])} {measure(report)}, "
        f"where the exact floats leave {floats['accuracy']:.0%}."
    )


def _sweep(report: Report, methods: Sequence[str]) -> Iterator[str]:
    """Where each method loses half of its clean accuracy."""
    parts = []
    for name in methods:
        (_, clean), *attacked = budget_curve(report, name)
        budgets = zip(report["budgets"], attacked, strict=False)
        fallen = next((each["eps"] for each, (_, row) in budgets if row["accuracy"] < clean["accuracy"] / 2), None)
        where = f"at {fallen}" if fallen else "at none of these budgets"
        parts += [f"{_behind(name)} {where}"] if attacked else []
    if parts:
        yield f"The {measure(report)} first falls below half of its clean value {', and '.join(parts)}."


def _perceptual(report: Report, methods: Sequence[str]) -> Iterator[str]:
    rows = [row for row in report["results"] if "own_budget" in row and row["method"] in methods]
    for attack, budget in {row["attack"]: row["own_budget"] for row in rows}.items():
        parts = [f"{_share(row)} {_behind(row['method'])}" for row in rows if row["attack"] == attack]
        yield f"Within its own budget of {budget}, {attack} leaves {', and '.join(parts)}."


def _behind(method: str) -> str:
    return "without a defence" if method == BARE else f"behind {method}"


def _rank(own: RowsByAttacker) -> list[float]:
    """The best comes first, and a defence that no attack applied to comes last."""
    return [own.worst is None, *(-row["accuracy"] for row in (own.worst, own.unaware, own.clean) if row)]


def _share(row: Result) -> str:
    low, high = row["interval"]
    return f"{row['accuracy']:.0%} ({100 * low:.0f} to {high:.0%})"


def _scope(report: Report) -> Iterator[str]:
    data = report["data"]
    attacked = (
        f", attacked at {threat_text(report['threat'])}"
        if any(row["attack"] == WORST for row in report["results"])
        else ""
    )
    yield f"These figures are for {plural(data['count'], 'image')}{attacked}, with 95% intervals in brackets."
    if report["task"] != "classify":
        yield f"The task is {report['task']}, for {TASKS[report['task']].summary}."
    if report["reference"] != "labels" and data["labelled"]:
        yield (
            f"Agreement is with the label on the {data['labelled']:,} that have one, "
            "and otherwise with the model's own answer on the clean image."
        )
    elif report["task"] == "segment":
        yield "Agreement is the share of an image's pixels that keep the class they had on the clean image."
    elif "min_cosine" in report:
        yield f"Agreement means a cosine of at least {report['min_cosine']:g} with the clean image's embedding."
    elif report["task"] == "embed":
        yield (
            "Agreement means that the nearest of these images' clean embeddings is the image's own. "
            "A small gallery flatters the model, so pass the threshold that you deploy as --min-cosine."
        )
    elif report["reference"] != "labels":
        yield "Agreement means that the model gives the answer that it gave on the clean image."
    if report["classifier"]["gradients"]:
        yield report["classifier"]["gradients"]


def _is_vulnerable(bare: RowsByAttacker) -> bool:
    return bare.worst is not None and bare.worst["accuracy"] < bare.clean["accuracy"]


def _bare(report: Report, bare: RowsByAttacker) -> Iterator[str]:
    clean = f"{bare.clean['accuracy']:.0%}"
    if bare.worst is None:
        yield f"Without a defence, the model's {measure(report)} on clean images is {_share(bare.clean)}."
        return
    opening = "The model is vulnerable" if _is_vulnerable(bare) else "The attacks broke no image"
    if _codes(report, BARE).intersection(_BROKEN_MODEL):
        opening = "The warnings put this whole run in doubt"
    yield f"{opening}: without a defence, attacks take its {measure(report)} from {clean} to {_share(bare.worst)}."


def _codes(report: Report, *methods: str) -> set[str]:
    return {warning["code"] for warning in report["warnings"] if warning["method"] in (None, *methods)}


def _defended(report: Report, name: str, own: RowsByAttacker, bare: RowsByAttacker | None) -> Iterator[str]:
    parts = []
    if own.unaware:
        parts.append(f"{_share(own.unaware)} against an attacker who does not know of it")
    if own.querying and not own.aware:
        parts.append(f"{_share(own.querying)} against {'one' if parts else 'an attacker'} who can only query it")
    if own.aware:
        parts.append(f"{_share(own.aware)} against {'one' if parts else 'an attacker'} who knows it")
    if own.saved:
        parts.append(f"{_share(own.saved)} on the saved attack")
    if bare is None or not parts:
        parts.insert(0, f"{_share(own.clean)} on clean images")
    yield f"Behind the defence {name}, its {measure(report)} is {', and '.join(parts)}."


def _cost(report: Report, name: str, own: RowsByAttacker, bare: RowsByAttacker | None) -> Iterator[str]:
    if bare is None:
        return
    points = round(100 * (bare.clean["accuracy"] - own.clean["accuracy"]))
    lost = f"{plural(points, 'point') if points > 0 else 'no points'} of {measure(report)} on clean images"
    times = [report["milliseconds"].get(each) for each in (name, BARE)]
    if None in times:
        yield f"It costs {lost}."
    else:
        defended, alone = (f"{each:.0f}" if each >= 10 else f"{each:.2g}" for each in times)
        yield f"It costs {lost}, and an image takes about {defended} ms here, against {alone} ms without it."


def _advice(report: Report, bare: RowsByAttacker | None, best: RowsByAttacker | None) -> Iterator[str]:
    codes, subject = _codes(report, BARE, *([best.clean["method"]] if best else [])), best or bare
    if codes.intersection(_BROKEN_MODEL):
        yield "Next, deal with the warnings: the model or a defence is not working even before any attack."
    elif subject is None or subject.worst is None:
        if report["attacks"]:
            yield f"No attack kept to {threat_text(report['threat'])}: next, run --preset quick."
        else:
            yield "No attack ran, so this says nothing about safety: next, run --preset quick."
    elif codes.intersection(_BROKEN_ATTACK):
        yield "Next, deal with the warnings: an attack did not work as it should, so these figures are too high."
    elif bare and bare.worst and not _is_vulnerable(bare):
        yield "That is no proof of safety: next, try more --steps, or the largest --eps that you care about."
    elif best is None:
        yield "Next, see what a defence recovers, with evaluate --method auto."
    else:
        yield _defence_advice(report, best, bare, codes)
    if "no-gradient" in codes:
        yield "Only attacks without gradients ran, and an attacker who has the model's weights does far better."
    if subject and subject.worst and report["data"]["count"] < _FEW_IMAGES:
        yield "Before you decide, confirm this with a larger --count."


def _defence_advice(report: Report, best: RowsByAttacker, bare: RowsByAttacker | None, codes: set[str]) -> str:
    name, clean = best.clean["method"], (bare or best).clean["accuracy"]
    subject = f"The best defence, {name}," if len(report["methods"]) > 2 else f"The defence {name}"
    floor = bare.worst["accuracy"] if bare and bare.worst else 0
    easiest = best.unaware or best.saved or best.querying or best.aware
    holds = best.aware is not None and best.aware["accuracy"] >= (floor + clean) / 2
    # A settings file has most likely been tuned already.
    fit = "fit a denoiser to your images with unperturb train" if ".toml" in name else "fit it with unperturb tune"
    if clean - best.clean["accuracy"] > _DEAR:
        return f"{subject} costs too much on clean images: next, {fit}."
    if easiest and easiest["accuracy"] < floor + _LITTLE:
        return f"{subject} recovers little at this budget: next, {fit}."
    if best.aware is None and not report["classifier"]["differentiable"]:
        return "Next, evaluate a version of the model that has gradients, such as its PyTorch original."
    if best.aware is None or (holds and "no-exact-attack" in codes):
        return f"{subject} is flattered, since no attack followed its own gradient: next, add --attack pgd-eot."
    if holds and "no-tailored-attack" in codes:
        return f"{subject} is flattered, since the attacks that are made for it did not run: next, add those."
    if not holds:
        return f"{subject} helps only where attackers cannot study or probe your system. Next, {fit}."
    if not any(row["view"] == "exact" for row in report["results"] if row["method"] == name):
        return f"{subject} has no gradient to follow, which flatters it. Expect a tailored attack to do far better."
    return f"{subject} held up, but a stronger attack can only lower that: next, raise --steps and --eot."
