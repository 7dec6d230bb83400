"""The options of the commands that work through a data set into a run folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from unperturb._util.choices import parse_choice
from unperturb._util.errors import UnperturbError
from unperturb._util.extras import require_extra
from unperturb._util.files import check_writable, expand_home
from unperturb.attacks.budget import USUAL_EPS, parse_budget
from unperturb.attacks.presets import PRESETS, Preset, find_preset
from unperturb.attacks.registry import ATTACKS, CLEAN
from unperturb.config.options import CLASSIFIER_HELP, Flag, ModelOptions, Repeated, completing, group
from unperturb.data.specs import check_data_spec
from unperturb.tasks.registry import TASKS

DATA, ATTACK, RUN = group("Model and data", 1), group("Attack", 3), group("Run", 5)
LARGEST_SIDE = 4096
_MOST = {"batch_size": 1_000_000, "workers": 256, "draws": 10_000}


def check_count(name: str, value: int | None) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UnperturbError(f"{name.replace('_', ' ')} must be a whole number, not {value!r}")
    if value > _MOST.get(name, value):
        raise UnperturbError(f"{name.replace('_', ' ')} must be at most {_MOST[name]:,}, not {value}")
    if value < 1:
        raise UnperturbError(f"{name.replace('_', ' ')} must be at least 1, not {value}")


@dataclass(frozen=True, kw_only=True)
class DataOptions(ModelOptions):
    data: Annotated[str, DATA]
    """A folder of photos, with or without a folder for each class; a CSV file of paths and labels; Parquet, IDX,
    CIFAR or .npz files; torchvision/NAME; or a hub id."""

    out: Annotated[Path | None, RUN]
    "The folder for the report. If the run is stopped, the same command resumes it."

    count: Annotated[int | None, DATA] = None
    "How many images to sample. By default, as many as the command, the preset or the experiment usually takes."

    size: Annotated[str | None, DATA] = None
    """The size at which images are attacked and defended: auto for the model's own, native for each image's, or a
    side in pixels. The default is auto, or an experiment's own."""

    classes: Annotated[Path | None, DATA] = None
    "A text file with the data's class names in the model's order, one a line."

    first_label: Annotated[int, DATA] = 0
    "The number that the data gives to the model's first class. Pass 1 for labels that count from 1."

    ignore_labels: Annotated[Flag, DATA] = False
    "Compare with the model's own answers on the clean images, even if the data has labels or class folders."

    seed: Annotated[int, RUN] = 0
    "Seeds the sample, the attacks and the defence's draws."

    batch_size: Annotated[int | None, RUN] = None
    "The images in one network call. By default 16 on a CPU and 128 on a GPU, or fewer if they are large."

    workers: Annotated[int | None, RUN] = None
    "Share the work among this many processes on this machine, each on one device."

    scheduler: Annotated[str | None, RUN] = None
    "Share the work among the workers of this Dask scheduler, such as tcp://HOST:8786."

    dry_run: Annotated[Flag, RUN] = False
    "State the cost, and stop."

    def check(self) -> None:
        super().check()
        for name in ("seed", "first_label"):
            if not hasattr(value := getattr(self, name), "__index__"):
                raise UnperturbError(f"{name} must be a whole number, not {value!r}")
        for name in ("count", "batch_size", "workers"):
            check_count(name, getattr(self, name))
        size = "auto" if self.size is None else str(self.size)
        is_side = size.isdecimal() and 0 < float(size) <= LARGEST_SIDE  # int raises on long numerals
        if not is_side and size not in ("auto", "native"):
            raise UnperturbError(f"size must be auto, native or a side of up to {LARGEST_SIDE}, not {self.size!r}")
        if self.workers is not None and self.scheduler is not None:
            raise UnperturbError("give --workers or --scheduler, not both")
        if self.workers or self.scheduler:
            require_extra("dask", "dask", "distributed", feature="running on workers")
        if isinstance(self.data, str | os.PathLike):
            check_data_spec(self.data)
        if self.classes is not None and not expand_home(self.classes).exists():
            raise UnperturbError(f"cannot read the classes in {self.classes}: there is no such file")
        if self.out is not None:
            if (out := expand_home(self.out)).exists() and not out.is_dir():
                raise UnperturbError(f"--out must be a folder, and {out} is a file")
            check_writable(out)


@dataclass(frozen=True, kw_only=True)
class RunOptions(DataOptions):
    classifier: Annotated[str, DATA, Parameter(help=f"The model to defend. {CLASSIFIER_HELP}")]

    task: Annotated[
        str | None,
        DATA,
        completing(TASKS),
        Parameter(
            help="What the model's output means: "
            + "; ".join(f"{name} for {entry.summary}" for name, entry in TASKS.items())
            + ". By default it is guessed from the output."
        ),
    ] = None

    def check(self) -> None:
        super().check()
        if self.task is not None:
            TASKS.find(self.task)
        self.check_model(self.classifier, "classifier")


@dataclass(frozen=True, kw_only=True)
class AttackOptions(RunOptions):
    attack: Annotated[
        Repeated,
        ATTACK,
        completing(ATTACKS),
        Parameter(help=f"{ATTACKS.names()}. Settings may follow a name, as in square,steps=1000. May be repeated."),
    ] = ()

    preset: Annotated[
        str | None,
        ATTACK,
        completing(PRESETS),
        Parameter(help=f"A suite of attacks, with their steps and a count of images: {', '.join(PRESETS)}."),
    ] = None

    norm: Annotated[str, ATTACK, completing(USUAL_EPS)] = "linf"
    "How the attack's size is measured: linf for the largest change to a pixel, or l2."

    eps: Annotated[str | None, ATTACK] = None
    "The attack's budget, for pixels in [0, 1]. By default 8/255, or 0.5 in l2."

    steps: Annotated[int | None, ATTACK] = None
    "Each attack's steps. To set the method's steps, use --set steps=N."

    eot: Annotated[int | None, ATTACK] = None
    "How many draws of the defence's noise an attack averages in each step."

    draws: Annotated[int | None, ATTACK] = None
    "How many fresh draws of that noise each image is scored on."

    @property
    def suite(self) -> Preset:
        return find_preset(self.preset or "standard")

    def attack_names(self, suite: Preset) -> tuple[str, ...]:
        return self.attack or tuple(suite.attacks)

    def check(self) -> None:
        parse_budget(self.norm, self.eps)
        for choice in self.attack_names(self.suite):
            if not isinstance(choice, str):
                raise UnperturbError(f"there is no attack {choice!r}: use {ATTACKS.names()}")
            if choice != CLEAN:
                ATTACKS.find(parse_choice(choice)[0])
        for name in ("steps", "eot", "draws"):
            check_count(name, getattr(self, name))
        super().check()
