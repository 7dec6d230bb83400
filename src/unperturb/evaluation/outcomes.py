"""A plan's stages as units for the runner, and their stored results gathered by method and attack."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from unperturb._util.errors import explained
from unperturb.attacks.registry import CLEAN
from unperturb.defences.registry import BARE
from unperturb.evaluation.reports.page import Gallery
from unperturb.evaluation.runner.job import Phase, Unit
from unperturb.evaluation.runner.models import LoadedModels
from unperturb.evaluation.scoring.judge import Arrays
from unperturb.evaluation.scoring.plan import Plan, Shard, Stage

MethodAndAttack = tuple[str, str]


def stage_unit(plan: Plan, stage: Stage, models: LoadedModels, **place: Any) -> Unit:
    """`place` has the unit's name and shard, and any other of its fields."""
    return Unit(kind=stage, work=plan.work(stage, models.defences), run=partial(_run, plan, stage), **place)


def _run(plan: Plan, stage: Stage, shard: Shard, models: LoadedModels) -> Arrays:
    start, images = time.perf_counter(), "the clean images" if stage.attack == CLEAN else stage.attack
    with explained(f"run {images} on {', '.join(stage.methods)}"):
        arrays = plan.run(stage, shard, models.defences, models.device)
    return arrays | {"seconds": np.array([time.perf_counter() - start])}


def gather(plan: Plan, phase: Phase) -> dict[MethodAndAttack, Arrays]:
    """Each row's arrays over all of its images, judged against the reference, and without the pictures."""
    parts: dict[MethodAndAttack, list[Arrays]] = defaultdict(list)
    for _, row, arrays in read_units(plan, phase, phase.units):
        parts[row].append({name: values for name, values in arrays.items() if not name.startswith("shown")})
    return {
        row: {name: np.concatenate([part[name] for part in own]) for name in own[0] if all(name in p for p in own)}
        for row, own in parts.items()
    }


def gallery(plan: Plan, phase: Phase) -> Gallery:
    sample = phase.setup.sample
    made = Gallery([sample.reference.text(answer, named=True) for answer in sample.reference.values[sample.shown]])
    units = [unit for unit in phase.units if sample.shown_rows(unit.shard)]
    for unit, row, arrays in read_units(plan, phase, units):
        rows = sample.shown_rows(unit.shard)
        answers = [sample.reference.text(answer, named=True) for answer in arrays["predictions"][rows, 0]]
        made.add(*row, arrays["shown_input"], arrays["shown_output"], answers, arrays["right"][rows, 0].tolist())
    return made


def read_units(plan: Plan, phase: Phase, units: Iterable[Unit]) -> Iterator[tuple[Unit, MethodAndAttack, Arrays]]:
    """Each unit's arrays for each of its methods, among which its time is shared."""
    for unit in units:
        stage, arrays = unit.kind, phase.store.load(unit.name)
        assert isinstance(stage, Stage)
        arrays["seconds"] = arrays["seconds"] / len(stage.methods)
        for method in stage.methods:
            renamed = {key.removeprefix(f"{plan.methods.index(method)}."): value for key, value in arrays.items()}
            own = {key: value for key, value in renamed.items() if "." not in key}
            own |= phase.setup.sample.reference.judged(own["predictions"], phase.positions(unit))
            yield unit, (method, stage.attack), own
            for repeat, earlier in plan.repeats.items():
                if (method, stage.attack) == (BARE, earlier):
                    yield unit, (BARE, repeat), own | {"seconds": 0 * own["seconds"]}
