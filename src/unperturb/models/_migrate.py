"""What the folders of trained models from earlier releases left unsaid."""

from collections.abc import Mapping
from typing import Any

from unperturb.errors import UnperturbError

MODEL_FORMAT_VERSION = 1


def upgraded_model_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The config.json of a trained model, as this release would have written it."""
    if (version := stored.get("format_version")) != MODEL_FORMAT_VERSION:
        raise UnperturbError(f"its format_version is {version!r}, and this unperturb reads {MODEL_FORMAT_VERSION}")
    # The first release had one architecture for denoisers, and so did not name it.
    return {"architecture": "unet", **stored} if stored.get("kind") == "denoiser" else dict(stored)
