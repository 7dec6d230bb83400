"""Certificates for a sample of a data set, from the config to the report.

- `certified.png` draws the certified accuracy against the radius.
- `certificates.csv` has each image's class and radius.
- `results`, in the report, has the certified `accuracy` at each `radius`.
- `abstained` is the share of images without a certificate.
- `pixel_sigma` is the noise for pixels in [0, 1], and `largest_radius` the most that the `draws` can prove with it.
- `guess_draws` and `alpha` are the options of those names.

A certificate is for the majority vote over the noise, at the size that is defended, and not for a single call.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from unperturb._util.files import expand_home, write_csv, write_json
from unperturb.attacks.target import Passes
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.folder import stored_start
from unperturb.evaluation.job import Job, Unit
from unperturb.evaluation.judge import Arrays, Batch, Defences
from unperturb.evaluation.options import CertifyConfig
from unperturb.evaluation.reports.figures import certified_figure, save_figure
from unperturb.evaluation.reports.tables import reference_heading
from unperturb.evaluation.setup import Sampling, Setup
from unperturb.evaluation.smoothing import ABSTAIN, Smoothing, pixel_sigma
from unperturb.evaluation.statistics import interval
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
        defaults, earlier = stored_start(out)
        methods = {config.method: config.resolve(config.method, defaults)}
        self.setup = Setup(
            config, config.classifier, methods, Sampling(_USUAL_COUNT, earlier=earlier), defaults, config.task
        )
        self.findings, self._task = self.setup.findings, self.setup.sample.reference.task
        if not self._task.has_classes:
            raise UnperturbError(f"a certificate is for one class an image, so not for the task {self._task.name}")
        self._defence = self.setup.models.defences[config.method]
        self._sigma = max(pixel_sigma(self._defence, shape) for shape in set(self.setup.sample.shapes))
        settings = {"job": "certify", **dataclasses.asdict(self._smoothing)}
        self.folder = self.setup.run_folder(out, settings, self.outputs)
        self.check_folder()

    def steps(self) -> Iterator[Sequence[Unit]]:
        setup, smoothing = self.setup, self._smoothing
        passes = [(self._defence, Passes(smoothing.draws + smoothing.guess_draws, 0))]
        run = partial(_certify, smoothing, self._method, self._task, setup.key, setup.batch)
        unit = partial(Unit, setup=setup, folder=self.folder, kind="certify", passes=passes, run=run)
        yield [
            unit(name=f"{position:06}", batch=number, rows=[row])
            for number, batch in enumerate(setup.sample.batches)
            for row, position in enumerate(batch)
        ]

    def report(self, command: str | None) -> dict[str, Any]:
        sample, out = self.setup.sample, self.folder.path
        stored = [self.folder.load(unit.name) for unit in self.units]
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
    smoothing: Smoothing,
    method: str,
    task: Task,
    key: Key,
    batch_size: int,
    batch: Batch,
    defences: Defences,
    device: torch.device,
) -> Arrays:
    with explained(f"certify {method}"):
        found = smoothing(defences[method], task, batch.images.to(device), key.with_ids(batch.ids), batch_size)
    return {name: values.numpy() for name, values in found._asdict().items()}
