"""Warnings for the user. A run collects its own for its report, without touching the host's warning filters."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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
