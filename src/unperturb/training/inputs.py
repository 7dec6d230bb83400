"""From a training's config to what it runs on. It imports no torch, so that a mistake is reported at once."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unperturb._util.files import expand_home
from unperturb.attacks.budget import parse_budget
from unperturb.data.specs import check_data_spec
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.runner.folder import Conventions, refuse_inside_data, stored_conventions
from unperturb.models.formats.bundled import ONE_STEP, is_bundled, pinned
from unperturb.models.formats.pairs import by_size
from unperturb.models.formats.registry import check_spec
from unperturb.models.formats.specs import Repository, locate
from unperturb.training.options import TrainConfig
from unperturb.training.recipes import training_settings
from unperturb.training.record import TrainingRecord, read_record
from unperturb.training.settings import REMOVER_CONFIG, ClassifierSettings, DenoiserSettings, GuardSettings

if TYPE_CHECKING:
    from unperturb.keys import Key

_NONE = "none"
_SETTINGS = {
    "train denoiser": DenoiserSettings,
    "train classifier": ClassifierSettings,
    "train guard": GuardSettings,
}
_NETWORK = ("architecture", "widths", "blocks", "preconditioning")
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
class TrainingInputs:
    """All that a training run is given.

    Attributes:
        conventions: Those of the folder `out`, which say what a bundled name means.
        objects: The modules and images that a program passed, under the names that stand for them in `settings`.
        snapshot: The record of the snapshot to continue from.
    """

    config: TrainConfig
    settings: DenoiserSettings | ClassifierSettings
    conventions: Conventions
    objects: Mapping[str, Any]
    snapshot: TrainingRecord | None

    @property
    def out(self) -> Path:
        return expand_home(self.config.out)

    @property
    def written(self) -> Path:
        """The folder that will hold the model."""
        return expand_home(self.config.snapshot or self.config.out)

    @property
    def start(self) -> str | None:
        """The model that gives the first weights."""
        return self.config.continue_from or (self.settings.init and self.model(self.settings.init))

    def model(self, name: str) -> Any:
        """What a model's name in the settings stands for: a module, or a spec with its version."""
        return self.objects[name] if name in self.objects else pinned(name, self.conventions.bundled)

    def key(self, rows: Sequence[int] | None, *path: int | str) -> "Key":
        """The noise for these rows. A run of format 1 keeps the generator that it began with."""
        from unperturb.keys import FIRST_GENERATOR, GENERATOR, Key

        generator = FIRST_GENERATOR if self.conventions.version == 1 else GENERATOR
        return Key(self.settings.seed, rows, path, generator=generator)

    def fitted_to(self, shapes: Sequence[Sequence[int]]) -> "TrainingInputs":
        """Which bundled model to start from depends on the images, which are read only once torch is loaded."""
        shorter, longer = (statistics.median_low(map(side, shapes)) for side in (min, max))
        return resolve_inputs(self.config, self.conventions, (shorter, longer))


def resolve_inputs(
    config: TrainConfig, conventions: Conventions | None = None, sides: tuple[int, int] | None = None
) -> TrainingInputs:
    """Raises for any mistake that shows without loading a model. `sides` are a usual image's, the shorter first."""
    config.check()
    conventions = conventions or stored_conventions(expand_home(config.out))
    snapshot = _read_snapshot(config.continue_from) if config.continue_from else None
    flags, objects = _named(config.given())
    kind: Any = _SETTINGS[config.command]
    settings = training_settings(
        kind,
        config.recipe,
        flags,
        trust_code=config.trust_code,
        complete=lambda table: _with_init(table, config, conventions, snapshot, sides),
    )
    inputs = TrainingInputs(config, settings, conventions, objects, snapshot)
    _check_paths(inputs)
    if config.snapshot:
        _check_snapshot_folders(inputs.out, inputs.written)
    return inputs


def locate_trained(spec: str) -> Repository:
    found = locate(spec)
    if isinstance(found, Repository):
        if (stored := found.config("config.json")) is None and (found.folder / "checkpoint.pt").exists():
            raise UnperturbError("its training has not finished: finish it, or write it out with --snapshot")
        if (stored or {}).get("library") == "unperturb":
            return found
    raise UnperturbError("it was not made by unperturb train; to learn from it, give it as --teacher")


def stored_config(spec: str, kind: str) -> dict[str, Any]:
    """The config.json of a model to start from. Its values are checked when its weights are loaded."""
    with explained(f"start from {spec}"):
        stored = locate_trained(spec).config("config.json") or {}
        if stored.get("kind") != kind:
            raise UnperturbError(f"it is a {stored.get('kind')}, not a {kind}")
    return stored


def _named(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags with a name in place of each Python object, and the objects by those names."""
    named, objects = dict(flags), {}

    def name(value: Any, role: str) -> str:
        if isinstance(value, str):
            return value
        if role != "data" and not callable(value):
            raise UnperturbError(f"the {role} must be a spec, a module or a function, not {type(value).__name__}")
        objects[f"<{role} in memory>"] = value
        return f"<{role} in memory>"

    for flag, role in (("path", "data"), ("teacher", "teacher")):
        if flag in flags:
            named[flag] = name(flags[flag], role)
    if "classifiers" in flags:
        named["classifiers"] = [name(each, f"classifier {n}") for n, each in enumerate(flags["classifiers"], 1)]
    return named, objects


def _with_init(
    table: dict[str, Any],
    config: TrainConfig,
    conventions: Conventions,
    snapshot: TrainingRecord | None,
    sides: tuple[int, int] | None,
) -> dict[str, Any]:
    """Chooses the model to start from, and takes from it the settings that were not given."""
    guided = config.kind == "denoiser" and any(each.get("classifiers") for each in table["data"])
    # In format 1, a run without --init always started from random weights.
    may_fine_tune = conventions.version > 1 and (snapshot is None or snapshot.identity.get("init"))
    fine_tunes = may_fine_tune and guided and not table.keys() & {"init", *_NETWORK}
    if fine_tunes:
        table = table | {"init": pinned(ONE_STEP, conventions.bundled)}
    table = table | {name: None for name in ("init", "attack", "remover") if table.get(name) == _NONE}
    if table.get("remover") and not table.get("init"):
        table = {"learning_rate": _NEW_REMOVER_RATE} | table
    if conventions.version == 1 or not isinstance(table.get("init"), str):
        return table
    init, pair = pinned(table["init"], conventions.bundled), None
    if is_bundled(init) and (pair := by_size(locate_trained(init))):
        table = table | {"init": (init := pair.name_for(sides and sides[1]))}

    # A snapshot has the same architecture, and the model that its run started from may be lost too.
    stored = stored_config(config.continue_from or init, config.kind)
    names = list(_NETWORK)
    if fine_tunes or (guided and "sigma" not in table):
        names += ["sigma", "copies"]
    # What a remover cannot be trained with leaves it out.
    plain = table.get("attack", "transfer") != "transfer" or table.get("teacher") or table.get("class_weight")
    if guided and not plain and stored.get("remover") and table.get("remover", True):
        table = _inherited_remover(stored, table["data"]) | _WITH_REMOVER | table
    if fine_tunes:
        table = _FINE_TUNING | table
        if pair and sides and sides[1] > pair.largest_small:
            crops = {"size": max(4, min(_PHOTO_CROP, sides[0])), "batch": _PHOTO_BATCH}
            table = table | {"data": [crops | each for each in table["data"]]}
    if config.kind == "classifier":
        table = table | {"data": [{"size": stored.get("size")} | each for each in table["data"]]}
    return {name: stored[name] for name in names if name in stored} | table


def _inherited_remover(stored: Mapping[str, Any], data: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A limit under twice the attack's budget leaves much of the attack in, so it grows with the budget."""
    inherited = {name: stored[name] for name in REMOVER_CONFIG if name in stored}
    if isinstance(limit := inherited.get("remover_limit"), int | float):
        budgets = (parse_budget(each.get("norm", "linf"), each.get("eps")) for each in data)
        levels = max((255 * eps for norm, eps in budgets if norm == "linf"), default=0)
        inherited["remover_limit"] = max(limit, min(255, round(2 * levels)))
    return inherited


def _read_snapshot(spec: str) -> TrainingRecord:
    with explained(f"continue from {spec}"):
        path = locate_trained(spec).folder_with("training.json") / "training.json"
        if not path.exists() or (record := read_record(path)).finished:
            raise UnperturbError(
                "it is not a snapshot of an unfinished run; to train it further, give it as --init"
            )
    return record


def _check_paths(inputs: TrainingInputs) -> None:
    settings, teacher = inputs.settings, getattr(inputs.settings, "teacher", None)
    for data in settings.data:
        if data.path not in inputs.objects:
            check_data_spec(data.path)
            refuse_inside_data(inputs.written, data.path)
        for name in (*data.classifiers, *data.victims):
            if name not in inputs.objects:
                check_spec(inputs.model(name), "classifier", inputs.config.trust_code)
    if teacher and teacher not in inputs.objects:
        check_spec(inputs.model(teacher), "denoiser")
    if inputs.start:
        stored_config(inputs.start, inputs.config.kind)


def _check_snapshot_folders(out: Path, snapshot: Path) -> None:
    """An earlier snapshot may be replaced, and nothing else."""
    if not all((out / name).exists() for name in ("run.json", "checkpoint.pt")):
        if (out / "config.json").exists():
            raise UnperturbError(f"the training in {out} has finished, so that folder is the model itself")
        raise UnperturbError(f"{out} holds no run with a checkpoint to take a snapshot of")
    record = snapshot / "training.json"
    names = ["run.json"]
    if not record.exists() or read_record(record).finished:
        names += ["config.json", "model.safetensors", "README.md", record.name]
    if taken := [name for name in names if (snapshot / name).exists()]:
        raise UnperturbError(f"{snapshot / taken[0]} exists, and is not from a snapshot: choose another --snapshot")
