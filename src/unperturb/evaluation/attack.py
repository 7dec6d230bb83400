"""An evaluation of one attack, whose images are then written as files that `evaluate` and other tools read."""

import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from unperturb._util.files import atomic_write, write_csv
from unperturb.attacks.threat import Threat
from unperturb.data.pictures.picture import Picture
from unperturb.data.pictures.writing import write_picture
from unperturb.data.source import NO_LABEL
from unperturb.data.sources import LISTING_NAME
from unperturb.defences.methods import Method
from unperturb.evaluation.evaluate import Evaluation
from unperturb.evaluation.options import AttackConfig
from unperturb.evaluation.outcomes import gather, stage_unit
from unperturb.evaluation.reports.verdict import rounding_sentence
from unperturb.evaluation.runner.folder import Conventions
from unperturb.evaluation.runner.job import Phase
from unperturb.evaluation.scoring import summary
from unperturb.evaluation.scoring.plan import Plan, Shard, Stage

ARRAYS_NAME = "adversarial.npz"
_PNG = "png"


class AttackExport(Evaluation):
    """The attack runs on floats. Its PNGs are rounded to grey levels, which can undo it, so they are scored too."""

    config: AttackConfig
    outputs = ("images", LISTING_NAME, ARRAYS_NAME, *Evaluation.outputs)
    stops_early = False

    def _methods(self, conventions: Conventions) -> Mapping[str, Method]:
        return {self.config.method: self.config.resolve(self.config.method, conventions.defaults)}

    def phases(self) -> Iterator[Phase]:
        yield from super().phases()
        if self.setup.conventions.version > 1:
            yield self._scoring_pngs()

    @property
    def _png_plan(self) -> Plan:
        return replace(self.plan, attacks={}, saved=(_PNG,), only={}, threat=self._threat)

    @property
    def _threat(self) -> Threat:
        return self.plan.attacks[self.plan.rows[-1]].own_threat or self.plan.threat

    def _scoring_pngs(self) -> Phase:
        def with_pngs(shard: Shard) -> Shard:
            return replace(shard, saved={_PNG: self._rounded(shard)})

        plan, stage = self._png_plan, Stage(_PNG, self.plan.methods)
        units = [
            stage_unit(plan, stage, self.setup.models, name=f"{number:05}-{_PNG}", shard=number, prepare=with_pngs)
            for number in range(len(self.setup.sample.batches))
        ]
        return Phase(self.setup, self.folder, units)

    def _conclude(self, report: dict[str, Any]) -> list[str]:
        self._write_pngs()
        if len(set(self.setup.sample.shapes)) == 1:
            self._write_floats()
        if self.setup.conventions.version == 1:
            return super()._conclude(report)
        (outcome,) = gather(self._png_plan, self._scoring_pngs()).values()
        report["pngs"] = summary.scores(outcome)
        return [*super()._conclude(report), rounding_sentence(report)]

    def _attacked(self, shard: int) -> Tensor:
        return self.budgets[-1].attacked(self.plan.rows[-1], self.plan.methods[0], shard)

    def _rounded(self, shard: Shard) -> Tensor:
        return self._threat.to_8_bits(self._attacked(shard.number), shard.images)

    def _write_pngs(self) -> None:
        sample, out = self.setup.sample, self.folder.path
        paths = [f"images/adv-{position:06}.png" for position in range(len(sample.ids))]
        for shard in sample.shards(range(len(sample.batches))):
            levels = (255 * self._rounded(shard)).round().byte().permute(0, 2, 3, 1).numpy()
            for position, pixels in zip(sample.batches[shard.number], levels, strict=True):
                write_picture(Picture(pixels), out / paths[position])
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
                for shard in range(len(sample.batches)):
                    member.write(self._attacked(shard).numpy().astype("<f4").tobytes())
            for name, values in (("labels", sample.labels), ("ids", np.array(sample.ids))):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values, allow_pickle=False)
