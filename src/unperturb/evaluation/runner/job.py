"""The one runner. It prices a job's named units of work, skips the finished ones and does the rest."""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from unperturb.errors import explained
from unperturb.evaluation.runner.folder import RunFolder
from unperturb.evaluation.runner.models import LoadedModels
from unperturb.evaluation.runner.pace import Pace, Price, Watcher
from unperturb.evaluation.runner.setup import Setup
from unperturb.evaluation.runner.workers import Workers
from unperturb.evaluation.scoring.checks import Finding
from unperturb.evaluation.scoring.cost import Cost, Stopwatch, Work, count_calls, total
from unperturb.evaluation.scoring.judge import Arrays
from unperturb.evaluation.scoring.plan import Shard


@dataclass(frozen=True, kw_only=True)
class Unit:
    """A piece of work whose result is stored whole, as one file.

    Attributes:
        name: Its name in the store.
        kind: Units of one kind go at the same pace.
        shard: The batch of the sample that it works on.
        rows: Its images in that batch, if it does not take them all.
        work: The most that it does to one image.
        run: Does it, in any process.
        prepare: Adds to the batch what earlier units made, in the main process.
    """

    name: str
    kind: Hashable
    shard: int
    rows: Sequence[int] | None = None
    work: Sequence[Work]
    run: Callable[[Shard, LoadedModels], Arrays]
    prepare: Callable[[Shard], Shard] | None = None


@dataclass(frozen=True)
class Phase:
    """Units that can run in any order. `shards` reads their batches, if the sample's own are not enough."""

    setup: Setup
    store: RunFolder
    units: Sequence[Unit]
    shards: Callable[[Sequence[int]], Iterator[Shard]] | None = None

    def pending(self) -> list[Unit]:
        return [unit for unit in self.units if not self.store.has(unit.name)]

    def positions(self, unit: Unit) -> list[int]:
        """Where a unit's images are in the sample."""
        batch = self.setup.sample.batches[unit.shard]
        return list(batch) if unit.rows is None else [batch[row] for row in unit.rows]

    def cost(self, unit: Unit, of_work: Callable[[Work, Sequence[int], int], Cost] = count_calls) -> Cost:
        shape, images = self.setup.sample.shapes[unit.shard], len(self.positions(unit))
        return total(of_work(work, shape, images) for work in unit.work)


class Job(ABC):
    """A command that works through a sample. It is checked on construction, and writes nothing before `run`."""

    setup: Setup
    folder: RunFolder
    findings: list[Finding]
    unpriced: Sequence[str] = ()  # the user's attacks, whose cost is not known

    @abstractmethod
    def phases(self) -> Iterator[Phase]:
        """In order. In a run, each is finished before the next is asked for, which may read its results."""

    @abstractmethod
    def report(self, command: str | None) -> dict[str, Any]:
        """Gathers the finished units, writes the job's files, and returns what report.json holds."""

    def start(self) -> None:  # noqa: B027
        """Writes whatever must be there before the first unit, besides the job's own folder."""

    def hardware(self) -> dict[str, Any]:
        """For a report: where the finished units ran, which with workers need not be where this process does."""
        stored = (phase.store.load(unit.name, only="hardware") for phase in self.phases() for unit in phase.units)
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
            for phase in self.phases():
                if (setup := phase.setup) not in stopwatches:
                    first = next(setup.sample.shards([0]))
                    images = first.images.to(setup.models.device)
                    stopwatches[setup] = Stopwatch(images, first.reference, setup.sample.reference.task)
                for unit in phase.pending():
                    passes = len(phase.positions(unit)) * sum(sum(work.passes) for work in unit.work)
                    prices[unit.name] = Price(unit.kind, passes, phase.cost(unit, stopwatches[setup].price))
        return prices

    def run(
        self, command: str | None = None, watcher: Watcher | None = None, prices: Mapping[str, Price] | None = None
    ) -> dict[str, Any]:
        """Does what is left, and reports. A `watcher` is told of the progress, measured against `prices`."""
        prices = self.price() if watcher and prices is None else prices
        pace, config = Pace(prices or {}, watcher or (lambda *_: None)), self.setup.config
        with self.folder.opened(), Workers(config.workers, config.scheduler) as workers:
            self.start()
            for phase in self.phases():
                if not (pending := phase.pending()):
                    continue
                with _counting_passes(phase.setup.models, pace.advance):
                    calls = _calls(phase, pending, pace)
                    for name, arrays in workers.run(calls, phase.setup.models, phase.setup.for_workers):
                        phase.store.save(name, arrays)
                        pace.finish(name)
            return self.report(command)


def _calls(
    phase: Phase, units: Sequence[Unit], pace: Pace
) -> Iterator[tuple[str, Callable[[LoadedModels], Arrays]]]:
    """Each batch is read once, and only when its units are next."""
    by_shard = defaultdict(list)
    for unit in units:
        by_shard[unit.shard].append(unit)
    for shard in (phase.shards or phase.setup.sample.shards)(sorted(by_shard)):
        for unit in by_shard[shard.number]:
            if not phase.store.has(unit.name):  # another process with the same store may have done it meanwhile
                own = shard if unit.rows is None else shard.take(unit.rows)
                pace.begin(unit.name)
                yield unit.name, partial(_with_hardware, unit.run, unit.prepare(own) if unit.prepare else own)


def _with_hardware(run: Callable[[Shard, LoadedModels], Arrays], shard: Shard, models: LoadedModels) -> Arrays:
    return run(shard, models) | {"hardware": np.array([json.dumps(models.hardware)])}


@contextmanager
def _counting_passes(models: LoadedModels, count: Callable[[int], None]) -> Iterator[None]:
    """Every pass of every view ends in an adapted model, which belongs to this run alone."""
    ends = {view.classifier for each in models.attackable.values() for view in (each, each.bare(), each.bpda())}
    with ExitStack() as hooks:
        for end in ends:
            assert isinstance(end, nn.Module)
            hooks.enter_context(end.register_forward_hook(lambda _end, inputs, _outputs: count(len(inputs[0]))))
        yield
