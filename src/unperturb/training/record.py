"""training.json: how a model was trained, how far it got, and how it scored."""

from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field, NonNegativeInt

from unperturb._util.checked import setting_error
from unperturb.errors import UnperturbError, explained

RECORD_VERSION = 1
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Estimate(pydantic.BaseModel, frozen=True):
    """A share of the images, and its 95% interval."""

    accuracy: float
    interval: tuple[float, float]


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


class TrainingRecord(pydantic.BaseModel, frozen=True):
    """The first release wrote only the fields that have no default.

    Attributes:
        data: For each data set, how many images were trained on, and how many held out.
        trained_on: The identity of each data set.
        scored: How many held-out images are behind `scores`.
        finished: False for a snapshot.
        spent: The share of the budget that is gone.
        unlabelled: How many images were left out for want of a label.
        continued_at: The steps at which the run went on from a snapshot, with a fresh optimiser.
        identity: What the weights depend on, which a run that continues from them must share.
    """

    format_version: int = RECORD_VERSION
    parameters: int
    data: list[tuple[int, int]]
    trained_on: list[str]
    images: NonNegativeInt
    steps: NonNegativeInt
    seconds: NonNegative
    hardware: str
    precision: str
    scored: int
    scores: dict[str, float]
    finished: bool = True
    budget: str | None = None
    spent: NonNegative = 1.0
    loss: float = 0.0
    unlabelled: int = 0
    continued_at: tuple[int, ...] = ()
    comparison: Comparison | None = None
    identity: dict[str, Any] = {}


def read_record(path: Path) -> TrainingRecord:
    with explained(f"read {path}"):
        try:
            record = TrainingRecord.model_validate_json(path.read_bytes())
        except pydantic.ValidationError as error:
            raise setting_error(error) from None
        if record.format_version > RECORD_VERSION:
            raise UnperturbError(f"it was written by a newer unperturb (format {record.format_version}): upgrade")
    return record
