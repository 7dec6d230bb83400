"""What a format's loader is asked for, and the one path from a spec to that loader."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from unperturb.models.architectures.int8 import in_int8
from unperturb.models.formats.bundled import pinned
from unperturb.models.formats.registry import Role, loading_errors, resolve
from unperturb.models.formats.specs import Spec
from unperturb.runtime.devices import choose_device
from unperturb.runtime.modules import ordinary_modes
from unperturb.runtime.precision import choose_dtype, has_int8

Where = TypeVar("Where", covariant=True)

# The denoisers on which int8 was measured to cost about a point at most, and so is what "auto" means on a CPU.
_ONE_STEP_IN_INT8 = ("default@2", "small@1", "photo@1")
_SEVERAL_STEPS_IN_INT8 = ("diffusion@1", "google/ddpm-cifar10-32")


@dataclass(frozen=True)
class ModelRequest(Generic[Where]):
    """One model to load.

    Attributes:
        source: A name, a file or a repository, which the format has recognised.
        options: The settings that followed the spec. Their names have been checked, and their values have not.
        precision: As the user gave it.
        dtype: What that precision means on `device`.
        device: Where the model runs.
    """

    source: Where
    options: Mapping[str, Any]
    precision: str
    dtype: torch.dtype
    device: torch.device


@ordinary_modes()
def load_model(
    spec: Spec,
    role: Role,
    precision: str,
    device: str | torch.device | None,
    trust_code: bool = False,
    keywords: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Finds the format that `spec` is in, and calls its loader."""
    target = choose_device(device)
    dtype = twin_dtype = choose_dtype(precision, target)
    if precision == "auto" and target.type == "cpu" and has_int8():
        if pinned(spec) in (*_ONE_STEP_IN_INT8, *_SEVERAL_STEPS_IN_INT8):
            precision, dtype = "int8", torch.float32
        if pinned(spec) in _ONE_STEP_IN_INT8:  # stored runs took their gradients in float32
            twin_dtype = torch.float32
    with loading_errors(spec, role):
        found, source, options = resolve(spec, role, trust_code, keywords)
        model = found.load()(ModelRequest(source, options, precision, dtype, target)).eval()
    if precision == "int8":
        model = in_int8(model, twin_dtype)
    if isinstance(source, Path) and "mean" in found.options and not {"mean", "std"} & options.keys():
        model.normalisation_is_assumed = True  # so that an evaluation tries the other usual ones
    return model
