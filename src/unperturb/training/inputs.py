"""From a command's flags to all of a run's settings. It imports no torch, so a mistake is reported at once.

A setting comes from the first of these that states it: the flags, the recipe, the model that training starts from,
and the option's default.

A recipe is a TOML file of the training's flags, with underscores. Those that say where and how to run, such as
`--out`, stay flags. Each data set is a table `[[data]]`, and each batch takes a part from every one. Paths are
looked for beside the file, and then in the working folder.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from unperturb._util.choices import refuse_code
from unperturb._util.files import expand_home, read_table
from unperturb.attacks.registry import parse_budget
from unperturb.data.specs import check_data_spec
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.folder import refuse_inside_data
from unperturb.migrate import upgraded_data_table
from unperturb.models.specs import ONE_STEP, Repository, beside, by_size, check_spec, is_bundled, locate, pinned
from unperturb.training.options import NETWORK, PER_DATA_SET, REMOVER, TrainConfig, TrainDenoiserConfig
from unperturb.training.record import (
    CHECKPOINT,
    MODEL_FILES,
    RECORD,
    RUN,
    Run,
    TrainingRecord,
    read_record,
    read_run,
)

if TYPE_CHECKING:
    from unperturb.keys import Key

C = TypeVar("C", bound=TrainConfig)

RECIPE_VERSION = 1
_USUAL_MINUTES = 10
# As in the last stage of the bundled model's own training. Without attacks, it would unlearn what they taught it.
_FINE_TUNING: dict[str, Any] = {
    "learning_rate": 0.005,
    "sigma_max": 1.5,
    "focus": 0.9,
    "feature_weight": 2,
    "attack": "transfer",
    "attacked": 0.8,
}
_WITH_REMOVER: dict[str, Any] = {
    "attack": "transfer",
    "learning_rate": 0.002,
    "attack_steps": 10,
    "attacked": 0.7,
    "sigma_max": 0.6,
}
_NEW_REMOVER_RATE = 0.008  # at the usual rate, many of its units die
# A classifier resizes what it is shown, so it should be shown about as much of a photo as it will be in use.
_PHOTO_CROP, _PHOTO_BATCH = 224, 4


@dataclass(frozen=True)
class Inputs(Generic[C]):
    """All that a run is given.

    Attributes:
        flags: The command's options.
        objects: The modules and images that a program passed, under the names that stand for them in `flags`.
        stored: What the folder's run began with.
        sides: A usual image's, the shorter first. They are known only once torch has read the data.
    """

    flags: C
    objects: Mapping[str, Any] = field(default_factory=dict)
    stored: Run = field(default_factory=Run)
    sides: tuple[int, int] | None = None

    @cached_property
    def sets(self) -> list[C]:
        """A whole config for each data set. They differ only in the options of `PER_DATA_SET`."""
        stated = with_recipe(self.flags)
        init, defaults = self._start(stated)
        settled = {"init": init} | ({} if stated[0].minutes or stated[0].images else {"minutes": _USUAL_MINUTES})
        defaults = self.stored.defaults | defaults
        sets = [type(each)(**{**defaults, **each.given, **settled}) for each in stated]
        for each in sets:
            each.check_settings(sets)
        return sets

    @property
    def config(self) -> C:
        """For the options that all data sets share."""
        return self.sets[0]

    @property
    def out(self) -> Path:
        return expand_home(self.flags.out)

    @cached_property
    def snapshot(self) -> TrainingRecord | None:
        """The record of the snapshot to continue from."""
        if (spec := self.flags.continue_from) is None:
            return None
        with explained(f"continue from {spec}"):
            folder = locate_trained(spec).folder_with(RECORD)
            if not (folder / RECORD).exists() or (record := read_record(folder)).finished:
                raise UnperturbError(
                    "it is not a snapshot of an unfinished run; to train it further, give it as --init"
                )
        return record

    @property
    def start(self) -> str | None:
        """The model that gives the first weights."""
        return self.flags.continue_from or self.model(self.config.init)

    def model(self, name: str | None) -> Any:
        """What a name in the settings stands for: an object, or a spec with its version."""
        return self.objects.get(name or "", pinned(name, self.stored.bundled))

    def key(self, rows: Sequence[int] | None, *path: int | str) -> "Key":
        """The noise for these rows."""
        from unperturb.keys import Key

        return Key(self.config.seed, rows, path, generator=self.stored.generator)

    def as_recipe(self) -> dict[str, Any]:
        """The settings that have an effect."""
        names = [name for name in self.config.setting_names() if name not in self.config.unused(self.sets)]
        own = {name: PER_DATA_SET[name] for name in names if name in PER_DATA_SET}
        data = [{key: getattr(each, name) for name, key in own.items()} for each in self.sets]
        return {name: getattr(self.config, name) for name in names if name not in own} | {"data": data}

    def _start(self, stated: Sequence[C]) -> tuple[str | None, dict[str, Any]]:
        """The model to start from, and the defaults that follow from it."""
        first, fine_tunes = stated[0], self._fine_tunes(stated)
        init = pinned(ONE_STEP, self.stored.bundled) if fine_tunes else first.init
        if init is None:
            return None, {"learning_rate": _NEW_REMOVER_RATE} if getattr(first, "remover", None) else {}

        defaults = dict(_FINE_TUNING) if fine_tunes else {}
        if is_bundled(init) and (pair := by_size(locate_trained(self.model(init)))):
            init = pair.name_for(self.sides and self.sides[1])
            if fine_tunes and self.sides and self.sides[1] > pair.largest_small:
                defaults |= {"size": max(4, min(_PHOTO_CROP, self.sides[0])), "batch": _PHOTO_BATCH}
        # A snapshot has the same architecture, and the model that its run started from may be lost too.
        theirs = trained_config(self.flags.continue_from or self.model(init), first.kind)
        inherited = [*NETWORK, "size"]
        if isinstance(first, TrainDenoiserConfig) and any(each.all_classifiers for each in stated):
            inherited += ["sigma", "copies"] if fine_tunes or first.sigma is None else []
            if theirs.get("remover") and _allows_remover(first):
                defaults |= _WITH_REMOVER | _inherited_remover(theirs, stated)
        return init, defaults | {
            name: theirs[name] for name in inherited if name in theirs and hasattr(first, name)
        }

    def _fine_tunes(self, stated: Sequence[C]) -> bool:
        """A denoiser for a classifier starts from the bundled one, unless another start is stated."""
        if self.snapshot and not self.snapshot.identity.get("init"):
            return False
        named = {*stated[0].given, *self.stored.defaults} & {"init", *NETWORK}
        return self.flags.kind == "denoiser" and any(each.all_classifiers for each in stated) and not named


def _allows_remover(config: TrainDenoiserConfig) -> bool:
    transfers = config.attack == "transfer" or "attack" not in config.given
    declined = "remover" in config.given and not config.remover
    return transfers and not (declined or config.teacher or config.class_weight)


def _inherited_remover(theirs: Mapping[str, Any], sets: Sequence[TrainConfig]) -> dict[str, Any]:
    """A limit under twice the attack's budget leaves much of the attack in, so it grows with the budget."""
    inherited = {name: theirs[name] for name in REMOVER if name in theirs}
    if isinstance(limit := inherited.get("remover_limit"), int | float):
        budgets = (parse_budget(each.norm, each.eps) for each in sets)
        levels = max((255 * eps for norm, eps in budgets if norm == "linf"), default=0)
        inherited["remover_limit"] = max(limit, min(255, round(2 * levels)))
    return inherited


def with_recipe(flags: C) -> list[C]:
    """A config for each data set of the recipe. Flags replace its values, in all of them."""
    shared, sets = _read_recipe(expand_home(flags.recipe), flags) if flags.recipe else ({}, [{}])
    if flags.data and len(sets) > 1:
        raise UnperturbError(f"the recipe has {len(sets)} data sets, so --data cannot tell which to replace")
    if flags.minutes or flags.images:
        shared |= {"minutes": None, "images": None}
    stated = [type(flags)(**{**shared, **each, **flags.given}) for each in sets]
    if not all(each.data for each in stated):
        raise UnperturbError("give the images to train on: --data PATH, or a path in each [[data]] of a recipe")
    return stated


def _read_recipe(path: Path, flags: TrainConfig) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The options that its data sets share, and those of each."""

    def located(spec: Any, key: str) -> Any:
        if isinstance(spec, list):
            return [located(each, key) for each in spec]
        refuse_code([spec], trusted=flags.trust_code)
        return beside(path, spec, may_be_data=key == "path") if isinstance(spec, str) else spec

    def options(table: dict[str, Any], names: Mapping[str, str], place: str) -> dict[str, Any]:
        if unknown := [key for key in table if names.get(key) not in flags.setting_names()]:
            raise UnperturbError(f"{place} has no setting {unknown[0]!r}")
        specs = ("path", "init", "teacher", "classifiers", "victims")
        return {names[key]: located(value, key) if key in specs else value for key, value in table.items()}

    with explained(f"read the recipe {path}"):
        table, _ = read_table(path, RECIPE_VERSION)
        sets = table.pop("data", {})
        sets = [{"path": sets}] if isinstance(sets, str) else [sets] if isinstance(sets, dict) else sets
        if not isinstance(sets, list) or not sets or not all(isinstance(each, dict) for each in sets):
            raise UnperturbError("each data set is a [[data]] table with a path")
        shared = {name: name for name in table if name not in PER_DATA_SET}
        own = {key: name for name, key in PER_DATA_SET.items()}
        return (
            options(table, shared, f"a {flags.kind}'s training"),
            [options(upgraded_data_table(each), own, f"a {flags.kind}'s [[data]] table") for each in sets],
        )


def locate_trained(spec: str) -> Repository:
    found = locate(spec)
    if isinstance(found, Repository):
        if (stored := found.config("config.json")) is None and (found.folder / CHECKPOINT).exists():
            raise UnperturbError("its training has not finished: finish it, or write it out with --snapshot")
        if (stored or {}).get("library") == "unperturb":
            return found
    raise UnperturbError("it was not made by unperturb train; to learn from it, give it as --teacher")


def trained_config(spec: str, kind: str) -> dict[str, Any]:
    """The config.json of a model to start from. Its values are checked when its weights are loaded."""
    with explained(f"start from {spec}"):
        stored = locate_trained(spec).config("config.json") or {}
        if stored.get("kind") != kind:
            raise UnperturbError(f"it is a {stored.get('kind')}, not a {kind}")
    return stored


def checked_inputs(flags: C, objects: Mapping[str, Any] = {}) -> Inputs[C]:
    """Raises for any mistake that shows without loading a model."""
    flags.check()
    inputs = Inputs(flags, objects, read_run(expand_home(flags.out)))
    _ = inputs.snapshot
    for each in inputs.sets:
        if each.data and each.data not in objects:
            check_data_spec(each.data)
            refuse_inside_data(flags.written, each.data)
        for name in each.all_classifiers:
            if name not in objects:
                check_spec(inputs.model(name), "classifier", flags.trust_code)
    if (teacher := getattr(inputs.config, "teacher", None)) and teacher not in objects:
        check_spec(inputs.model(teacher), "denoiser")
    if flags.snapshot:
        _check_snapshot_folders(inputs.out, flags.written)
    return inputs


def _check_snapshot_folders(out: Path, snapshot: Path) -> None:
    """An earlier snapshot may be replaced, and nothing else."""
    if not all((out / name).exists() for name in (RUN, CHECKPOINT)):
        if (out / "config.json").exists():
            raise UnperturbError(f"the training in {out} has finished, so that folder is the model itself")
        raise UnperturbError(f"{out} holds no run with a checkpoint to take a snapshot of")
    is_snapshot = (snapshot / RECORD).exists() and not read_record(snapshot).finished
    if taken := [name for name in (RUN, *(() if is_snapshot else MODEL_FILES)) if (snapshot / name).exists()]:
        raise UnperturbError(f"{snapshot / taken[0]} exists, and is not from a snapshot: choose another --snapshot")
