"""What evaluating and certifying share: models and a sample that are checked, and tasks run into a folder."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unperturb.data.source import Source
from unperturb.data.sources import open_data
from unperturb.data.survey import survey
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.checks import Finding
from unperturb.evaluation.defence import Defence
from unperturb.evaluation.plan import BARE
from unperturb.jobs.lineup import Lineup, describe_methods, fingerprint
from unperturb.jobs.sample import Resize, Sample, draw_sample, usual_batch
from unperturb.jobs.saved_attacks import SavedAttack
from unperturb.keys import Key
from unperturb.loading.specs import Spec
from unperturb.loading.trained import trained_on
from unperturb.notices import collecting, warn
from unperturb.runs.folder import RunFolder, refuse_inside_data, same_answer
from unperturb.runs.workers import Task, Workers
from unperturb.user_code import is_function

_ANSWER_LOGITS = 16
_LARGEST_BATCH = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which images to take, and how. Without a `count` there are `usual_count`, or all if the data has fewer.

    Of adversarial sets, all are taken.
    """

    data: Spec | Source
    count: int | None = None
    usual_count: int
    seed: int = 0
    size: str = "auto"
    classes: Path | None = None
    batch: int | None = None
    adversarial: Sequence[Spec] = ()
    for_tuning: bool = False

    def __post_init__(self) -> None:
        for name, value in (("count", self.count), ("batch size", self.batch)):
            if value is not None and value < 1:
                raise UnperturbError(f"{name} must be at least 1, not {value}")
        if self.batch is not None and self.batch > _LARGEST_BATCH:
            raise UnperturbError(f"batch size must be at most {_LARGEST_BATCH:,}, not {self.batch}")


class Loaded(NamedTuple):
    """What a task needs of the process that runs it."""

    defences: Mapping[str, Defence]
    device: torch.device


class Study:
    """`findings` are the warnings that are known before any attack has run."""

    def __init__(self, lineup: Lineup, selection: Selection) -> None:
        self.lineup, self.selection = lineup, selection
        self.findings: list[Finding] = []
        with self._noting():
            source = selection.data if isinstance(selection.data, Source) else open_data(selection.data)
            self.saved = [SavedAttack(spec, source) for spec in selection.adversarial]
            indices = self._draw(source)
            models = lineup.load()
            self._warn_of_training_images(source)
            colour = any(len(image) == 3 for image in source.read(indices))
            resize = Resize(selection.size, models.classifier, colour)
            self.probe = resize(next(source.read(indices[:1])))[None]
            self.loaded = Loaded(models.defences(self.probe), models.device)
            self.batch = selection.batch or usual_batch(self.probe.shape[1:], models.device)
            bare = self.loaded.defences[BARE]
            self.sample = Sample(source, indices, resize, bare, models.device, self.batch, selection.classes)
        self.findings += self.sample.findings
        self.methods = describe_methods(lineup, models)
        self._classifier_weights = fingerprint(models.classifier)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Keeps our own warnings for the report."""
        with collecting() as messages:
            yield
        self.findings += [Finding("input", message) for message in messages]

    def _warn_of_training_images(self, source: Source) -> None:
        for spec in dict.fromkeys(
            [self.lineup.classifier, *(each.denoiser for each in self.lineup.methods.values())]
        ):
            if (seen := trained_on(spec)) and not self.selection.for_tuning and survey(source).identity in seen:
                warn(f"{spec} was trained on this data, so it will do worse on new images")

    def run_folder(self, out: Path, settings: Mapping[str, Any], outputs: Sequence[str]) -> RunFolder:
        if not isinstance(self.selection.data, Source):
            refuse_inside_data(out, os.fspath(self.selection.data))
        folder = RunFolder(
            out, {**settings, **self.settings(), "order": list(self.methods)}, self.answers(), outputs
        )
        folder.check()
        return folder

    @torch.no_grad()
    def answers(self) -> dict[str, list[float]]:
        """Some logits on one image, which tell two models apart where their names and weights do not."""
        answers, image = {}, self.probe.to(self.loaded.device)
        for name, defence in self.loaded.defences.items():
            if name == BARE or self.lineup.methods[name].is_users_code:
                with explained(f"run {name}"):
                    first, second = (defence(image, Key(0))[0, :_ANSWER_LOGITS].tolist() for _ in range(2))
                if same_answer(first, second):  # which noise from outside torch prevents
                    answers[name] = first
        return answers

    def settings(self) -> dict[str, Any]:
        """All that results depend on here. Files count by their content, so they may move."""
        return {
            "seed": self.selection.seed,
            "count": len(self.sample.ids),
            "size": self.selection.size,
            "batch size": self.batch,
            "precision": self.lineup.precision,
            "classifier": self._classifier_weights,
            "images": self.sample.fingerprint,
            "methods": {
                name: {field: value for field, value in entry.items() if field != "denoiser" or is_function(value)}
                for name, entry in self.methods.items()
            },
            **({"factory": self.lineup.classifier} if is_function(self.lineup.classifier) else {}),
        }

    @property
    def description(self) -> dict[str, Any]:
        """The part of a report that says what was run."""
        return {
            "data": {
                "name": _name(self.selection.data),
                "count": len(self.sample.ids),
                "available": len(self.sample.source),
                "shapes": [list(shape) for shape in sorted(set(self.sample.shapes))],
                "fingerprint": self.sample.fingerprint,
            },
            "classifier": {
                "name": _name(self.lineup.classifier),
                "classes": self.sample.classes,
                "weights": self._classifier_weights,
            },
            "methods": self.methods,
            "seed": self.selection.seed,
            "batch_size": self.batch,
            "precision": self.lineup.precision,
            "device": self.loaded.device.type,
            "versions": {name: version(name) for name in ("unperturb", "torch", "pyautoattack", "diffusers")},
        }

    def execute(
        self, tasks: Iterator[Task[Loaded]], folder: RunFolder, workers: Workers, on_saved: Callable[[str], None]
    ) -> None:
        parts = (self.lineup.classifier, *(method.source for method in self.lineup.methods.values()))
        if workers.are_used and any(isinstance(part, nn.Module) for part in parts):
            raise UnperturbError(
                "workers load their own models: name each as a spec, such as package.module:function"
            )
        if workers.are_used:
            torch.cuda.empty_cache()  # the first worker shares this process's GPU
        load = partial(_load_on_worker, self.lineup, self.probe, self._classifier_weights)
        for name, arrays in workers.run(tasks, self.loaded, load):
            folder.save(name, arrays)
            on_saved(name)

    def _draw(self, source: Source) -> list[int]:
        selection = self.selection
        among = set.intersection(*(set(saved.partner) for saved in self.saved)) if self.saved else None
        available = len(source if among is None else among)
        if not available:
            raise UnperturbError(
                "the adversarial sets have no image in common" if self.saved else "there is no data"
            )
        if selection.count and selection.count > available:
            warn(f"{selection.count} images were asked for, and there are {available}")
        usual = available if self.saved else selection.usual_count
        if selection.for_tuning:
            usual = min(usual, max(1, available // 2))  # half is left for the evaluation
        tuned_on = frozenset[str]().union(*(method.tuned_on for method in self.lineup.methods.values()))
        return draw_sample(
            source,
            selection.count or usual,
            selection.seed,
            among=among,
            excluding=() if selection.for_tuning else tuned_on,
            from_end=selection.for_tuning,
        )


def _load_on_worker(lineup: Lineup, probe: Tensor, classifier_weights: str, worker: int | None) -> Loaded:
    models = lineup.load(worker)
    if fingerprint(models.classifier) != classifier_weights:
        raise UnperturbError(
            "a worker loaded another classifier than this process: its file or its factory differs"
        )
    return Loaded(models.defences(probe), models.device)


def _name(spec: object) -> str:
    return str(spec) if isinstance(spec, str | Path) else type(spec).__qualname__
