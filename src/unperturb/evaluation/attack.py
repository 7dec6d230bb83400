"""An evaluation of one attack, whose images are then written as files that `evaluate` and other tools read.

- `adversarial.npz` has the exact floats as `images`, with `labels` and `ids`, if all the images have one shape.
- `images` is a folder of 8-bit PNGs, rounded so that they stay within the budget.
- `images.csv` has each PNG's `path`, `label` and `id`, and in `source` the file that it came from.
- `pngs`, in the report, has the scores of the PNGs, since rounding can undo a small attack.

`evaluate --adversarial` takes these, or another tool's images in any format of `--data`. It pairs them with the
clean images by id, by path without its suffix, or by file name or row number. It refuses a set that is typically a
quarter over the budget, or anywhere twice the budget.
"""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from unperturb._util.files import atomic_write, write_csv
from unperturb.attacks.threat import NO_BUDGET, Threat
from unperturb.data.decoding import Picture
from unperturb.data.encoding import write_picture
from unperturb.data.loading import LISTING_NAME
from unperturb.data.source import NO_LABEL
from unperturb.defences.methods import Method
from unperturb.evaluation import statistics
from unperturb.evaluation.evaluate import Evaluation
from unperturb.evaluation.job import Measurement, Unit
from unperturb.evaluation.options import AttackConfig
from unperturb.evaluation.reports.verdict import rounding_sentence
from unperturb.migrate import Defaults

ARRAYS_NAME = "adversarial.npz"


class AttackExport(Evaluation):
    """The attack runs on floats. Its PNGs are rounded to grey levels, which can undo it, so they are scored too."""

    config: AttackConfig
    outputs = ("images", LISTING_NAME, ARRAYS_NAME, *Evaluation.outputs)
    stops_early = False

    def _methods(self, defaults: Defaults) -> Mapping[str, Method]:
        return {self.config.method: self.config.resolve(self.config.method, defaults)}

    def steps(self) -> Iterator[Sequence[Unit]]:
        yield from super().steps()
        if self.setup.defaults.scores_pngs:
            yield self._pngs.units

    def _delivered(self, numbers: Sequence[int]) -> Iterator[Tensor]:
        row = self.plan.rows[-1]
        return map(
            self.attacks[row].delivered, self.plan.measurements[self.config.method, row][0].attacked(numbers)
        )

    @property
    def _threat(self) -> Threat:
        attack = self.attacks[self.plan.rows[-1]]
        return NO_BUDGET if attack.jpeg else attack.own_threat or self.plan.threat

    @property
    def _pngs(self) -> Measurement:
        judge = self.setup.judge(self.config.method, "png", None, self._threat, self.draws)
        return Measurement(judge, self.setup, self.folder, "{batch:05}-png", self._rounded)

    def _rounded(self, numbers: Sequence[int]) -> Iterator[Tensor]:
        for x, batch in zip(self._delivered(numbers), self.setup.sample.read(numbers), strict=True):
            yield self._threat.to_8_bits(x, batch.images)

    def _conclude(self, report: dict[str, Any]) -> list[str]:
        self._write_pngs()
        if len(set(self.setup.sample.shapes)) == 1:
            self._write_floats()
        if not self.setup.defaults.scores_pngs:
            return super()._conclude(report)
        report["pngs"] = statistics.scores(self._pngs.outcome())
        return [*super()._conclude(report), rounding_sentence(report)]

    def _write_pngs(self) -> None:
        sample, out = self.setup.sample, self.folder.path
        paths = [f"images/adv-{position:06}.png" for position in range(len(sample.ids))]
        images = (image for batch in self._rounded(range(len(sample.batches))) for image in batch)
        for path, image in zip(paths, images, strict=True):
            write_picture(Picture((255 * image).round().byte().permute(1, 2, 0).numpy()), out / path)
        labels = ["" if label == NO_LABEL else label for label in sample.labels.tolist()]
        files = [str(sample.source.file(index) or "") for index in sample.indices]
        rows = zip(paths, labels, sample.ids, files, strict=True)
        write_csv(out / LISTING_NAME, ("path", "label", "id", "source"), rows)

    def _write_floats(self) -> None:
        sample = self.setup.sample
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(sample.ids), *sample.shapes[0])}
        with atomic_write(self.folder.path / ARRAYS_NAME) as file, zipfile.ZipFile(file, "w") as archive:
            # By hand, since np.savez wants the whole array in memory.
            with archive.open("images.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for batch in self._delivered(range(len(sample.batches))):
                    member.write(batch.numpy().astype("<f4").tobytes())
            for name, values in (("labels", sample.labels), ("ids", np.array(sample.ids))):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values, allow_pickle=False)
