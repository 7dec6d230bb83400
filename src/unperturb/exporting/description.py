"""What a file says about itself. Nothing in it may name a folder of the machine that made it."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from unperturb.choices import parse_choice
from unperturb.loading.specs import BUNDLED
from unperturb.purification.purifier import Purifier

FORMAT_VERSION = 1
SETTINGS, LABELS = "unperturb", "labels"


def describe(
    model: onnx.ModelProto, purifier: Purifier, specs: dict[str, str | None], labels: Sequence[str] | None
) -> None:
    """The rounds are given as they ran, since a method's defaults and a settings file may change."""
    names = {role: spec and _short_name(spec) for role, spec in specs.items()}
    figures = {"sigma": purifier.sigma, "calls": purifier.calls, "rounds": _plain(purifier.rounds)}
    properties = {SETTINGS: json.dumps({"format_version": FORMAT_VERSION} | names | figures)}
    if labels:
        properties[LABELS] = json.dumps(labels)
    onnx.helper.set_model_props(model, properties)


def local_path(spec: str) -> Path | None:
    """The file or folder that a spec names, less any settings after it."""
    paths = (os.path.expanduser(name) for name in (spec, parse_choice(spec)[0]) if name not in BUNDLED)
    return next((Path(os.path.abspath(path)) for path in paths if os.path.exists(path)), None)


def _short_name(spec: str) -> str:
    return path.name if (path := local_path(spec)) else parse_choice(spec)[0]


def _plain(value: Any) -> Any:
    """A part as its class and fields. A string in one of a user's own may be a path."""
    if dataclasses.is_dataclass(value):
        fields = {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__} | fields
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, str):
        return Path(value).name
    if isinstance(value, int | float | None):
        return value
    return getattr(value, "__name__", type(value).__name__)
