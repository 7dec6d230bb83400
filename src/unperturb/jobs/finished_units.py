"""An evaluation's results, gathered from the units in its folder."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from unperturb.evaluation.judge import Arrays
from unperturb.evaluation.plan import UNBOUNDED, Plan
from unperturb.jobs.sample import Sample
from unperturb.reports.page import Gallery
from unperturb.runs.folder import RunFolder

Row = tuple[str, str]  # a method and an attack


@dataclass(frozen=True)
class FinishedUnits:
    plan: Plan
    sample: Sample
    folder: RunFolder

    def outcomes(self) -> dict[Row, Arrays]:
        """Each row's arrays over the whole sample, without the images."""
        parts: dict[Row, list[Arrays]] = defaultdict(list)
        for _, row, arrays in self._read(range(len(self.sample.batches))):
            parts[row].append({name: values for name, values in arrays.items() if not name.startswith("shown")})
        return {
            row: {name: np.concatenate([p[name] for p in own]) for name in own[0] if all(name in p for p in own)}
            for row, own in parts.items()
        }

    def gallery(self) -> Gallery:
        shown = {
            number: rows
            for number, batch in enumerate(self.sample.batches)
            if (rows := [position - batch.start for position in self.sample.shown if position in batch])
        }
        gallery = Gallery(self.sample.labels[self.sample.shown].tolist(), self.sample.class_names)
        for number, row, arrays in self._read(shown):
            if row[1] != UNBOUNDED:
                predictions = arrays["predictions"][shown[number], 0].tolist()
                gallery.add(*row, arrays["shown_input"], arrays["shown_output"], predictions)
        return gallery

    def _read(self, shards: Collection[int]) -> Iterator[tuple[int, Row, Arrays]]:
        """Each unit's arrays for each of its methods, among which its time is shared."""
        for name, number, stage in self.plan.units(shards):
            arrays = self.folder.load(name)
            arrays["seconds"] = arrays["seconds"] / len(stage.methods)
            for method in stage.methods:
                prefix = f"{self.plan.methods.index(method)}."
                own = {key.removeprefix(prefix): value for key, value in arrays.items()}
                yield number, (method, stage.attack), {key: value for key, value in own.items() if "." not in key}
