"""The one training loop: a budget, a learning rate scheduled to it, averaged weights, and checkpoints."""

import copy
import io
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Protocol

import pydantic
import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from unperturb._util.tensors import dtype_name
from unperturb._util.words import plural
from unperturb.errors import UnperturbError, foreign_code
from unperturb.models.architectures.unet import WithRemover
from unperturb.models.formats.trained import ClassifierConfig, DenoiserConfig
from unperturb.runtime.devices import device_name
from unperturb.runtime.precision import tf32_off
from unperturb.training.crops import CropSampler
from unperturb.training.identity import ModelIdentity
from unperturb.training.muon import Muon
from unperturb.training.processes import ProcessGroup
from unperturb.training.record import NonNegative, TrainingRecord
from unperturb.training.settings import TrainingSettings

_WARM_UP = 0.02
_HALF_LIFE = 0.02  # of the averaged weights, as a share of the steps so far
_ADAM_SHARE = 0.25  # of Muon's learning rate
_REMOVER_RATE = 2  # a remover is small, and learns faster at this multiple of the rate
_NARROWEST = 16  # a matrix with a shorter side, such as a first or last layer, is left to Adam
_PROGRESS_KEY = "tally"  # as the first release's checkpoints have it


class Objective(Protocol):
    """What is trained, and on what."""

    @property
    def config(self) -> DenoiserConfig | ClassifierConfig: ...

    @property
    def network(self) -> nn.Module: ...

    @property
    def samplers(self) -> list[CropSampler]: ...

    @property
    def frozen_models(self) -> Mapping[str, ModelIdentity]:
        """Those that it learns from, by their names in the settings."""

    @property
    def unlabelled(self) -> int:
        """How many images are left out for want of a label."""

    def loss(self, step: int, spent: float) -> Tensor:
        """This process's part of the batch's mean loss. `spent` is the share of the budget that is gone."""

    def score(self, network: nn.Module) -> dict[str, float]:
        """Named figures on the held-out images."""

    @property
    def scored(self) -> int:
        """How many images those are."""


class TrainingProgress(pydantic.BaseModel):
    """How far a run has got, and on what. The loss is a running mean."""

    steps: NonNegativeInt = 0
    seconds: NonNegative = 0.0
    loss: float = 0.0
    continued_at: tuple[int, ...] = ()
    hardware: str
    precision: str


def rate_factor(spent: float) -> float:
    """A short rise, then a straight fall to zero at the end of the budget."""
    return min((spent + _WARM_UP / 20) / _WARM_UP, (1 - spent) / (1 - _WARM_UP), 1)


class Trainer:
    def __init__(
        self, objective: Objective, settings: TrainingSettings, group: ProcessGroup, dtype: torch.dtype
    ) -> None:
        self._objective, self._settings, self._group = objective, settings, group
        self._network = objective.network
        self.average = copy.deepcopy(self._network).eval().requires_grad_(False)
        self._platform = {"hardware": _hardware(group), "precision": dtype_name(dtype)}
        self.progress = TrainingProgress.model_validate(self._platform)
        self._weights = list(self._network.parameters())
        self._optimisers: list[torch.optim.Optimizer] = []
        parts = [(self._network, 1)]
        if isinstance(self._network, WithRemover):
            parts = [(self._network.denoising, 1), (self._network.remover, _REMOVER_RATE)]
        for part, factor in parts:
            hidden = [w for w in part.parameters() if w.ndim == 4 and min(w.shape[:2]) >= _NARROWEST]
            rest = [w for w in part.parameters() if not any(w is other for other in hidden)]
            rate = factor * settings.learning_rate
            self._optimisers += [
                torch.optim.Adam(rest, _ADAM_SHARE * rate, betas=(0.9, 0.99), fused=True),
                *([Muon(hidden, rate, settings.weight_decay, dtype)] if hidden else []),
            ]

    @property
    def precision(self) -> str:
        """This run's. Until it starts, `progress` has that of the run which it resumes."""
        return self._platform["precision"]

    @property
    def images(self) -> int:
        return self.progress.steps * self._settings.batch

    @property
    def spent(self) -> float:
        if self._settings.minutes is not None:
            return self.progress.seconds / (60 * self._settings.minutes)
        return self.images / (self._settings.images or 1)

    def run(self, after_step: Callable[[], None]) -> None:
        self.progress = self.progress.model_copy(update=self._platform)
        while self.spent < 1:
            with tf32_off() if self._group.device.type == "cuda" else nullcontext():
                self._step()
            after_step()
        self.check_storable()

    def check_storable(self) -> None:
        """The model's file keeps its weights in float16."""
        if not all(weight.half().isfinite().all() for weight in self.average.parameters()):
            raise self._diverged()

    def _diverged(self) -> UnperturbError:
        return UnperturbError(
            f"training diverged at step {self.progress.steps}: give a lower --learning-rate, and another --out"
        )

    def _step(self) -> None:
        start, progress = time.perf_counter(), self.progress
        self._network.train().zero_grad()
        loss = self._objective.loss(progress.steps, self.spent)
        loss.backward(inputs=self._weights)  # a user's classifier may have weights that ask for gradients
        total = loss.detach().reshape(1)
        self._group.all_reduce([total, *(weight.grad for weight in self._weights if weight.grad is not None)])
        if not nn.utils.clip_grad_norm_(self._weights, 1.0).isfinite():
            raise self._diverged()
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * rate_factor(self.spent)
            optimiser.step()
        progress.steps += 1
        self._update_average(0.5 ** (1 / (_HALF_LIFE * progress.steps)))
        progress.loss += (float(total) - progress.loss) / min(progress.steps, 50)
        # Every process must stop at the same step, so all count the same time.
        seconds = total.new_tensor([(time.perf_counter() - start) / self._group.size])
        self._group.all_reduce([seconds])
        progress.seconds += float(seconds)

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
        parts = [part.state_dict() for part in self._stateful()]
        torch.save({_PROGRESS_KEY: self.progress.model_dump(), "parts": parts}, content)
        return content.getvalue()

    def resume(self, checkpoint: bytes) -> None:
        try:
            with foreign_code():  # torch's reader and its `load_state_dict`
                stored = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
                self.progress = TrainingProgress.model_validate(self._platform | stored[_PROGRESS_KEY])
                for part, state in zip(self._stateful(), stored["parts"], strict=True):
                    part.load_state_dict(state)
        except UnperturbError as error:  # torch's own text advises loading it unsafely
            raise UnperturbError("it is damaged, or is not a checkpoint of this run") from error

    def continue_from(self, snapshot: TrainingRecord) -> None:
        """Takes up the schedule where the snapshot left it. The network already has the snapshot's weights."""
        reached = snapshot.model_dump(include=set(TrainingProgress.model_fields))
        reached["continued_at"] = (*snapshot.continued_at, snapshot.steps)
        self.progress = TrainingProgress(**reached)


def _hardware(group: ProcessGroup) -> str:
    threads = plural(torch.get_num_threads(), "CPU thread")
    each = threads if group.device.type == "cpu" else device_name(group.device)
    return each if group.size == 1 else f"{group.size} processes, each with {each}"
