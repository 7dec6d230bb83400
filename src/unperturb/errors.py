"""The error that users are meant to read."""


class UnperturbError(ValueError):
    """An input, setting or model that cannot be used. The message says why, and what to pass instead."""


def summary(error: BaseException) -> str:
    """Another library's error in one line, to quote in ours."""
    text = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    return text if len(text) <= 300 else text[:300] + "…"
