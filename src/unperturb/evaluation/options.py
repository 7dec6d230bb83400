"""The options of `evaluate`, `attack`, `tune`, `certify` and `reproduce`, which load without torch."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from cyclopts import Parameter

from unperturb._util.choices import choice_name, names_code, parse_value
from unperturb._util.files import check_writable, expand_home
from unperturb.attacks.registry import (
    ATTACKERS,
    ATTACKS,
    AUDIT,
    CLEAN,
    PRESETS,
    RESERVED,
    TUNING,
    USUAL_EPS,
    AttackChoice,
    AttackEntry,
    Preset,
    find_preset,
    parse_budgets,
)
from unperturb.data.specs import check_data_spec
from unperturb.defences.methods import MethodChoice
from unperturb.defences.registry import AUTO, BARE, METHODS
from unperturb.errors import UnperturbError, require_extra
from unperturb.options import (
    CLASSIFIER_HELP,
    COUNT,
    DEFENCE,
    METHOD_HELP,
    OR_OBJECT,
    Flag,
    MethodOptions,
    ModelOptions,
    PurifierOptions,
    Range,
    Repeated,
    check_size,
    completing,
    group,
)
from unperturb.tasks.registry import TASKS

DATA, ATTACK, RUN = group("Model and data", 1), group("Attack", 3), group("Run", 5)
ON_OTHER_MODEL = "mi-di-other-model"


def _entry(word: str) -> AttackEntry:
    return ATTACKS.find(choice_name(word))


@dataclass(frozen=True, kw_only=True)
class DataOptions(ModelOptions):
    data: Annotated[str, OR_OBJECT, DATA]
    """A folder of photos, with or without a folder for each class; a CSV file of paths and labels; Parquet, IDX,
    CIFAR or .npz files; torchvision/NAME; or a hub id."""

    out: Annotated[Path | None, RUN]
    "The folder for the report. If the run is stopped, the same command resumes it."

    count: Annotated[int | None, COUNT, DATA] = None
    "How many images to sample. By default, as many as the command, the preset or the experiment usually takes."

    size: Annotated[str | None, OR_OBJECT, DATA] = None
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

    batch_size: Annotated[int | None, Range(ge=1, le=1_000_000), RUN] = None
    "The images in one network call. By default 16 on a CPU and 128 on a GPU, or fewer if they are large."

    workers: Annotated[int | None, Range(ge=1, le=256), RUN] = None
    "Share the work among this many processes on this machine, each on one device."

    scheduler: Annotated[str | None, OR_OBJECT, RUN] = None
    "Share the work among the workers of this Dask scheduler, such as tcp://HOST:8786."

    dry_run: Annotated[Flag, RUN] = False
    "State the cost, and stop."

    def check(self) -> None:
        super().check()
        check_size(self.size)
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
    classifier: Annotated[str, OR_OBJECT, DATA, Parameter(help=f"The model to defend. {CLASSIFIER_HELP}")]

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

    prompt: Annotated[str | None, DATA] = None
    "For a vision-language model, what it is asked about each image."

    min_cosine: Annotated[float | None, Range(gt=-1, lt=1), DATA] = None
    "For the task embed: an image is right while its cosine with its clean embedding is at least this, such as 0.8."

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

    eps: Annotated[str | None, OR_OBJECT, ATTACK] = None
    """The attack's budget, for pixels in [0, 1]. By default 8/255, or 0.5 in l2. For a chart of accuracy
    against eps, evaluate takes several, as in 1/255,2/255,4/255."""

    steps: Annotated[int | None, COUNT, ATTACK] = None
    "Each attack's steps. To set the method's steps, use --set steps=N."

    eot: Annotated[int | None, COUNT, ATTACK] = None
    "How many draws of the defence's noise an attack averages in each step."

    restarts: Annotated[int | None, Range(ge=1, le=1000), ATTACK] = None
    "How many times each attack runs, from other starting points. Each image keeps its most harmful result."

    transfer_from: Annotated[str | None, OR_OBJECT, ATTACK] = None
    """The model that the attacker public-model has. By default, a public one that suits the images. If its classes
    are not your model's, its features are attacked."""

    draws: Annotated[int | None, Range(ge=1, le=10_000), ATTACK] = None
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
    def typed_budgets(self) -> dict[float, str]:
        """Each as the user wrote it, such as 0.5/255."""
        given: Any = self.eps.split(",") if isinstance(self.eps, str) else self.eps
        texts = [each.strip() for each in given if isinstance(each, str)] if isinstance(given, list | tuple) else []
        return {parse_budgets(self.norm, text)[0][1]: text for text in texts}

    @property
    def shared_settings(self) -> dict[str, int]:
        """Those that are for every attack that has them."""
        return {name: int(value) for name in ("steps", "eot", "restarts") if (value := getattr(self, name))}

    def attack_names(self, suite: Preset) -> Sequence[AttackChoice] | Mapping[str, AttackChoice]:
        """In Python, `attack` may hold functions, and may be a mapping from the names of their rows."""
        if not self.takes_suite:
            return self.attack
        own = [word for word in suite.attacks if _entry(word).norm in (None, self.budgets[0][0])]
        lacks_other = self.transfer_from is not None and not any(_entry(word).on_other_model for word in own)
        return [*own, *[ON_OTHER_MODEL] * lacks_other]

    def _check_attacks(self) -> None:
        given: Any = self.attack_names(self.suite)
        if isinstance(given, Mapping) and not all(isinstance(name, str) and name not in RESERVED for name in given):
            raise UnperturbError(f"give each attack a name other than {', '.join(RESERVED)}")
        on_other = False
        for choice in given.values() if isinstance(given, Mapping) else given:
            if not (isinstance(choice, str) or callable(choice)):
                raise UnperturbError(f"there is no attack {choice!r}: use {ATTACKS.names()}")
            if isinstance(choice, str) and choice != CLEAN and not names_code(choice):
                on_other = on_other or _entry(choice).on_other_model
        if self.transfer_from is not None and not on_other:
            raise UnperturbError(f"no attack here uses --transfer-from: add --attack {ON_OTHER_MODEL}")
        self.check_model(self.transfer_from, "classifier")

    def check(self) -> None:
        if len(self.budgets) > 1 and not self.sweeps:
            raise UnperturbError(f"{self.command} takes one --eps; evaluate takes several")
        self._check_attacks()
        super().check()


# The configs of `evaluate`, `attack`, `tune` and `certify`.


_METHOD = (OR_OBJECT, DEFENCE, completing([AUTO, *METHODS]), Parameter(alias="--settings"))
_SEARCH, _PROOF, _CHECK = group("Search", 4), group("Certificate", 4), group("Check for CI", 4)


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(AttackOptions, MethodOptions):
    command = "evaluate"
    sweeps = True

    method: Annotated[
        Repeated,
        *_METHOD,
        Parameter(help=f"{METHOD_HELP} May be repeated. The bare model, none, is always included."),
    ] = (AUTO,)

    adversarial: Annotated[Repeated, ATTACK] = ()
    "Also score these attacked copies of the data's images, from `attack` or from another tool. May be repeated."

    attacker: Annotated[Repeated, ATTACK, completing(ATTACKERS)] = ()
    """Run only this attacker's part of the preset: honest, queries, public-model, your-model or insider. May be
    repeated. By default, the preset audit runs all five."""

    fail_under: Annotated[Repeated, _CHECK] = ()
    "Exit with status 3 if less than this % is kept against an attacker, as in your-model=60. May be repeated."

    baseline: Annotated[Path | None, _CHECK] = None
    "Exit with status 3 if a figure is clearly worse than in this earlier report.json, on the same images."

    @property
    def suite(self) -> Preset:
        return AUDIT if self.preset is None and self.takes_suite else super().suite

    def attack_names(self, suite: Preset) -> Sequence[AttackChoice] | Mapping[str, AttackChoice]:
        names = super().attack_names(suite)
        if not self.attacker:
            return names
        return [word for word in map(str, names) if _entry(word).attacker() in self.attacker]

    @property
    def methods(self) -> dict[str, MethodChoice]:
        """By the names of their rows. In Python, `method` may be such a mapping."""
        given: Any = self.method
        if not isinstance(given, Mapping):
            given = {os.fspath(each) if isinstance(each, os.PathLike) else each: each for each in given}
        if not all(isinstance(name, str) for name in given) or given.get(BARE, BARE) != BARE:
            raise UnperturbError("give each module a name other than 'none': methods={'mine': module}")
        return {BARE: BARE, **given}

    @property
    def takes_suite(self) -> bool:
        """Saved attacks are scored alone, unless an attack or a preset is named too."""
        return super().takes_suite and not (self.adversarial and self.preset is None and not self.attacker)

    def check(self) -> None:
        if unknown := [name for name in self.attacker if name not in ATTACKERS]:
            raise UnperturbError(f"there is no attacker {unknown[0]!r}: use {', '.join(ATTACKERS)}")
        if self.attacker and self.attack:
            raise UnperturbError("give --attacker or --attack, not both")
        if self.attacker and not self.attack_names(self.suite):
            raise UnperturbError(f"the preset {self.preset} has no attack by {' or '.join(self.attacker)}")
        super().check()
        for choice in self.methods.values():
            self.check_method(choice)
        if self.adversarial and len(self.budgets) > 1:
            raise UnperturbError("saved attacks have one budget, so --adversarial takes one --eps")
        for spec in self.adversarial:
            check_data_spec(spec)


@dataclass(frozen=True, kw_only=True)
class AttackConfig(AttackOptions, MethodOptions):
    command = "attack"

    method: Annotated[
        str, *_METHOD, Parameter(help=f"The defence to attack, or none for the bare model: {METHOD_HELP}")
    ] = BARE

    @property
    def takes_suite(self) -> bool:
        return False

    def attack_names(self, suite: Preset) -> tuple[str, ...]:
        """Without gradients, a suite's first attack is a transferred one."""
        if self.transfer_from is not None:
            return self.attack or (ON_OTHER_MODEL,)
        if any(_entry(word).needs_gradient for word in suite.attacks):
            return self.attack or ("pgd-transfer" if self.method == BARE else "pgd-eot",)
        return self.attack or ("square-transfer" if self.method == BARE else "square",)

    def check(self) -> None:
        if self.attack and len(set(self.attack) - {CLEAN}) != 1:
            raise UnperturbError("attack writes the images of one --attack; evaluate runs several")
        super().check()
        self.check_method(self.method)


def _is_several(values: object) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, str)


@dataclass(frozen=True, kw_only=True)
class TuneConfig(AttackOptions, MethodOptions):
    command = "tune"

    method: Annotated[str, *_METHOD, Parameter(help=f"The method to tune: {METHOD_HELP}")] = AUTO

    tries: Annotated[Repeated, _SEARCH, Parameter(name="--try")] = ()
    """A setting and its values, such as sigma=0.2,0.3. May be repeated, and every combination is tried. By default,
    a few values of the method's main settings."""

    max_drop: Annotated[float, Range(ge=0, le=1), _SEARCH] = 0.15
    "The most clean accuracy to give up against the bare model, as a share from 0 to 1."

    @property
    def suite(self) -> Preset:
        return TUNING if self.preset is None else super().suite

    @property
    def grid(self) -> dict[str, list[Any]]:
        """In Python, `tries` may be such a mapping."""
        given: Any = self.tries
        if isinstance(given, Mapping):
            return {name: list(own) if _is_several(own) else [own] for name, own in given.items()}
        grid: dict[str, list[Any]] = {}
        for text in self.tries:
            name, equals, values = text.partition("=")
            if not (name.strip() and equals and values.strip(", ")):
                raise UnperturbError(f"--try takes NAME=VALUE,VALUE,..., such as sigma=0.2,0.3, not {text!r}")
            listed = grid.setdefault(name.strip().replace("-", "_"), [])
            listed += [parse_value(value.strip()) for value in values.split(",") if value.strip()]
        return grid

    def check(self) -> None:
        if set(self.attack) == {CLEAN}:
            raise UnperturbError("tune needs an attack")
        if not all(self.grid.values()):
            raise UnperturbError("each setting to try needs a value or more")
        super().check()
        self.check_method(self.method)


@dataclass(frozen=True, kw_only=True)
class CertifyConfig(RunOptions, PurifierOptions):
    command = "certify"

    method: Annotated[str, *_METHOD] = "one-shot"
    "A method that sees the image through white noise alone, such as one-shot, ddpm or purify++, or a .toml file."

    draws: Annotated[int, COUNT, _PROOF] = 1000
    "The draws behind each image's bound. More of them allow larger radii."

    guess_draws: Annotated[int, COUNT, _PROOF] = 100
    "The draws that choose each image's class."

    alpha: Annotated[float, Range(gt=0, lt=0.5), _PROOF] = 0.001
    "The chance that a certificate is wrong."

    radius: Annotated[tuple[float, ...], _PROOF, Parameter(negative=(), show_default=False)] = ()
    "Give the certified accuracy at this l2 radius, for pixels in [0, 1]. May be repeated."

    def check(self) -> None:
        if any(radius < 0 for radius in self.radius):
            raise UnperturbError("a radius must be a number from 0 up")
        super().check()


# The config of `reproduce`.


_LIMITS = group("Cheaper than the paper", 4)


@dataclass(frozen=True, kw_only=True)
class ReproduceConfig(DataOptions):
    command = "reproduce"

    classifier: Annotated[str | None, OR_OBJECT, DATA] = None
    "The experiment's main classifier."

    denoiser: Annotated[str | None, OR_OBJECT, DEFENCE] = None
    "The experiment's main denoiser."

    model: Annotated[Repeated, DATA] = ()
    "Any other of its models, as NAME=SPEC. This also fills a row that the paper only quotes. May be repeated."

    papers_models: Annotated[Flag, DATA] = False
    "Download and use each of the paper's own models that has a public address, unless you give another."

    store: Annotated[Path | None, RUN] = None
    "Keep finished work here. Experiments with the same store share attacks and scores."

    draws: Annotated[int | None, Range(ge=1, le=10_000), _LIMITS] = None
    "How many fresh draws of the defence's noise each image is scored on."

    max_attack_steps: Annotated[int | None, COUNT, _LIMITS] = None
    "The most steps or queries in an attack."

    max_eot: Annotated[int | None, COUNT, _LIMITS] = None
    "The most draws, or SPSA directions, in an attack's step."

    max_method_steps: Annotated[int | None, COUNT, _LIMITS] = None
    "The most steps in a method's round. It still starts from the same noise."

    skip: Annotated[Repeated, _LIMITS] = ()
    "Leave out the rows and columns with this text in their label. May be repeated."

    @property
    def specs(self) -> dict[str, str]:
        """The model that the user gives for each role."""
        specs = {name: spec for name in ("classifier", "denoiser") if (spec := getattr(self, name)) is not None}
        for text in self.model:
            name, equals, spec = (part.strip() for part in text.partition("="))
            if not (name and equals and spec):
                raise UnperturbError(f"--model takes NAME=SPEC, not {text!r}")
            if name in specs:
                raise UnperturbError(f"the model {name} is given twice")
            specs[name] = spec
        return specs


# The names of the bundled experiments. Listing them does not wait for torch.


_FOLDER = Path(__file__).parent / "experiments" / "bundled"
# A name for several experiments, and the folders that they are in.
GROUPS = {
    "papers": ("purify++", "mani-pure"),
    **{name: (name,) for name in ("purify++", "mani-pure", "findings")},
}


def experiment_names() -> list[str]:
    """In natural order, with table-2 before table-10. The files in `setups` are parts of others."""
    paths = (path.relative_to(_FOLDER) for path in _FOLDER.glob("*/*.toml") if path.parent.name != "setups")
    names = [path.with_suffix("").as_posix() for path in paths]
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(3), name))


def experiment_path(name: str) -> Path:
    return _FOLDER / f"{name}.toml"
