"""Purifies the pictures of a plan, holding one batch in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from unperturb._util.errors import UnperturbError, explained, summary
from unperturb._util.tensors import device_of
from unperturb.config.deploy import PurifyConfig
from unperturb.data.pictures.codec import as_written, read_picture
from unperturb.data.pictures.picture import Picture, check_shrunk_size, shrink
from unperturb.data.pictures.plan import Failure, PlannedPicture
from unperturb.data.pictures.writing import check_fits, format_of, write_picture
from unperturb.defences.preprocessor import Preprocessor
from unperturb.deploy.loading import load_models
from unperturb.deploy.predictions import Prediction, check_has_answers, find_task, predict
from unperturb.deploy.preprocessing import preprocess
from unperturb.keys import Key
from unperturb.tasks.base import Task
from unperturb.tasks.classify import Classify

_BATCH_PIXELS = 512 * 32 * 32
_CPU_BATCH, _GPU_BATCH = 16, 256


@dataclass(frozen=True)
class Purified:
    source: Path
    target: Path
    before: Prediction | None = None
    after: Prediction | None = None
    label_error: str | None = None


@dataclass
class FolderJob:
    """A picture's noise depends on `seed` and on its name in `out`, and so not on the other pictures.

    `size` is the most that a picture's shorter side may be. Give `make_plan` the same, as it sets the batches.
    """

    preprocessor: Preprocessor
    classifier: nn.Module | None
    out: Path
    seed: int | None = None
    size: int | None = None
    task: Task = field(default_factory=Classify)

    def __post_init__(self) -> None:
        check_shrunk_size(self.size)

    @classmethod
    def load(cls, config: PurifyConfig, planned: Sequence[PlannedPicture]) -> Self:
        preprocessor, classifier = load_models(config)
        task = Classify() if classifier is None else find_task(classifier, config.task, [planned[0].shape])
        check_has_answers(task)
        return cls(preprocessor, classifier, config.folder, config.seed, config.size, task)

    def cost(self, item: PlannedPicture) -> int:
        """Network calls for this picture, counting each tile as one."""
        return self.preprocessor.tile_calls(item.shape)

    @contextmanager
    def counting_calls(self, count: Callable[[int], None]) -> Iterator[None]:
        """Reports calls as they are made, since one photo can take minutes."""
        network = self.preprocessor.network
        if not isinstance(network, nn.Module) or isinstance(network, torch.jit.ScriptModule):  # they take no hooks
            network = self.preprocessor
        with network.register_forward_hook(lambda _module, inputs, _output: count(len(inputs[0]))):
            yield

    def run(self, planned: Sequence[PlannedPicture]) -> Iterator[Purified | Failure]:
        """One outcome for each picture. A picture that fails does not stop the others."""
        for batch in self._batches(planned):
            yield from self._run_batch(batch)

    def _batches(self, planned: Sequence[PlannedPicture]) -> Iterator[list[PlannedPicture]]:
        device = device_of(self.preprocessor)
        most = _GPU_BATCH if device is not None and device.type == "cuda" else _CPU_BATCH
        if self.seed is not None and self.preprocessor.random is None:
            most = 1  # it may draw from torch's generator, which has one seed for a whole batch
        batch: list[PlannedPicture] = []
        for item in planned:
            fits = len(batch) < min(most, _BATCH_PIXELS // (item.shape.height * item.shape.width))
            if batch and not (fits and item.shape == batch[0].shape):
                yield batch
                batch = []
            batch.append(item)
        if batch:
            yield batch

    def _run_batch(self, batch: list[PlannedPicture]) -> Iterator[Purified | Failure]:
        # Equal headers can still give unequal shapes, when one picture is rotated.
        groups: dict[tuple[int, ...], dict[PlannedPicture, Picture]] = {}
        for item in batch:
            try:
                picture = shrink(read_picture(item.source), self.size)
                check_fits(picture, format_of(Path(item.name)))
                groups.setdefault(picture.pixels.shape, {})[item] = picture
            except UnperturbError as error:
                yield Failure(item.source, str(error))
            except MemoryError as error:
                yield Failure(item.source, summary(error))
        for group in groups.values():
            try:
                with explained("purify it"):
                    results = self._purify(group)
            except UnperturbError as error:
                yield from (Failure(item.source, str(error)) for item in group)
                continue
            for result, picture in results:
                try:
                    write_picture(picture, result.target)
                except UnperturbError as error:
                    yield Failure(result.source, str(error))
                else:
                    yield result

    @torch.no_grad()
    def _purify(self, group: dict[PlannedPicture, Picture]) -> list[tuple[Purified, Picture]]:
        originals = list(group.values())
        key = Key(self.seed, ids=[item.name for item in group])
        images = preprocess(self.preprocessor, _to_images(originals), key)
        pictures = [_with_pixels(picture, image) for picture, image in zip(originals, images, strict=True)]
        del images
        results = [Purified(item.source, self.out / item.name) for item in group]
        return list(zip(self._labelled(results, originals, pictures), pictures, strict=True))

    def _labelled(
        self, results: list[Purified], originals: list[Picture], pictures: list[Picture]
    ) -> list[Purified]:
        if self.classifier is None:
            return results
        try:
            with explained("run the classifier"):
                # The second label is that of the pixels that the file will hold: rounded, and perhaps compressed.
                written = [
                    as_written(picture, format_of(result.target))
                    for result, picture in zip(results, pictures, strict=True)
                ]
                labels = [predict(self.classifier, _to_images(side), self.task) for side in (originals, written)]
        except UnperturbError as error:  # the pictures may have taken minutes, and are still worth writing
            return [replace(result, label_error=str(error)) for result in results]
        return [
            replace(result, before=before, after=after)
            for result, before, after in zip(results, *labels, strict=True)
        ]


def _to_images(pictures: list[Picture]) -> Tensor:
    height, width, channels = pictures[0].pixels.shape
    images = torch.empty(len(pictures), channels, height, width)
    for image, picture in zip(images, pictures, strict=True):
        image.copy_(torch.from_numpy(picture.pixels).permute(2, 0, 1)).div_(np.iinfo(picture.pixels.dtype).max)
    return images


def _with_pixels(picture: Picture, image: Tensor) -> Picture:
    dtype = picture.pixels.dtype
    levels = (image * np.iinfo(dtype).max).round_().permute(1, 2, 0).numpy()
    return replace(picture, pixels=levels.astype(dtype, order="C"))
