"""The formats of models, and which one a spec is in. It imports no torch, so that help and typos need not wait.

To add a format, write a function from a `ModelRequest` to a module, and register it here.
"""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from safetensors import SafetensorError

from unperturb._util.choices import parse_choice
from unperturb._util.registry import Entry, Registry
from unperturb._util.user_code import is_function
from unperturb.errors import UnperturbError, explained
from unperturb.models.formats import signatures
from unperturb.models.formats.published import CHECKPOINTS, is_published
from unperturb.models.formats.specs import Repository, Spec, locate

Role = Literal["classifier", "denoiser"]
# A factory or a library's own name for a model, a lone file, or a folder of configs and weights.
Source = str | Path | Repository

TORCHVISION_PREFIX, CLIP_PREFIX, CLIP_CONFIG = "torchvision/", "open_clip/", "open_clip_config.json"
_PREPROCESSING, _PROMPTS = ("size", "mean", "std"), ("classes", "templates")
_GRAPH_SUFFIXES = (".onnx", ".pt2", ".torchscript")


@dataclass(frozen=True)
class Format(Entry):
    """A kind of model. Its `target` takes a `ModelRequest` and returns the module.

    Attributes:
        matches: Whether a source is of this kind. The first format that matches is used.
        options: The settings that may follow the spec, as in `weights.pt,arch=resnet18`.
        runs_code: Whether loading can run code from the file, and so needs the user's trust.
    """

    matches: Callable[[Source], bool]
    options: tuple[str, ...] = ()
    runs_code: bool = False


class Resolved(NamedTuple):
    format: Format
    source: Source
    options: dict[str, Any]


def _file(matches: Callable[[Path], bool] = Path.is_file) -> Callable[[Source], bool]:
    return lambda source: isinstance(source, Path) and matches(source)


def _config_with(key: str) -> Callable[[Source], bool]:
    return lambda source: isinstance(source, Repository) and key in (source.config("config.json") or {})


def _is_trained(source: Source) -> bool:
    if not isinstance(source, Repository):
        return False
    config = source.config("config.json")
    # A folder whose training has not finished has no config yet. Its loader says so.
    return (source.folder / "checkpoint.pt").exists() if config is None else config.get("library") == "unperturb"


def _is_clip(source: Source) -> bool:
    if isinstance(source, Repository):
        return bool(source.config(CLIP_CONFIG))
    return isinstance(source, str) and source.startswith(CLIP_PREFIX)


def _at(target: str) -> str:
    return f"{__package__}.{target}"


_FACTORY = Format("package.module:function for your own code", _at("user_modules:load_factory"), is_function)

CLASSIFIER_FORMATS = Registry(
    "classifier format",
    {
        "open_clip": Format("a CLIP model, as open_clip/NAME", _at("clip:load_clip"), _is_clip, _PROMPTS),
        "trained": Format(
            "a bundled model or a folder from train", _at("classifier_libraries:load_trained"), _is_trained
        ),
        "timm": Format(
            "a timm hub id or folder",
            _at("classifier_libraries:load_timm"),
            _config_with("architecture"),
            _PREPROCESSING,
        ),
        "transformers": Format(
            "a transformers hub id or folder",
            _at("transformers_models:load_transformers"),
            _config_with("model_type"),
            _PREPROCESSING,
        ),
        "torchvision": Format(
            "torchvision/NAME",
            _at("classifier_libraries:load_torchvision"),
            lambda source: isinstance(source, str) and source.startswith(TORCHVISION_PREFIX),
            _PREPROCESSING,
        ),
        "onnx": Format("an ONNX file", _at("onnx_models:load_onnx"), _file(signatures.is_onnx), _PREPROCESSING),
        "torchscript": Format(
            "a TorchScript file",
            _at("torch_programs:load_torchscript"),
            _file(signatures.is_torchscript),
            _PREPROCESSING,
            runs_code=True,
        ),
        "pt2": Format(
            "a .pt2 file from torch.export",
            _at("torch_programs:load_exported_program"),
            _file(signatures.is_exported_program),
            _PREPROCESSING,
            runs_code=True,
        ),
        "weights": Format(
            "a file of weights, as FILE,arch=NAME",
            _at("classifier_files:load_weights"),
            _file(),
            ("arch", *_PREPROCESSING),
        ),
        "factory": _FACTORY,
    },
)
DENOISER_FORMATS = Registry(
    "denoiser format",
    {
        "trained": Format("a bundled model or a folder from train", _at("denoisers:load_trained"), _is_trained),
        "diffusers": Format(
            "a diffusers hub id or folder",
            _at("diffusers_unet:load_diffusers_unet"),
            lambda source: isinstance(source, Repository),
        ),
        "checkpoint": Format(
            "an EDM, score-SDE, guided-diffusion or Improved DDPM checkpoint",
            _at("denoiser_files:load_denoiser_file"),
            _file(),
        ),
        "published": Format(
            f"a paper's checkpoint to download ({', '.join(CHECKPOINTS)})",
            _at("denoiser_files:load_published"),
            is_published,
        ),
        "factory": _FACTORY,
    },
)
_FORMATS = {"classifier": CLASSIFIER_FORMATS, "denoiser": DENOISER_FORMATS}


def check_spec(spec: Spec, role: Role, trust_code: bool = False) -> None:
    """Raises the error that loading would for a missing path, an unknown option, or a file that is not trusted.

    It reads no weights. For a hub id, it fetches the configs.
    """
    with loading_errors(spec, role):
        resolve(spec, role, trust_code)


def loading_errors(spec: Spec, role: Role) -> AbstractContextManager[None]:
    """Names the model in a user's mistake, and in the errors that only a damaged file causes."""
    return explained(f"load the {role} {spec}", json.JSONDecodeError, UnicodeDecodeError, SafetensorError)


def resolve(spec: Spec, role: Role, trust_code: bool, keywords: Mapping[str, Any] | None = None) -> Resolved:
    """The format that `spec` is in, where the model is, and its options. `keywords` override the spec's own."""
    options: dict[str, Any] = {}
    if role == "classifier" and isinstance(spec, str) and not os.path.exists(spec):
        if spec.startswith("torchvision.models:"):
            raise UnperturbError(f"it would have random weights; use torchvision/{spec.split(':')[1]}")
        spec, options = parse_choice(spec)
    options |= keywords or {}
    source = _find(spec, role)
    found = next((each for each in _FORMATS[role].values() if each.matches(source)), None)
    if found is None:
        raise UnperturbError("expected the config.json of a timm or transformers model, or open_clip's")
    if found.runs_code and not trust_code:
        raise UnperturbError(
            f"it is {found.summary}, which can run code when it is loaded. "
            "If you trust its source, allow that with --trust-code or trust_code=True"
        )
    _check_options(found, options)
    return Resolved(found, source, options)


def _find(spec: Spec, role: Role) -> Source:
    if is_function(spec):
        return str(spec)
    if is_published(spec):
        if role != "denoiser":
            raise UnperturbError(f"it is a denoiser, not a {role}")
        return str(spec)
    if isinstance(spec, str) and not os.path.exists(spec):
        if role == "classifier" and spec.startswith((TORCHVISION_PREFIX, CLIP_PREFIX)):
            return spec
        if spec.lower().endswith(_GRAPH_SUFFIXES):
            return locate(Path(spec))  # so that models/missing.onnx is not taken for a hub id
    return locate(spec)


def _check_options(found: Format, options: Mapping[str, Any]) -> None:
    unknown = [name for name in options if name not in found.options]
    if prompts := [name for name in unknown if name in _PROMPTS]:
        raise UnperturbError(f"only a CLIP model from open_clip takes {' and '.join(prompts)}")
    if unknown:
        known = ", ".join(found.options) or "none"
        raise UnperturbError(f"it has no setting {unknown[0]!r}; this kind of model takes {known}")
