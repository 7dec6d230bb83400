"""Purifies the pictures of a plan, holding one batch in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from unperturb.diffusion.tiling import Tiled
from unperturb.errors import UnperturbError, summary
from unperturb.keys import Key
from unperturb.networks.classifier import Prediction, predict
from unperturb.pictures.codec import as_written, read_picture
from unperturb.pictures.picture import Picture, check_shrunk_size, shrink
from unperturb.pictures.plan import Failure, Task
from unperturb.pictures.writing import check_fits, format_of, write_picture
from unperturb.purification.purifier import Purifier
from unperturb.tensors import device_of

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

    purifier: Purifier
    classifier: nn.Module | None
    out: Path
    seed: int | None = None
    size: int | None = None

    def __post_init__(self) -> None:
        check_shrunk_size(self.size)

    def cost(self, task: Task) -> int:
        """Network calls for this picture, counting each tile as one."""
        denoiser = self.purifier.denoiser
        return self.purifier.calls * (denoiser.tile_count(*task.shape) if isinstance(denoiser, Tiled) else 1)

    @contextmanager
    def counting_calls(self, count: Callable[[int], None]) -> Iterator[None]:
        """Reports calls as they are made, since one photo can take minutes."""
        denoiser = self.purifier.denoiser
        network = denoiser.denoiser if isinstance(denoiser, Tiled) else denoiser
        assert isinstance(network, nn.Module)
        with network.register_forward_hook(lambda _module, inputs, _output: count(len(inputs[0]))):
            yield

    def run(self, tasks: Sequence[Task]) -> Iterator[Purified | Failure]:
        """One outcome for each task. A picture that fails does not stop the others."""
        for batch in self._batches(tasks):
            yield from self._run_batch(batch)

    def _batches(self, tasks: Sequence[Task]) -> Iterator[list[Task]]:
        device = device_of(self.purifier)
        most = _GPU_BATCH if device is not None and device.type == "cuda" else _CPU_BATCH
        batch: list[Task] = []
        for task in tasks:
            fits = len(batch) < min(most, _BATCH_PIXELS // (task.shape.height * task.shape.width))
            if batch and not (fits and task.shape == batch[0].shape):
                yield batch
                batch = []
            batch.append(task)
        if batch:
            yield batch

    def _run_batch(self, batch: list[Task]) -> Iterator[Purified | Failure]:
        # Equal headers can still give unequal shapes, when one picture is rotated.
        groups: dict[tuple[int, ...], dict[Task, Picture]] = {}
        for task in batch:
            try:
                picture = shrink(read_picture(task.source), self.size)
                check_fits(picture, format_of(Path(task.name)))
                groups.setdefault(picture.pixels.shape, {})[task] = picture
            except UnperturbError as error:
                yield Failure(task.source, str(error))
            except MemoryError as error:
                yield Failure(task.source, summary(error))
        for group in groups.values():
            try:
                results = self._purify(group)
            except Exception as error:  # too little memory, or whatever a user's own model raises
                yield from (Failure(task.source, summary(error)) for task in group)
                continue
            for result, picture in results:
                try:
                    write_picture(picture, result.target)
                except UnperturbError as error:
                    yield Failure(result.source, str(error))
                else:
                    yield result

    @torch.no_grad()
    def _purify(self, group: dict[Task, Picture]) -> list[tuple[Purified, Picture]]:
        originals = list(group.values())
        key = Key(self.seed, ids=[task.name for task in group])
        images = self.purifier(_to_images(originals), key=key)
        pictures = [_with_pixels(picture, image) for picture, image in zip(originals, images, strict=True)]
        del images
        results = [Purified(task.source, self.out / task.name) for task in group]
        return list(zip(self._labelled(results, originals, pictures), pictures, strict=True))

    def _labelled(
        self, results: list[Purified], originals: list[Picture], pictures: list[Picture]
    ) -> list[Purified]:
        if self.classifier is None:
            return results
        try:
            # The second label is that of the pixels that the file will hold: rounded, and perhaps compressed.
            written = [
                as_written(picture, format_of(result.target))
                for result, picture in zip(results, pictures, strict=True)
            ]
            labels = [predict(self.classifier, _to_images(side)) for side in (originals, written)]
        except Exception as error:  # the pictures may have taken minutes, and are still worth writing
            return [replace(result, label_error=summary(error)) for result in results]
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
