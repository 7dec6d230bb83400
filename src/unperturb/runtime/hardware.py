"""The names of precisions and devices, which can be checked before torch loads."""

import re

from unperturb.errors import UnperturbError

PRECISIONS = ("auto", "float64", "float32", "bfloat16", "float16", "int8")


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise UnperturbError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")


def check_device(device: object) -> None:
    if device is not None and not re.fullmatch(r"auto|mps(:0)?|(cpu|cuda)(:(0|[1-9][0-9]{0,1}))?", str(device)):
        raise UnperturbError(f"device must be auto, cpu, cuda, cuda:N or mps, not {device}")
