"""Diffusion purification for image classifiers.

The names below and those in `unperturb.parts` and `unperturb.integrations` are the public interface. Every other
module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unperturb.api import evaluate, tune
    from unperturb.defences.base import Defended
    from unperturb.defences.building import load_defence, load_purifier
    from unperturb.deploy.screen import screen
    from unperturb.errors import UnperturbError
    from unperturb.evaluation.on_tensors import attack, certify
    from unperturb.keys import Key
    from unperturb.models.loading import load_classifier, load_denoiser
    from unperturb.purify.purifier import Purifier
    from unperturb.training.job import train

__all__ = [
    "Defended",
    "Key",
    "Purifier",
    "UnperturbError",
    "attack",
    "certify",
    "evaluate",
    "load_classifier",
    "load_defence",
    "load_denoiser",
    "load_purifier",
    "screen",
    "train",
    "tune",
]

# Imported on first use, so that `unperturb --help` does not wait for torch.
_HOMES = {
    "Defended": "defences.base",
    "Key": "keys",
    "Purifier": "purify.purifier",
    "UnperturbError": "errors",
    "attack": "evaluation.on_tensors",
    "certify": "evaluation.on_tensors",
    "evaluate": "api",
    "load_classifier": "models.loading",
    "load_defence": "defences.building",
    "load_denoiser": "models.loading",
    "load_purifier": "defences.building",
    "screen": "deploy.screen",
    "train": "training.job",
    "tune": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unperturb' has no attribute {name!r}")
    return getattr(import_module(f"unperturb.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
