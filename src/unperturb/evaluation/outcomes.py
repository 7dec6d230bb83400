"""A plan's stages as units for the runner, and their stored results gathered by method and attack."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from unperturb.attacks.registry import CLEAN
from unperturb.defences.registry import BARE
from unperturb.errors import explained
from unperturb.evaluation.reports.page import Gallery
from unperturb.evaluation.runner.job import Phase, Unit
from unperturb.evaluation.runner.models import LoadedModels
from unperturb.evaluation.scoring.judge import Arrays
from unperturb.evaluation.scoring.plan import Plan, Shard, Stage

MethodAndAttack = tuple[str, str]
_FAULTS = ("zero_gradient", "non_finite_gradient", "over_budget", "unperturbed")


def stage_unit(plan: Plan, stage: Stage, models: LoadedModels, **place: Any) -> Unit:
    """`place` has the unit's name and shard, and any other of its fields."""
    return Unit(kind=stage, work=plan.work(stage, models.attackable), run=partial(_run, plan, stage), **place)


def _run(plan: Plan, stage: Stage, shard: Shard, models: LoadedModels) -> Arrays:
    start, images = time.perf_counter(), "the clean images" if stage.attack == CLEAN else stage.attack
    with explained(f"run {images} on {', '.join(stage.methods)}"):
        arrays = plan.run(stage, shard, models.attackable, models.device)
    return arrays | {"seconds": np.array([time.perf_counter() - start])}


def gather(plan: Plan, phase: Phase) -> dict[MethodAndAttack, Arrays]:
    """Each row's arrays over all of its images, judged against the reference, and without the pictures."""
    parts: dict[tuple[MethodAndAttack, bool], list[Arrays]] = defaultdict(list)
    for _, row, arrays in read_units(plan, phase, phase.units):
        own = {name: values for name, values in arrays.items() if not name.startswith("shown")}
        parts[row, "predictions" in own].append(own)
    outcomes: dict[MethodAndAttack, Arrays] = defaultdict(dict)
    for (row, _), shards in parts.items():
        # A batch that needed no attack has no record of its gradients, or of what was wrong with it.
        for name in {name for shard in shards for name in shard}.intersection(_FAULTS):
            for shard in shards:
                shard.setdefault(name, np.zeros(len(shard["predictions"])))
        common = (name for name in shards[0] if all(name in shard for shard in shards))
        outcomes[row] |= {name: np.concatenate([shard[name] for shard in shards]) for name in common}
    return dict(outcomes)


def gallery(plan: Plan, phase: Phase) -> Gallery:
    sample = phase.setup.sample
    made = Gallery([sample.reference.text(answer, named=True) for answer in sample.reference.values[sample.shown]])
    units = [unit for unit in phase.units if sample.shown_rows(unit.shard)]
    for unit, row, arrays in read_units(plan, phase, units):
        if "predictions" not in arrays:
            continue
        rows = sample.shown_rows(unit.shard)
        answers = [sample.reference.text(answer, named=True) for answer in arrays["predictions"][rows, 0]]
        made.add(*row, arrays["shown_input"], arrays["shown_output"], answers, arrays["right"][rows, 0].tolist())
    return made


def read_units(plan: Plan, phase: Phase, units: Iterable[Unit]) -> Iterator[tuple[Unit, MethodAndAttack, Arrays]]:
    """Each unit's arrays for each of its methods."""
    for unit in units:
        stage, arrays = unit.kind, phase.store.load(unit.name)
        assert isinstance(stage, Stage)
        # Format 1 numbered a stage's methods by their places in the run.
        places = sorted({int(key.partition(".")[0]) for key in arrays if "." in key})
        for place, method in zip(places, stage.methods, strict=True):
            renamed = {key.removeprefix(f"{place}."): value for key, value in arrays.items()}
            own = {key: value for key, value in renamed.items() if "." not in key}
            if "predictions" in own:
                own |= phase.setup.sample.reference.judged(own["predictions"], phase.positions(unit))
            yield unit, (method, stage.attack), own
            for repeat, earlier in plan.repeats.items():
                if (method, stage.attack) == (BARE, earlier):
                    yield unit, (BARE, repeat), own
