"""Which device runs the models, and how to say so."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from unperturb._util.tensors import device_of, dtype_name
from unperturb._util.words import plural
from unperturb.errors import UnperturbError, warn
from unperturb.runtime.hardware import check_device

_REINSTALL = "https://pytorch.org/get-started/locally/ has a build for each GPU and driver"
_BUILD = re.compile(r"(?P<kind>sm|compute)_(?P<capability>\d+)(?P<suffix>[af]?)")


def choose_device(device: str | torch.device | None) -> torch.device:
    """The named device, or else CUDA, Apple's MPS or the CPU: the first that works."""
    if device is None or device == "auto":
        return _best_device()
    check_device(device)
    chosen = torch.device(device)
    if chosen.type == "mps" and not torch.backends.mps.is_available():
        raise UnperturbError("there is no device mps: it needs a Mac with Apple silicon")
    if chosen.type == "cuda":
        if (chosen.index or 0) >= (found := torch.cuda.device_count()):
            reason = _cuda_problem(None) if found == 0 else None
            raise UnperturbError(
                f"there is no device {device}: {reason or f'torch finds {found} CUDA devices here'}"
            )
        if problem := _cuda_problem(chosen.index):
            raise UnperturbError(f"cannot use {device}: {problem}")
    return chosen


def _best_device() -> torch.device:
    if problem := _cuda_problem(None):
        warn(f"running on the CPU, because {problem}. To silence this, choose the device cpu")
    elif torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _cuda_problem(index: int | None) -> str | None:
    """Why torch cannot use this machine's NVIDIA GPU. None if it can, or if there is no such GPU."""
    if not torch.cuda.is_available():
        if torch.version.cuda is None and _has_nvidia_gpu():
            return f"torch {torch.__version__} is built without CUDA; {_REINSTALL}"
        if torch.cuda.device_count():  # the driver counts them even where CUDA cannot start
            return f"CUDA {torch.version.cuda} cannot start, which usually means an older driver; {_REINSTALL}"
        return None
    if torch.version.cuda is None:  # ROCm, whose architectures have other names
        return None
    # Torch reports any GPU as available, and fails at its first kernel if it has none for it.
    builds = [found for name in torch.cuda.get_arch_list() if (found := _BUILD.fullmatch(name))]
    major, minor = torch.cuda.get_device_capability(index)
    if not builds or any(_runs_on(build, 10 * major + minor) for build in builds):
        return None
    known = sorted({int(build["capability"]) for build in builds})
    lack = (
        f"needs {known[0] / 10}"
        if 10 * major + minor < known[0]
        else f"has kernels only for {', '.join(str(each / 10) for each in known)}"
    )
    return (
        f"the {torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, "
        f"and torch {torch.__version__} {lack}; {_REINSTALL}"
    )


def _runs_on(build: re.Match[str], capability: int) -> bool:
    """Machine code runs on later GPUs of its generation, and PTX on all later ones. A suffix narrows either."""
    own = int(build["capability"])
    if build["suffix"] == "a":
        return capability == own
    is_portable = build["kind"] == "compute" and not build["suffix"]
    return capability >= own and (is_portable or capability // 10 == own // 10)


def _has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return False
    if os.name == "nt" or Path("/dev/dxg").exists():  # Windows and WSL have no device file for each GPU
        return shutil.which("nvidia-smi") is not None
    return any(Path("/dev").glob("nvidia[0-9]*"))


def device_name(device: torch.device) -> str:
    """Such as "cuda:0 (NVIDIA L4)" or "cpu (8 threads)"."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({plural(torch.get_num_threads(), 'thread')})" if device.type == "cpu" else device.type


def precision_of(module: nn.Module) -> str | None:
    """The precision that the first network in `module` states, or else that of its weights, if it has any."""
    for part in module.modules():
        if isinstance(stated := getattr(part, "precision", None), str):
            return stated
        for weight in part.parameters(recurse=False):
            if weight.is_floating_point():
                return dtype_name(weight.dtype)
    return None


def describe_hardware(models: Mapping[str, object], precision: str | None = None) -> str:
    """Where the named models are, and in what precision: "cpu (2 threads), in float32".

    `precision` is for a caller that runs them in another than their weights', as training does.
    """
    modules = {name: model for name, model in models.items() if isinstance(model, nn.Module)}
    devices = dict.fromkeys(filter(None, map(device_of, modules.values()))) or [torch.device("cpu")]
    where = " and ".join(map(device_name, devices))
    names: dict[str, list[str]] = {}
    for name, module in modules.items():
        if found := precision or precision_of(module):
            names.setdefault(found, []).append(name)
    if len(names) < 2:
        return f"{where}, in {next(iter(names), 'float32')}"
    return f"{where}, with " + " and ".join(f"{_few_of(each)} in {found}" for found, each in names.items())


def _few_of(names: list[str]) -> str:
    """An experiment may have dozens of methods."""
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} others"
