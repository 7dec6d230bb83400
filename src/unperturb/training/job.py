"""`unperturb.train`: trains a model into a folder, from which the same settings resume."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from unperturb._util.files import atomic_write, write_json
from unperturb._util.progress import progress_bar
from unperturb.data.in_python import InMemory
from unperturb.data.loading import open_data
from unperturb.data.source import Source, survey
from unperturb.errors import UnperturbError, explained
from unperturb.identity import fingerprint
from unperturb.models.specs import Spec
from unperturb.models.trained import CONFIG, WEIGHTS, read_network, save_trained
from unperturb.runtime.precision import choose_dtype
from unperturb.training.card import compare, write_card, write_samples
from unperturb.training.classifying import ClassifierObjective, GuardObjective
from unperturb.training.denoising import DenoiserObjective
from unperturb.training.inputs import Inputs, checked_inputs
from unperturb.training.loop import Objective, ProcessGroup, Trainer, join_group
from unperturb.training.options import TrainClassifierConfig, TrainDenoiserConfig, TrainGuardConfig
from unperturb.training.record import (
    CARD,
    CHECKPOINT,
    RECORD,
    SAMPLES,
    Run,
    TrainingRecord,
    check_folder,
    claimed,
    read_record,
)
from unperturb.training.removing import RemoverObjective

_CONFIGS = {"denoiser": TrainDenoiserConfig, "classifier": TrainClassifierConfig, "guard": TrainGuardConfig}
_REPORTS = 10
_SECONDS_BETWEEN_SAMPLES = 30  # in a very short run, drawing them would take longer than the training


def train(
    kind: Literal["denoiser", "classifier", "guard"],
    data: Spec | Tensor | tuple[Tensor, Any] | None = None,
    *,
    out: Spec,
    progress: bool | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a denoiser, a classifier or a guard into a folder, as `unperturb train` does.

    Args:
        kind: "denoiser", "classifier" or "guard".
        data: A data set's path or name, a float NCHW batch in [0, 1], or a pair of such a batch and its labels.
            It may be left out if a `recipe` names the data.
        out: The folder for the model. If the run is stopped, the same call resumes it.
        progress: Whether to show a progress bar. By default one is shown in a notebook or a terminal.
        **options: The command's other flags, with underscores, such as `images=100_000`, `widths=[32, 64]` or
            `recipe="mine.toml"`. `classifier` is a spec, a module, a function, or a list of those, and
            `teacher` is a spec or a module.

    Returns:
        The contents of training.json, such as `images`, `seconds` and the held-out `scores`. A denoiser that was
        fine-tuned for a classifier has its figures before and after in `comparison`. Under torchrun, every
        process but the first gets an empty dict.
    """
    if kind not in _CONFIGS:
        raise UnperturbError(f"kind must be 'denoiser', 'classifier' or 'guard', not {kind!r}")
    flags, objects = _as_flags(options | {"data": data, "out": out})
    record = carry_out(checked_inputs(_CONFIGS[kind](**flags), objects), lambda job: job.run(progress))
    return record.model_dump(mode="json") if record else {}


def _as_flags(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Python's keywords with a name in place of each model or batch of images, and those by their names."""
    flags, objects = {}, {}

    def named(value: Any, role: str) -> str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if role != "data" and not callable(value):
            raise UnperturbError(f"the {role} must be a spec, a module or a function, not {type(value).__name__}")
        objects[f"<{role} in memory>"] = value
        return f"<{role} in memory>"

    for name, value in options.items():
        if name in ("classifier", "victim") and value is not None:
            several = value if isinstance(value, list | tuple) else [value]
            value = [named(each, f"{name} {number}") for number, each in enumerate(several, 1)] or None
        elif isinstance(value, os.PathLike) or (name in ("data", "teacher") and value is not None):
            value = named(value, name)
        if value is not None:
            flags["batch" if name == "batch_size" else name] = value
    return flags, objects


@torch.inference_mode(False)
@torch.enable_grad()
def carry_out(inputs: Inputs[Any], run: Callable[["Training"], None]) -> TrainingRecord | None:
    """Trains, or takes a snapshot. Only the main process calls `run`, which is to call `Training.run`."""
    with join_group(inputs.flags.device) as group:
        inputs = replace(inputs, stored=group.broadcast(inputs.stored))
        if inputs.flags.snapshot:
            return Training(inputs, ProcessGroup(group.device)).write_snapshot() if group.is_main else None
        job = Training(inputs, group)
        with claimed(inputs.out, job.identity, job.stated) if group.is_main else nullcontext():
            job.resume()
            if group.is_main:
                run(job)
                return read_record(inputs.out)
            if not job.finished:
                job.trainer.run(lambda: None)
    return None


class Training:
    """Everything is read and checked on construction, and nothing is written.

    Attributes:
        identity: What tells this run from another.
        stated: The same settings, with models by their names and sizes as they were given.
        finished: Whether the folder already holds the model.
        resumed: Whether it held a checkpoint.
    """

    def __init__(self, inputs: Inputs[Any], group: ProcessGroup) -> None:
        self._group, self._out = group, inputs.out
        lowered = choose_dtype(inputs.flags.precision, group.device) == torch.bfloat16
        dtype = torch.bfloat16 if lowered else torch.float32
        sources = [_open(inputs.objects.get(each.data, each.data)) for each in inputs.sets]
        shapes, self._trained_on = zip(*map(survey, sources), strict=True)
        shorter, longer = (statistics.median_low(side(shape[1:]) for shape in shapes[0]) for side in (min, max))
        self.inputs = inputs = replace(inputs, sides=(shorter, longer))
        self._objective = _objective(inputs.config)(inputs, sources, shapes, group, dtype)
        self.identity, self.stated = self._identity(), self._described(self._name)
        if inputs.snapshot and (difference := next(inputs.snapshot.run.differences(self.identity, {}), None)):
            raise UnperturbError(f"cannot continue from {inputs.start}: it is from a run {difference}")
        if group.is_main:
            check_folder(self._out, self.identity, self.stated)
        self.trainer = Trainer(self._objective)
        if inputs.snapshot:
            self.trainer.continue_from(inputs.snapshot)
        self.finished = self.resumed = False

    def _name(self, name: str) -> str:
        return name if name in self.inputs.objects else self.inputs.model(name)

    def _described(self, known_by: Callable[[str], str]) -> dict[str, Any]:
        """The settings that the weights depend on. A remover's gain and limit say only how it is used."""
        settings = self.inputs.as_recipe()
        for name in ("remover_gain", "remover_limit"):
            settings.pop(name, None)
        if settings.get("teacher"):
            settings["teacher"] = known_by(settings["teacher"])
        for number, (data, content) in enumerate(zip(settings.pop("data"), self._trained_on, strict=True), 1):
            data = {"classifiers": ()} | data | {"path": content}
            models = {role: list(map(known_by, data[role])) for role in data.keys() & {"classifiers", "victims"}}
            settings[f"data {number}"] = data | models
        return settings

    def _identity(self) -> Run:
        inputs, models = self.inputs, self._objective.frozen_models
        settings = self._described(lambda name: models[name].fingerprint)
        for number, sampler in enumerate(self._objective.samplers, 1):
            if not settings[f"data {number}"].get("attack_size"):
                settings[f"data {number}"]["size"] = sampler.size
        if settings["init"]:
            snapshot = inputs.snapshot
            settings["init"] = snapshot.identity.get("init") if snapshot else fingerprint(self._objective.network)
        names = (name for each in inputs.sets for name in each.all_classifiers)
        probes = {f"classifier {number}": models[name].probe for number, name in enumerate(names, 1)}
        if settings.get("teacher"):
            probes["the teacher"] = models[inputs.config.teacher].probe
        answers = {role: each.answer for role, each in probes.items() if each.answer is not None}
        gradients = {role: each.gradient for role, each in probes.items() if each.gradient is not None}
        return inputs.stored.model_copy(update={"settings": settings, "answers": answers, "gradients": gradients})

    def resume(self) -> None:
        """Takes up what the main process finds in the folder."""
        path, whole = self._out / CHECKPOINT, all((self._out / name).exists() for name in (CONFIG, WEIGHTS))
        checkpoint = path.read_bytes() if self._group.is_main and path.exists() else None
        checkpoint, whole = self._group.broadcast((checkpoint, whole))
        self.resumed, self.finished = checkpoint is not None, whole and checkpoint is None
        if checkpoint is not None:
            with explained(f"resume from {path} (delete it to start again, or to use --continue-from)"):
                self.trainer.resume(checkpoint)

    def run(self, progress: bool | None = None, report: Callable[[str], None] | None = None) -> None:
        """Trains to the end of the budget. `report` is told the held-out scores at each tenth of it."""
        if self.finished:
            return
        trainer, objective = self.trainer, self._objective
        with progress_bar(shown=progress) as bar:
            task = bar.add_task("Reading the images", total=1)
            bar.update(task, completed=trainer.spent)
            for sampler in objective.samplers:
                sampler.prepare(trainer.progress.steps)  # before the clock starts
            saved = drawn = time.monotonic()
            reported = int(_REPORTS * trainer.spent)

            def after_step() -> None:
                nonlocal saved, drawn, reported
                if time.monotonic() - saved >= self.inputs.flags.checkpoint_seconds:
                    self._save_checkpoint()
                    saved = time.monotonic()
                state = f"{trainer.images:,} images, loss {trainer.progress.loss:.4f}"
                bar.update(task, completed=trainer.spent, description=state if trainer.spent < 1 else "Scoring")
                if not reported < (tenths := int(_REPORTS * trainer.spent)) < _REPORTS:
                    return
                reported = tenths
                if report:
                    scores = objective.score(trainer.average).items()
                    report(
                        f"{trainer.spent:.0%}: {state}. Held out: {'; '.join(f'{k}: {v:.2f}' for k, v in scores)}"
                    )
                if time.monotonic() - drawn >= _SECONDS_BETWEEN_SAMPLES:
                    self._write_samples(trainer.average)
                    drawn = time.monotonic()

            self._save_checkpoint()
            trainer.run(after_step)
            self._save_checkpoint()
            self._write_model(self._out, finished=True)
        (self._out / CHECKPOINT).unlink()

    def write_snapshot(self) -> TrainingRecord:
        """It takes no lock: a running training replaces its checkpoint whole, so any read finds a complete one."""
        with explained(f"read {self._out / CHECKPOINT}"):
            self.trainer.resume((self._out / CHECKPOINT).read_bytes())
        self.trainer.check_storable()
        return self._write_model(self.inputs.flags.written, finished=False)

    def _save_checkpoint(self) -> None:
        with atomic_write(self._out / CHECKPOINT) as file:
            file.write(self.trainer.checkpoint())

    def _write_samples(self, network: nn.Module) -> None:
        if isinstance(self._objective, DenoiserObjective):
            write_samples(self._out / SAMPLES, self._objective, network)

    def _write_model(self, folder: Path, *, finished: bool) -> TrainingRecord:
        objective, trainer, identity = self._objective, self.trainer, self.identity
        save_trained(folder, objective.model_config, trainer.average)
        # It is scored as it was rounded for the file.
        stored = read_network(folder, objective.model_config).to(self._group.device).eval()
        if finished:
            self._write_samples(stored)
        record = TrainingRecord(
            **trainer.progress.model_dump(),
            parameters=sum(weight.numel() for weight in stored.parameters()),
            data=[(len(sampler), len(sampler.held_out)) for sampler in objective.samplers],
            trained_on=list(self._trained_on),
            images=trainer.images,
            scored=objective.scored,
            scores=objective.score(stored),
            finished=finished,
            budget=self.inputs.config.budget,
            spent=min(1, trainer.spent),
            unlabelled=objective.unlabelled,
            comparison=compare(objective) if finished and isinstance(objective, DenoiserObjective) else None,
            identity=identity.settings | {"answers": identity.answers, "gradients": identity.gradients},
        )
        write_json(folder / RECORD, record.model_dump(mode="json"))
        write_card(folder / CARD, objective.model_config, self.inputs, record)
        return record


def _objective(config: Any) -> Callable[..., Objective[Any]]:
    if isinstance(config, TrainDenoiserConfig):
        return RemoverObjective if config.remover else DenoiserObjective
    return GuardObjective if isinstance(config, TrainGuardConfig) else ClassifierObjective


def _open(data: Any) -> Source:
    if isinstance(data, str):
        return open_data(data, for_training=True)
    if isinstance(data, Tensor):
        return InMemory(data, None)
    if isinstance(data, tuple | list) and len(data) == 2:
        return InMemory(*data)
    kind = type(data).__name__
    raise UnperturbError(f"data must be a path, a name, images, or a pair of images and labels, not {kind}")
