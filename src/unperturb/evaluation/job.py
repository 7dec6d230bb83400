"""The one engine. A job is named units of work: it prices them, skips the finished ones and does the rest."""

import json
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unperturb import migrate
from unperturb._util.progress import Watcher
from unperturb.attacks.registry import CLEAN
from unperturb.attacks.target import Passes
from unperturb.defences.base import Defence
from unperturb.defences.registry import BARE
from unperturb.errors import explained
from unperturb.evaluation.checks import Finding
from unperturb.evaluation.cost import Cost, Pace, Price, Stopwatch, count_calls, total
from unperturb.evaluation.folder import RunFolder
from unperturb.evaluation.judge import Arrays, Batch, Defences, Judge, Shown
from unperturb.evaluation.models import LoadedModels
from unperturb.evaluation.setup import Setup
from unperturb.evaluation.workers import Workers

Images = Callable[[Sequence[int]], Iterator[Tensor]]  # for each of these batches of the sample
_FAULTS = ("zero_gradient", "non_finite_gradient", "over_budget", "unperturbed")


@dataclass(frozen=True, kw_only=True)
class Unit:
    """A piece of work whose result is stored whole, as the file `name` in `folder`.

    Attributes:
        kind: Units of one kind go at the same pace.
        batch: The batch of the sample that it works on.
        rows: Its images in that batch, if it does not take them all.
        given: Reads the images that it needs besides, in the main process.
        passes: The most that it does to one image, through each model.
        run: Does it, in any process.
    """

    setup: Setup
    folder: RunFolder
    name: str
    kind: Hashable
    batch: int
    rows: Sequence[int] | None = None
    given: Images | None = None
    passes: Sequence[tuple[Defence, Passes]]
    run: Callable[[Batch, Defences, torch.device], Arrays]

    @property
    def is_done(self) -> bool:
        return self.folder.has(self.name)

    @property
    def positions(self) -> list[int]:
        """Where its images are in the sample."""
        batch = self.setup.sample.batches[self.batch]
        return list(batch) if self.rows is None else [batch[row] for row in self.rows]

    def cost(self, count: Callable[[Defence, Passes, Sequence[int], int], Cost] = count_calls) -> Cost:
        shape = self.setup.sample.shapes[self.batch]
        return total(count(model, passes, shape, len(self.positions)) for model, passes in self.passes)


@dataclass(frozen=True, eq=False)
class Measurement:
    """One method under one attack, over the whole sample. Every figure of every report is one of these.

    Attributes:
        name: That of its units, with a place for `{batch}`.
        only: The batches to take, each with its rows, if not all.
    """

    judge: Judge
    setup: Setup
    folder: RunFolder
    name: str
    given: Images | None = None
    only: Mapping[int, Sequence[int]] | None = None

    @cached_property
    def units(self) -> list[Unit]:
        judge, batches = self.judge, self.only or dict.fromkeys(range(len(self.setup.sample.batches)))
        unit = partial(
            Unit,
            setup=self.setup,
            folder=self.folder,
            kind=(judge.method, judge.row, judge.part),
            given=self.given,
            passes=judge.passes(self.setup.models.attackable),
            run=partial(_judging, replace(judge, task=judge.task.with_model(None))),
        )
        return [unit(name=self.name.format(batch=each), batch=each, rows=rows) for each, rows in batches.items()]

    def attacked(self, batches: Iterable[int]) -> Iterator[Tensor]:
        """The images that its attack made."""
        for batch in batches:
            yield torch.from_numpy(self.folder.load(self.name.format(batch=batch), "adversarial")["adversarial"])

    def result(self, unit: Unit) -> Arrays:
        """One unit's arrays, with whether each answer is right."""
        arrays = self.folder.load(unit.name)
        if "predictions" in arrays:
            arrays |= self.setup.sample.reference.judged(arrays["predictions"], unit.positions)
        return arrays

    def outcome(self) -> Arrays:
        """Its arrays over all of its images, without the pictures."""
        results = [
            {name: values for name, values in self.result(unit).items() if not name.startswith("shown")}
            for unit in self.units
        ]
        # A batch that needed no attack has no record of its gradients, or of what was wrong with it.
        for name in {name for result in results for name in result}.intersection(_FAULTS):
            for result in results:
                result.setdefault(name, np.zeros(len(result["predictions"])))
        common = (name for name in results[0] if all(name in result for result in results))
        return {name: np.concatenate([result[name] for result in results]) for name in common}

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The clean images, and those that it is given or else makes, a batch at a time."""
        numbers = range(len(self.units))
        clean = (batch.images for batch in self.setup.sample.read(numbers))
        return zip(clean, (self.given or self.attacked)(numbers), strict=True)

    def shown(self) -> Iterator[Shown]:
        sample = self.setup.sample
        for unit in self.units:
            if rows := sample.shown_rows(unit.batch):
                own = self.result(unit)
                answers = [sample.reference.text(answer, named=True) for answer in own["predictions"][rows, 0]]
                yield from map(
                    Shown, own["shown_input"], own["shown_output"], answers, (own["right"][rows, 0] > 0.5).tolist()
                )


def _judging(judge: Judge, batch: Batch, defences: Defences, device: torch.device) -> Arrays:
    with explained(f"run {'the clean images' if judge.row == CLEAN else judge.row} on {judge.method}"):
        return replace(judge, task=judge.task.with_model(defences[BARE].classifier))(batch, defences, device)


def in_order(measurements: Iterable[Measurement]) -> Iterator[list[Unit]]:
    """As steps of a job: those that make images, and then those that are given them."""
    distinct = {each.name: each for each in measurements}.values()
    for makes in (True, False):
        yield [unit for each in distinct if (each.judge.part == "attack") == makes for unit in each.units]


class Job(ABC):
    """A command that works through a sample. It is checked on construction, and starts no work before `run`."""

    setup: Setup
    folder: RunFolder
    findings: list[Finding]
    unpriced: Sequence[str] = ()  # the user's attacks, whose cost is not known

    @abstractmethod
    def steps(self) -> Iterator[Sequence[Unit]]:
        """Each has units of one setup, in any order. It is finished before the next is asked for."""

    @abstractmethod
    def report(self, command: str | None) -> dict[str, Any]:
        """Gathers the finished units, writes the job's files, and returns what report.json holds."""

    def start(self) -> None:  # noqa: B027
        """Writes whatever must be there before the first unit, besides the job's own folder."""

    @property
    def units(self) -> list[Unit]:
        return list({unit.name: unit for step in self.steps() for unit in step}.values())

    def check_folder(self) -> None:
        if not migrate.upgrade_run(self):
            self.folder.check()

    def hardware(self) -> dict[str, Any]:
        """For a report: where the finished units ran, which with workers need not be where this process does."""
        stored = (unit.folder.load(unit.name, "hardware") for unit in self.units)
        precisions: dict[tuple[str, str | None], set[str]] = defaultdict(set)
        for kind in (json.loads(each["hardware"][0]) for each in stored if each):
            precisions[kind["device"], kind["name"]].update(kind["precisions"])
        kinds = [
            {"device": device, "name": name, "precisions": sorted(precisions[device, name])}
            for device, name in sorted(precisions, key=str)
        ]
        devices = ", ".join(sorted({device for device, _ in precisions}))
        return {"device": devices or self.setup.models.device.type, "workers": kinds}

    def price(self) -> dict[str, Price]:
        """Each unit that is still to do. It takes a few seconds, since it times the networks."""
        prices, stopwatches = {}, {}
        with explained("attack the models"):
            for unit in (unit for unit in self.units if not unit.is_done):
                if (setup := unit.setup) not in stopwatches:
                    first = next(setup.sample.read([0]))
                    images = first.images.to(setup.models.device)
                    stopwatches[setup] = Stopwatch(images, first.reference, setup.sample.reference.task)
                passes = len(unit.positions) * sum(sum(own) for _, own in unit.passes)
                prices[unit.name] = Price(unit.kind, passes, unit.cost(stopwatches[setup].price))
        return prices

    def run(
        self, command: str | None = None, watcher: Watcher | None = None, prices: Mapping[str, Price] | None = None
    ) -> dict[str, Any]:
        """Does what is left, and reports. A `watcher` is told of the progress, measured against `prices`."""
        prices = self.price() if watcher and prices is None else prices
        pace, config = Pace(prices or {}, watcher or (lambda *_: None)), self.setup.config
        with self.folder.opened(), Workers(config.workers, config.scheduler) as workers:
            self.start()
            for step in self.steps():
                if not (pending := [unit for unit in step if not unit.is_done]):
                    continue
                setup, folder = pending[0].setup, pending[0].folder
                with _counting_passes(setup.models, pace.advance):
                    for name, arrays in workers.run(_calls(pending, pace), setup.models, setup.for_workers):
                        folder.save(name, arrays)
                        pace.finish(name)
            return self.report(command)


def _calls(units: Sequence[Unit], pace: Pace) -> Iterator[tuple[str, Callable[[LoadedModels], Arrays]]]:
    """Each batch, and each set of given images, is read once, and only when its units are next."""
    by_batch: dict[int, dict[Images | None, list[Unit]]] = defaultdict(lambda: defaultdict(list))
    for unit in units:
        by_batch[unit.batch][unit.given].append(unit)
    numbers = sorted(by_batch)
    sources = {unit.given for unit in units if unit.given}
    readers = {given: given([number for number in numbers if given in by_batch[number]]) for given in sources}
    for clean in units[0].setup.sample.read(numbers):
        for given, own in by_batch[clean.number].items():
            batch = replace(clean, given=next(readers[given])) if given else clean
            for unit in own:
                if not unit.is_done:  # another process with the same store may have done it meanwhile
                    pace.begin(unit.name)
                    yield unit.name, partial(_work, unit.run, batch if unit.rows is None else batch.take(unit.rows))


def _work(run: Callable[[Batch, Defences, torch.device], Arrays], batch: Batch, models: LoadedModels) -> Arrays:
    start, arrays = time.perf_counter(), run(batch, models.attackable, models.device)
    notes = {"seconds": time.perf_counter() - start, "hardware": json.dumps(models.hardware)}
    return arrays | {name: np.array([value]) for name, value in notes.items()}


@contextmanager
def _counting_passes(models: LoadedModels, count: Callable[[int], None]) -> Iterator[None]:
    """Every pass of every view ends in an adapted model, which belongs to this run alone."""
    ends = {view.classifier for each in models.attackable.values() for view in (each, each.bare(), each.bpda())}
    with ExitStack() as hooks:
        for end in ends:
            assert isinstance(end, nn.Module)
            hooks.enter_context(end.register_forward_hook(lambda _end, inputs, _outputs: count(len(inputs[0]))))
        yield
