"""A folder of finished work, which any number of experiments and processes may share."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unperturb._util.errors import UnperturbError, explained
from unperturb._util.files import write_json
from unperturb.evaluation.runner.folder import RunFolder, same_answer, stored_conventions

Answers = Sequence[Sequence[float]]


class Store:
    """It takes no lock: a unit's name fixes its content, and it is written whole or not at all."""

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
            if len(known) == len(answers) and all(map(same_answer, known, answers)):
                break
        return name

    def start(self) -> None:
        self.units.start()
        for name, answers in self._new.items():
            write_json(self._file(name), answers)

    def _stored(self, name: str) -> Answers | None:
        if not self._file(name).exists():
            return None
        with explained(f"read {self._file(name)}", ValueError, TypeError, OverflowError, RecursionError):
            return [list(map(float, answer)) for answer in json.loads(self._file(name).read_bytes())]

    def _file(self, name: str) -> Path:
        return self.units.path / "answers" / f"{name}.json"
