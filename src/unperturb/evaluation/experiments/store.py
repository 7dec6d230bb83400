"""A folder of finished work, which any number of experiments and processes may share."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from unperturb._util.files import write_json
from unperturb.errors import UnperturbError, explained
from unperturb.evaluation.runner.folder import RunFolder, same_answer, stored_conventions

Answers = Sequence[Sequence[float]]


class Store:
    """Only claiming a name takes a lock. It then fixes its units' content, and each is written atomically."""

    def __init__(self, path: Path) -> None:
        self.units = RunFolder(path, {"job": "store"}, ("answers",), stored_conventions(path))
        self._new: dict[str, Answers] = {}
        try:
            self.units.check()
        except UnperturbError as error:
            raise UnperturbError(str(error).replace("--out", "--store")) from None

    def name(self, inputs: Mapping[str, Any], answers: Answers) -> str:
        """Names a job by its settings and weights, and by its models' answers and gradients on one image.

        Those tell apart models with equal weights and other code. They agree between machines
        only up to rounding, so they are kept beside the work and not hashed.
        """
        digest = hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()[:20]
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
