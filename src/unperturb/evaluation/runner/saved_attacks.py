"""Adversarial images made earlier, by `attack` or by another tool, paired with the clean ones."""

import hashlib
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unperturb._util.files import as_text
from unperturb.attacks.threat import Threat
from unperturb.data.source import Source
from unperturb.data.sources import LISTING_NAME, open_data
from unperturb.errors import UnperturbError
from unperturb.evaluation.runner.sample import Sample, read_in_order
from unperturb.evaluation.scoring.checks import Finding
from unperturb.models.formats.specs import Spec

_HALF_LEVEL = 0.5 / 255


def _without_suffix(image_id: str) -> str:
    return posixpath.splitext(image_id)[0]


def _stem(image_id: str) -> str:
    stem = _without_suffix(posixpath.basename(image_id))
    return (stem.lstrip("0") or "0") if stem.isdecimal() else stem


# Tools keep a picture's path, or change its suffix, or keep only its name or row number.
_PAIRINGS: tuple[Callable[[str], str], ...] = (as_text, _without_suffix, _stem)


class SavedAttack:
    """`partner` gives, for the index of a clean image, that of its adversarial one."""

    def __init__(self, spec: Spec, clean: Source) -> None:
        self.name = f"saved:{Path(spec).name or spec}"
        listing = Path(spec).parent / LISTING_NAME
        ours_unlisted = Path(spec).name == "images" and listing.exists() and listing.with_name("run.json").exists()
        self.spec, self.source = spec, open_data(listing if ours_unlisted else spec)
        for pairing in _PAIRINGS:
            theirs, ours = [*map(pairing, self.source.ids)], [*map(pairing, clean.ids)]
            copies = Counter(ours)
            if len(set(theirs)) == len(theirs) and all(copies[name] == 1 for name in theirs):
                index_of = {name: index for index, name in enumerate(ours)}
                self.partner = {index_of[name]: index for index, name in enumerate(theirs)}
                return
        stranger = next((self.source.ids[index] for index, name in enumerate(theirs) if copies[name] != 1), None)
        raise UnperturbError(
            f"cannot pair the images of {spec} with the data's (such as {stranger or self.source.ids[0]!r}): "
            "each needs the path, the file name or the row number of one clean image"
        )

    def images(self, sample: Sample, numbers: Sequence[int]) -> Iterator[Tensor]:
        """A batch for each of these shards."""
        indices = [self.partner[sample.indices[position]] for position in sample.positions(numbers)]
        channels = 3 if sample.resize.colour else -1
        images = (image.expand(channels, -1, -1) for image in read_in_order(self.source, indices))
        for number in numbers:
            batch = [next(images) for _ in sample.batches[number]]
            if odd := next((tuple(x.shape) for x in batch if x.shape != sample.shapes[number]), None):
                raise UnperturbError(
                    f"{self.spec} has an image of shape {odd} where the clean one has {sample.shapes[number]}. "
                    "If it was attacked at its own size, pass --size native"
                )
            yield torch.stack(batch)

    def survey(self, sample: Sample, threat: Threat) -> tuple[list[str], list[Finding]]:
        """Checks the images against the budget. Returns each group's fingerprint, and what is doubtful."""
        numbers, distances, slack = range(len(sample.batches)), [], []
        digests = {group: hashlib.sha256() for group in sample.groups}
        for shard, images in zip(sample.shards(numbers), self.images(sample, numbers), strict=True):
            distances += threat.distance(images, shard.images).tolist()
            slack += [_HALF_LEVEL / Threat(threat.norm, 1).per_pixel(images[0].numel())] * len(images)
            group = next(each for each in digests if sample.batches[shard.number].start in each)
            digests[group].update(images.numpy().tobytes())
        # Projecting the wrong image would score as a failed attack.
        beyond = np.subtract(distances, slack)
        if np.median(beyond) > 1.25 * threat.eps or beyond.max() > 2 * threat.eps:
            raise UnperturbError(
                f"the images of {self.spec} are typically {np.median(distances):.3g} from the clean ones, and "
                f"{max(distances):.3g} for {sample.ids[beyond.argmax()]}, where the budget is {threat}. "
                "Pass their own --norm and --eps, and the data and order that they came from"
            )
        findings = []
        if over := int(np.greater(distances, threat.eps * 1.0001 + 1e-6).sum()):
            message = (
                f"{over} images were over the budget, reaching {max(distances):.4g}, and were projected onto it."
            )
            findings.append(Finding("over-budget", message))
        if unchanged := distances.count(0):
            message = (
                f"{unchanged} images equal the clean ones. Tools return those that they skip or fail to break."
            )
            findings.append(Finding("unperturbed", message))
        return [digest.hexdigest()[:16] for digest in digests.values()], findings
