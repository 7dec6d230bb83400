"""A finished attack's images as files that `evaluate` and other tools read."""

import zipfile
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from unperturb.data.sources import LISTING_NAME
from unperturb.files import atomic_write
from unperturb.jobs.evaluate import Evaluation
from unperturb.pictures.codec import Picture, write_picture
from unperturb.reports.tables import write_csv

ARRAYS_NAME = "adversarial.npz"
OUTPUTS = ("images", LISTING_NAME, ARRAYS_NAME)


def export_attack(evaluation: Evaluation) -> None:
    """PNGs within the budget with their listing, and the exact floats if the images have one shape."""
    sample, out = evaluation.sample, evaluation.folder.path
    paths = [f"images/adv-{position:06}.png" for position in range(len(sample.ids))]
    for shard, images in zip(sample.shards(range(len(sample.batches))), _attacked(evaluation), strict=True):
        levels = (255 * evaluation.plan.threat.to_8_bits(images, shard.images)).round().byte()
        for position, pixels in zip(sample.batches[shard.number], levels.permute(0, 2, 3, 1).numpy(), strict=True):
            write_picture(Picture(pixels), out / paths[position])
    write_csv(
        out / LISTING_NAME, ("path", "label", "id"), zip(paths, sample.labels.tolist(), sample.ids, strict=True)
    )
    if len(set(sample.shapes)) > 1:
        return
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(paths), *sample.shapes[0])}
    with atomic_write(out / ARRAYS_NAME) as file, zipfile.ZipFile(file, "w") as archive:
        # By hand, since np.savez wants the whole array in memory.
        with archive.open("images.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            for images in _attacked(evaluation):
                member.write(images.numpy().astype("<f4").tobytes())
        for name, values in (("labels", sample.labels), ("ids", np.array(sample.ids))):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)


def _attacked(evaluation: Evaluation) -> Iterator[Tensor]:
    for name, _, stage in evaluation.units():
        if stage.attack in evaluation.plan.attacks:
            yield torch.from_numpy(evaluation.folder.load(name, adversarial=True)["adversarial"])
