"""A run folder: the settings that it was started with, and one whole file for each finished unit of work."""

import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from unperturb.errors import UnperturbError, summary
from unperturb.files import atomic_write, check_writable, expand_home, real_path, write_json

FORMAT_VERSION = 1
_ROUNDING = 3e-3  # a GPU's float32 convolutions keep ten bits


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run.

    Attributes:
        settings: Everything that results depend on, as JSON.
        answers: Each model's logits on one image, which are compared up to rounding.
        outputs: The names that the job will write.
    """

    path: Path
    settings: Mapping[str, Any]
    answers: Mapping[str, list[float]]
    outputs: Sequence[str]

    def check(self) -> None:
        """Refuses a folder that is unwritable, or holds another run or user's files that would be replaced."""
        if self.path.exists() and not self.path.is_dir():
            raise UnperturbError(f"--out must be a folder, and {self.path} is a file")
        check_writable(self.path)
        manifest = self.path / "run.json"
        if not manifest.exists():
            if taken := [name for name in ("shards", *self.outputs) if (self.path / name).exists()]:
                raise UnperturbError(f"{self.path / taken[0]} exists, and is not from a run: choose another --out")
            return
        try:
            stored = json.loads(manifest.read_bytes())
            version, settings = int(stored["format_version"]), dict(stored["settings"])
            changed = [
                name
                for name, old in dict(stored.get("answers", {})).items()
                if not same_answer(old, self.answers.get(name, []))
            ]
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise UnperturbError(f"{manifest} is damaged, or is not unperturb's: choose another --out") from None
        if version > FORMAT_VERSION:
            raise UnperturbError(f"{self.path} was written by a newer unperturb (format {version}): upgrade")
        if difference := next(_differences(settings, json.loads(json.dumps(self.settings))), None):
            raise UnperturbError(
                f"{self.path} holds a run with other settings ({difference}): choose another --out"
            )
        if changed:
            model = "the classifier" if changed[0] == "none" else changed[0]
            raise UnperturbError(
                f"{self.path} holds a run in which {model} answered otherwise: choose another --out"
            )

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
        """Marks the folder as this run's, without holding it."""
        if not (self.path / "run.json").exists():
            content = {"settings": self.settings, "answers": self.answers}
            write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, **content})

    def has(self, unit: str) -> bool:
        """A file cut short by a copy is not a zip file any more, and is made again."""
        return zipfile.is_zipfile(self._unit(unit))

    def save(self, unit: str, arrays: Mapping[str, NDArray[Any]]) -> None:
        with atomic_write(self._unit(unit)) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def load(self, unit: str, *, adversarial: bool = False) -> dict[str, NDArray[Any]]:
        """The unit's arrays. Its images, which are most of its size, only on request."""
        try:
            with np.load(self._unit(unit)) as stored:
                return {name: stored[name] for name in stored if adversarial or name != "adversarial"}
        except MemoryError:
            raise
        except Exception as error:  # zipfile and NumPy raise every kind on a damaged file
            raise UnperturbError(f"{self._unit(unit)} is damaged: delete it, and run the command again") from error

    def _unit(self, unit: str) -> Path:
        return self.path / "shards" / f"{unit}.npz"


def refuse_inside_data(out: Path, data: str | Path) -> None:
    names = (data, str(data).rpartition("#")[0])  # a # starts a split, or is part of the name
    name = next((name for name in names if name and os.path.exists(expand_home(name))), None)
    if name and real_path(out).is_relative_to(real_path(expand_home(name))):
        raise UnperturbError(
            f"{out} is inside the data, where its files would be read as data: choose another --out"
        )


def same_answer(first: Sequence[float], second: Sequence[float]) -> bool:
    return len(first) == len(second) and math.dist(first, second) <= _ROUNDING * math.hypot(*first)


def _differences(stored: Any, wanted: Any, name: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict) and stored.keys() == wanted.keys():
        for field in stored:
            yield from _differences(stored[field], wanted[field], f"{name} {field}".strip())
    elif stored != wanted:
        before, now = (", ".join(value) if isinstance(value, dict) else value for value in (stored, wanted))
        yield f"{name or 'it'} was {before}, and is now {now}"
