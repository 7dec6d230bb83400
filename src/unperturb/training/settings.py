"""What a training run is told, by a recipe file or by flags. Checking it imports no torch."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

import pydantic
from pydantic import Field

from unperturb.attacks.budget import parse_budget
from unperturb.errors import UnperturbError
from unperturb.models.architectures.by_name import (
    USUAL_DENOISER,
    Blocks,
    Copies,
    DenoiserArchitecture,
    Preconditioning,
    RemoverGain,
    RemoverLimit,
    Side,
    SigmaFactors,
    Widths,
    parse_classifier,
)

if TYPE_CHECKING:
    from unperturb.attacks.threat import Threat

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]

# How a remover's estimate is used, and all that a model's config says of its remover.
REMOVER_USE = ("remover_gain", "remover_limit")
REMOVER_CONFIG = ("remover", *REMOVER_USE, "sigma_factors")


class DataSettings(pydantic.BaseModel, frozen=True, extra="forbid", title="a [[data]] table"):
    """One data set, and its part of every batch."""

    path: str
    batch: Annotated[int, Field(ge=1, le=65_536)] = 64
    size: Side | None = None
    flip: bool = False
    classifiers: tuple[str, ...] = ()
    victims: tuple[str, ...] = ()
    attack_size: Side | None = None
    resize: bool = True
    norm: str = "linf"
    eps: str | float | None = None

    @property
    def threat(self) -> "Threat":
        from unperturb.attacks.threat import Threat

        return Threat.parse(self.norm, self.eps)


class TrainingSettings(pydantic.BaseModel, frozen=True, extra="forbid"):
    data: Annotated[tuple[DataSettings, ...], Field(min_length=1)]
    minutes: Positive | None = None
    images: Annotated[int, Field(ge=1)] | None = None
    learning_rate: Positive
    weight_decay: Share = 0.02
    seed: Annotated[int, Field(ge=0)] = 0
    init: str | None = None
    attack_steps: Annotated[int, Field(ge=1, le=1000)]
    notes: Annotated[str, Field(exclude=True)] = ""  # for the card: no part of what a run is

    @pydantic.model_validator(mode="after")
    def _one_budget(self) -> Self:
        if (self.minutes is None) == (self.images is None):
            raise UnperturbError("give one budget: --minutes or --images")
        for data in self.data:
            parse_budget(data.norm, data.eps)
            if (data.victims or data.attack_size) and not getattr(self, "remover", None):
                raise UnperturbError("victims and an attack size are for a denoiser with a --remover")
        return self

    @property
    def batch(self) -> int:
        return sum(data.batch for data in self.data)

    @property
    def budget(self) -> str:
        return f"{self.minutes:g} minutes" if self.minutes else f"{self.images:,} images"

    @property
    def unused(self) -> set[str]:
        """The settings that have no effect, given the others."""
        return set()


class DenoiserSettings(TrainingSettings, frozen=True, title="a denoiser's training"):
    learning_rate: Positive = 0.015
    architecture: DenoiserArchitecture = USUAL_DENOISER
    preconditioning: Preconditioning = "edm"
    widths: Widths = (48, 96, 128)
    blocks: Blocks = (1, 1, 1)
    sigma_max: Annotated[float, Field(ge=0.1, allow_inf_nan=False)] | None = None
    sigma: Annotated[float, Field(ge=0.01, le=2)] | None = None
    copies: Copies = 1
    focus: Share = 0.85
    teacher: str | None = None
    warm_up: Annotated[float, Field(ge=0, lt=1)] = 0
    feature_weight: Weight = 1.0
    label_weight: Weight = 0.1
    class_weight: Weight = 0.0
    attack: Literal["transfer", "exact"] | None = None
    attack_steps: Annotated[int, Field(ge=1, le=1000)] = 1
    attacked: Share = 0.5
    remover: Widths | None = None
    remover_gain: RemoverGain = 2
    remover_limit: RemoverLimit | None = None
    sigma_factors: SigmaFactors | None = None
    remover_weight: Weight = 0.5
    remover_batches: Annotated[int, Field(ge=1, le=64)] = 1
    reuse: Annotated[int, Field(ge=1, le=10_000)] = 8

    @property
    def unused(self) -> set[str]:
        needs = [
            (self.sigma, {"focus", "copies"}),
            (
                any(data.classifiers for data in self.data),
                {"warm_up", "feature_weight", "label_weight", "class_weight"},
            ),
            (self.attack, {"attack_steps", "attacked"}),
            (self.remover, {*REMOVER_USE, "remover_weight", "remover_batches", "reuse"}),
        ]
        return {name for present, names in needs if not present for name in names}

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        guided = any(data.classifiers for data in self.data)
        if len(self.widths) != len(self.blocks):
            raise UnperturbError("widths and blocks must each have one number a level")
        if self.attack and not guided:
            raise UnperturbError("an attack needs a --classifier to attack")
        if self.remover and (self.attack != "transfer" or not all(data.classifiers for data in self.data)):
            raise UnperturbError("a remover learns from attacks: give --attack transfer, and a --classifier")
        if self.remover and (self.teacher or self.class_weight):
            raise UnperturbError("--teacher and --class-weight are for a denoiser alone: pass --remover none")
        if self.sigma_factors and not self.remover:
            raise UnperturbError("a remover chooses between the two --sigma-factors: give --remover too")
        if self.class_weight and not guided:
            raise UnperturbError("--class-weight needs a --classifier to learn the classes from")
        if guided and not self.focus:
            raise UnperturbError("a classifier sees only the focused share of a batch, so --focus cannot be 0")
        if self.attack and not self.attacked:
            raise UnperturbError("with --attacked 0 no image would be attacked: pass --attack none instead")
        if self.copies > 1 and self.sigma is None:
            raise UnperturbError("copies are averaged at one noise level: give --sigma too")
        if guided and self.sigma is None:
            raise UnperturbError("a classifier guides training at one noise level: give --sigma, such as 0.2")
        return self


class ClassifierSettings(TrainingSettings, frozen=True, title="a classifier's training"):
    data: Annotated[tuple[DataSettings, ...], Field(min_length=1, max_length=1)]
    learning_rate: Positive = 0.03
    architecture: str = "resnet-20"
    shift: Annotated[int, Field(ge=0, le=1024)] = 2
    label_smoothing: Share = 0.0
    adversarial: bool = False
    attack_steps: Annotated[int, Field(ge=1, le=1000)] = 7

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        parse_classifier(self.architecture)
        self._check_classifiers(self.data[0].classifiers)
        return self

    def _check_classifiers(self, classifiers: tuple[str, ...]) -> None:
        if classifiers:
            raise UnperturbError("classifiers guide a denoiser's training, not a classifier's")


class GuardSettings(ClassifierSettings, frozen=True, title="a guard's training"):
    learning_rate: Positive = 0.02
    architecture: str = "guard"
    adversarial: Literal[True] = True
    attack_steps: Annotated[int, Field(ge=1, le=1000)] = 1

    def _check_classifiers(self, classifiers: tuple[str, ...]) -> None:
        if len(classifiers) > 1:
            raise UnperturbError("a guard learns the classes of one classifier")
