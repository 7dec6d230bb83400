"""`unperturb.train`. It builds the config that the command builds from flags."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tqdm import tqdm

from unperturb.errors import UnperturbError
from unperturb.models.formats.specs import Spec
from unperturb.training.inputs import resolve_inputs
from unperturb.training.options import TrainClassifierConfig, TrainDenoiserConfig, TrainGuardConfig

if TYPE_CHECKING:
    from torch import Tensor

    from unperturb.training.job import Training

_CONFIGS = {"denoiser": TrainDenoiserConfig, "classifier": TrainClassifierConfig, "guard": TrainGuardConfig}


def train(
    kind: Literal["denoiser", "classifier", "guard"],
    data: "Spec | Tensor | tuple[Tensor, Any] | None" = None,
    *,
    out: Spec,
    progress: bool | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a denoiser, a classifier or a guard into a folder, as `unperturb train` does.

    Args:
        kind: "denoiser", "classifier" or "guard".
        data: A data set's path or name, a float NCHW batch in [0, 1], or a pair of such a batch and its labels.
            It may be left out if a `recipe` names the data.
        out: The folder for the model. If the run is stopped, the same call resumes it.
        progress: Whether to show a progress bar. By default one is shown in a notebook or a terminal.
        **options: The command's other flags, with underscores, such as `images=100_000`, `widths=[32, 64]` or
            `recipe="mine.toml"`. `classifier` is a spec, a module, a function, or a list of those, and
            `teacher` is a spec or a module.

    Returns:
        The contents of training.json, such as `images`, `seconds` and the held-out `scores`. A denoiser that was
        fine-tuned for a classifier has its figures before and after in `comparison`. Under torchrun, every
        process but the first gets an empty dict.
    """
    if kind not in _CONFIGS:
        raise UnperturbError(f"kind must be 'denoiser', 'classifier' or 'guard', not {kind!r}")
    inputs = resolve_inputs(_CONFIGS[kind](**_fields({**options, "data": data, "out": out})))
    from unperturb.training.job import carry_out

    if progress is None:
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    record = carry_out(inputs, lambda job: _run(job, progress))
    return record.model_dump(mode="json") if record else {}


def _fields(options: dict[str, Any]) -> dict[str, Any]:
    """Python's values in the form that flags give."""
    fields = {"batch" if name == "batch_size" else name: _text(value) for name, value in options.items()}
    for role in ("classifier", "victim"):
        if (given := fields.pop(role, None)) is not None:
            fields[role] = tuple(map(_text, given if isinstance(given, list | tuple) else [given]))
    return fields | {name: Path(fields[name]) for name in ("out", "recipe", "snapshot") if fields.get(name)}


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _run(job: "Training", shown: bool) -> None:
    layout = "{percentage:3.0f}%|{bar:30}| {desc}"
    with tqdm(total=1, bar_format=layout, miniters=0, leave=False, disable=not shown) as bar:

        def show(_scores: dict[str, float]) -> None:
            bar.n = min(1, job.trainer.spent)
            bar.set_description_str(f"{job.trainer.images:,} images", refresh=False)
            bar.update(0)

        job.run(show)
