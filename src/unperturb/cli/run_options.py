"""The options of the commands that work through a data set into a run folder."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cyclopts import Parameter

from unperturb.cli.options import Flag, MethodOptions, Repeated
from unperturb.files import expand_home

if TYPE_CHECKING:
    from unperturb.attacks.catalogue import Attack
    from unperturb.jobs.evaluate import Evaluation
    from unperturb.jobs.lineup import Method
    from unperturb.jobs.presets import Preset
    from unperturb.jobs.study import Selection, Study

_NOT_REPEATED = ("out", "workers", "scheduler", "dry_run")  # they change no result


@Parameter(name="*", group="Run")
@dataclass(frozen=True, kw_only=True)
class DataOptions:
    data: str
    "Class folders, a CSV of path and label, Parquet, IDX, a CIFAR archive, .npz, torchvision/NAME or a hub id."

    out: Path
    "The run folder. The same command resumes it."

    count: int | None = None
    "How many images to sample. By default, as many as the command, the preset or the experiment usually takes."

    seed: int = 0
    "Seeds the sample, the attacks and the defence's draws."

    size: str | None = None
    """The size at which images are attacked and defended: auto for the classifier's, native, or a side in pixels.
    By default auto, or an experiment's own."""

    classes: Path | None = None
    "A text file with the data's class names in the classifier's order, one a line."

    batch_size: int | None = None
    "Images in one network call, and in one shard. By default 16 on a CPU and 128 on a GPU, or fewer large ones."

    workers: int | None = None
    "Share the work among this many processes here, each on one device."

    scheduler: str | None = None
    "Share it among the workers of this Dask scheduler, such as tcp://HOST:8786."

    dry_run: Flag = False
    "State the cost, and stop."

    def selection(self, usual_size: str = "auto", **more: Any) -> "Selection":
        from unperturb.jobs.study import Selection

        return Selection(
            data=self.data,
            count=self.count,
            seed=self.seed,
            size=usual_size if self.size is None else self.size,
            classes=self.classes and expand_home(self.classes),
            batch=self.batch_size,
            **more,
        )


@Parameter(name="*", group="Run")
@dataclass(frozen=True, kw_only=True)
class RunOptions(DataOptions):
    classifier: str
    """cifar10-wrn, mnist-lenet or mnist-wrn, which are bundled; a folder from train; a timm, transformers or CLIP
    hub id or folder; torchvision/NAME; a CIFAR ResNet file; or package.module:function."""

    def study(self, methods: "Mapping[str, Method]", options: MethodOptions, **selection: Any) -> "Study":
        from unperturb.jobs.lineup import Lineup
        from unperturb.jobs.study import Study

        return Study(
            Lineup(self.classifier, methods, options.precision, options.device), self.selection(**selection)
        )


@Parameter(name="*", group="Attack")
@dataclass(frozen=True, kw_only=True)
class AttackOptions:
    attack: Repeated = ()
    """pgd-eot, apgd-eot, autoattack, pgd-surrogate, apgd-surrogate, bpda-eot, pgd-transfer, autoattack-transfer,
    autoattack-standard, square, spsa or none, with any settings of its own, as in square,steps=1000."""

    preset: str | None = None
    "A suite of attacks with its steps and image count: standard, quick, purify++, mani-pure, diffpure or reap."

    norm: str = "linf"
    "linf or l2."

    eps: str | None = None
    "The budget, for pixels in [0, 1]. By default 8/255, or 0.5 in l2."

    steps: int | None = None
    "Each attack's steps. For the method's, use --set steps=N."

    eot: int | None = None
    "The draws of the defence's noise that an attack averages in each step."

    draws: int | None = None
    "The fresh draws on which each image is scored."

    def suite(self, usual: "Preset | None" = None) -> "Preset":
        from unperturb.jobs.presets import find_preset

        return usual if usual and self.preset is None else find_preset(self.preset or "standard")

    def attacks(self, suite: "Preset", usual: Sequence[str] | None = None) -> "dict[str, Attack]":
        from unperturb.jobs.presets import choose_attacks

        choices = self.attack or (list(suite.attacks) if usual is None else usual)
        return choose_attacks(choices, suite, {"steps": self.steps, "eot": self.eot})

    def evaluation(
        self,
        run: RunOptions,
        options: MethodOptions,
        methods: "Mapping[str, Method]",
        attacks: "Mapping[str, Attack]",
        suite: "Preset",
        outputs: Sequence[str] = (),
        **selection: Any,
    ) -> "Evaluation":
        from unperturb.attacks.threat import Threat
        from unperturb.jobs.evaluate import Evaluation

        threat, draws = Threat.parse(self.norm, self.eps), suite.draws if self.draws is None else self.draws
        study = run.study(methods, options, usual_count=suite.count, **selection)
        return Evaluation(study, attacks, threat, draws, expand_home(run.out), outputs)


def command_line(name: str | Sequence[str], *groups: Any, **others: Any) -> str:
    """A command that repeats the run, from the options that are not at their defaults."""
    given = {
        field.name: getattr(group, field.name)
        for group in groups
        for field in dataclasses.fields(group)
        if field.name not in _NOT_REPEATED and getattr(group, field.name) != field.default
    }
    words = ["unperturb", *([name] if isinstance(name, str) else name)]
    for option, value in (given | others).items():
        flag = f"--{option.replace('_', '-')}"
        for item in value if isinstance(value, tuple | list) else [] if value is None else [value]:
            words += [flag] if item is True else [f"{flag}={item}"] if str(item)[:1] == "-" else [flag, str(item)]
    return shlex.join([*words, "--out", "DIR"])
