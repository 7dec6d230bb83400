"""What a run will cost, in network calls and in seconds on this machine."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unperturb.attacks.target import Passes, Target
from unperturb.defences.base import Defence
from unperturb.keys import Key
from unperturb.tasks.base import Task

_PROBE_PIXELS = 8 * 32 * 32
_WARM_AFTER = 10  # seconds, beyond which start-up does not matter. Quantising to int8 alone can take one


class Work(NamedTuple):
    """Passes through one model, for each image."""

    model: Defence
    passes: Passes


class Cost(NamedTuple):
    """`gradient_calls` are those of the `calls` that are also differentiated."""

    calls: int = 0
    gradient_calls: int = 0
    seconds: float = 0.0


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(Cost(), *costs, strict=True)))


def count_calls(work: Work, shape: Sequence[int], images: int) -> Cost:
    (calls, with_gradient), (forward, backward) = work.model.calls(shape), work.passes
    return Cost(images * calls * (forward + backward), images * with_gradient * backward)


class Stopwatch:
    """Times each network once on a few images, and scales up: a 100-step purifier need not run to be priced."""

    def __init__(self, images: Tensor, reference: Tensor, task: Task) -> None:
        rows = max(1, _PROBE_PIXELS // images[0, 0].numel()) if images.is_cpu else len(images)
        self._images, self._reference, self._task = images[:rows], reference[:rows].to(images.device), task
        self._seconds: dict[tuple[int, ...], float] = {}

    def price(self, work: Work, shape: Sequence[int], images: int) -> Cost:
        passes = zip(work.passes, (False, True), strict=True)
        seconds = sum(count * work.model.seconds(self._timed, gradient) for count, gradient in passes if count)
        size = torch.Size(shape).numel() / self._images[0].numel()
        return count_calls(work, shape, images)._replace(seconds=images * size * seconds)

    def _timed(self, model: Defence, gradient: bool) -> float:
        if (name := (*map(id, model.networks), gradient)) not in self._seconds:
            x, target = self._images, Target(model, self._reference, False, len(self._images), self._task)
            if gradient:
                seconds = _warm_seconds(lambda: target.gradient(x, Key(0), "log-odds", 1))
            else:
                seconds = _warm_seconds(lambda: target.read(x, Key(0), "log-odds", 1).loss)
            self._seconds[name] = seconds / len(x)
        return self._seconds[name]


def _warm_seconds(function: Callable[[], Tensor]) -> float:
    """The second call's time, unless the first was too slow for warming up to matter."""
    for _ in range(2):
        start = time.perf_counter()
        function().cpu()
        if (seconds := time.perf_counter() - start) > _WARM_AFTER:
            break
    return seconds
