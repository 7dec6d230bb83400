"""Purifies the pictures of a plan, and meanwhile reads the next batch and writes the last."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from unperturb._util.tensors import device_of
from unperturb.data.pictures.codec import as_written, read_picture
from unperturb.data.pictures.picture import Picture, check_shrunk_size, shrink
from unperturb.data.pictures.plan import Failure, PlannedPicture
from unperturb.data.pictures.writing import check_fits, format_of, write_picture
from unperturb.deploy.options import PurifyConfig
from unperturb.deploy.predictions import Prediction, check_has_answers, find_task, predict
from unperturb.deploy.preprocessing import load_models
from unperturb.deploy.strips import purified_strips, strips
from unperturb.errors import UnperturbError, explained, summary
from unperturb.keys import Key
from unperturb.purify.denoisers import Preconditioned
from unperturb.purify.preprocessor import Preprocessor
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


_Group = dict[PlannedPicture, Picture]
_Unwritten = tuple[Purified, Picture] | Failure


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
        channels, height, width = item.shape
        parts = strips(self.preprocessor, height, width)
        return sum(self.preprocessor.tile_calls((channels, len(rows), width)) for rows in parts)

    @contextmanager
    def counting_calls(self, count: Callable[[int], None]) -> Iterator[None]:
        """Reports calls as they are made, since one photo can take minutes."""
        network = self.preprocessor.network
        if not isinstance(network, nn.Module) or isinstance(network, torch.jit.ScriptModule):  # they take no hooks
            network = self.preprocessor
        # A denoiser that picks by size holds several, and those are what get the tiles.
        held = [part for part in network.modules() if isinstance(part, Preconditioned)]
        with ExitStack() as hooks:
            for part in held if held and not self.preprocessor.runs_users_code else [network]:
                hooks.enter_context(part.register_forward_hook(lambda _, inputs, __: count(len(inputs[0]))))
            yield

    def run(self, planned: Sequence[PlannedPicture]) -> Iterator[Purified | Failure]:
        """One outcome for each picture. A picture that fails does not stop the others."""
        batches = iter(self._batches(planned))
        # Pillow's codecs release the GIL, so they run beside the network.
        with ThreadPoolExecutor(2) as files:
            reading, writing = files.submit(self._read, next(batches, [])), files.submit(_write, [])
            while any(read := reading.result()):
                reading = files.submit(self._read, next(batches, []))
                groups, failures = read
                results = [*failures, *(result for group in groups for result in self._purified(group))]
                yield from writing.result()
                writing = files.submit(_write, results)
                del read, groups, results
            yield from writing.result()

    def _batches(self, planned: Sequence[PlannedPicture]) -> Iterator[list[PlannedPicture]]:
        device = device_of(self.preprocessor)
        most = _GPU_BATCH if device is not None and device.type != "cpu" else _CPU_BATCH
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

    def _read(self, batch: list[PlannedPicture]) -> tuple[list[_Group], list[Failure]]:
        # Equal headers can still give unequal shapes, when one picture is rotated.
        groups: dict[tuple[int, ...], _Group] = {}
        failures = []
        for item in batch:
            try:
                picture = shrink(read_picture(item.source), self.size)
                check_fits(picture, format_of(Path(item.name)))
                groups.setdefault(picture.pixels.shape, {})[item] = picture
            except UnperturbError as error:
                failures.append(Failure(item.source, str(error)))
            except MemoryError as error:
                failures.append(Failure(item.source, summary(error)))
        return [*groups.values()], failures

    def _purified(self, group: _Group) -> Sequence[_Unwritten]:
        originals, key = list(group.values()), Key(self.seed, ids=[item.name for item in group])
        results = [Purified(item.source, self.out / item.name) for item in group]
        try:
            with explained("purify it"), torch.no_grad():
                pictures = self._purified_pictures(originals, key)
                return list(zip(self._labelled(results, originals, pictures), pictures, strict=True))
        except UnperturbError as error:
            return [Failure(item.source, str(error)) for item in group]

    def _purified_pictures(self, originals: list[Picture], key: Key) -> list[Picture]:
        pictures = [replace(picture, pixels=np.empty_like(picture.pixels, order="C")) for picture in originals]
        rows = strips(self.preprocessor, *originals[0].pixels.shape[:2])
        for top, images in purified_strips(self.preprocessor, partial(_to_images, originals), rows, key):
            _store(images, pictures, top)
            del images
        return pictures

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


def _write(results: list[_Unwritten]) -> list[Purified | Failure]:
    def outcome(result: Purified, picture: Picture) -> Purified | Failure:
        try:
            write_picture(picture, result.target)
        except UnperturbError as error:
            return Failure(result.source, str(error))
        return result

    return [each if isinstance(each, Failure) else outcome(*each) for each in results]


def _store(images: Tensor, pictures: list[Picture], top: int) -> None:
    for picture, image in zip(pictures, images, strict=True):
        for channel, plane in enumerate(image):  # NumPy is slow along an axis of three
            levels = (plane * np.iinfo(picture.pixels.dtype).max).round_().numpy()
            picture.pixels[top : top + len(plane), :, channel] = levels


def _to_images(pictures: list[Picture], rows: range | None = None) -> Tensor:
    height, width, channels = pictures[0].pixels.shape
    rows = rows or range(height)
    images = torch.empty(len(pictures), channels, len(rows), width)
    for image, picture in zip(images, pictures, strict=True):
        levels = torch.from_numpy(picture.pixels[rows.start : rows.stop])
        image.copy_(levels.permute(2, 0, 1)).div_(np.iinfo(picture.pixels.dtype).max)
    return images
