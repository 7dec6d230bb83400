"""Diffusion purification for image classifiers.

The names below and those in `unperturb.parts` are the public interface; every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unperturb.errors import UnperturbError
    from unperturb.jobs.api import attack, certify, evaluate
    from unperturb.keys import Key
    from unperturb.loading.classifiers import load_classifier
    from unperturb.loading.denoisers import load_denoiser
    from unperturb.loading.purifiers import load_purifier
    from unperturb.purification.defended import Defended
    from unperturb.purification.purifier import Purifier

__all__ = [
    "Defended",
    "Key",
    "Purifier",
    "UnperturbError",
    "attack",
    "certify",
    "evaluate",
    "load_classifier",
    "load_denoiser",
    "load_purifier",
]

# Imported on first use, so that `unperturb --help` does not wait for torch.
_HOMES = {
    "Defended": "purification.defended",
    "Key": "keys",
    "Purifier": "purification.purifier",
    "UnperturbError": "errors",
    "attack": "jobs.api",
    "certify": "jobs.api",
    "evaluate": "jobs.api",
    "load_classifier": "loading.classifiers",
    "load_denoiser": "loading.denoisers",
    "load_purifier": "loading.purifiers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unperturb' has no attribute {name!r}")
    return getattr(import_module(f"unperturb.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
