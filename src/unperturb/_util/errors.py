"""The error that users are meant to read. Anything else that reaches them is a bug, and keeps its traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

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
