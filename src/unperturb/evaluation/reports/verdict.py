"""A report's answer: the table of defences against attackers, and what to do about each attacker."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from unperturb._util.words import plural
from unperturb.attacks.registry import CLEAN, HONEST, INSIDER, WORST
from unperturb.defences.registry import AUTO, BARE
from unperturb.evaluation.reports.tables import (
    CLEAN_COLUMN,
    SAVED,
    WHO,
    attacker_table,
    budget_curve,
    budget_text,
    columns,
    held_to_floors,
    lowest_rows,
    measure,
    one_line,
    threat_text,
)
from unperturb.evaluation.statistics import can_show_a_drop, paired_interval
from unperturb.tasks.registry import TASKS

Report = Mapping[str, Any]
Result = Mapping[str, Any]

_MOST_METHODS = 3
_FEW_IMAGES = 100
_DEAR, _LITTLE = 0.3, 0.1  # shares of the images: lost when clean, and recovered under attack
_BROKEN_ATTACK = {"zero-gradient", "non-finite-gradient", "unbounded", "weaker-view-wins", "hidden-noise"}


def with_table(report: Report, paragraphs: Iterable[str]) -> str:
    """The whole verdict: the table, an empty line, and a paragraph on each line."""
    caption, headings, cells, _ = attacker_table(report)
    rows = [[*map(one_line, row)] for row in (headings, *cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([one_line(caption), *lines, "", *map(one_line, paragraphs)])


def without_table(report: Report) -> list[str]:
    return report["verdict"].rpartition("\n\n")[2].splitlines()


def verdict(report: Report, methods: Sequence[str] | None = None) -> list[str]:
    """Its paragraphs. With `methods`, it speaks of those defences alone, and recommends none."""
    lowest, first = lowest_rows(report), next(iter(report["methods"]))
    defences = [name for name in lowest if name != first]
    spoken = sorted(defences, key=lambda name: _rank(lowest[name]))[:_MOST_METHODS] if methods is None else methods
    paragraphs: list[Iterable[str]] = [_check(report), _exposure(report, first, lowest[first])]
    if methods is None and defences and not _is_broken(report, BARE):
        paragraphs += [_recommendation(report, column, lowest) for column in columns(report)[1:]]
    paragraphs.append([sentence for name in spoken for sentence in _cost(report, name)])
    paragraphs.append([*_sweep(report, [first, *spoken]), *_perceptual(report, [first, *spoken])])
    texts = [" ".join(sentences) for sentences in paragraphs]
    steps = _next_steps(report, first, defences) if methods is None else ()
    return [text for text in (*texts, " ".join([*steps, *_scope(report, " ".join(texts))])) if text]


def rounding_sentence(report: Report) -> str:
    """What the PNGs of `attack` kept of it."""
    floats = report["results"][-1]
    return (
        f"Rounded to whole grey levels, the PNG files leave {_share(report['pngs'])} {measure(report)}, "
        f"where the exact floats leave {floats['accuracy']:.0%}."
    )


class _Gain(NamedTuple):
    """One row less another on the same images, with its interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        mean, low, high = (round(100 * each) for each in self)
        return f"{mean} point{'s' * (abs(mean) != 1)} ({low} to {high})".replace("-", "−")


def _gain(report: Report, row: Result, other: Result, among: int = 1) -> _Gain:
    """The best `among` several is also the luckiest, so its interval is widened to hold for them all at once."""
    ours, theirs = (np.array(report["images"]["scores"][each["method"]][each["attack"]]) for each in (row, other))
    low, high = paired_interval(ours, theirs)
    more = (high - low) / 2 * (NormalDist().inv_cdf(0.025 / among) / NormalDist().inv_cdf(0.025) - 1)
    return _Gain(float(np.mean(ours - theirs)), max(-1, low - more), min(1, high + more))


def _recommendation(report: Report, column: str, lowest: Mapping[str, Mapping[str, Result]]) -> Iterator[str]:
    """A defence is recommended only if it beats the bare model by more than noise, under attacks that worked."""
    against = {HONEST: "For honest users", SAVED: "On the saved attack"}.get(column)
    against = against or f"Against {column}, who {WHO[column]}"
    rows = {name: own[column] for name, own in lowest.items() if name != BARE and column in own}
    if (bare := lowest[BARE].get(column)) is None:
        name = max(rows, key=lambda name: rows[name]["accuracy"])
        yield f"{against}, no attack ran on the bare model. The best defence, {name}, keeps {_share(rows[name])}."
        return
    gains = {name: _gain(report, row, bare, len(rows)) for name, row in rows.items()}
    costs = {name: _gain(report, lowest[BARE][CLEAN_COLUMN], lowest[name][CLEAN_COLUMN]) for name in rows}
    doubts = {name: row["doubt"] for name, row in rows.items()}
    if not (helping := [name for name in rows if gains[name].low > 0]):
        name = max(rows, key=lambda name: gains[name].mean)
        # An attack that is too weak for the bare model leaves a defence nothing to recover.
        if max(gain.high for gain in gains.values()) < _LITTLE and not (bare["doubt"] and bare["accuracy"]):
            yield f"{against}, none of these helps, and the bare model keeps {bare['accuracy']:.0%}."
        else:
            best = f"the best, {name}," if len(rows) > 1 else name
            yield f"{against}, none of these is shown to help: {best} differs from no defence by {gains[name]}."
        return
    # A gate misses attacks that no audit tried, so no figure makes it the defence to use.
    gates = {name for name in rows if "flagged" in lowest[name][CLEAN_COLUMN]}
    name = min(
        helping,
        key=lambda x: (costs[x].mean > _DEAR, x in gates, bool(doubts[x]), -gains[x].mean, costs[x].mean),
    )
    kept = f"keeps {rows[name]['accuracy']:.0%}, which is {gains[name]} more than no defence"
    if doubts[name]:
        yield f"{against}, {name} {kept}. Do not rely on that yet: {doubts[name]}."
    elif costs[name].mean > _DEAR:
        yield f"{against}, {name} {kept}, but it costs too much on clean images."
    elif rows[name]["accuracy"] < lowest[name][CLEAN_COLUMN]["accuracy"] / 2:
        yield f"{against}, {name} helps, but most images still fall: it {kept}."
    elif name in gates:
        yield f"{against}, {name} helps, but is only a gate: it {kept}."
    else:
        yield f"{against}, use {name}: it {kept}."
    rivals = [each for each in helping if each != name and each not in gates]
    if close := [each for each in rivals if _gain(report, rows[name], rows[each]).low <= 0]:
        yield f"These images do not show it to be better than {' or '.join(close[:_MOST_METHODS])}."


def _exposure(report: Report, method: str, own: Mapping[str, Result]) -> Iterator[str]:
    clean, worst = own[CLEAN_COLUMN], _worst(report, method)
    if worst is None:
        yield f"The model's {measure(report)} on clean images is {_share(clean)} {_behind(method)}."
        return
    opening = "The model is vulnerable" if worst["accuracy"] < clean["accuracy"] else "The attacks broke no image"
    opening = "The warnings put this whole run in doubt" if _is_broken(report, method) else opening
    change = f"from {clean['accuracy']:.0%} to {_share(worst)}"
    yield f"{opening}: {_behind(method)}, attacks take its {measure(report)} {change}."
    falls = report["falls_at"] if method == BARE else None
    # Its search may miss images that the other attacks broke, and must not say that most of them stood.
    if falls and (falls["median"] is not None or worst["accuracy"] >= clean["accuracy"] / 2):
        median, low, high = (budget_text(x, report["threat"]) for x in (falls["median"], *falls["interval"]))
        between = f" ({low} to {high})" * (low != high)
        yield f"The median budget at which an image falls is {median}{between}."
    if method != BARE and INSIDER in own and (doubt := own[INSIDER]["doubt"]):
        yield f"That figure may be too high: {doubt}."


def _cost(report: Report, name: str) -> Iterator[str]:
    """What honest users lose to a defence, beside the bare model under the same condition."""
    rows = {(row["method"], row["attack"]): row for row in report["results"] if row["attacker"] == HONEST}
    own = {attack: row for (method, attack), row in rows.items() if method == name}
    losses = {each: _gain(report, rows[BARE, each], own[each], len(own) - 1) for each in own if each != CLEAN}
    worst = max(losses, key=losses.__getitem__, default=None)
    more = f", and {losses[worst]} under {worst}" if worst and losses[worst].mean > 0 else ""
    clean = _gain(report, rows[BARE, CLEAN], own[CLEAN])
    yield f"On clean images, {name} costs {clean}{more}."
    if "max_loss" in (method := report["methods"][name]):
        yield f"Its max_loss gave a bonus of {method['settings']['bonus']:g}."
    if "flagged" in own[CLEAN]:
        shares = {attack: row["flagged"] for attack, row in own.items()}
        parts = [f"{_share(shares.pop(CLEAN), 'share')} of them"]
        parts += [f"{flagged['share']:.0%} under {attack}" for attack, flagged in shares.items()]
        yield f"It flags {', '.join(parts)}."
        attackers = (row for row in report["attackers"] if row["method"] == name and row["attacker"] != HONEST)
        if parts := [f"{row['flagged']['share']:.0%} for {row['attacker']}" for row in attackers]:
            yield f"Of each attacker's most harmful images, it flags {', '.join(parts)}."


def _next_steps(report: Report, first: str, defences: Sequence[str]) -> Iterator[str]:
    codes, worst = {warning["code"] for warning in report["warnings"]}, _worst(report, first)
    attacked = any(row["attack"] == WORST for row in report["results"])
    if "near-chance" in codes:
        yield "Next, deal with the warnings: the model or a defence is not working even before any attack."
    elif not attacked and any("own_budget" in row for row in report["results"]):
        yield f"No attack kept to {threat_text(report['threat'])}: next, run --preset quick."
    elif not attacked:
        yield "No attack ran, so this says nothing about safety: next, run --preset quick."
    elif codes & _BROKEN_ATTACK:
        yield "Next, deal with the warnings: an attack did not work as it should, so these figures are too high."
    elif worst and worst["accuracy"] >= report["results"][0]["accuracy"]:
        yield "That is no proof of safety: next, try more --steps, or the largest --eps that you care about."
    elif first == BARE and not defences:
        yield "Next, see what a defence recovers, with evaluate --method auto."
    if any("flagged" in row for row in report["results"]):
        compare = "" if AUTO in defences else ", so compare it with --method auto"
        yield "Use a gate only to watch traffic or if you cannot spare clean accuracy, since attacks can pass it."
        yield f"The usual defence is auto{compare}."
    if "no-gradient" in codes and attacked:
        yield "Only attacks without gradients ran, and an attacker who has the model's weights does far better."
    elif attacked and defences and INSIDER not in columns(report):
        yield "No insider was tried, and one may leave far less: add --attacker insider, or --attack pgd-eot."
    if attacked and defences and report["attacks"] and not any("jpeg" in x for x in report["attacks"].values()):
        yield "No attack was saved as a JPEG, which can leave a defence far less. The preset audit tries that."
    if attacked and (count := report["data"]["count"]) < _FEW_IMAGES:
        more = "a larger --count" if count < report["data"]["available"] else "more images"
        yield f"Before you decide, confirm this with {more}."


def _check(report: Report) -> Iterator[str]:
    if failures := report["failures"]:
        yield f"The check failed for {failures[0]['message']}"
        if len(failures) > 1:
            yield f"It also failed for {plural(len(failures) - 1, 'other figure')}."
    elif floors := report["fail_under"]:
        yield f"The check passed for {', '.join(f'{name}={floor:g}' for name, floor in floors.items())}."
        lowest = lowest_rows(report)
        rows = [(lowest[method][name], floors[name]) for method in held_to_floors(lowest) for name in floors]
        if doubt := next(filter(None, (row["doubt"] for row, _ in rows)), None):
            yield f"Do not rely on that yet: {doubt}."
        elif any(100 * row["interval"][0] < floor for row, floor in rows):
            yield "That may be luck, since an interval reaches under its floor."
    if (compared := report["baseline"]) and all(each["check"] != "baseline" for each in failures):
        figures, images = plural(compared["figures"], "figure"), plural(compared["images"], "image")
        if can_show_a_drop(compared["images"], compared["figures"]):
            yield f"Of {figures} on the {images} that the baseline shares, none is clearly worse."
            if (drop := compared["largest_drop"]) >= _LITTLE:
                yield f"But one fell by {100 * drop:.0f} points, so make the baseline with a larger --count."
        else:
            yield f"The baseline shows nothing, since no drop can be told from luck on {images}."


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


def _scope(report: Report, said: str) -> Iterator[str]:
    data = report["data"]
    if any(row["attack"] == WORST for row in report["results"]):
        yield "Each figure under attack is an upper bound, which a better attack can only lower."
    doubts = (row["doubt"] for own in lowest_rows(report).values() for row in own.values())
    if marked := dict.fromkeys(filter(None, doubts)):
        unsaid = "; ".join(doubt for doubt in marked if doubt not in said)
        yield f"(!) marks a figure that is in doubt{': ' * bool(unsaid)}{unsaid}."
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


def _worst(report: Report, method: str) -> Result | None:
    return next((row for row in report["results"] if (row["method"], row["attack"]) == (method, WORST)), None)


def _is_broken(report: Report, method: str) -> bool:
    return any(each["code"] == "near-chance" and each["method"] == method for each in report["warnings"])


def _rank(own: Mapping[str, Result]) -> tuple[int, float]:
    """The best comes first, and a defence that fewer attackers were tried on comes later."""
    return -len(own), -sum(row["accuracy"] for row in own.values())


def _behind(method: str) -> str:
    return "without a defence" if method == BARE else f"behind {method}"


def _share(row: Result, name: str = "accuracy") -> str:
    low, high = row["interval"]
    return f"{row[name]:.0%} ({100 * low:.0f} to {high:.0%})"
