"""Certificates for a sample of a data set, from the config to the report."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from unperturb._util.files import expand_home, write_csv, write_json
from unperturb.attacks.target import Passes
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.options import CertifyConfig
from unperturb.evaluation.reports.figures import certified_figure, save_figure
from unperturb.evaluation.reports.tables import reference_heading
from unperturb.evaluation.runner.folder import stored_conventions
from unperturb.evaluation.runner.job import Job, Phase, Unit
from unperturb.evaluation.runner.models import LoadedModels
from unperturb.evaluation.runner.setup import Sampling, Setup
from unperturb.evaluation.scoring.cost import Work
from unperturb.evaluation.scoring.judge import Arrays
from unperturb.evaluation.scoring.plan import Shard
from unperturb.evaluation.scoring.statistics import interval
from unperturb.evaluation.smoothing import ABSTAIN, Smoothing
from unperturb.keys import Key
from unperturb.tasks.base import Task

REPORT_VERSION = 1
_USUAL_COUNT = 100
_USUAL_RADII = (0, 0.125, 0.25, 0.5, 0.75, 1)


class Certification(Job):
    """A unit of work is one image, since one can take minutes."""

    outputs = ("certified.png", "certificates.csv", "report.json")

    def __init__(self, config: CertifyConfig) -> None:
        out, self._method = expand_home(config.out or ""), config.method
        self._smoothing = Smoothing(config.draws, config.guess_draws, config.alpha)
        self._radii = sorted(set(config.radius or _USUAL_RADII))
        conventions = stored_conventions(out)
        methods = {config.method: config.resolve(config.method, conventions.defaults)}
        self.setup = Setup(config, config.classifier, methods, Sampling(_USUAL_COUNT), conventions, config.task)
        self.findings, self._task = self.setup.findings, self.setup.sample.reference.task
        if not self._task.has_classes:
            raise UnperturbError(f"a certificate is for one class an image, so not for the task {self._task.name}")
        self._defence = self.setup.models.defences[config.method]
        self._sigma = max(map(self._defence.smoothing_sigma, set(self.setup.sample.shapes)))
        settings = {"job": "certify", **dataclasses.asdict(self._smoothing)}
        self.folder = self.setup.run_folder(out, settings, self.outputs)

    def phases(self) -> Iterator[Phase]:
        setup, smoothing = self.setup, self._smoothing
        work = [Work(self._defence, Passes(smoothing.draws + smoothing.guess_draws, 0))]
        key = Key(setup.seed, generator=setup.conventions.generator)
        run = partial(_certify, smoothing, self._method, self._task, key, setup.batch)
        units = [
            Unit(name=f"{position:06}", kind="certify", shard=number, rows=[row], work=work, run=run)
            for number, batch in enumerate(setup.sample.batches)
            for row, position in enumerate(batch)
        ]
        yield Phase(setup, self.folder, units)

    def report(self, command: str | None) -> dict[str, Any]:
        sample, out = self.setup.sample, self.folder.path
        stored = [self.folder.load(unit.name) for unit in next(self.phases()).units]
        classes, radii = (np.concatenate([arrays[name] for arrays in stored]) for name in ("classes", "radii"))
        certified = np.where(classes == sample.reference.values.numpy(), radii, -np.inf)
        report = {
            "format_version": REPORT_VERSION,
            "warnings": [finding._asdict() for finding in self.findings],
            "results": [
                {"radius": radius, "count": len(holds), "accuracy": holds.mean(), "interval": interval(holds)}
                for radius in self._radii
                for holds in [certified >= radius]
            ],
            "abstained": float(np.mean(classes == ABSTAIN)),
            "pixel_sigma": self._sigma,
            "largest_radius": self._smoothing.largest_radius(self._sigma),
            **dataclasses.asdict(self._smoothing),
            **self.setup.description,
            **self.hardware(),
            "command": command,
        }
        predictions = ["abstain" if found == ABSTAIN else found for found in classes.tolist()]
        rows = zip(sample.ids, sample.reference.values.tolist(), predictions, radii.tolist(), strict=True)
        write_csv(
            out / "certificates.csv", ("id", reference_heading(sample.reference), "prediction", "radius"), rows
        )
        save_figure(certified_figure(report, self._method, certified), out / "certified.png")
        write_json(out / "report.json", report)
        return report


def _certify(
    smoothing: Smoothing, method: str, task: Task, key: Key, batch: int, shard: Shard, models: LoadedModels
) -> Arrays:
    with explained(f"certify {method}"):
        found = smoothing(
            models.defences[method], task, shard.images.to(models.device), key.with_ids(shard.ids), batch
        )
    return {name: values.numpy() for name, values in found._asdict().items()}
