"""Measures cells behind one classifier. Each unit of work is named by all that it depends on, and so is shared."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from unperturb.errors import explained
from unperturb.evaluation import checks
from unperturb.evaluation.cost import Cost, Stopwatch, total
from unperturb.evaluation.judge import Arrays
from unperturb.evaluation.plan import BARE, CLEAN, Plan, Stage
from unperturb.jobs.evaluate import check_budget, run_unit
from unperturb.jobs.lineup import Lineup, Method
from unperturb.jobs.study import Loaded, Selection, Study
from unperturb.keys import Key
from unperturb.purification.purifier import Purifier, Round
from unperturb.reproduction.cells import Cell, spelled
from unperturb.reproduction.store import Store
from unperturb.runs.workers import Task, Workers

_ANSWER_PIXELS = 16


@dataclass(frozen=True)
class _Job:
    """One method under one attack, over the whole sample. An attack on another method comes from `after`."""

    name: str
    plan: Plan
    after: "_Job | None" = None

    @property
    def stage(self) -> Stage:
        return Stage(self.plan.rows[-1], self.plan.methods)

    def unit(self, shard: int) -> str:
        return f"{self.name}-{shard:05}"


class Bench:
    """Checks the models and the sample on construction, and writes nothing before `run`."""

    def __init__(
        self, cells: Sequence[Cell], lineup: Lineup, selection: Selection, draws: int, store: Store
    ) -> None:
        methods = {BARE: Method(BARE)} | {
            _name(each): each for cell in cells for each in (cell.method, cell.attack_on) if each
        }
        self.study, self._draws, self._store = Study(replace(lineup, methods=methods), selection), draws, store
        self.sample, self._settings = self.study.sample, self.study.settings()
        self._answers = self._denoisers_answers() | self.study.answers()
        for cell in cells:
            check_budget(cell.threat, draws, self.study)
        jobs = [self._job(cell) for cell in cells]
        self._attacks = {job.after.name: job.after for job in jobs if job.after}
        self._scorings = {job.name: job for job in jobs if job.name not in self._attacks}

    def price(self) -> dict[str, Cost]:
        """Each unit that is still to do."""
        stopwatch = Stopwatch(next(self.sample.shards([0])).images.to(self.study.loaded.device))
        with explained("attack the models"):
            return {
                job.unit(number): total(
                    [
                        stopwatch.price(work, self.sample.shapes[number], len(self.sample.batches[number]))
                        for work in job.plan.work(job.stage, self.study.loaded.defences)
                    ]
                )
                for number, jobs in self._pending(self._attacks | self._scorings).items()
                for job in jobs
            }

    def run(self, workers: Workers, on_saved: Callable[[str], None]) -> None:
        for jobs in (self._attacks, self._scorings):
            if pending := self._pending(jobs):
                self.study.execute(self._tasks(pending), self._store.units, workers, on_saved)

    def outcome(self, cell: Cell) -> Arrays:
        """The cell's arrays over the whole sample. Those named "shown" have only the sample's few shown images."""
        job = self._job(cell)
        parts = [self._store.units.load(job.unit(number)) for number in range(len(self.sample.batches))]
        names = [name for name in parts[0] if not name.startswith(("shown", "0.shown"))]
        return {
            name.removeprefix("0."): np.concatenate([part[name] for part in parts])
            for name in names
            if all(name in part for part in parts)
        }

    def pairs(self, cell: Cell) -> Iterator[tuple[Tensor, Tensor]]:
        """The clean images and the attacked ones, a batch at a time."""
        job = self._job(cell)
        for shard in self.sample.shards(range(len(self.sample.batches))):
            yield shard.images, self._attacked(job.after or job, shard.number) if cell.attack else shard.images

    def shown(self, cell: Cell) -> list[tuple[Tensor, Tensor, Tensor]]:
        """A few images: clean, as the defence got them, and as the classifier saw them."""
        job, sample = self._job(cell), self.sample
        numbers = [n for n, batch in enumerate(sample.batches) if any(at in batch for at in sample.shown)]
        triples: list[tuple[Tensor, Tensor, Tensor]] = []
        for shard in sample.shards(numbers):
            arrays = self._store.units.load(job.unit(shard.number))
            given, seen = (torch.from_numpy(arrays[name]) for name in ("shown_input", "0.shown_output"))
            triples += zip(shard.images[shard.shown], given, seen, strict=True)
        return triples

    def doubts(self, cell: Cell, outcome: Arrays) -> list[checks.Finding]:
        """`evaluate`'s checks that one attack allows. The report says once if none was exact."""
        plan, name, labels = self._job(cell).plan, _name(cell.method), self.sample.labels
        if cell.attack is None:
            accuracy = float(np.mean(outcome["predictions"] == labels[:, None]))
            return list(checks.check_clean_accuracy(name, accuracy, self.sample.classes))
        if not plan.attacks:
            return []
        defence = self.study.loaded.defences[name]
        findings = checks.check_method(plan, name, defence, {(name, cell.attack.name): outcome}, labels)
        return [finding for finding in findings if finding.code != "no-exact-attack"]

    def description(self, cell: Cell) -> Mapping[str, object]:
        return self.study.methods[_name(cell.method)]

    def purifier(self, cell: Cell) -> torch.nn.Module | None:
        return self.study.loaded.defences[_name(cell.method)].purifier

    def _job(self, cell: Cell) -> _Job:
        method, attack = _name(cell.method), cell.attack
        plan = Plan(
            methods=(method,),
            attacks={attack.name: attack} if attack else {},
            saved=(),
            threat=cell.threat,
            draws=self._draws,
            seed=self.study.selection.seed,
            batch=self.study.batch,
        )
        inputs = {
            **self._settings,
            "methods": self._settings["methods"][method],
            "draws": self.study.loaded.defences[method].draws(self._draws),
            "attack": [attack.name, attack.settings, str(cell.threat)] if attack else CLEAN,
        }
        target, after = Method(BARE) if attack and attack.view == "transfer" else cell.attack_on, None
        if attack and target and _name(target) != method:
            after = self._job(replace(cell, method=target, attack_on=None))
            plan = replace(plan, attacks={}, saved=(attack.name,))
            inputs |= {} if attack.view == "transfer" else {"images from": after.name}
        return _Job(self._store.name(inputs, [self._answers.get(each, []) for each in (BARE, method)]), plan, after)

    @torch.no_grad()
    def _denoisers_answers(self) -> dict[str, list[float]]:
        """A few pixels after one step, for each method."""
        image, pixels, answers = self.study.probe.to(self.study.loaded.device), {}, {}
        for name, defence in self.study.loaded.defences.items():
            if isinstance(defence.purifier, Purifier):
                denoiser = defence.purifier.denoiser
                if id(denoiser) not in pixels:
                    purified = Purifier(denoiser, [Round([0.3, 0])])(image, Key(0)).flatten()
                    pixels[id(denoiser)] = purified[:: len(purified) // _ANSWER_PIXELS + 1].tolist()
                answers[name] = pixels[id(denoiser)]
        return answers

    def _pending(self, jobs: Mapping[str, _Job]) -> dict[int, list[_Job]]:
        pending = defaultdict(list)
        for number in range(len(self.sample.batches)):
            for job in jobs.values():
                if not self._store.units.has(job.unit(number)):
                    pending[number].append(job)
        return pending

    def _tasks(self, pending: Mapping[int, Sequence[_Job]]) -> Iterator[Task[Loaded]]:
        for shard in self.sample.shards(list(pending)):
            for job in pending[shard.number]:
                if not self._store.units.has(job.unit(shard.number)):  # another process may have done it meanwhile
                    saved = {job.stage.attack: self._attacked(job.after, shard.number)} if job.after else {}
                    work = partial(run_unit, job.plan, job.stage, replace(shard, saved=saved))
                    yield Task(job.unit(shard.number), work)

    def _attacked(self, job: _Job, shard: int) -> Tensor:
        return torch.from_numpy(self._store.units.load(job.unit(shard), adversarial=True)["adversarial"])


def _name(method: Method) -> str:
    return spelled(method) + (f" on {method.denoiser}" if method.denoiser else "")
