"""What tells one training run from another, so that a checkpoint or a snapshot goes on only as it began."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from unperturb._util.user_code import is_function, is_ours
from unperturb.errors import UnperturbError
from unperturb.evaluation.runner import format_1
from unperturb.evaluation.runner.folder import RunFolder, same_answer, same_gradient
from unperturb.evaluation.runner.identity import Probe
from unperturb.identity import fingerprint
from unperturb.models.formats.bundled import is_bundled
from unperturb.training.inputs import TrainingInputs
from unperturb.training.settings import REMOVER_USE

# The settings that a folder of format 1 may lack, and the values that they then had.
_LATER_SETTINGS = {"weight_decay": 0.02, "label_smoothing": 0.0, "architecture": "unet"}
_REMOVER_SETTINGS = (
    "remover",
    "sigma_factors",
    "remover_weight",
    "remover_batches",
    "reuse",
    "victims",
    "attack_size",
)


class ModelIdentity(NamedTuple):
    """Of a teacher or a guiding classifier."""

    fingerprint: str
    probe: Probe = Probe(None, None)


def identify(given: Any, model: nn.Module, probe: Callable[[], Probe]) -> ModelIdentity:
    """The user's own code is probed too, since its weights say too little. `given` is the spec or the object."""
    is_users = callable(given) or is_function(given) or not is_ours(inspect.unwrap(model))
    return ModelIdentity(fingerprint(model), probe()) if is_users else ModelIdentity(fingerprint(model))


class RunIdentity:
    """Data and models count by their content, so they may move but not change.

    Args:
        network: With its first weights.
        data: The identity of each data set.
        sizes: The side of the squares that are drawn from each data set.
        models: The teacher and the classifiers, by their names in the settings.
    """

    def __init__(
        self,
        inputs: TrainingInputs,
        network: nn.Module,
        data: Sequence[str],
        sizes: Sequence[int],
        models: Mapping[str, ModelIdentity],
    ) -> None:
        self._inputs, self._network, self._data = inputs, network, data
        self._settings = self._described(lambda name: models[name].fingerprint)
        for number, size in enumerate(sizes, 1):
            described = self._settings[f"data {number}"]
            described["attack_size" if described.get("attack_size") else "size"] = size
        if inputs.settings.init:
            snapshot = inputs.snapshot
            self._settings["init"] = snapshot.identity.get("init") if snapshot else fingerprint(network)
        probes = {role: models[name].probe for role, name in self._roles().items()}
        self._answers = {role: each.answer for role, each in probes.items() if each.answer is not None}
        self._gradients = {role: each.gradient for role, each in probes.items() if each.gradient is not None}

    def for_record(self) -> dict[str, Any]:
        return self._settings | {"answers": self._answers, "gradients": self._gradients}

    def folder(self, outputs: Sequence[str]) -> RunFolder:
        out, conventions = self._inputs.out, self._inputs.conventions
        if conventions.version == 1:
            return RunFolder(out, self._in_format_1(_stored_settings(out)), outputs, conventions)
        return RunFolder(out, self._settings, outputs, conventions, self._answers, self._gradients)

    def check_snapshot(self) -> None:
        """Refuses to continue from a snapshot of another run."""
        if (snapshot := self._inputs.snapshot) is None:
            return
        refusal = f"cannot continue from {self._inputs.start}: it is from a run"
        stored = _flattened(snapshot.identity)
        for name, now in _flattened(self._settings).items():
            if stored.get(name) != now:
                raise UnperturbError(
                    f"{refusal} with other settings ({name} was {stored.get(name)}, and is now {now})"
                )
        if f"data {len(self._data) + 1}" in snapshot.identity:
            raise UnperturbError(f"{refusal} with more data sets")
        for key, probes, same in (
            ("answers", self._answers, same_answer),
            ("gradients", self._gradients, same_gradient),
        ):
            for role, now in probes.items():
                old = stored.get(f"{key} {role}", now)
                if not (isinstance(old, list) and all(isinstance(x, float) for x in old) and same(old, now)):
                    raise UnperturbError(f"{refusal} in which {role} gave other {key}")

    def _roles(self) -> dict[str, str]:
        settings = self._inputs.settings
        names = (name for data in settings.data for name in (*data.classifiers, *data.victims))
        roles = {f"classifier {number}": name for number, name in enumerate(names, 1)}
        return roles | ({"the teacher": teacher} if (teacher := getattr(settings, "teacher", None)) else {})

    def _described(self, known_by: Callable[[str], str]) -> dict[str, Any]:
        described = self._inputs.settings.model_dump(mode="json", exclude=set(REMOVER_USE))
        if not described.get("remover"):  # runs from before there were removers lack these
            for table in (described, *described["data"]):
                for name in _REMOVER_SETTINGS:
                    table.pop(name, None)
        if described.get("teacher"):
            described["teacher"] = known_by(described["teacher"])
        for number, (data, identity) in enumerate(zip(described.pop("data"), self._data, strict=True), 1):
            models = {role: list(map(known_by, data[role])) for role in ("classifiers", "victims") if role in data}
            described[f"data {number}"] = data | {"path": identity} | models
        return described

    def _in_format_1(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """There, teachers and classifiers are known by name, and a bundled name means its first version."""
        described = self._described(lambda name: name.removesuffix("@1") if is_bundled(name) else name)
        if described["init"]:
            described["init"] = stored.get("init") if self._inputs.snapshot else format_1.fingerprint(self._network)
        for name, then in _LATER_SETTINGS.items():
            if stored and name in described and name not in stored and (now := described.pop(name)) != then:
                raise UnperturbError(
                    f"{self._inputs.out} holds a run with other settings ({name} was {then}, and is now {now}): "
                    "choose another --out"
                )
        return described


def _stored_settings(out: Path) -> dict[str, Any]:
    """Empty for a damaged folder, which `RunFolder.check` then refuses."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads((out / "run.json").read_bytes())["settings"])
    return {}


def _flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= {f"{name} {key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return flat
