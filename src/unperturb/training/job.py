"""Trains a model into a folder, from which the same settings resume."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unperturb._util.files import atomic_write, write_json
from unperturb.data.in_memory import InMemory
from unperturb.data.source import Source
from unperturb.data.sources import open_data
from unperturb.data.survey import survey
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.runner.folder import Conventions
from unperturb.models.formats.trained import CHECKPOINT, CONFIG, RECORD, WEIGHTS, read_network, save_trained
from unperturb.runtime.precision import choose_dtype
from unperturb.training.card import CARD, SAMPLES, write_card, write_samples
from unperturb.training.classifying import ClassifierObjective
from unperturb.training.comparison import compare
from unperturb.training.denoising import DenoiserObjective
from unperturb.training.guarding import GuardObjective
from unperturb.training.identity import RunIdentity
from unperturb.training.inputs import TrainingInputs, resolve_inputs
from unperturb.training.loop import Objective, Trainer
from unperturb.training.processes import ProcessGroup, join_group
from unperturb.training.purifying import PurifierObjective
from unperturb.training.record import TrainingRecord, read_record
from unperturb.training.settings import DenoiserSettings, GuardSettings

_REPORTS = 10
_SECONDS_BETWEEN_SAMPLES = 30  # in a very short run, drawing them would take longer than the training


@torch.inference_mode(False)
@torch.enable_grad()
def carry_out(inputs: TrainingInputs, run: Callable[["Training"], None]) -> TrainingRecord | None:
    """Trains, or takes a snapshot. Only the main process calls `run`, which calls `Training.run`."""
    with join_group(inputs.config.device) as group:
        if group.size > 1:  # only the main process need see the folder, whose conventions all must follow
            shared = Conventions(*json.loads(group.broadcast(json.dumps(inputs.conventions).encode())))
            inputs = inputs if shared == inputs.conventions else resolve_inputs(inputs.config, shared)
        if inputs.config.snapshot:
            return Training(inputs, ProcessGroup(group.device)).write_snapshot() if group.is_main else None
        job = Training(inputs, group)
        with job.opened():
            if not group.is_main:
                job.run(lambda _scores: None)
                return None
            run(job)
    return read_record(inputs.out / RECORD)


class Training:
    """Everything is read and checked on construction. `out` is written only inside `opened`.

    Attributes:
        finished: Whether the folder already holds the model.
        resumed: Whether it held a checkpoint.
    """

    def __init__(self, inputs: TrainingInputs, group: ProcessGroup) -> None:
        self._group, self._out = group, inputs.out
        lowered = choose_dtype(inputs.config.precision, group.device) == torch.bfloat16
        dtype = torch.bfloat16 if lowered else torch.float32
        sources = [_open(inputs.objects.get(data.path, data.path)) for data in inputs.settings.data]
        shapes, self._trained_on = zip(*map(survey, sources), strict=True)
        self.inputs = inputs = inputs.fitted_to([shape[1:] for shape in shapes[0]])
        settings = inputs.settings
        self._objective: Objective
        if isinstance(settings, DenoiserSettings):
            denoising = PurifierObjective if settings.remover else DenoiserObjective
            self._objective = denoising(inputs, sources, shapes, group, dtype)
        else:
            classifying = GuardObjective if isinstance(settings, GuardSettings) else ClassifierObjective
            self._objective = classifying(inputs, sources[0], shapes[0], group, dtype)
        objective, sizes = self._objective, [sampler.size for sampler in self._objective.samplers]
        self._identity = RunIdentity(inputs, objective.network, self._trained_on, sizes, objective.frozen_models)
        self._identity.check_snapshot()
        self._folder = self._identity.folder((CONFIG, WEIGHTS, CHECKPOINT, CARD, RECORD, SAMPLES))
        if group.is_main:
            self._folder.check()
        self.trainer = Trainer(objective, settings, group, dtype)
        if inputs.snapshot:
            self.trainer.continue_from(inputs.snapshot)
        self.finished = self.resumed = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Holds the folder, and takes up what it has."""
        group = self._group
        with self._folder.opened() if group.is_main else nullcontext():
            checkpoint = self._out / CHECKPOINT
            begun = group.is_main and checkpoint.exists()
            whole = all((self._out / name).exists() for name in (CONFIG, WEIGHTS))
            self.finished = bool(group.broadcast(b"y" * (whole and not begun)))
            self.resumed = bool(group.broadcast(b"y" * begun))
            if self.resumed:
                stored = group.broadcast(checkpoint.read_bytes() if begun else b"")
                with explained(f"resume from {checkpoint} (delete it to start again, or to use --continue-from)"):
                    self.trainer.resume(stored)
            yield

    def run(self, after_step: Callable[[dict[str, float]], None]) -> None:
        """`after_step` is given the held-out scores at each tenth of the budget, and otherwise none."""
        if self.finished:
            return None
        trainer, objective = self.trainer, self._objective
        for sampler in objective.samplers:
            sampler.prepare(trainer.progress.steps)  # before the clock starts
        saved = drawn = time.monotonic()
        reported = int(_REPORTS * trainer.spent)

        def attend() -> None:
            nonlocal saved, drawn, reported
            if time.monotonic() - saved >= self.inputs.config.checkpoint_seconds:
                self._save_checkpoint()
                saved = time.monotonic()
            due = reported < int(_REPORTS * trainer.spent) < _REPORTS
            reported = int(_REPORTS * trainer.spent)
            after_step(objective.score(trainer.average) if due else {})
            if due and time.monotonic() - drawn >= _SECONDS_BETWEEN_SAMPLES:
                self._write_samples(trainer.average)
                drawn = time.monotonic()

        if not self._group.is_main:
            return trainer.run(lambda: None)
        self._save_checkpoint()
        trainer.run(attend)
        self._save_checkpoint()
        self._write_model(self._out, finished=True)
        (self._out / CHECKPOINT).unlink()

    def write_snapshot(self) -> TrainingRecord:
        """It takes no lock: a running training replaces its checkpoint whole, so any read finds a complete one."""
        with explained(f"read {self._out / CHECKPOINT}"):
            self.trainer.resume((self._out / CHECKPOINT).read_bytes())
        self.trainer.check_storable()
        return self._write_model(self.inputs.written, finished=False)

    def _save_checkpoint(self) -> None:
        with atomic_write(self._out / CHECKPOINT) as file:
            file.write(self.trainer.checkpoint())

    def _write_samples(self, network: nn.Module) -> None:
        if isinstance(self._objective, DenoiserObjective):
            write_samples(self._out / SAMPLES, self._objective, network)

    def _write_model(self, folder: Path, *, finished: bool) -> TrainingRecord:
        objective, trainer, device = self._objective, self.trainer, self._group.device
        save_trained(folder, objective.config, trainer.average)
        stored = read_network(folder, objective.config).to(device).eval()  # scored as rounded for the file
        comparison = None
        if finished:
            self._write_samples(stored)
            if isinstance(objective, DenoiserObjective) and self.inputs.conventions.version > 1:
                comparison = compare(self.inputs, objective, device)
        record = TrainingRecord(
            **trainer.progress.model_dump(),
            parameters=sum(weight.numel() for weight in stored.parameters()),
            data=[(len(sampler), len(sampler.held_out)) for sampler in objective.samplers],
            trained_on=list(self._trained_on),
            images=trainer.images,
            scored=objective.scored,
            scores=objective.score(stored),
            finished=finished,
            budget=self.inputs.settings.budget,
            spent=min(1, trainer.spent),
            unlabelled=objective.unlabelled,
            comparison=comparison,
            identity=self._identity.for_record(),
        )
        write_json(folder / RECORD, record.model_dump(mode="json"))
        write_card(folder / CARD, objective.config, self.inputs.settings, record)
        return record


def _open(data: Any) -> Source:
    if isinstance(data, str):
        return open_data(data, for_training=True)
    if isinstance(data, Tensor):
        return InMemory(data, None)
    if isinstance(data, tuple | list) and len(data) == 2:
        return InMemory(*data)
    kind = type(data).__name__
    raise UnperturbError(f"data must be a path, a name, images, or a pair of images and labels, not {kind}")
