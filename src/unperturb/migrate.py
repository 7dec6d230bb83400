"""The one place that knows the formats of earlier releases. It gives what they stored today's form as it is opened.

It reads the parts of a run only by their attributes, so that it imports nothing above it, and no torch.
"""

import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from unperturb._util.folders import same_answer
from unperturb.errors import UnperturbError

# Of run folders and settings files.
FORMAT_VERSION = 3
GENERATOR, FIRST_GENERATOR = "splitmix64", "pcg64"  # as in keys.py, which loads torch


@dataclass(frozen=True)
class Defaults:
    """The defaults that have changed since a file was stored. It keeps them, and so gives what it gave.

    Attributes:
        bundled: The version that a bundled model's name meant.
        settings: Each method's own.
        generator: That of the noise.
        narrow_int8: Whether int8 is only for our own networks, and the default only for those of one step.
        saves_work: Whether an attack leaves the images that it has won, and a check those that were won before.
        sprints: Whether a short run of PGD on a random model keeps its steps long.
        scores_pngs: Whether `attack` scores its PNG files too.
        always_chooses: Whether `tune` writes settings even if the attacks broke every candidate.
        usual_preset: That of `evaluate`, if it is not today's.
        users_files: The names in a run's folder that were left to the user.
    """

    bundled: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    generator: str = GENERATOR
    narrow_int8: bool = False
    saves_work: bool = True
    sprints: bool = True
    scores_pngs: bool = True
    always_chooses: bool = False
    usual_preset: str | None = None
    users_files: tuple[str, ...] = ()
    _began: int = FORMAT_VERSION

    @property
    def header(self) -> dict[str, Any]:
        """What run.json says of them."""
        began = {"began": self._began} if self._began < FORMAT_VERSION else {}
        return {"format_version": FORMAT_VERSION, **began, "bundled": self.bundled, "generator": self.generator}

    @property
    def settings_format(self) -> int:
        """The format in which a settings file keeps them too. It names its models' versions itself."""
        return max(self._began, 2)

    def preset(self, name: str | None, today: Any) -> Any:
        """The suite of attacks that the name meant."""
        if self._began > 1:
            return today
        preset = replace(today, **_FIRST_QUICK) if name == "quick" else today
        return replace(preset, black_box=preset.attacks)

    def experiment(self, today: Any) -> Any:
        """With the models that it began with."""
        if self._began > 1:
            return today
        first = {name: role.first_default or role.default for name, role in today.models.items()}
        models = {
            name: role.model_copy(
                update={"default": "default" if first[name] == "auto" else first[name], "resize": None}
            )
            for name, role in today.models.items()
        }
        return today.model_copy(update={"models": models})


TODAY = Defaults()
FIRST_NAMES = ("default", "robust", "mnist-vp", "mnist-ve", "mnist-edm", "mnist-lenet", "mnist-wrn", "cifar10-wrn")
# In the first release, `default` also served the methods of several steps.
_FIRST_MODELS = {name: f"{name}@1" for name in FIRST_NAMES} | {"diffusion": "default@1"}
_FIRST_QUICK = {
    "draws": 2,
    "attacks": {"pgd-transfer": {"steps": 20}, "pgd-surrogate": {"steps": 20, "eot": 1, "surrogate_steps": 1}},
}
_EARLIER_SETTINGS: dict[str, dict[str, Any]] = {
    "purify++": {"solver": "heun", "steps": 8, "sigma": 0.28772857816582437},  # the eighth of EDM's 25 levels
    "mani-pure": {"t": 100, "process": "ddpm", "amplitude_radius": 3, "phase_radius": 2},
    "gated": {"faint_noise": 0, "levels": 1},
}
_SECOND_MODELS = {"default": "default@2", "small": "small@1", "photo": "photo@1"}
_SECOND = Defaults(
    _SECOND_MODELS, _EARLIER_SETTINGS, narrow_int8=True, sprints=False, usual_preset="standard", _began=2
)
_FIRST = replace(
    _SECOND,
    bundled=_FIRST_MODELS,
    generator=FIRST_GENERATOR,
    saves_work=False,
    scores_pngs=False,
    always_chooses=True,
    users_files=("report.tex",),
    _began=1,
)


def defaults_of(version: int) -> Defaults:
    """Those of a file of this format."""
    return {1: _FIRST, 2: _SECOND}.get(version, TODAY)


def run_defaults(manifest: Mapping[str, Any], bundled: Mapping[str, str]) -> Defaults:
    """Those of a run.json, which names `bundled` since format 2."""
    if (defaults := defaults_of(manifest.get("began", manifest["format_version"]))) is _FIRST:
        return defaults
    generator = GENERATOR if manifest.get("generator") == GENERATOR else FIRST_GENERATOR
    return replace(defaults, bundled=bundled, generator=generator)


def array_name(key: str) -> str:
    """A unit once held several methods' arrays, each after its number."""
    return key.removeprefix("0.")


# Format 1 knew models by other hashes and answers, so it can be recognised only once they are loaded.

_ANSWER_NUMBERS = 16


def upgrade_run(job: Any) -> bool:
    """Whether the job's folder was of format 1. If it holds this run, it is rewritten, except in a dry run."""
    folder, setup, stored = job.folder, job.setup, {}
    with suppress(OSError, ValueError, RecursionError):
        stored = json.loads((folder.path / "run.json").read_bytes())
    if not isinstance(stored, dict) or stored.get("format_version") != 1:
        return False
    settings, answers = _first_identity(setup)
    own = {name: folder.settings[name] for name in folder.settings.keys() - setup.settings().keys()}
    if plan := getattr(job, "plan", None):
        own = {
            "job": "evaluate",
            "threat": ", ".join(own["budgets"]),
            "draws": plan.draws,
            "attacks": {row: attack.settings for row, attack in plan.attacks.items()},
            "saved attacks": {
                row: each[0] for row, each in zip(plan.saved, own["saved attacks"].values(), strict=True)
            },
            "rows": plan.rows,
        }
    first = replace(folder, settings=settings | own | {"order": [*setup.methods]}, answers=answers, growing=())
    first.check()
    if not setup.config.dry_run:
        with first.opened():
            for name, arrays in _first_units(job) if plan else ():
                folder.save(name, arrays)
            folder.write_manifest()  # last, so that an upgrade that is cut off starts again
    return True


def _first_units(job: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """A file was named by the places of its row and its first method, and held all the work on its images."""
    import numpy as np

    folder, rows, methods = job.folder, [*job.plan.rows, "unbounded"], [*job.setup.methods]
    for unit in job.units:
        method, row, part = unit.kind
        place = methods.index(method)
        names = (f"{unit.batch:05}-{rows.index(row)}-{first}" for first in (place, 0))
        if (name := next(filter(folder.has, names), None)) is None:
            continue
        with np.load(folder.path / "shards" / f"{name}.npz") as stored:
            own = {key.partition(".")[2]: stored[key] for key in stored if key.startswith(f"{place}.")}
            shared = [key for key in stored if "." not in key] if part == "attack" else ["shown_input"]
            arrays = {"seconds": np.zeros(1)} | {key: stored[key] for key in shared} | own
        if own:
            wanted = (
                key for key in arrays if key.startswith("selection") == (part == "select") or key == "seconds"
            )
            yield unit.name, {key: arrays[key] for key in wanted}


def store_identity(
    store: Defaults, setup: Any, method: str, inputs: dict[str, Any], probes: list[list[float]]
) -> tuple[dict[str, Any], list[list[float]]]:
    """What an experiment's store knows a measurement by, given what today's does."""
    if store is not _FIRST:
        return inputs, probes
    settings, answers = _first_identity(setup)
    described = settings["methods"][method]
    if not setup.specs.methods[method].defaults.settings:  # its settings say too little once their defaults change
        described = described | {name: inputs["methods"][name] for name in ("method", "settings")}
    first = {name: value for name, value in inputs.items() if name != "task"}
    answers = _first_estimates(setup) | answers
    return first | settings | {"methods": described}, [answers.get(each, []) for each in ("none", method)]


@functools.lru_cache(1)
def _first_identity(setup: Any) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """The run's settings, and the first outputs on one image of its model and of the user's own methods."""
    settings = setup.settings() | {"classifier": first_fingerprint(setup.models.classifier)}
    del settings["task"]
    for name, entry in setup.describe_methods(first_fingerprint).items():
        settings["methods"][name] = {key: entry[key] for key in settings["methods"][name]}
    answers: dict[str, list[float]] = {}
    for name in setup.probes.keys() & setup.models.defences.keys():
        answer, again = (first_answer(setup.models.defences[name], setup.image) for _ in range(2))
        answers |= {name: answer} if same_answer(answer, again) else {}
    return settings, answers


def first_fingerprint(module: Any) -> str:
    """Of its class's name and its weights."""
    import torch

    digest = hashlib.sha256(type(module).__qualname__.encode())
    for weight in module.state_dict().values():
        if isinstance(weight, torch.Tensor) and not weight.is_quantized:
            digest.update(weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def first_answer(model: Any, image: Any) -> list[float]:
    from unperturb.keys import Key

    return model(image, Key(0, generator=FIRST_GENERATOR))[0, :_ANSWER_NUMBERS].tolist()


@functools.lru_cache(1)
def _first_estimates(setup: Any) -> dict[str, list[float]]:
    """A few pixels after one step of each denoiser, which a store kept since its hashes left out configs."""
    from unperturb.keys import Key

    estimates = {}
    for name, module in setup.models.modules.items():
        if rounds := getattr(module, "rounds", None):
            one_step = type(module)(module.denoiser, [type(rounds[0])([0.3, 0])])
            purified = one_step(setup.image, Key(0, generator=FIRST_GENERATOR)).flatten()
            estimates[name] = purified[:: len(purified) // _ANSWER_NUMBERS + 1].tolist()
    return estimates


# Trainings, and the models that they wrote.

# Stands in a run's settings for a value that cannot be compared with today's. Any value but None matches it.
UNRECORDED = "unrecorded"


def upgraded_training(run: dict[str, Any]) -> dict[str, Any]:
    """A training's run.json."""
    if run["format_version"] != 1:
        changed = {"remover_gain": 2.0} if run["format_version"] == 2 and run["settings"].get("remover") else {}
        return {"generator": "pcg64"} | run | {"defaults": changed}
    pinned = {name: f"{name}@1" for name in FIRST_NAMES}  # it knew models by name, and not by their weights
    settings = {"weight_decay": 0.02, "label_smoothing": 0.0, "architecture": "unet"} | run["settings"]
    settings["teacher"] = pinned.get(teacher := settings.get("teacher", ""), teacher) or None
    for name in [name for name in settings if name.startswith("data ")]:
        classifiers = [pinned.get(each, each) for each in settings[name]["classifiers"]]
        settings[name] = settings[name] | {"classifiers": classifiers}
    if settings["init"]:
        settings["init"] = UNRECORDED  # it was hashed in another way
        if "shift" in settings:  # a classifier, which now takes its size from that model
            settings["data 1"]["size"] = UNRECORDED
    # Without --init, training always started from random weights.
    kept = {"bundled": dict(defaults_of(1).bundled), "generator": "pcg64", "defaults": {"init": None}}
    return run | kept | {"settings": settings}


def upgraded_data_table(table: dict[str, Any]) -> dict[str, Any]:
    """A recipe's [[data]] table. The recipe on a classifier's card listed these defaults of a denoiser's too."""
    idle = {"classifiers": [], "victims": [], "resize": True}
    return {name: value for name, value in table.items() if (name, value) not in idle.items()}


MODEL_FORMAT_VERSION = 1


def upgraded_model_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json of a trained model, as this release would have written it."""
    if (version := stored.get("format_version")) != MODEL_FORMAT_VERSION:
        raise UnperturbError(f"its format_version is {version!r}, and this unperturb reads {MODEL_FORMAT_VERSION}")
    # The first release had one architecture for denoisers, and so did not name it.
    return {"architecture": "unet", **stored} if stored.get("kind") == "denoiser" else dict(stored)
