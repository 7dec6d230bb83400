"""The configs of `train denoiser`, `train classifier` and `train guard`.

A setting that is None was not given. It is left to the recipe, then to the model that training starts from,
and then to its default.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from cyclopts import Parameter

from unperturb._util.files import check_writable, expand_home, real_path
from unperturb.attacks.budget import USUAL_EPS
from unperturb.errors import UnperturbError
from unperturb.evaluation.options import ATTACK, RUN
from unperturb.models.architectures.by_name import DENOISER_ARCHITECTURES, USUAL_DENOISER
from unperturb.options import Config, Flag, Repeated, completing, group
from unperturb.runtime.hardware import check_device

Switch = Annotated[bool | None, Parameter(show_default=False)]
_TRAINING, _DENOISER, _CLASSIFIER = group("Training", 1), group("Denoiser", 2), group("Classifier", 2)
_REMOVER = group("Remover", 2)
_IN_RECIPES = {"data": "path", "classifier": "classifiers", "victim": "victims"}
_PRECISIONS = ("auto", "float32", "bfloat16")  # never float16, whose gradients would need scaling


@dataclass(frozen=True, kw_only=True)
class TrainingRunOptions(Config):
    """Where and how a model is trained. A recipe holds none of these."""

    out: Annotated[Path, RUN]
    "The folder for the model. If the run is stopped, the same command resumes it."

    recipe: Annotated[Path | None, RUN] = None
    "A TOML file of the training's settings. Flags replace its values."

    snapshot: Annotated[Path | None, RUN] = None
    """Train nothing, and write the unfinished run in --out to this folder as a model that loads. The run may go on
    meanwhile. Give the other flags as the run had them."""

    continue_from: Annotated[str | None, RUN] = None
    """A snapshot of a run with these settings. If --out has no checkpoint, training goes on from the snapshot's
    step, with a fresh optimiser."""

    precision: Annotated[str, RUN, completing(_PRECISIONS)] = "auto"
    "The precision of the arithmetic: auto, float32 or bfloat16."

    device: Annotated[str, RUN] = "auto"
    "auto, cpu, cuda, cuda:N or mps. Under torchrun, each process takes its own GPU."

    checkpoint_seconds: Annotated[float, RUN] = 60
    "The time between checkpoints."

    trust_code: Annotated[Flag, RUN] = False
    "Allow files to run code: a TorchScript or .pt2 classifier, or a recipe that names a package.module:function."

    def check(self) -> None:
        super().check()
        if self.precision not in _PRECISIONS:
            raise UnperturbError(f"training's precision is auto, float32 or bfloat16, not {self.precision!r}")
        check_device(self.device)
        if not self.checkpoint_seconds >= 0:
            raise UnperturbError(f"--checkpoint-seconds must be 0 or more, not {self.checkpoint_seconds}")
        flag, written = "--snapshot" if self.snapshot else "--out", expand_home(self.snapshot or self.out)
        if written.exists() and not written.is_dir():
            raise UnperturbError(f"{flag} must be a folder, and {written} is a file")
        if self.snapshot and real_path(written) == real_path(expand_home(self.out)):
            raise UnperturbError("--snapshot must be another folder than --out")
        check_writable(written)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(TrainingRunOptions):
    kind: ClassVar[str]

    data: Annotated[str | None, _TRAINING] = None
    """The images, in any form that evaluate reads. It is required unless a recipe names them. The training split is
    taken, or the one that PATH#SPLIT names."""

    minutes: Annotated[float | None, _TRAINING] = None
    "The budget in minutes. The default is 10."

    images: Annotated[int | None, _TRAINING] = None
    "The budget in images shown, which gives the same model each time."

    batch: Annotated[int | None, _TRAINING, Parameter(alias="--batch-size")] = None
    "The images in one step, over all processes. The default is 64."

    size: Annotated[int | None, _TRAINING] = None
    "The side of the square that is trained on. The default is the images' own, up to 64."

    flip: Annotated[Switch, _TRAINING] = None
    "Mirror half of the images. That is good for photos, and wrong for text."

    learning_rate: Annotated[float | None, _TRAINING] = None
    "The peak learning rate. The default is 0.015 for a denoiser, 0.03 for a classifier and 0.02 for a guard."

    weight_decay: Annotated[float | None, _TRAINING] = None
    "The weight decay of the hidden convolutions. The default is 0.02."

    init: Annotated[str | None, _TRAINING] = None
    "A trained or bundled model to start from, which also gives the architecture. Pass none for random weights."

    seed: Annotated[int | None, _TRAINING] = None
    "Seeds the weights, the batches and the noise. The default is 0."

    norm: Annotated[str | None, ATTACK, completing(USUAL_EPS)] = None
    "How the attack's size is measured: linf, which is the default, or l2."

    eps: Annotated[str | None, ATTACK] = None
    "The attack's budget, for pixels in [0, 1]. The default is 8/255, or 0.5 in l2."

    attack_steps: Annotated[int | None, ATTACK] = None
    "The attack's steps. The default is 7 for a classifier, 10 in fine-tuning a remover, and otherwise 1."

    def given(self) -> dict[str, Any]:
        """The settings that were given, under the names that they have in a recipe."""
        names = {field.name for field in dataclasses.fields(self)}
        names -= {field.name for field in dataclasses.fields(TrainingRunOptions)}
        given = {}
        for name in sorted(names):
            if (value := getattr(self, name)) is None or (isinstance(value, tuple) and not value):
                continue
            if (
                name in ("widths", "blocks", "remover", "sigma_factors")
                and isinstance(value, str)
                and value != "none"
            ):
                value = value.replace(",", " ").split()
            given[_IN_RECIPES.get(name, name)] = value
        return given


@dataclass(frozen=True, kw_only=True)
class TrainDenoiserConfig(TrainConfig):
    command, kind = "train denoiser", "denoiser"

    architecture: Annotated[
        str | None,
        _DENOISER,
        completing(DENOISER_ARCHITECTURES),
        Parameter(help=f"The network: {DENOISER_ARCHITECTURES.names()}. The default is {USUAL_DENOISER}."),
    ] = None

    preconditioning: Annotated[Literal["edm", "vp", "ve"] | None, _DENOISER] = None
    "The convention, which sets the loss and the noise levels. The default is edm."

    widths: Annotated[str | None, _DENOISER] = None
    "The channels at each level of the network. The default is 48,96,128."

    blocks: Annotated[str | None, _DENOISER] = None
    "The blocks at each level of the network. The default is 1,1,1."

    sigma: Annotated[float | None, _DENOISER] = None
    "The noise level at which it will be used, in one step. Most of the training is then near that level."

    copies: Annotated[int | None, _DENOISER] = None
    "How many noisy copies the method auto will average with it. The default is 1."

    focus: Annotated[float | None, _DENOISER] = None
    "The share of each batch that is noised near --sigma. The default is 0.85."

    sigma_max: Annotated[float | None, _DENOISER] = None
    "The highest noise level to train at. By default, the convention's whole range is used."

    teacher: Annotated[str | None, _DENOISER] = None
    "A denoiser whose estimates are learnt in place of the clean images."

    classifier: Annotated[Repeated, _DENOISER] = ()
    """A classifier whose features and answers the denoiser must keep. It needs no labels, and may be repeated.
    Unless --init or a network is given, the bundled denoiser default is fine-tuned with its own settings."""

    resize: Annotated[Switch, _DENOISER] = None
    "Whether the classifier resizes a crop to its usual input, as it does by default, or sees the crop as it is."

    feature_weight: Annotated[float | None, _DENOISER] = None
    "The weight of the classifier's features in the loss. The default is 1."

    label_weight: Annotated[float | None, _DENOISER] = None
    "The weight of the classifier's answers in the loss. The default is 0.1."

    class_weight: Annotated[float | None, _DENOISER] = None
    "The weight of teaching those answers directly to the denoiser's lowest level. The default is 0."

    warm_up: Annotated[float | None, _DENOISER] = None
    "The share of the budget to spend before classifiers and attacks join in. The default is 0."

    attack: Annotated[Literal["transfer", "exact", "none"] | None, ATTACK] = None
    "Train on attacked images. A transfer attack sees the bare classifier, and an exact one sees the denoiser too."

    attacked: Annotated[float | None, ATTACK] = None
    "The share of the classifier's images that are attacked. The default is 0.5."

    remover: Annotated[str | None, _REMOVER] = None
    """Also train a remover, which estimates the attack before any noise is added. Give its channels at each level,
    such as 32,64, or none. It needs --classifier and --attack transfer."""

    remover_gain: Annotated[float | None, _REMOVER] = None
    """The multiple of the remover's estimate that the method auto will subtract. By default 2, or that of the model
    that it starts from."""

    remover_limit: Annotated[float | None, _REMOVER] = None
    """The most grey levels to subtract from a pixel. Two to three times the attack's budget allows a high gain. By
    default there is no limit, or that of the model that it starts from."""

    sigma_factors: Annotated[str | None, _REMOVER] = None
    """Two factors on --sigma, such as 0.6,1.4: for images in which the remover finds nothing, and for the others.
    By default both are 1, or those of the model that it starts from."""

    remover_weight: Annotated[float | None, _REMOVER] = None
    "The weight of the remover's squared error in the loss. The default is 0.5."

    remover_batches: Annotated[int | None, _REMOVER] = None
    "The batches that the remover sees in a step. All but the first go to it alone. The default is 1."

    reuse: Annotated[int | None, _REMOVER] = None
    "The steps after which a batch of new attacks is made. The default is 8."

    victim: Annotated[Repeated, _REMOVER] = ()
    "A further classifier to make attacks on, which does not guide. It may be repeated."

    attack_size: Annotated[int | None, _REMOVER] = None
    "The side of the squares that are cut from photos, shrunk at random and attacked. Crops come from those."


@dataclass(frozen=True, kw_only=True)
class TrainClassifierConfig(TrainConfig):
    command, kind = "train classifier", "classifier"

    architecture: Annotated[str | None, _CLASSIFIER] = None
    """The network: lenet, airbench, airbench-mirror, a WideResNet such as wrn-28-10, or a CIFAR ResNet. The default
    is resnet-20."""

    shift: Annotated[int | None, _CLASSIFIER] = None
    "The most pixels that an image is moved by. The default is 2."

    label_smoothing: Annotated[float | None, _CLASSIFIER] = None
    "The share of each label's weight that is spread over all the classes. The default is 0."

    adversarial: Annotated[Switch, ATTACK] = None
    "Train on attacked images alone."


@dataclass(frozen=True, kw_only=True)
class TrainGuardConfig(TrainConfig):
    command, kind = "train guard", "classifier"

    classifier: Annotated[Repeated, _CLASSIFIER] = ()
    """The model that it will guard. The guard takes that model's classes, and its answers for the images that have
    no label."""

    architecture: Annotated[str | None, _CLASSIFIER] = None
    "The network: guard, which is the default, a wider one such as guard-96, or any that train classifier takes."

    shift: Annotated[int | None, _CLASSIFIER] = None
    "The most pixels that an image is moved by. The default is 2."
