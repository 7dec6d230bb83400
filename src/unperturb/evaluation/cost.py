"""What a run will cost, in network calls and in seconds on this machine, and how far it has come."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unperturb._util.progress import Watcher
from unperturb.attacks.target import Passes, Target
from unperturb.defences.base import Defence
from unperturb.evaluation.public_models import aim
from unperturb.keys import Key
from unperturb.runtime.modules import with_parts
from unperturb.tasks.base import Task

_PROBE_PIXELS = 8 * 32 * 32
_WARM_AFTER = 10  # seconds, beyond which start-up does not matter. Quantising to int8 alone can take one


class Cost(NamedTuple):
    """`gradient_calls` are those of the `calls` that are also differentiated."""

    calls: int = 0
    gradient_calls: int = 0
    seconds: float = 0.0


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(Cost(), *costs, strict=True)))


def count_calls(model: Defence, passes: Passes, shape: Sequence[int], images: int) -> Cost:
    (calls, with_gradient), (forward, backward) = model.calls(shape), passes
    return Cost(images * calls * (forward + backward), images * with_gradient * backward)


class Stopwatch:
    """Times each network once on a few images, and scales up: a 100-step purifier need not run to be priced."""

    def __init__(self, images: Tensor, reference: Tensor, task: Task) -> None:
        rows = max(1, _PROBE_PIXELS // images[0, 0].numel()) if images.is_cpu else len(images)
        self._images, self._reference, self._task = images[:rows], reference[:rows].to(images.device), task
        self._seconds: dict[tuple[int, ...], float] = {}

    def price(self, model: Defence, passes: Passes, shape: Sequence[int], images: int) -> Cost:
        counts = zip(passes, (False, True), strict=True)
        seconds = sum(count * model.seconds(self._timed, gradient) for count, gradient in counts if count)
        size = torch.Size(shape).numel() / self._images[0].numel()
        return count_calls(model, passes, shape, images)._replace(seconds=images * size * seconds)

    def _timed(self, model: Defence, gradient: bool) -> float:
        if (name := (*map(id, model.networks), gradient)) not in self._seconds:
            task, reference = aim(model, self._task, self._images, self._reference)
            x, target = self._images, Target(model, reference, False, len(self._images), task)
            if gradient:
                seconds = _warm_seconds(lambda: target.gradient(x, Key(0), "log-odds", 1))
            else:
                seconds = _warm_seconds(lambda: target.read(x, Key(0), "log-odds", 1).loss)
            self._seconds[name] = seconds / len(x)
        return self._seconds[name]


@torch.no_grad()
def deployed_milliseconds(defence: Defence, images: Tensor) -> float | None:
    """For one image, if its model is deployed in another runtime than the torch that attacks it."""
    deployed = with_parts(defence, lambda part: getattr(type(part), "as_deployed", lambda _: None)(part))
    if deployed is defence:
        return None
    seconds = min(_warm_seconds(lambda: deployed(images, Key(0))) for _ in range(2))
    return float(f"{1000 * seconds / len(images):.3g}")


def _warm_seconds(function: Callable[[], Tensor]) -> float:
    """The second call's time, unless the first was too slow for warming up to matter."""
    for _ in range(2):
        start = time.perf_counter()
        function().cpu()
        if (seconds := time.perf_counter() - start) > _WARM_AFTER:
            break
    return seconds


_DAMPING = 0.05  # the share of the whole price that counts as having gone exactly to plan
_SETTLED = 0.05  # the share of a unit after which its own pace says more than its price


class Price(NamedTuple):
    """The most that a unit can cost. `passes` counts the images that it sends through the model."""

    kind: Hashable
    passes: int
    cost: Cost


class Pace:
    """A price is an upper bound, which an attack that wins early is far below. So each kind of unit is scaled by
    what its finished units took."""

    def __init__(
        self, prices: Mapping[str, Price], watcher: Watcher, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._prices, self._watcher, self._clock = prices, watcher, clock
        self._left: dict[Hashable, float] = defaultdict(float)
        self._priced: dict[Hashable, float] = defaultdict(float)
        self._taken: dict[Hashable, float] = defaultdict(float)
        for price in prices.values():
            self._left[price.kind] += price.cost.seconds
        self._damping = _DAMPING * sum(self._left.values()) + 1e-9
        self._started = self._last_finish = clock()
        self._current: Price | None = None
        self._passes = 0

    def begin(self, unit: str) -> None:
        self._current, self._passes = self._prices.get(unit), 0

    def advance(self, passes: int) -> None:
        self._passes += passes
        self._report()

    def finish(self, unit: str) -> None:
        now, self._current = self._clock(), None
        if price := self._prices.get(unit):
            self._left[price.kind] -= price.cost.seconds
            self._priced[price.kind] += price.cost.seconds
            self._taken[price.kind] += now - self._last_finish
        self._last_finish = now
        self._report()

    def _report(self) -> None:
        now = self._clock()
        usual = (sum(self._taken.values()) + self._damping) / (sum(self._priced.values()) + self._damping)
        ratios = {kind: self._taken[kind] / priced for kind, priced in self._priced.items() if priced}
        in_unit, used = now - self._last_finish, 0.0
        if (current := self._current) and self._passes and current.cost.seconds:
            share = min(1, self._passes / current.passes)
            if share >= _SETTLED:
                ratios.setdefault(current.kind, in_unit / (share * current.cost.seconds))
            used = min(in_unit, current.cost.seconds * ratios.get(current.kind, usual))
        left = max(0, sum(seconds * ratios.get(kind, usual) for kind, seconds in self._left.items()) - used)
        elapsed = now - self._started
        self._watcher(elapsed / (elapsed + left + 1e-9), left)
