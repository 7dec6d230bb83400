"""`screen` as a Python function."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from unperturb.defences.adapter import as_module
from unperturb.deploy.screening.job import ScreenJob
from unperturb.deploy.screening.options import ScreenConfig
from unperturb.deploy.screening.result import Screening
from unperturb.errors import UnperturbError
from unperturb.models.formats.specs import Spec


@torch.inference_mode(False)
def screen(
    images: Tensor | Spec | Sequence[Spec],
    model: Spec | Callable[..., Any],
    *,
    clean: Tensor | Spec | None = None,
    false_alarms: float = 0.02,
    out: Spec | None = None,
    **options: Any,
) -> Screening:
    """Find which images were attacked, as `unperturb screen` does. No labels are needed.

    Args:
        images: A float NCHW batch in [0, 1], or the paths of pictures, folders or data sets.
        model: A spec, a module, or a plain function of a batch of images.
        clean: Images known not to be attacked, as a batch or a path. They set the thresholds, and are required
            unless `method` is a settings file from an earlier screen.
        false_alarms: The most that the chance of flagging an image like the clean ones may be.
        out: A folder for screen.csv, the page and settings.toml. Without one, nothing is written.
        **options: The command's other flags, with underscores, such as `method="ddpm"`, `task="multilabel"`
            or `shortcut=0.8`.

    Returns:
        An object with `score`, `flagged`, `answer`, `text` and `path`, each with one entry an image. Its
        `settings` make the same gate, as in `load_defence(model=model, **found.settings)`.
    """
    given = list(images) if isinstance(images, list | tuple) else [images]
    for each in (*given, *([] if clean is None else [clean])):
        if not isinstance(each, Tensor | str | os.PathLike):
            raise UnperturbError(f"images must be a float NCHW torch.Tensor or a path, not {type(each).__name__}")
    if callable(model) and given and isinstance(given[0], Tensor):
        model = as_module(model, given[0].dtype)
    if isinstance(options.get("set"), str):
        options["set"] = (options["set"],)
    fields: dict[str, Any] = {"classifier": model, "clean": clean, "out": None if out is None else Path(out)}
    config = ScreenConfig(false_alarms=false_alarms, **fields, **options)
    config.check()
    config.check_paths([each for each in given if not isinstance(each, Tensor)])
    return ScreenJob(config, given, _refuse).run()


def _refuse(reason: str) -> NoReturn:
    """Leaving an image out would shift the rows that the caller matches by position."""
    raise UnperturbError(reason)
