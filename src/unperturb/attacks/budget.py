"""Reads an attack's norm and budget, without loading torch."""

import math
from collections.abc import Sequence
from typing import Any

from unperturb.errors import UnperturbError

USUAL_EPS = {"linf": "8/255", "l2": "0.5"}
_MOST_BUDGETS = 50


def parse_budget(norm: str, eps: str | float | None) -> tuple[str, float]:
    norm = str(norm).lower()
    if norm not in USUAL_EPS:
        raise UnperturbError(f"norm must be linf or l2, not {norm!r}")
    text = USUAL_EPS[norm] if eps is None else str(eps).strip()
    numerator, slash, denominator = text.partition("/")
    try:
        value = float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise UnperturbError(f"eps must be a number or a fraction from 0 up, such as 8/255, not {text!r}")
    if norm == "linf" and value > 1:
        raise UnperturbError(f"eps is for pixels in [0, 1]: for {text} grey levels, pass {text}/255")
    return norm, value


def parse_budgets(norm: str, eps: str | float | Sequence[str | float] | None) -> list[tuple[str, float]]:
    """One budget or several, as a list or with commas between them, from the smallest up."""
    given: Any = eps.split(",") if isinstance(eps, str) else eps
    several = list(given) if isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0 else [given]
    if not 1 <= len(several) <= _MOST_BUDGETS:
        raise UnperturbError(f"eps takes from 1 to {_MOST_BUDGETS} budgets, not {len(several)}")
    return sorted({parse_budget(norm, each) for each in several})
