"""The one training loop, alone or under torchrun: a budget, Muon and Adam, averaged weights and checkpoints."""

import copy
import io
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, distributed, nn

from unperturb._util.tensors import dtype_name
from unperturb._util.words import plural
from unperturb.errors import UnperturbError, foreign_code
from unperturb.models.architectures.unet import WithRemover
from unperturb.models.trained import ClassifierConfig, DenoiserConfig
from unperturb.runtime.devices import choose_device, device_name
from unperturb.runtime.precision import tf32_off
from unperturb.training.crops import CropSampler
from unperturb.training.inputs import C, Inputs
from unperturb.training.networks import ModelIdentity
from unperturb.training.record import Progress, TrainingRecord

T = TypeVar("T")

_WARM_UP = 0.02
_HALF_LIFE = 0.02  # of the averaged weights, as a share of the steps so far
_ADAM_SHARE = 0.25  # of Muon's learning rate
_REMOVER_RATE = 2  # a remover is small, and learns faster at this multiple of the rate
_NARROWEST = 16  # a matrix with a shorter side, such as a first or last layer, is left to Adam
_MOMENTUM = 0.9
_NEWTON_SCHULZ_STEPS, _QUINTIC = 5, (3.4445, -4.7750, 2.0315)


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that torchrun started, or this one alone. Each takes its rows of every batch."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process reads and writes the output folder, so hosts need not share one."""
        return self.rank == 0

    def rows(self, batch: int) -> range:
        if batch < self.size:
            raise UnperturbError(f"a batch of {batch} cannot be shared among {self.size} processes")
        return range(self.rank, batch, self.size)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor with its sum over the processes."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape))

    def broadcast(self, value: T) -> T:
        """The main process's `value`, in every process."""
        message = [value]
        if self.size > 1:
            distributed.broadcast_object_list(message, 0)
        return message[0]


@contextmanager
def join_group(device: str | None) -> Iterator[ProcessGroup]:
    chosen = choose_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(chosen)
        return
    if chosen.type == "cuda":
        chosen = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(chosen)
    distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(chosen, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


class Objective(ABC, Generic[C]):
    """What is trained, and on what.

    Attributes:
        dtype: That of the multiplications.
        frozen_models: Those that it learns from, by their names in the settings.
        scored: How many held-out images `score` takes.
        unlabelled: How many images are left out for want of a label.
    """

    model_config: DenoiserConfig | ClassifierConfig
    network: nn.Module
    samplers: list[CropSampler]
    scored: int
    unlabelled = 0

    def __init__(self, inputs: Inputs[C], group: ProcessGroup, dtype: torch.dtype) -> None:
        self.inputs, self.config, self.group, self.dtype = inputs, inputs.config, group, dtype
        self.frozen_models: dict[str, ModelIdentity] = {}

    @abstractmethod
    def loss(self, step: int, spent: float) -> Tensor:
        """This process's part of the batch's mean loss. `spent` is the share of the budget that is gone."""

    @abstractmethod
    def score(self, network: nn.Module) -> dict[str, float]:
        """Named figures on the held-out images."""


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near one, by five Newton–Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / x.norm().clamp_min(1e-12)
    a, b, c = _QUINTIC
    if x.dtype == torch.float32 and x.shape[1] > 2 * len(x):
        # The same steps on the small Gram matrix, at under half the cost. Half precision is too coarse for it.
        gram, total = x @ x.T, None
        for step in range(_NEWTON_SCHULZ_STEPS):
            factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal().add_(a)
            total = factor if total is None else factor @ total
            gram = factor @ gram @ factor if step < _NEWTON_SCHULZ_STEPS - 1 else gram
        x = total @ x
    else:
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


class Muon(torch.optim.Optimizer):
    """Momentum whose update is made orthogonal (Jordan et al. 2024).

    Torch's takes no convolutions, and always multiplies in bfloat16, which many CPUs only emulate.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
                ahead = weight.grad.lerp(momentum, _MOMENTUM).to(self._dtype)
                update = orthogonalised(ahead.flatten(1)).reshape(weight.shape)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"])


def rate_factor(spent: float) -> float:
    """A short rise, then a straight fall to zero at the end of the budget."""
    return min((spent + _WARM_UP / 20) / _WARM_UP, (1 - spent) / (1 - _WARM_UP), 1)


class Trainer:
    def __init__(self, objective: Objective[Any]) -> None:
        config, group, dtype = objective.config, objective.group, objective.dtype
        self._objective, self._config, self._group = objective, config, group
        self._batch: int = sum(each.batch for each in objective.inputs.sets)
        self._network = objective.network
        self.average = copy.deepcopy(self._network).eval().requires_grad_(False)
        self._platform = {"hardware": _hardware(group), "precision": dtype_name(dtype)}
        self.progress = Progress.model_validate(self._platform)
        self._weights = list(self._network.parameters())
        self._optimisers: list[torch.optim.Optimizer] = []
        parts = [(self._network, 1)]
        if isinstance(self._network, WithRemover):
            parts = [(self._network.denoising, 1), (self._network.remover, _REMOVER_RATE)]
        for part, factor in parts:
            hidden = [w for w in part.parameters() if w.ndim == 4 and min(w.shape[:2]) >= _NARROWEST]
            rest = [w for w in part.parameters() if not any(w is other for other in hidden)]
            rate = factor * config.learning_rate
            self._optimisers += [
                torch.optim.Adam(rest, _ADAM_SHARE * rate, betas=(0.9, 0.99), fused=True),
                *([Muon(hidden, rate, config.weight_decay, dtype)] if hidden else []),
            ]

    @property
    def precision(self) -> str:
        """This run's. Until it starts, `progress` has that of the run which it resumes."""
        return self._platform["precision"]

    @property
    def images(self) -> int:
        return self.progress.steps * self._batch

    @property
    def spent(self) -> float:
        if self._config.minutes is not None:
            return self.progress.seconds / (60 * self._config.minutes)
        return self.images / self._config.images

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
        torch.save({"tally": self.progress.model_dump(), "parts": parts}, content)
        return content.getvalue()

    def resume(self, checkpoint: bytes) -> None:
        try:
            with foreign_code():  # torch's reader and its `load_state_dict`
                stored = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
                self.progress = Progress.model_validate(self._platform | stored["tally"])
                for part, state in zip(self._stateful(), stored["parts"], strict=True):
                    part.load_state_dict(state)
        except UnperturbError as error:  # torch's own text advises loading it unsafely
            raise UnperturbError("it is damaged, or is not a checkpoint of this run") from error

    def continue_from(self, snapshot: TrainingRecord) -> None:
        """Takes up the schedule where the snapshot left it. The network already has the snapshot's weights."""
        reached = snapshot.model_dump(include=set(Progress.model_fields))
        reached["continued_at"] = (*snapshot.continued_at, snapshot.steps)
        self.progress = Progress(**reached)


def _hardware(group: ProcessGroup) -> str:
    threads = plural(torch.get_num_threads(), "CPU thread")
    each = threads if group.device.type == "cpu" else device_name(group.device)
    return each if group.size == 1 else f"{group.size} processes, each with {each}"
