"""How far a run has come, and how long the rest will take at the pace so far."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from unperturb.evaluation.scoring.cost import Cost

# It is given the share of the run that is done, and the seconds that are left.
Watcher = Callable[[float, float], None]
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
