"""Trains a model into a folder, from which the same settings resume."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from unperturb.data.sources import open_data
from unperturb.data.survey import survey
from unperturb.errors import UnperturbError, explained
from unperturb.files import atomic_write, write_json
from unperturb.jobs.lineup import fingerprint
from unperturb.loading.trained import CHECKPOINT, CONFIG, RECORD, WEIGHTS, read_network, save_trained
from unperturb.networks.precision import choose_dtype
from unperturb.runs.folder import RunFolder, refuse_inside_data
from unperturb.training.card import write_card, write_samples
from unperturb.training.classifying import Classifying
from unperturb.training.denoising import Denoising
from unperturb.training.loop import Trainer
from unperturb.training.settings import ClassifierSettings, DenoiserSettings
from unperturb.training.team import Team

CARD, SAMPLES = "README.md", "samples.png"
RECORD_VERSION = 1
_REPORTS = 10


class Training:
    """Everything is read and checked on construction. `out` is touched only inside `opened`."""

    def __init__(
        self, settings: DenoiserSettings | ClassifierSettings, out: Path, team: Team, precision: str = "auto"
    ) -> None:
        self._settings, self._team, self._out = settings, team, out
        self._dtype = _training_dtype(precision, team.device)
        for data in settings.data:
            refuse_inside_data(out, data.path)
        sources = [open_data(data.path, for_training=True) for data in settings.data]
        shapes, self._identities = zip(*map(survey, sources), strict=True)
        self._objective = (
            Denoising(settings, sources, shapes, team, self._dtype)
            if isinstance(settings, DenoiserSettings)
            else Classifying(settings, sources[0], shapes[0], team, self._dtype)
        )
        # The data and the first weights count by their content, so they may move but not change.
        described = settings.model_dump(mode="json")
        described["init"] = settings.init and fingerprint(self._objective.network)
        for number, (data, identity) in enumerate(zip(described.pop("data"), self._identities, strict=True), 1):
            described[f"data {number}"] = data | {"path": identity}
        self._folder = RunFolder(out, described, {}, (CONFIG, WEIGHTS, CHECKPOINT, CARD, RECORD, SAMPLES))
        if team.leads:
            self._folder.check()
        self.trainer = Trainer(self._objective, settings, team, self._dtype)
        self.finished = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Holds the folder, and takes up what it has."""
        with self._folder.opened() if self._team.leads else nullcontext():
            checkpoint = self._out / CHECKPOINT
            begun = self._team.leads and checkpoint.exists()
            whole = all((self._out / name).exists() for name in (CONFIG, WEIGHTS))
            self.finished = bool(self._team.from_leader(b"y" * (whole and not begun)))
            if stored := self._team.from_leader(checkpoint.read_bytes() if begun else b""):
                with explained(f"resume from {checkpoint} (delete it to start again)"):
                    self.trainer.resume(stored)
            yield

    def run(self, after_step: Callable[[dict[str, float]], None], checkpoint_seconds: float) -> None:
        """`after_step` is given the held-out scores at each tenth of the budget, and otherwise none."""
        trainer = self.trainer
        for pool in self._objective.pools:
            pool.load(0)  # before the clock starts
        saved, reported = time.monotonic(), int(_REPORTS * trainer.spent)

        def attend() -> None:
            nonlocal saved, reported
            if time.monotonic() - saved >= checkpoint_seconds:
                self._save_checkpoint()
                saved = time.monotonic()
            due = reported < int(_REPORTS * trainer.spent) < _REPORTS
            reported = int(_REPORTS * trainer.spent)
            after_step(self._objective.score(trainer.average) if due else {})
            if due and isinstance(self._objective, Denoising):
                write_samples(self._out / SAMPLES, self._objective, trainer.average)

        if not self._team.leads:
            return trainer.run(lambda: None)
        self._save_checkpoint()
        trainer.run(attend)
        self._save_checkpoint()
        self._write_model()
        (self._out / CHECKPOINT).unlink()

    def outcome(self) -> dict[str, Any]:
        with explained(f"read {self._out / RECORD}"):
            record = json.loads((self._out / RECORD).read_bytes())
            counts = {name: int(record[name]) for name in ("images", "scored")}
            scores = {name: float(value) for name, value in record["scores"].items()}
            return counts | {"seconds": float(record["seconds"]), "scores": scores}

    def _save_checkpoint(self) -> None:
        with atomic_write(self._out / CHECKPOINT) as file:
            file.write(self.trainer.checkpoint())

    def _write_model(self) -> None:
        objective, tally, device = self._objective, self.trainer.tally, self._team.device
        save_trained(self._out, objective.config, self.trainer.average)
        stored = read_network(self._out, objective.config).to(device).eval()  # scored as rounded for the file
        threads = torch.get_num_threads()
        each = (
            f"{threads} CPU thread{'s' * (threads > 1)}" if device.type == "cpu" else torch.cuda.get_device_name()
        )
        record = {
            "format_version": RECORD_VERSION,
            "parameters": sum(weight.numel() for weight in stored.parameters()),
            "data": [(len(pool), len(pool.held_out)) for pool in objective.pools],
            "trained_on": self._identities,
            "images": self.trainer.images,
            "steps": tally.steps,
            "seconds": round(tally.seconds, 1),
            "hardware": each if self._team.size == 1 else f"{self._team.size} processes, each with {each}",
            "precision": str(self._dtype).removeprefix("torch."),
            "scored": objective.scored,
            "scores": objective.score(stored),
        }
        write_json(self._out / RECORD, record)
        if isinstance(objective, Denoising):
            write_samples(self._out / SAMPLES, objective, stored)
        write_card(self._out / CARD, objective.config, self._settings, record)


def _training_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Never float16, whose gradients would need scaling."""
    if precision not in ("auto", "float32", "bfloat16"):
        raise UnperturbError(f"training's precision is auto, float32 or bfloat16, not {precision!r}")
    return torch.bfloat16 if choose_dtype(precision, device) == torch.bfloat16 else torch.float32
