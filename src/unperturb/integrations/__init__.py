"""A purifier as a part of other libraries. See docs/deploying.md.

The names below are public; the modules that hold them are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unperturb.errors import require_extra

if TYPE_CHECKING:
    from unperturb.integrations.art_preprocessor import ARTPreprocessor
    from unperturb.integrations.transform import PurifyTransform

__all__ = ["ARTPreprocessor", "PurifyTransform"]

# Imported on first use, so that neither needs the other's library.
_HOMES = {"ARTPreprocessor": "art_preprocessor", "PurifyTransform": "transform"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "ARTPreprocessor":
        require_extra("art", "art", feature=name)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
