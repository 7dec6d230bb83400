"""Certificates for a sample of a data set, from start to report."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from unperturb.attacks.target import Passes
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.cost import Cost, Stopwatch
from unperturb.evaluation.judge import Arrays
from unperturb.evaluation.plan import Work
from unperturb.evaluation.smoothing import ABSTAIN, Smoothing, pixel_sigma
from unperturb.evaluation.statistics import interval
from unperturb.files import write_json
from unperturb.jobs.study import Loaded, Study
from unperturb.keys import Key
from unperturb.reports.figures import certified_figure, save_figure
from unperturb.reports.tables import write_csv
from unperturb.runs.workers import Task, Workers

REPORT_VERSION = 1
_OUTPUTS = ("report.json", "certificates.csv", "certified.png")


class Certification:
    """A unit of work is one image, since one can take minutes."""

    def __init__(self, study: Study, smoothing: Smoothing, radii: list[float], out: Path) -> None:
        if not all(0 <= radius < np.inf for radius in radii):
            raise UnperturbError("a radius must be a number from 0 up")
        self.study, self.smoothing, self.radii, self.findings = study, smoothing, sorted(set(radii)), study.findings
        (self.method,) = study.methods
        self.defence = study.loaded.defences[self.method]
        self.sigma = max(pixel_sigma(self.defence, channels) for channels, *_ in set(study.sample.shapes))
        self.folder = study.run_folder(out, {"job": "certify", **dataclasses.asdict(smoothing)}, _OUTPUTS)

    def price(self) -> dict[str, Cost]:
        sample = self.study.sample
        stopwatch = Stopwatch(next(sample.shards([0])).images.to(self.study.loaded.device))
        work = Work(self.defence, Passes(self.smoothing.draws + self.smoothing.guess_draws, 0))
        return {
            _unit(position): stopwatch.price(work, shape, 1)
            for batch, shape in zip(sample.batches, sample.shapes, strict=True)
            for position in batch
            if not self.folder.has(_unit(position))
        }

    def run(self, workers: Workers, command: str | None, on_saved: Callable[[str], None]) -> dict[str, Any]:
        sample, out = self.study.sample, self.folder.path
        with self.folder.opened():
            self.study.execute(self._tasks(), self.folder, workers, on_saved)
            stored = [self.folder.load(_unit(position)) for position in range(len(sample.ids))]
            classes, radii = (np.concatenate([arrays[name] for arrays in stored]) for name in ("classes", "radii"))
            certified = np.where(classes == sample.labels, radii, -np.inf)
            report = {
                "format_version": REPORT_VERSION,
                "warnings": [finding._asdict() for finding in self.findings],
                "results": [
                    {"radius": radius, "count": len(holds), "accuracy": holds.mean(), "interval": interval(holds)}
                    for radius in self.radii
                    for holds in [certified >= radius]
                ],
                "abstained": float(np.mean(classes == ABSTAIN)),
                "pixel_sigma": self.sigma,
                "largest_radius": self.smoothing.largest_radius(self.sigma),
                **dataclasses.asdict(self.smoothing),
                **self.study.description,
                "command": command,
            }
            predictions = ["abstain" if found == ABSTAIN else found for found in classes.tolist()]
            rows = zip(sample.ids, sample.labels.tolist(), predictions, radii.tolist(), strict=True)
            write_csv(out / "certificates.csv", ("id", "label", "prediction", "radius"), rows)
            save_figure(certified_figure(report, self.method, certified), out / "certified.png")
            write_json(out / "report.json", report)
        return report

    def _tasks(self) -> Iterator[Task[Loaded]]:
        sample, batch = self.study.sample, self.study.batch
        for shard in sample.shards(range(len(sample.batches))):
            for row, position in enumerate(sample.batches[shard.number]):
                if not self.folder.has(_unit(position)):
                    key, image = Key(self.study.selection.seed, [shard.ids[row]]), shard.images[row, None].clone()
                    yield Task(_unit(position), partial(_certify, self.smoothing, self.method, image, key, batch))


def _unit(position: int) -> str:
    return f"{position:06}"


def _certify(smoothing: Smoothing, method: str, image: Tensor, key: Key, batch: int, loaded: Loaded) -> Arrays:
    with explained(f"certify {method}"):
        certificates = smoothing(loaded.defences[method], image.to(loaded.device), key, batch)
    return {name: values.numpy() for name, values in certificates._asdict().items()}
