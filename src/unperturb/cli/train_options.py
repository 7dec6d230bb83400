"""The options of `unperturb train`. One that is not given is left to the recipe, or to its default."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from unperturb.cli.options import Flag, Repeated
from unperturb.errors import UnperturbError

Switch = Annotated[bool | None, Parameter(show_default=False)]


@Parameter(name="*", group="Run")
@dataclass(frozen=True, kw_only=True)
class TrainingRun:
    out: Path
    "The folder for the model. The same command resumes in it."

    recipe: Path | None = None
    "A TOML file of these settings. Flags replace its values."

    precision: str = "auto"
    "auto, float32 or bfloat16."

    device: str = "auto"
    "auto, cpu, cuda or cuda:N. Under torchrun, each process takes its own GPU."

    checkpoint_seconds: float = 60
    "The time between checkpoints."

    trust_code: Flag = False
    "Let a recipe name a package.module:function to run."

    def __post_init__(self) -> None:
        if not self.checkpoint_seconds >= 0:
            raise UnperturbError(f"--checkpoint-seconds must be 0 or more, not {self.checkpoint_seconds}")


@Parameter(name="*", group="Training")
@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    path: Annotated[str | None, Parameter(name="--data")] = None
    """Any data that evaluate reads: required, unless a recipe names it. Its training split is taken, or the one
    that PATH#SPLIT names."""

    minutes: float | None = None
    "The budget in minutes. By default 10."

    images: int | None = None
    "The budget in images shown, which gives the same model each time."

    batch: Annotated[int | None, Parameter(alias="--batch-size")] = None
    "Images a step, over all processes. By default 64."

    size: int | None = None
    "The side of the square that is trained on. By default the images' own, up to 64."

    flip: Switch = None
    "Mirror half of the images: good for photos, wrong for text."

    learning_rate: float | None = None
    "The peak. By default 0.015 for a denoiser and 0.03 for a classifier."

    init: str | None = None
    "A trained or bundled model to start from."

    seed: int | None = None
    "Seeds the weights, the batches and the noise. By default 0."

    norm: Annotated[str | None, Parameter(group="Attack")] = None
    "linf (the default) or l2."

    eps: Annotated[str | None, Parameter(group="Attack")] = None
    "The attack's radius, for pixels from 0 to 1. By default 8/255, or 0.5 in l2."

    attack_steps: Annotated[int | None, Parameter(group="Attack")] = None
    "By default 1 for a denoiser and 7 for a classifier."


@Parameter(name="*", group="Denoiser")
@dataclass(frozen=True, kw_only=True)
class DenoiserOptions:
    preconditioning: Literal["edm", "vp", "ve"] | None = None
    "The convention, with its loss and its noise levels. By default edm."

    widths: str | None = None
    "The channels at each level, such as 48,96,128, which is the default."

    blocks: str | None = None
    "The blocks at each level, such as 1,1,1, which is the default."

    sigma: float | None = None
    "The level that it will be used at, in one step. Training then dwells there."

    copies: int | None = None
    "The noisy copies that the method auto will average with it. By default 1."

    focus: float | None = None
    "The share of each batch that is noised near --sigma. By default 0.85."

    sigma_max: float | None = None
    "The highest level to train at. By default, the convention's whole range."

    teacher: str | None = None
    "A denoiser whose estimates are learnt in place of the clean images."

    classifiers: Annotated[Repeated, Parameter(name="--classifier")] = ()
    "A classifier whose features and answers are to be kept. May be repeated. Needs --sigma."

    resize: Switch = None
    "Whether the classifier resizes a crop to its usual input, as by default, or sees it as it is."

    feature_weight: float | None = None
    "The weight of the classifier's features in the loss. By default 1."

    label_weight: float | None = None
    "The weight of its answers. By default 0.1."

    class_weight: float | None = None
    "The weight of teaching the denoiser's lowest level those answers directly. By default 0."

    warm_up: float | None = None
    "The share of the budget to spend before classifiers and attacks join in. By default 0."

    attack: Annotated[Literal["transfer", "exact"] | None, Parameter(group="Attack")] = None
    "Train on attacked images: made on the bare classifier, or through the denoiser too."

    attacked: Annotated[float | None, Parameter(group="Attack")] = None
    "The share to attack of the images that the classifier sees. By default 0.5."


@Parameter(name="*", group="Classifier")
@dataclass(frozen=True, kw_only=True)
class ClassifierOptions:
    architecture: str | None = None
    "lenet, a CIFAR ResNet such as resnet-20 (the default), or a WideResNet such as wrn-28-10."

    shift: int | None = None
    "The most pixels that an image is moved by. By default 2."

    adversarial: Annotated[Switch, Parameter(group="Attack")] = None
    "Train on attacked images alone."
