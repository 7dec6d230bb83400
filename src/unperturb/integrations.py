"""A purifier as a part of other libraries. See docs/deploying.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unperturb.errors import require_extra

if TYPE_CHECKING:
    from unperturb.deploy.art_preprocessor import ARTPreprocessor
    from unperturb.deploy.transform import PurifyTransform

__all__ = ["ARTPreprocessor", "PurifyTransform"]


def __getattr__(name: str) -> Any:
    """Each is imported on first use, so that neither needs the other's library."""
    if name == "ARTPreprocessor":
        require_extra("art", "art", feature=name)
        return import_module("unperturb.deploy.art_preprocessor").ARTPreprocessor
    if name == "PurifyTransform":
        return import_module("unperturb.deploy.transform").PurifyTransform
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
