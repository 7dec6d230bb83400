"""The options of `train denoiser`, `train classifier` and `train guard`, which are also a recipe's settings."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from cyclopts import Parameter, Token

from unperturb._util.files import check_writable, expand_home, real_path
from unperturb.attacks.registry import USUAL_EPS, parse_budget
from unperturb.errors import UnperturbError
from unperturb.models.architectures.by_name import (
    DENOISER_ARCHITECTURES,
    USUAL_DENOISER,
    Blocks,
    Preconditioning,
    SigmaFactors,
    Widths,
    parse_classifier,
)
from unperturb.options import COUNT, OR_OBJECT, Config, Flag, Range, completing, group
from unperturb.runtime.hardware import check_device

# The options of which each data set has its own, and what a recipe's [[data]] table calls them.
PER_DATA_SET = {"data": "path", "classifier": "classifiers", "victim": "victims"} | {
    name: name for name in ("batch", "size", "attack_size", "flip", "resize", "norm", "eps")
}
NETWORK = ("architecture", "widths", "blocks", "preconditioning")
REMOVER = ("remover", "remover_gain", "remover_limit", "sigma_factors")

_TRAINING, _ATTACK, _RUN = group("Training", 1), group("Attack", 3), group("Run", 5)
_DENOISER, _REMOVER, _CLASSIFIER = group("Denoiser", 2), group("Remover", 2), group("Classifier", 2)
_POSITIVE, _WEIGHT, _SHARE = Range(gt=0), Range(ge=0), Range(ge=0, le=1)
_SIDE, _STEPS = Range(ge=4, le=1024), Range(ge=1, le=1000)
_NO_FLAG = Parameter(parse=False)
_OR_NONE = pydantic.BeforeValidator(lambda value: None if value == "none" else value)
Specs = Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)]


def _split(value: Any) -> Any:
    return (None if value == "none" else value.replace(",", " ").split()) if isinstance(value, str) else value


_OR_TEXT = pydantic.BeforeValidator(_split)


def _numbers(kind: Any) -> Parameter:
    """A flag that takes several numbers in one word, such as 32,64."""

    def convert(_hint: Any, tokens: Sequence[Token]) -> Any:
        try:
            return pydantic.TypeAdapter(kind).validate_python(_split(tokens[0].value))
        except pydantic.ValidationError as error:
            raise UnperturbError(error.errors()[0]["msg"]) from None

    return Parameter(converter=convert, n_tokens=1, metavar="N,N", negative=(), show_default=False)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Config):
    """Where and how a model is trained. A recipe holds none of these."""

    out: Annotated[Path, _RUN]
    "The folder for the model. If the run is stopped, the same command resumes it."

    recipe: Annotated[Path | None, _RUN] = None
    "A TOML file of the training's settings. Flags replace its values."

    snapshot: Annotated[Path | None, _RUN] = None
    """Train nothing, and write the unfinished run in --out to this folder as a model that loads. The run may go on
    meanwhile. Give the other flags as the run had them."""

    continue_from: Annotated[str | None, _RUN] = None
    """A snapshot of a run with these settings. If --out has no checkpoint, training goes on from the snapshot's
    step, with a fresh optimiser."""

    precision: Annotated[Literal["auto", "float32", "bfloat16"], _RUN] = "auto"  # float16 would need loss scaling
    "The precision of the arithmetic."

    device: Annotated[str, OR_OBJECT, _RUN] = "auto"
    "auto, cpu, cuda, cuda:N or mps. Under torchrun, each process takes its own GPU."

    checkpoint_seconds: Annotated[float, Range(ge=0), _RUN] = 60
    "The time between checkpoints."

    trust_code: Annotated[Flag, _RUN] = False
    "Allow files to run code: a TorchScript or .pt2 classifier, or a recipe that names a package.module:function."

    @property
    def written(self) -> Path:
        """The folder that will hold the model."""
        return expand_home(self.snapshot or self.out)

    def check(self) -> None:
        check_device(self.device)
        if self.written.exists() and not self.written.is_dir():
            flag = "--snapshot" if self.snapshot else "--out"
            raise UnperturbError(f"{flag} must be a folder, and {self.written} is a file")
        if self.snapshot and real_path(self.written) == real_path(expand_home(self.out)):
            raise UnperturbError("--snapshot must be another folder than --out")
        check_writable(self.written)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunOptions):
    """`given` holds the options that were passed, since a recipe or the model to start from may set the others."""

    kind: ClassVar[str]  # as the model's config.json has it
    given: ClassVar[Mapping[str, Any]]

    data: Annotated[str | None, _TRAINING] = None
    """The images, in any form that evaluate reads. It is required unless a recipe names them. The training split is
    taken, or the one that PATH#SPLIT names."""

    minutes: Annotated[float | None, _POSITIVE, _TRAINING] = None
    "The budget in minutes. The default is 10."

    images: Annotated[int | None, COUNT, _TRAINING] = None
    "The budget in images shown, which gives the same model each time."

    batch: Annotated[int, Range(ge=1, le=65_536), _TRAINING, Parameter(alias="--batch-size")] = 64
    "The images in one step, over all processes."

    size: Annotated[int | None, _SIDE, _TRAINING] = None
    "The side of the square that is trained on. The default is the images' own, up to 64."

    flip: Annotated[bool, _TRAINING] = False
    "Mirror half of the images. That is good for photos, and wrong for text."

    learning_rate: Annotated[float, _POSITIVE, _TRAINING] = 0.015
    "The peak learning rate."

    weight_decay: Annotated[float, _SHARE, _TRAINING] = 0.02
    "The weight decay of the hidden convolutions."

    init: Annotated[str | None, _OR_NONE, _TRAINING] = None
    "A trained or bundled model to start from, which also gives the architecture. Pass none for random weights."

    seed: Annotated[int, Range(ge=0), _TRAINING] = 0
    "Seeds the weights, the batches and the noise."

    norm: Annotated[str, _ATTACK, completing(USUAL_EPS)] = "linf"
    "How the attack's size is measured: linf or l2."

    eps: Annotated[str | float | None, _ATTACK, Parameter(metavar="STR")] = None
    "The attack's budget, for pixels in [0, 1]. The default is 8/255, or 0.5 in l2."

    attack_steps: Annotated[int, _STEPS, _ATTACK] = 1
    "The attack's steps."

    notes: Annotated[str, _NO_FLAG] = ""
    "Markdown from a recipe, in place of the card's section on the licence."

    def __new__(cls, **given: Any) -> Self:
        config = super().__new__(cls)
        vars(config)["given"] = given
        return config

    @classmethod
    def setting_names(cls) -> list[str]:
        """Of the options that a recipe may hold."""
        return [field.name for field in dataclasses.fields(cls)[len(dataclasses.fields(RunOptions)) :]]

    @property
    def budget(self) -> str:
        return f"{self.minutes:g} minutes" if self.minutes else f"{self.images:,} images"

    @property
    def all_classifiers(self) -> tuple[str, ...]:
        """Those that are run on this data set, whether they guide or are only attacked."""
        return (*getattr(self, "classifier", ()), *getattr(self, "victim", ()))

    def unused(self, sets: Sequence[Self]) -> set[str]:
        """The settings that have no effect on the weights. `sets` has the config of each data set."""
        return {"notes"}

    def check_settings(self, sets: Sequence[Self]) -> None:
        """Raises if the settings do not go together, once all of them are known."""
        if self.minutes and self.images:
            raise UnperturbError("give one budget: --minutes or --images")
        parse_budget(self.norm, self.eps)


@dataclass(frozen=True, kw_only=True)
class TrainDenoiserConfig(TrainConfig):
    command, kind = "train denoiser", "denoiser"

    architecture: Annotated[
        str,
        pydantic.AfterValidator(str.lower),
        _DENOISER,
        completing(DENOISER_ARCHITECTURES),
        Parameter(help=f"The network: {DENOISER_ARCHITECTURES.names()}."),
    ] = USUAL_DENOISER

    preconditioning: Annotated[Preconditioning, _DENOISER] = "edm"
    "The convention, which sets the loss and the noise levels."

    widths: Annotated[Widths, _OR_TEXT, _numbers(Widths), _DENOISER] = (48, 96, 128)
    "The channels at each level of the network. The default is 48,96,128."

    blocks: Annotated[Blocks, _OR_TEXT, _numbers(Blocks), _DENOISER] = (1, 1, 1)
    "The blocks at each level of the network. The default is 1,1,1."

    sigma: Annotated[float | None, Range(ge=0.01, le=2), _DENOISER] = None
    "The noise level at which it will be used, in one step. Most of the training is then near that level."

    copies: Annotated[int, Range(ge=1, le=64), _DENOISER] = 1
    "How many noisy copies the method auto will average with it."

    focus: Annotated[float, _SHARE, _DENOISER] = 0.85
    "The share of each batch that is noised near --sigma."

    sigma_max: Annotated[float | None, Range(ge=0.1), _DENOISER] = None
    "The highest noise level to train at. By default, the convention's whole range is used."

    teacher: Annotated[str | None, _DENOISER] = None
    "A denoiser whose estimates are learnt in place of the clean images."

    classifier: Annotated[Specs, _DENOISER] = ()
    """A classifier whose features and answers the denoiser must keep. It needs no labels, and may be repeated.
    Unless --init or a network is given, the bundled denoiser default is fine-tuned, which has other defaults."""

    resize: Annotated[bool, _DENOISER] = True
    "Whether the classifier resizes a crop to its usual input, or sees the crop as it is."

    feature_weight: Annotated[float, _WEIGHT, _DENOISER] = 1.0
    "The weight of the classifier's features in the loss."

    label_weight: Annotated[float, _WEIGHT, _DENOISER] = 0.1
    "The weight of the classifier's answers in the loss."

    class_weight: Annotated[float, _WEIGHT, _DENOISER] = 0.0
    "The weight of teaching those answers directly to the denoiser's lowest level."

    warm_up: Annotated[float, Range(ge=0, lt=1), _DENOISER] = 0.0
    "The share of the budget to spend before classifiers and attacks join in."

    attack: Annotated[Literal["transfer", "exact", "none"] | None, _OR_NONE, _ATTACK] = None
    "Train on attacked images. A transfer attack sees the bare classifier, and an exact one sees the denoiser too."

    attacked: Annotated[float, _SHARE, _ATTACK] = 0.5
    "The share of the classifier's images that are attacked."

    remover: Annotated[Widths | None, _OR_TEXT, _numbers(Widths | None), _REMOVER] = None
    """Also train a remover, which estimates the attack before any noise is added. Give its channels at each level,
    such as 32,64, or none. It needs --classifier and --attack transfer. A model that training starts from passes
    on its remover, with its gain, limit and factors."""

    remover_gain: Annotated[float, Range(ge=0, le=100), _REMOVER] = 0.0
    """The multiple of the remover's estimate that the method auto will subtract. An attacker who knows the defence
    can turn any subtraction against it."""

    remover_limit: Annotated[float | None, Range(gt=0, le=255), _REMOVER] = None
    "The most grey levels to subtract from a pixel. Two to three times the attack's budget allows a high gain."

    sigma_factors: Annotated[SigmaFactors | None, _OR_TEXT, _numbers(SigmaFactors | None), _REMOVER] = None
    "Two factors on --sigma, such as 0.6,1.4: for images in which the remover finds nothing, and for the others."

    remover_weight: Annotated[float, _WEIGHT, _REMOVER] = 0.5
    "The weight of the remover's squared error in the loss."

    remover_batches: Annotated[int, Range(ge=1, le=64), _REMOVER] = 1
    "The batches that the remover sees in a step. All but the first go to it alone."

    reuse: Annotated[int, Range(ge=1, le=10_000), _REMOVER] = 8
    "The steps after which a batch of new attacks is made."

    victim: Annotated[Specs, _REMOVER] = ()
    "A further classifier to make attacks on, which does not guide. It may be repeated."

    attack_size: Annotated[int | None, _SIDE, _REMOVER] = None
    "The side of the squares that are cut from photos, shrunk at random and attacked. Crops come from those."

    def unused(self, sets: Sequence[Self]) -> set[str]:
        needs = [
            (self.sigma, {"focus", "copies"}),
            (any(each.classifier for each in sets), {"warm_up", "feature_weight", "label_weight", "class_weight"}),
            (self.attack, {"attack_steps", "attacked"}),
            (self.remover, {*REMOVER[1:], "remover_weight", "remover_batches", "reuse", "victim", "attack_size"}),
        ]
        return super().unused(sets).union(*(names for present, names in needs if not present))

    def check_settings(self, sets: Sequence[Self]) -> None:
        super().check_settings(sets)
        DENOISER_ARCHITECTURES.find(self.architecture)
        guided = any(each.classifier for each in sets)
        if (self.victim or self.attack_size) and not self.remover:
            raise UnperturbError("victims and an attack size are for a denoiser with a --remover")
        if len(self.widths) != len(self.blocks):
            raise UnperturbError("widths and blocks must each have one number a level")
        if self.attack and not guided:
            raise UnperturbError("an attack needs a --classifier to attack")
        if self.remover and (self.attack != "transfer" or not self.classifier):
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


@dataclass(frozen=True, kw_only=True)
class TrainClassifierConfig(TrainConfig):
    command, kind = "train classifier", "classifier"

    learning_rate: Annotated[float, _POSITIVE, _TRAINING] = 0.03
    attack_steps: Annotated[int, _STEPS, _ATTACK] = 7

    architecture: Annotated[str, _CLASSIFIER] = "resnet-20"
    "The network: lenet, airbench, airbench-mirror, a WideResNet such as wrn-28-10, or a CIFAR ResNet."

    shift: Annotated[int, Range(ge=0, le=1024), _CLASSIFIER] = 2
    "The most pixels that an image is moved by."

    label_smoothing: Annotated[float, _SHARE, _CLASSIFIER] = 0.0
    "The share of each label's weight that is spread over all the classes."

    adversarial: Annotated[bool, _ATTACK] = False
    "Train on attacked images alone."

    def check_settings(self, sets: Sequence[Self]) -> None:
        super().check_settings(sets)
        parse_classifier(self.architecture)
        if len(sets) > 1:
            raise UnperturbError(f"a classifier learns from one data set, and the recipe has {len(sets)}")
        if len(self.all_classifiers) > 1:
            raise UnperturbError("a guard learns the classes of one classifier")


@dataclass(frozen=True, kw_only=True)
class TrainGuardConfig(TrainClassifierConfig):
    command = "train guard"

    learning_rate: Annotated[float, _POSITIVE, _TRAINING] = 0.02
    attack_steps: Annotated[int, _STEPS, _ATTACK] = 1
    adversarial: Annotated[Literal[True], _NO_FLAG] = True

    architecture: Annotated[str, _CLASSIFIER] = "guard"
    "The network: guard, a wider one such as guard-96, or any that train classifier takes."

    classifier: Annotated[Specs, _CLASSIFIER] = ()
    """The model that it will guard. The guard takes that model's classes, and its answers for the images that have
    no label."""
