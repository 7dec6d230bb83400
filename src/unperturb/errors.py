"""What users are meant to read: errors, warnings, and the command that installs a missing extra."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec

# Only Python and NumPy raise MemoryError. These are torch's words, CUDA's, C++'s, ONNX Runtime's and the system's.
_NO_MEMORY = (
    "can't allocate memory",
    "not enough memory",
    "out of memory",
    "bad_alloc",
    "failed to allocate memory",
    "cannot allocate memory",
    "failed to map segment",
)


class UnperturbError(ValueError):
    """An input, setting or model that cannot be used. The message says why, and what to pass instead."""


@contextmanager
def explained(task: str, *expected: type[Exception]) -> Iterator[None]:
    """Reports a user's mistake, a failure of the system, or an `expected` error as "cannot <task>: <reason>"."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (UnperturbError, OSError, *expected)) or is_out_of_memory(error):
            raise UnperturbError(f"cannot {task}: {summary(error)}") from error
        raise


@contextmanager
def foreign_code() -> Iterator[None]:
    """Turns any failure into an `UnperturbError`, so the block must hold no logic of ours.

    It is for calling the user's own code, or another library's parser, which raise errors of every kind.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, UnperturbError) or is_out_of_memory(error):
            raise
        raise UnperturbError(summary(error)) from error


def summary(error: BaseException) -> str:
    """Another library's error in one line, to quote in ours."""
    if not isinstance(error, UnperturbError) and is_out_of_memory(error):
        return "out of memory"
    text = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    return text if len(text) <= 300 else text[:300] + "…"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and each one that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError) or any(words in str(cause).lower() for words in _NO_MEMORY)
        for cause in causes(error)
        if not isinstance(cause, UnperturbError)
    )


# Warnings for the user. A run collects its own for its report, without touching the host's warning filters.


_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def warn(message: str) -> None:
    """Issues a `UserWarning`, unless this thread is inside `collecting`."""
    if (collected := _collected.get()) is None:
        warnings.warn(message, stacklevel=2)
    elif message not in collected:
        collected.append(message)


@contextmanager
def collecting() -> Iterator[list[str]]:
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


# The packages that only some features need.


def require_extra(extra: str, *modules: str, feature: str) -> None:
    """Names the install command, before an import fails with a traceback."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise UnperturbError(f'{feature} needs {missing[0]}: pip install "unperturb[{extra}]"')
