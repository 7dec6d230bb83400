"""The options of the commands that work through a data set into a run folder."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from cyclopts import Parameter

from unperturb._util.choices import parse_choice
from unperturb._util.files import check_writable, expand_home
from unperturb._util.user_code import names_code
from unperturb.attacks.budget import USUAL_EPS, parse_budgets
from unperturb.attacks.presets import PRESETS, Preset, find_preset
from unperturb.attacks.registry import ATTACKS, CLEAN, RESERVED, AttackChoice
from unperturb.config.options import CLASSIFIER_HELP, Flag, ModelOptions, Repeated, completing, group
from unperturb.data.specs import check_data_spec
from unperturb.errors import UnperturbError, require_extra
from unperturb.tasks.registry import TASKS

DATA, ATTACK, RUN = group("Model and data", 1), group("Attack", 3), group("Run", 5)
LARGEST_SIDE = 4096
_MOST = {"batch_size": 1_000_000, "workers": 256, "draws": 10_000, "restarts": 1000}
ON_OTHER_MODEL = "mi-di-other-model"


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
    """The attack's budget, for pixels in [0, 1]. By default 8/255, or 0.5 in l2. For a chart of accuracy
    against eps, evaluate takes several, as in 1/255,2/255,4/255."""

    steps: Annotated[int | None, ATTACK] = None
    "Each attack's steps. To set the method's steps, use --set steps=N."

    eot: Annotated[int | None, ATTACK] = None
    "How many draws of the defence's noise an attack averages in each step."

    restarts: Annotated[int | None, ATTACK] = None
    "How many times each attack runs, from other starting points. Each image keeps its most harmful result."

    transfer_from: Annotated[str | None, ATTACK] = None
    "A second model with the same classes, on which mi-di-other-model is made. A preset then gains that attack."

    draws: Annotated[int | None, ATTACK] = None
    "How many fresh draws of that noise each image is scored on."

    sweeps: ClassVar[bool] = False

    @property
    def suite(self) -> Preset:
        return find_preset(self.preset or "standard")

    @property
    def takes_suite(self) -> bool:
        """Whether the preset chooses the attacks."""
        return not self.attack

    @property
    def budgets(self) -> list[tuple[str, float]]:
        return parse_budgets(self.norm, self.eps)

    @property
    def shared_settings(self) -> dict[str, int]:
        """Those that are for every attack that has them."""
        return {name: int(value) for name in ("steps", "eot", "restarts") if (value := getattr(self, name))}

    def attack_names(self, suite: Preset) -> Sequence[AttackChoice] | Mapping[str, AttackChoice]:
        """In Python, `attack` may hold functions, and may be a mapping from the names of their rows."""
        if not self.takes_suite:
            return self.attack
        return (*suite.attacks, *([] if self.transfer_from is None else [ON_OTHER_MODEL]))

    def _check_attacks(self) -> None:
        given: Any = self.attack_names(self.suite)
        if isinstance(given, Mapping) and not all(isinstance(name, str) and name not in RESERVED for name in given):
            raise UnperturbError(f"give each attack a name other than {', '.join(RESERVED)}")
        on_other = []
        for choice in given.values() if isinstance(given, Mapping) else given:
            if not (isinstance(choice, str) or callable(choice)):
                raise UnperturbError(f"there is no attack {choice!r}: use {ATTACKS.names()}")
            if isinstance(choice, str) and choice != CLEAN and not names_code(choice):
                name = parse_choice(choice)[0]
                on_other += [name] if ATTACKS.find(name).on_other_model else []
        if on_other and self.transfer_from is None:
            raise UnperturbError(f"{on_other[0]} is made on a second model: name one with --transfer-from")
        if self.transfer_from is not None and not on_other:
            raise UnperturbError(f"no attack here uses --transfer-from: add --attack {ON_OTHER_MODEL}")
        self.check_model(self.transfer_from, "classifier")

    def check(self) -> None:
        if len(self.budgets) > 1 and not self.sweeps:
            raise UnperturbError(f"{self.command} takes one --eps; evaluate takes several")
        self._check_attacks()
        for name in ("steps", "eot", "draws", "restarts"):
            check_count(name, getattr(self, name))
        super().check()
