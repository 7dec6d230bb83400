"""`purify`: purifies the pictures of a plan, and meanwhile reads the next batch and writes the last.

A large picture goes through in overlapping strips, so that it is never held in floats, at 12 bytes a pixel.
Its noise for a seed then differs from the library's for that key.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, SupportsIndex, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unperturb._util.tensors import device_of
from unperturb.data.decoding import Picture, read_shrunk
from unperturb.data.encoding import as_written, check_fits, format_of, write_picture
from unperturb.data.folders import Failure, PlannedPicture
from unperturb.deploy.models import (
    Prediction,
    alpha_to_purify,
    answers_by_gallery,
    as_purifier,
    batches,
    before_calls,
    find_task,
    for_alpha,
    load_model,
    load_preprocessor,
    predict,
    preprocess,
    store_levels,
    takes_hooks,
    to_images,
    together_or_alone,
    with_purified_alpha,
)
from unperturb.deploy.options import PurifyConfig
from unperturb.errors import UnperturbError, explained, summary
from unperturb.keys import Key
from unperturb.purify.denoisers import Preconditioned, adapted_sigma
from unperturb.purify.noise import WhiteNoise
from unperturb.purify.preprocessor import Preprocessor
from unperturb.purify.purifier import Purifier
from unperturb.purify.rounds import Round
from unperturb.runtime.modules import with_attributes
from unperturb.tasks.base import Task
from unperturb.tasks.classify import Classify

_BATCH_PIXELS = 512 * 32 * 32
_CPU_BATCH, _GPU_BATCH = 16, 256
_MOST_WHOLE_PIXELS = 2**21
_ROWS, _OVERLAP = 384, 32  # as for the tiles of a trained denoiser, so a strip is one row of them
_NOISE_ROWS = 16
_SAMPLED_BANDS, _SAMPLED_ROWS = 4, 96
_METERED = 16  # a large picture's exposure is measured on about one pixel in so many


@dataclass(frozen=True)
class Purified:
    """`labels` are the model's answers before and after, unless there is no model or a `label_error`."""

    source: Path
    target: Path
    labels: tuple[Prediction, Prediction] | None = None
    label_error: str | None = None


class _Read(NamedTuple):
    planned: PlannedPicture
    picture: Picture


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

    @classmethod
    def load(cls, config: PurifyConfig, planned: Sequence[PlannedPicture]) -> Self:
        preprocessor, classifier = load_preprocessor(config), load_model(config)
        task = Classify() if classifier is None else find_task(classifier, config.task, [planned[0].shape])
        if answers_by_gallery(task):
            raise UnperturbError(
                f"a model of the task {task.name} gives no label for a single picture. "
                "Leave out --classifier, or measure the model with evaluate"
            )
        return cls(preprocessor, classifier, config.folder, config.seed, config.size, task)

    def cost(self, item: PlannedPicture) -> int:
        """Network calls for this picture, counting each tile as one."""
        channels, height, width = item.shape
        parts = strips(self.preprocessor, height, width)
        return sum(self.preprocessor.tile_calls((channels, len(rows), width)) for rows in parts)

    def counting_calls(self, count: Callable[[int], None]) -> AbstractContextManager[None]:
        """Reports calls as they are made, since one photo can take minutes."""
        network = self.preprocessor.network if takes_hooks(self.preprocessor.network) else self.preprocessor
        # A denoiser that picks by size holds several, and those are what get the tiles.
        held = [part for part in network.modules() if isinstance(part, Preconditioned)]
        parts = held if held and not self.preprocessor.runs_users_code else [network]
        return before_calls(parts, lambda _, inputs: count(len(inputs[0])))

    def run(self, planned: Sequence[PlannedPicture]) -> Iterator[Purified | Failure]:
        """One outcome for each picture. A picture that fails does not stop the others."""
        waiting = batches(planned, lambda item: item.shape, self._batch_size)
        # Pillow's codecs release the GIL, so they run beside the network.
        with ThreadPoolExecutor(2) as files:
            reading, writing = files.submit(self._read, next(waiting, [])), files.submit(_write, [], [])
            while any(read := reading.result()):
                reading = files.submit(self._read, next(waiting, []))
                written = self._purify(*read)
                yield from writing.result()
                writing = files.submit(_write, *written)
                del read, written
            yield from writing.result()

    def _batch_size(self, shape: Sequence[int]) -> int:
        if self.seed is not None and self.preprocessor.random is None:
            return 1  # it may draw from torch's generator, which has one seed for a whole batch
        device = device_of(self.preprocessor)
        most = _CPU_BATCH if device is None or device.type == "cpu" else _GPU_BATCH
        return min(most, _BATCH_PIXELS // math.prod(shape[1:]))

    def _read(self, batch: list[PlannedPicture]) -> tuple[list[list[_Read]], list[Failure]]:
        """The pictures by shape. Equal headers can still give unequal shapes, when one picture is rotated."""
        groups: dict[tuple[int, ...], list[_Read]] = {}
        failures = []
        for item in batch:
            try:
                picture = read_shrunk(item.source, self.size)
                check_fits(picture, format_of(Path(item.name)))
                groups.setdefault(picture.pixels.shape, []).append(_Read(item, picture))
            except UnperturbError as error:
                failures.append(Failure(item.source, str(error)))
            except MemoryError as error:
                failures.append(Failure(item.source, summary(error)))
        return [*groups.values()], failures

    def _purify(
        self, groups: list[list[_Read]], failures: list[Failure]
    ) -> tuple[list[tuple[Purified, Picture]], list[Failure]]:
        def failed(item: _Read, reason: str) -> None:
            failures.append(Failure(item.planned.source, f"cannot purify it: {reason}"))

        results: list[tuple[Purified, Picture]] = []
        for group in groups:
            for done, pictures in together_or_alone(group, self._purified, failed):
                results += zip(self._labelled(done, pictures), pictures, strict=True)
        return results, failures

    def _purified(self, group: list[_Read]) -> list[Picture]:
        key = Key(self.seed, ids=[each.planned.name for each in group])
        colours = _purified_levels(self.preprocessor, [given.pixels for _, given in group], key)
        pictures = [replace(given, pixels=pixels) for (_, given), pixels in zip(group, colours, strict=True)]
        for number, (planned, given) in enumerate(group):
            if (ink := alpha_to_purify(given)) is not None:
                own_key = key.with_ids([planned.name]).fold("alpha")
                (ink,) = _purified_levels(for_alpha(self.preprocessor), [ink], own_key)
                pictures[number] = with_purified_alpha(pictures[number], ink)
        return pictures

    def _labelled(self, group: list[_Read], pictures: list[Picture]) -> list[Purified]:
        results = [Purified(item.source, self.out / item.name) for item, _ in group]
        if self.classifier is None:
            return results
        try:
            with explained("run the classifier"):
                before = predict(self.classifier, to_images([given.on_white() for _, given in group]), self.task)
                # The second label is that of the pixels that the file will hold: rounded, and perhaps compressed.
                written = map(as_written, pictures, (format_of(each.target) for each in results))
                after = predict(self.classifier, to_images([each.on_white() for each in written]), self.task)
        except UnperturbError as error:  # the pictures may have taken minutes, and are still worth writing
            return [replace(each, label_error=str(error)) for each in results]
        return [replace(each, labels=(old, new)) for each, old, new in zip(results, before, after, strict=True)]


@torch.no_grad()
def _purified_levels(preprocessor: Preprocessor, given: list[NDArray[Any]], key: Key) -> list[NDArray[Any]]:
    def read(rows: range) -> Tensor:
        return to_images([each[rows.start : rows.stop] for each in given])

    results = [np.empty_like(each, order="C") for each in given]
    rows = strips(preprocessor, *given[0].shape[:2])
    for top, images in purified_strips(preprocessor, read, rows, key):
        for number, pixels in enumerate(results):
            store_levels(images[number], pixels[top : top + images.shape[2]])
        del images
    return results


def _write(results: list[tuple[Purified, Picture]], failures: list[Failure]) -> list[Purified | Failure]:
    outcomes: list[Purified | Failure] = [*failures]
    for result, picture in results:
        try:
            write_picture(picture, result.target)
            outcomes.append(result)
        except UnperturbError as error:
            outcomes.append(Failure(result.source, str(error)))
    return outcomes


def strips(preprocessor: Preprocessor, height: int, width: int) -> list[range]:
    """The rows of each strip. There is only one if the picture is small, or the method needs all of it."""
    if height * width <= _MOST_WHOLE_PIXELS or _local_round(preprocessor) is None:
        return [range(height)]
    count = max(1, math.ceil((height - _OVERLAP) / (_ROWS - _OVERLAP)))
    starts = [number * (height - _OVERLAP) // count for number in range(count + 1)]
    return [range(start, end + _OVERLAP) for start, end in itertools.pairwise(starts)]


def _local_round(preprocessor: Preprocessor) -> Round | None:
    """Its one step from white noise, which tiles already cut up. Further steps would let the strips drift apart."""
    if (purifier := as_purifier(preprocessor)) is None or purifier.runs_users_code:
        return None
    first, *later = purifier.rounds
    is_one_step = not later and len(first.sigmas) == 2
    return first if is_one_step and type(first.noise) is WhiteNoise and not (first.guides or first.resize) else None


def purified_strips(
    preprocessor: Preprocessor, read: Callable[[range], Tensor], rows: Sequence[range], key: Key
) -> Iterator[tuple[int, Tensor]]:
    """The first row and the pixels of each finished part. `read` gives the images' floats in some rows."""
    if len(rows) == 1:
        yield 0, preprocess(preprocessor, read(rows[0]), key)
        return
    preprocessor = _set_for_the_whole(cast(Purifier, preprocessor), read, rows)
    fade, shared = ((torch.arange(_OVERLAP) + 0.5) / _OVERLAP)[:, None], None
    for each in rows:
        strip = preprocess(preprocessor, read(each), _StripKey(key, each))
        if shared is not None:
            strip[:, :, :_OVERLAP] = torch.lerp(shared, strip[:, :, :_OVERLAP], fade)
        shared = strip[:, :, -_OVERLAP:].clone()
        yield each.start, strip if each is rows[-1] else strip[:, :, :-_OVERLAP]
        del strip


def _set_for_the_whole(purifier: Purifier, read: Callable[[range], Tensor], rows: Sequence[range]) -> Purifier:
    """With the sigma and the exposure of the whole picture. Found for each strip, they would show as stripes."""
    width = read(rows[0][:1]).shape[3]
    # Means of cells would dim fine lines, and a step that divides the width would miss whole columns.
    step = next(each for each in itertools.count(_METERED) if math.gcd(each, width) == 1)
    sample = torch.cat([read(each).flatten(2)[:, :, None, ::step].clone() for each in rows], 3)
    light, (only,) = purifier.exposure(sample), purifier.for_size(rows[-1].stop, width).rounds
    sigma, factors = only.sigmas[0], purifier.abilities.sigma_factors
    if factors and purifier.adapts(only, read(rows[0][:_SAMPLED_ROWS])):
        bands = [each[:_SAMPLED_ROWS] for each in rows[:: math.ceil(len(rows) / _SAMPLED_BANDS)]]
        attack = 2 * torch.cat([cast(Tensor, purifier.correction(read(band))) for band in bands], 2)
        sigma = float(adapted_sigma(sigma, factors(attack), attack).max())
    fixed = replace(only, sigmas=(sigma, 0), adaptive=False)
    return with_attributes(purifier, rounds=(fixed,), exposure=lambda strip: light.to(strip))


class _StripKey(Key):
    """Gives a row of the picture the same noise in any strip. Blending two noises would cancel part of them."""

    _whole: Key
    _rows: range

    def __init__(self, whole: Key, rows: range) -> None:
        vars(self).update(vars(whole), _whole=whole, _rows=rows)

    def fold(self, label: SupportsIndex | str) -> Key:
        return _StripKey(self._whole.fold(label), self._rows)

    def normal(self, like: Tensor) -> Tensor:
        first, skipped = divmod(self._rows.start, _NOISE_ROWS)
        block = like[:, :, :1].expand(-1, -1, _NOISE_ROWS, -1)
        numbers = range(first, math.ceil(self._rows.stop / _NOISE_ROWS))
        noise = torch.cat([self._whole.fold("rows").fold(number).normal(block) for number in numbers], 2)
        return noise[:, :, skipped : skipped + len(self._rows)]
