"""What the folders of runs and of trainings share: their lock, and how they compare a model's stored answers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from unperturb.errors import UnperturbError, summary

_ROUNDING = 3e-3  # a GPU's float32 convolutions keep ten bits
_GRADIENT_ROUNDING = 5e-2  # rounding also switches some ReLUs


@contextmanager
def locked(folder: Path, *subfolders: str) -> Iterator[None]:
    """Holds it against other processes, and clears what a killed one left half written."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / ".lock", blocking=False):
            for name in (".", *subfolders):
                for leftover in (folder / name).glob(f".{'[0-9a-f]' * 16}.partial"):
                    leftover.unlink()
            yield
    except filelock.Timeout:
        raise UnperturbError(f"another run is writing to {folder}") from None
    except OSError as error:
        reason = summary(error)
        raise UnperturbError(f"cannot write to {folder}: {reason}. The same command resumes the run") from error


def same_answer(first: Sequence[float], second: Sequence[float], tolerance: float = _ROUNDING) -> bool:
    return len(first) == len(second) and math.dist(first, second) <= tolerance * math.hypot(*first)


def same_gradient(first: Sequence[float], second: Sequence[float]) -> bool:
    return same_answer(first, second, _GRADIENT_ROUNDING)
