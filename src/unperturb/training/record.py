"""What a training's folder records. It imports no torch.

- `config.json` and `model.safetensors` are the model, and all that loading needs.
- `README.md` is its card, with its data, compute, held-out figures, limits, licence and settings.
- `training.json` says how far the run got and how it scored, and lets a run go on from a snapshot.
- `samples.png` has held-out images, clean, noisy and denoised. It shows your data, so check it before you share it.
- `run.json` says what the run began with, so that `checkpoint.pt` goes on only as it began.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeInt

from unperturb._util.checked import setting_error
from unperturb._util.files import write_json
from unperturb._util.folders import locked, same_answer, same_gradient
from unperturb.errors import UnperturbError, explained
from unperturb.migrate import FORMAT_VERSION, UNRECORDED, upgraded_training
from unperturb.models.specs import LATEST, is_reserved

RUN, RECORD, CHECKPOINT, CARD, SAMPLES = "run.json", "training.json", "checkpoint.pt", "README.md", "samples.png"
MODEL_FILES = ("config.json", "model.safetensors", CARD, RECORD)
RECORD_VERSION = 1
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Run(pydantic.BaseModel, frozen=True):
    """run.json. Made without arguments, it is that of a folder in which nothing has begun.

    Attributes:
        bundled: The version that each bundled model's name meant.
        generator: That of the noise.
        defaults: The options' defaults that have changed since.
        settings: All that the weights depend on. Data and models count by their content, so they may move.
        answers: The outputs of each model that is the user's own code, since its weights say too little.
        gradients: Likewise.
    """

    format_version: int = FORMAT_VERSION
    bundled: dict[str, str] = dict(LATEST)
    generator: Literal["splitmix64", "pcg64"] = "splitmix64"
    defaults: dict[str, Any] = Field(default={}, exclude=True)
    settings: dict[str, Any] = {}
    answers: dict[str, list[float]] = {}
    gradients: dict[str, list[float]] = {}

    @pydantic.field_validator("bundled")
    @classmethod
    def _in_the_package(cls, versions: dict[str, str]) -> dict[str, str]:
        return {name: version for name, version in versions.items() if is_reserved(version)}

    def differences(self, now: "Run", stated: Mapping[str, Any]) -> Iterator[str]:
        """Each completes "a run". A setting also matches if it was recorded as it is now `stated`."""
        old, stated = _flattened(self.settings), _flattened(stated)
        for name, value in _flattened(now.settings).items():
            was = old.get(name)
            if was not in (value, stated.get(name, value)) and (was != UNRECORDED or value is None):
                yield f"with other settings ({name} was {was}, and is now {value})"
        if any(name.startswith("data ") for name in self.settings.keys() - now.settings.keys()):
            yield "with more data sets"
        for role, answer in self.answers.items():
            if not same_answer(answer, now.answers.get(role, [])):
                yield f"in which {role} answered otherwise"
        for role, gradient in self.gradients.items():
            if not same_gradient(gradient, now.gradients.get(role, [])):
                yield f"in which {role} had another gradient"


def _flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in json.loads(json.dumps(settings)).items():
        flat |= {f"{name} {key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def read_run(folder: Path) -> Run:
    if not (path := folder / RUN).exists():
        return Run()
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format_version"]) <= FORMAT_VERSION and stored["settings"]:
            return Run.model_validate(upgraded_training(stored))
    except (ValueError, LookupError, TypeError, RecursionError):
        version = 0
    if version > FORMAT_VERSION:
        raise UnperturbError(f"{folder} was written by a newer unperturb (format {version}): upgrade")
    raise UnperturbError(f"{path} is damaged, or is not a training's: choose another --out")


def check_folder(folder: Path, run: Run, stated: Mapping[str, Any]) -> None:
    """Refuses one that holds another run, or files of the user's that would be replaced."""
    # Looked for first, since a process that starts here meanwhile writes run.json before them.
    taken = [name for name in (*MODEL_FILES, CHECKPOINT, SAMPLES) if (folder / name).exists()]
    if (stored := read_run(folder)).settings:
        if difference := next(stored.differences(run, stated), None):
            raise UnperturbError(f"{folder} holds a run {difference}: choose another --out")
    elif taken:
        raise UnperturbError(f"{folder / taken[0]} exists, and is not from a run: choose another --out")


@contextmanager
def claimed(folder: Path, run: Run, stated: Mapping[str, Any]) -> Iterator[None]:
    """Marks the folder as this run's, and holds it."""
    with locked(folder):
        check_folder(folder, run, stated)
        if not (folder / RUN).exists():
            write_json(folder / RUN, run.model_dump(mode="json"))
        yield


class Estimate(pydantic.BaseModel, frozen=True):
    """A share of the images, and its 95% interval."""

    accuracy: float
    interval: tuple[float, float]

    def __str__(self) -> str:
        return f"{100 * self.accuracy:.1f} ({100 * self.interval[0]:.0f}–{100 * self.interval[1]:.0f})"


class Comparison(pydantic.BaseModel, frozen=True):
    """A classifier's figures on held-out images: bare, and behind the denoiser before and after training.

    Attributes:
        measure: "accuracy", or "agreement" with the classifier's own clean answers.
        clean: By "bare", "before" and "after".
        attacked: Likewise.
    """

    measure: str
    classifier: str
    attack: str
    steps: int
    threat: str
    count: int
    clean: dict[str, Estimate]
    attacked: dict[str, Estimate]


class Progress(pydantic.BaseModel):
    """How far a run has got, and on what.

    Attributes:
        loss: A running mean.
        continued_at: The steps at which the run went on from a snapshot, with a fresh optimiser.
    """

    steps: NonNegativeInt = 0
    seconds: NonNegative = 0.0
    loss: float = 0.0
    continued_at: tuple[int, ...] = ()
    hardware: str
    precision: str


class TrainingRecord(Progress):
    """training.json.

    Attributes:
        data: For each data set, how many images were trained on, and how many held out.
        trained_on: The identity of each data set.
        scored: How many held-out images are behind `scores`.
        finished: False for a snapshot.
        spent: The share of the budget that is gone.
        unlabelled: How many images were left out for want of a label.
        identity: The run's settings, with its `answers` and `gradients`.
    """

    format_version: int = RECORD_VERSION
    parameters: int
    data: list[tuple[int, int]]
    trained_on: list[str]
    images: NonNegativeInt
    scored: int
    scores: dict[str, float]
    finished: bool = True
    budget: str | None = None
    spent: NonNegative = 1.0
    unlabelled: int = 0
    comparison: Comparison | None = None
    identity: dict[str, Any] = {}

    @property
    def run(self) -> Run:
        probes = {name: self.identity.get(name, {}) for name in ("answers", "gradients")}
        return Run(settings=self.identity, **probes)


def read_record(folder: Path) -> TrainingRecord:
    with explained(f"read {folder / RECORD}"):
        try:
            record = TrainingRecord.model_validate_json((folder / RECORD).read_bytes())
            _ = record.run
        except pydantic.ValidationError as error:
            raise setting_error(error) from None
        if record.format_version > RECORD_VERSION:
            raise UnperturbError(f"it was written by a newer unperturb (format {record.format_version}): upgrade")
    return record
