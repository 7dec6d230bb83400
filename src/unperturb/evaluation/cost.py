"""What a run will cost, in network calls and in seconds on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from unperturb.attacks.target import Target
from unperturb.evaluation.defence import Defence
from unperturb.evaluation.plan import Work
from unperturb.keys import Key
from unperturb.purification.purifier import Purifier

_PROBE_PIXELS = 8 * 32 * 32


class Cost(NamedTuple):
    """`gradient_calls` are those of the `calls` that are also differentiated."""

    calls: int = 0
    gradient_calls: int = 0
    seconds: float = 0.0


def total(costs: list[Cost]) -> Cost:
    return Cost(*map(sum, zip(Cost(), *costs, strict=True)))


def count_calls(work: Work, shape: tuple[int, ...], images: int) -> Cost:
    calls, (forward, backward) = images * work.model.calls(shape), work.passes
    return Cost(calls * (forward + backward), 0 if work.model.straight_through else calls * backward)


@dataclass
class Stopwatch:
    """Times each network once on a few images, and scales up: a 100-step purifier need not run to be priced."""

    images: Tensor
    _seconds: dict[tuple[int, int, bool], float] = field(default_factory=dict)

    def price(self, work: Work, shape: tuple[int, ...], images: int) -> Cost:
        forward, backward = work.passes
        seconds = sum(
            n * self._pass(work.model, gradient) for n, gradient in ((forward, False), (backward, True)) if n
        )
        size = torch.Size(shape).numel() / self.images[0].numel()
        return count_calls(work, shape, images)._replace(seconds=images * size * seconds)

    def _pass(self, model: Defence, gradient: bool) -> float:
        alone = self._timed(Defence(None, model.classifier), gradient) if model.purifier is not None else 0
        if model.straight_through and gradient and model.purifier is not None:
            return alone + self._pass(replace(model, straight_through=False), False)
        if not isinstance(model.purifier, Purifier):
            return self._timed(model, gradient)
        once = Defence(
            Purifier(model.purifier.denoiser, [replace(model.purifier.rounds[0], sigmas=(0.3, 0), copies=1)]),
            model.classifier,
        )
        calls = model.purifier.calls
        recomputed = (calls - 1) * self._timed(once, False) if gradient else 0
        return alone + calls * max(0, self._timed(once, gradient) - alone) + recomputed

    def _timed(self, model: Defence, gradient: bool) -> float:
        network = model.purifier.denoiser if isinstance(model.purifier, Purifier) else model.purifier
        name = (id(network), id(model.classifier), gradient)
        if name not in self._seconds:
            rows = self.images if self.images.is_cuda else self.images[: _probe_rows(self.images)]
            target = Target(model, rows.new_zeros(len(rows), dtype=torch.long), False, len(rows))
            if gradient:
                seconds = _warm_seconds(lambda: target.gradient(rows, Key(0), "ce", 1)[1])
            else:
                seconds = _warm_seconds(lambda: target.read(rows, Key(0), "ce", 1).loss)
            self._seconds[name] = seconds / len(rows)
        return self._seconds[name]


def _probe_rows(images: Tensor) -> int:
    return max(1, _PROBE_PIXELS // images[0, 0].numel())


def _warm_seconds(function: Callable[[], Tensor]) -> float:
    """The second call's time, unless the first was too slow for warming up to matter."""
    for _ in range(2):
        start = time.perf_counter()
        function().cpu()
        if (seconds := time.perf_counter() - start) > 5:
            break
    return seconds
