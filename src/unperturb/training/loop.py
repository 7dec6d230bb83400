"""The one training loop: a budget, a learning rate scheduled to it, averaged weights, and checkpoints."""

import copy
import io
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError
from unperturb.loading.trained import ClassifierConfig, DenoiserConfig
from unperturb.training.muon import Muon
from unperturb.training.pool import Pool
from unperturb.training.settings import Settings
from unperturb.training.team import Team

_WARM_UP = 0.02
_HALF_LIFE = 0.02  # of the averaged weights, as a share of the steps so far
_ADAM_SHARE = 0.25  # of Muon's learning rate
_NARROWEST = 16  # a matrix with a shorter side, such as a first or last layer, is left to Adam


class Objective(Protocol):
    """What is trained, and on what."""

    @property
    def config(self) -> DenoiserConfig | ClassifierConfig: ...

    @property
    def network(self) -> nn.Module: ...

    @property
    def pools(self) -> list[Pool]: ...

    def loss(self, step: int, spent: float) -> Tensor:
        """This process's part of the batch's mean loss. `spent` is the share of the budget that is gone."""

    def score(self, network: nn.Module) -> dict[str, float]:
        """Named figures on the held-out images."""

    @property
    def scored(self) -> int:
        """How many images those are."""


@dataclass
class Tally:
    steps: int = 0
    seconds: float = 0.0
    loss: float = 0.0


def rate_factor(spent: float) -> float:
    """A short rise, then a straight fall to zero at the end of the budget."""
    return min((spent + _WARM_UP / 20) / _WARM_UP, (1 - spent) / (1 - _WARM_UP), 1)


class Trainer:
    def __init__(self, objective: Objective, settings: Settings, team: Team, dtype: torch.dtype) -> None:
        self._objective, self._settings, self._team = objective, settings, team
        self._network = objective.network
        self.average = copy.deepcopy(self._network).eval().requires_grad_(False)
        self.tally = Tally()
        self._weights = list(self._network.parameters())
        hidden = [w for w in self._weights if w.ndim == 4 and min(w.shape[:2]) >= _NARROWEST]
        rest = [w for w in self._weights if not any(w is other for other in hidden)]
        rate = settings.learning_rate
        self._optimisers: list[torch.optim.Optimizer] = [
            torch.optim.Adam(rest, _ADAM_SHARE * rate, betas=(0.9, 0.99), fused=True),
            *([Muon(hidden, rate, settings.weight_decay, dtype)] if hidden else []),
        ]

    @property
    def images(self) -> int:
        return self.tally.steps * self._settings.batch

    @property
    def spent(self) -> float:
        if self._settings.minutes is not None:
            return self.tally.seconds / (60 * self._settings.minutes)
        return self.images / (self._settings.images or 1)

    def run(self, after_step: Callable[[], None]) -> None:
        while self.spent < 1:
            self._step()
            after_step()
        if not all(weight.half().isfinite().all() for weight in self.average.parameters()):  # as they are stored
            raise self._diverged()

    def _diverged(self) -> UnperturbError:
        return UnperturbError(
            f"training diverged at step {self.tally.steps}: give a lower --learning-rate, and another --out"
        )

    def _step(self) -> None:
        start, tally = time.perf_counter(), self.tally
        self._network.train().zero_grad()
        loss = self._objective.loss(tally.steps, self.spent)
        loss.backward()
        total = loss.detach().reshape(1)
        self._team.add_up([total, *(weight.grad for weight in self._weights if weight.grad is not None)])
        if not nn.utils.clip_grad_norm_(self._weights, 1.0).isfinite():
            raise self._diverged()
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * rate_factor(self.spent)
            optimiser.step()
        tally.steps += 1
        self._update_average(0.5 ** (1 / (_HALF_LIFE * tally.steps)))
        tally.loss += (float(total) - tally.loss) / min(tally.steps, 50)
        # Every process must stop at the same step, so all count the same time.
        seconds = total.new_tensor([(time.perf_counter() - start) / self._team.size])
        self._team.add_up([seconds])
        tally.seconds += float(seconds)

    @torch.no_grad()
    def _update_average(self, kept: float) -> None:
        averages, latest = (each.state_dict().values() for each in (self.average, self._network))
        for average, value in zip(averages, latest, strict=True):
            if average.is_floating_point():
                average.lerp_(value, 1 - kept)

    def _stateful(self) -> list[Any]:
        return [self._network, self.average, *self._optimisers]

    def checkpoint(self) -> bytes:
        content = io.BytesIO()
        torch.save({"tally": asdict(self.tally), "parts": [p.state_dict() for p in self._stateful()]}, content)
        return content.getvalue()

    def resume(self, checkpoint: bytes) -> None:
        stored = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
        self.tally = Tally(**stored["tally"])
        for part, state in zip(self._stateful(), stored["parts"], strict=True):
            part.load_state_dict(state)
