"""A run folder: the settings that it was started with, and one whole file for each finished unit of work."""

import json
import math
import os
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from numpy.typing import NDArray

from unperturb._util.files import atomic_write, check_writable, expand_home, real_path, write_json
from unperturb.data.specs import name_and_split
from unperturb.errors import UnperturbError, summary
from unperturb.migrate import FORMAT_VERSION, Defaults, defaults_of
from unperturb.models.formats.bundled import LATEST, Versions, is_reserved

_GENERATOR, _FIRST_GENERATOR = "splitmix64", "pcg64"  # not imported from keys, which loads torch
_DAMAGE = (ValueError, KeyError, TypeError, OverflowError, RecursionError)
_ROUNDING = 3e-3  # a GPU's float32 convolutions keep ten bits
_GRADIENT_ROUNDING = 5e-2  # rounding also switches some ReLUs


class Conventions(NamedTuple):
    """What a run keeps from its start.

    Attributes:
        version: The folder's format.
        bundled: The bundled models that names meant then.
        generator: The generator of its noise.
        samples: The ids of the images that it began with, and then of those that each later command added.
    """

    version: int = FORMAT_VERSION
    bundled: Versions = LATEST
    generator: str = _GENERATOR
    samples: Sequence[Sequence[str]] = ()

    @property
    def defaults(self) -> Defaults:
        return defaults_of(self.version, self.bundled)


def stored_conventions(path: Path) -> Conventions:
    """Today's for a new folder, and for a damaged one, which `RunFolder.check` then refuses."""
    with suppress(OSError, *_DAMAGE):
        stored = json.loads((path / "run.json").read_bytes())
        if stored["format_version"] == 1:
            return Conventions(1, defaults_of(1).bundled, _FIRST_GENERATOR)
        return Conventions(
            version=int(stored["format_version"]),
            bundled={**LATEST, **{k: v for k, v in dict(stored["bundled"]).items() if is_reserved(v)}},
            generator=_GENERATOR if stored.get("generator") == _GENERATOR else _FIRST_GENERATOR,
            samples=[list(map(str, ids)) for ids in stored.get("samples", ())],
        )
    return Conventions()


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run.

    Attributes:
        settings: Everything that results depend on, as JSON.
        outputs: The names that the job will write.
        conventions: Those that the settings were made under.
        answers: Each model's outputs on one image, which are compared up to rounding.
        gradients: Likewise for its gradient.
        growing: The settings, each a mapping, to which a later command may add entries.
    """

    path: Path
    settings: Mapping[str, Any]
    outputs: Sequence[str]
    conventions: Conventions = field(default_factory=Conventions)
    answers: Mapping[str, list[float]] = field(default_factory=dict)
    gradients: Mapping[str, list[float]] = field(default_factory=dict)
    growing: Collection[str] = ()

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
        """Holds the folder against other processes. The system frees the lock if this one is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(self.path / ".lock", blocking=False):
                self.check()
                for folder in (self.path, self.path / "shards", self.path / "images"):
                    for leftover in folder.glob(f".{'[0-9a-f]' * 16}.partial"):
                        leftover.unlink()
                self.start()
                yield
        except filelock.Timeout:
            raise UnperturbError(f"another run is writing to {self.path}") from None
        except OSError as error:
            raise UnperturbError(
                f"cannot write to {self.path}: {summary(error)}. The same command resumes the run"
            ) from error

    def start(self) -> None:
        """Marks the folder as this run's, or records what the run has gained, without holding it."""
        manifest, conventions = self.path / "run.json", self.conventions
        if manifest.exists() and not self._has_grown(json.loads(manifest.read_bytes())["settings"]):
            return
        kept = {
            "format_version": conventions.version,
            "bundled": conventions.bundled,
            "generator": conventions.generator,
        }
        content = {"settings": self.settings, "answers": self.answers, "gradients": self.gradients}
        write_json(manifest, kept | content | ({"samples": conventions.samples} if self.growing else {}))

    def _has_grown(self, stored: Mapping[str, Any]) -> bool:
        return any(len(self.settings[name]) > len(stored[name]) for name in self.growing)

    def has(self, unit: str) -> bool:
        """A file cut short by a copy is not a zip file any more, and is made again."""
        return zipfile.is_zipfile(self._unit(unit))

    def save(self, unit: str, arrays: Mapping[str, NDArray[Any]]) -> None:
        with atomic_write(self._unit(unit)) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def load(self, unit: str, *, adversarial: bool = False, only: str | None = None) -> dict[str, NDArray[Any]]:
        """The unit's arrays, or `only` one. Its images, which are most of its size, come only on request."""
        try:
            with np.load(self._unit(unit)) as stored:
                names = [
                    name for name in stored if (name == only if only else adversarial or name != "adversarial")
                ]
                return {name: stored[name] for name in names}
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


def same_answer(first: Sequence[float], second: Sequence[float], tolerance: float = _ROUNDING) -> bool:
    return len(first) == len(second) and math.dist(first, second) <= tolerance * math.hypot(*first)


def same_gradient(first: Sequence[float], second: Sequence[float]) -> bool:
    return same_answer(first, second, _GRADIENT_ROUNDING)


def _differences(stored: Any, wanted: Any, name: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict) and stored.keys() == wanted.keys():
        for key in stored:
            yield from _differences(stored[key], wanted[key], f"{name} {key}".strip())
    elif stored != wanted:
        before, now = (", ".join(value) if isinstance(value, dict) else value for value in (stored, wanted))
        yield f"{name or 'it'} was {before}, and is now {now}"
