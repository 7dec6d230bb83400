"""A run folder: the settings that it was started with, and one whole file for each finished unit of work.

Data and weights count by their content, so their files may move. Code counts by its outputs and gradient on one
image, so a change that shows there in neither goes unnoticed. A run that grows puts its new images in new batches,
so attacks that draw noise by the batch can differ by chance from those of a run that was whole from the start.
"""

import itertools
import json
import os
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from unperturb._util.files import atomic_write, check_writable, expand_home, real_path, write_json
from unperturb._util.folders import locked, same_answer, same_gradient
from unperturb.data.specs import name_and_split
from unperturb.errors import UnperturbError, explained
from unperturb.migrate import FORMAT_VERSION, Defaults, array_name, run_defaults
from unperturb.models.specs import LATEST, is_reserved

_DAMAGE = (ValueError, KeyError, TypeError, OverflowError, RecursionError)


def stored_start(path: Path) -> tuple[Defaults, list[list[str]]]:
    """The defaults that a run began with, and its `samples`. Today's for a new folder, and for a damaged one."""
    with suppress(OSError, AttributeError, *_DAMAGE):  # which `RunFolder.check` then refuses
        stored = json.loads((path / "run.json").read_bytes())
        bundled = {name: version for name, version in stored.get("bundled", {}).items() if is_reserved(version)}
        return run_defaults(stored, {**LATEST, **bundled}), [[*map(str, ids)] for ids in stored.get("samples", ())]
    return Defaults(LATEST), []


def stored_methods(path: Path) -> dict[str, dict[str, Any]]:
    """What a run's folder says of each method. Nothing for a new folder, or for a damaged one."""
    with suppress(OSError, AttributeError, *_DAMAGE):
        methods = json.loads((path / "run.json").read_bytes())["settings"]["methods"]
        return {name: {**entry, "settings": dict(entry["settings"])} for name, entry in methods.items()}
    return {}


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run.

    Attributes:
        settings: Everything that results depend on, as JSON.
        outputs: The names that the job will write.
        defaults: Those that the settings were made under.
        answers: Each model's outputs on one image, which are compared up to rounding.
        gradients: Likewise for its gradient.
        growing: The settings, each a mapping, to which a later command may add entries.
        samples: The ids of the images that it began with, and then of those that each later command added.
    """

    path: Path
    settings: Mapping[str, Any]
    outputs: Sequence[str]
    defaults: Defaults
    answers: Mapping[str, list[float]] = field(default_factory=dict)
    gradients: Mapping[str, list[float]] = field(default_factory=dict)
    growing: Collection[str] = ()
    samples: Sequence[Sequence[str]] = ()

    def check(self) -> None:
        """Refuses a folder that is unwritable, or holds another run or user's files that would be replaced."""
        if self.path.exists() and not self.path.is_dir():
            raise UnperturbError(f"--out must be a folder, and {self.path} is a file")
        check_writable(self.path)
        manifest = self.path / "run.json"
        # Looked for first, since a process that starts here meanwhile writes its manifest before them.
        taken = [name for name in ("shards", *self.outputs) if (self.path / name).exists()]
        if not manifest.exists():
            if taken:
                raise UnperturbError(f"{self.path / taken[0]} exists, and is not from a run: choose another --out")
            return
        try:
            stored = json.loads(manifest.read_bytes())
            version, settings = int(stored["format_version"]), dict(stored["settings"])
            changed = list(self._changed_models(stored))
        except _DAMAGE:
            raise UnperturbError(f"{manifest} is damaged, or is not unperturb's: choose another --out") from None
        if version > FORMAT_VERSION:
            raise UnperturbError(f"{self.path} was written by a newer unperturb (format {version}): upgrade")
        wanted, advice = json.loads(json.dumps(self.settings)), "choose another --out"
        for name in self.growing:
            if isinstance(old := settings.get(name), dict) and old.keys() <= wanted[name].keys():
                wanted[name] = {key: wanted[name][key] for key in old}
        if difference := next(_differences(settings, wanted), None):
            if difference.partition(" was ")[0] in self.growing:
                advice = f"ask for all that it has too, since a run can only grow, or {advice}"
            elif "images" in self.growing and difference.startswith("images "):
                cause = (
                    "the data changed, or a new method was tuned or screened on some of them, which leaves them out"
                )
                raise UnperturbError(f"{self.path} holds a run on other images ({cause}): {advice}")
            raise UnperturbError(f"{self.path} holds a run with other settings ({difference}): {advice}")
        if changed:
            raise UnperturbError(f"{self.path} holds a run in which {changed[0]}: choose another --out")

    def _changed_models(self, stored: Mapping[str, Any]) -> Iterator[str]:
        for key, now, same, change in (
            ("answers", self.answers, same_answer, "answered otherwise"),
            ("gradients", self.gradients, same_gradient, "had another gradient"),
        ):
            for name, old in dict(stored.get(key, {})).items():
                if name not in now or not same(old, now[name]):
                    yield f"{'the classifier' if name == 'none' else name} {change}"

    @contextmanager
    def opened(self) -> Iterator[None]:
        with locked(self.path, "shards", "images"):
            self.check()
            self.start()
            yield

    def start(self) -> None:
        """Marks the folder as this run's, or records what the run has gained, without holding it."""
        manifest = self.path / "run.json"
        stored = json.loads(manifest.read_bytes())["settings"] if manifest.exists() else None
        if stored is None or any(len(self.settings[name]) > len(stored[name]) for name in self.growing):
            self.write_manifest()

    def write_manifest(self) -> None:
        content = {"settings": self.settings, "answers": self.answers, "gradients": self.gradients}
        samples = {"samples": self.samples} if self.growing else {}
        write_json(self.path / "run.json", self.defaults.header | content | samples)

    def has(self, unit: str) -> bool:
        """A file cut short by a copy is not a zip file any more, and is made again."""
        return zipfile.is_zipfile(self._unit(unit))

    def save(self, unit: str, arrays: Mapping[str, NDArray[Any]]) -> None:
        with atomic_write(self._unit(unit)) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def load(self, unit: str, only: str | None = None) -> dict[str, NDArray[Any]]:
        """The unit's arrays, or `only` one. Its images, which are most of its size, come only in that way."""
        try:
            with np.load(self._unit(unit)) as stored:
                keys = {array_name(key): key for key in stored}
                wanted = keys.keys() & {only} if only else [name for name in keys if name != "adversarial"]
                return {name: stored[keys[name]] for name in wanted}
        except MemoryError:
            raise
        except Exception as error:  # zipfile and NumPy raise every kind on a damaged file
            raise UnperturbError(f"{self._unit(unit)} is damaged: delete it, and run the command again") from error

    def _unit(self, unit: str) -> Path:
        return self.path / "shards" / f"{unit}.npz"


def refuse_inside_data(out: Path, data: str | Path) -> None:
    name, _ = name_and_split(data)
    if name and os.path.exists(path := expand_home(name)) and real_path(out).is_relative_to(real_path(path)):
        raise UnperturbError(
            f"{out} is inside the data, where its files would be read as data: choose another --out"
        )


def _differences(stored: Any, wanted: Any, name: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict) and stored.keys() == wanted.keys():
        for key in stored:
            yield from _differences(stored[key], wanted[key], f"{name} {key}".strip())
    elif stored != wanted and re.fullmatch(r"[0-9a-f]{12,}", str(wanted)):  # a hash, which tells a user nothing
        yield f"{name or 'it'} changed"
    elif stored != wanted:
        before, now = (", ".join(value) if isinstance(value, dict) else value for value in (stored, wanted))
        yield f"{name or 'it'} was {before}, and is now {now}"


Answers = Sequence[Sequence[float]]


class Store:
    """A folder of finished work, which any number of experiments and processes may share.

    Only claiming a name takes a lock. It then fixes its units' content, and each is written atomically.
    """

    def __init__(self, path: Path) -> None:
        self.units = RunFolder(path, {"job": "store"}, ("answers",), stored_start(path)[0])
        self._new: dict[str, Answers] = {}
        try:
            self.units.check()
        except UnperturbError as error:
            raise UnperturbError(str(error).replace("--out", "--store")) from None

    def name(self, digest: str, answers: Answers) -> str:
        """Names a measurement by the digest of its settings and weights, and by its models' answers and gradients.

        Those tell apart models with equal weights and other code. They agree between machines
        only up to rounding, so they are kept beside the work and not hashed.
        """
        for name in (digest + f".{number}" * bool(number) for number in itertools.count()):
            known = self._stored(name) or self._new.setdefault(name, answers)
            if _agree(known, answers):
                break
        return name

    def start(self) -> None:
        """Claims the new names. Another process may have taken one since it was chosen."""
        self.units.path.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.units.path / ".claims"):
            self.units.start()
            for name, answers in self._new.items():
                if (known := self._stored(name)) is None:
                    write_json(self._file(name), answers)
                elif not _agree(known, answers):
                    raise UnperturbError(
                        f"another run has just started in {self.units.path} with the same weights in a model that "
                        "answers otherwise: run this command again"
                    )

    def _stored(self, name: str) -> Answers | None:
        if not self._file(name).exists():
            return None
        with explained(f"read {self._file(name)}", ValueError, TypeError, OverflowError, RecursionError):
            return [list(map(float, answer)) for answer in json.loads(self._file(name).read_bytes())]

    def _file(self, name: str) -> Path:
        return self.units.path / "answers" / f"{name}.json"


def _agree(known: Answers, answers: Answers) -> bool:
    return len(known) == len(answers) and all(map(same_answer, known, answers))
