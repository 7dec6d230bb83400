"""What a file says about itself. Nothing in it may name a folder of the machine that made it."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from unperturb._util.choices import parse_choice
from unperturb.defences.preprocessor import Preprocessor
from unperturb.models.formats.specs import local_path

FORMAT_VERSION = 1
SETTINGS, LABELS = "unperturb", "labels"


def describe(
    model: onnx.ModelProto,
    preprocessor: Preprocessor,
    specs: Mapping[str, str | None],
    labels: Sequence[str] | None,
    settings: Mapping[str, Any] = {},
) -> None:
    """The rounds are given as they ran, since a method's defaults and a settings file may change.

    `settings` are those that the user gave, which are all that tells apart two methods without rounds.
    """
    names = {role: spec and _short_name(spec) for role, spec in specs.items()}
    figures = {
        "sigma": preprocessor.describe().get("sigma"),
        "calls": preprocessor.calls,
        "rounds": _plain(preprocessor.rounds),
        "settings": {name: _plain(value) for name, value in settings.items()},
    }
    if precision := preprocessor.describe().get("precision"):
        figures["precision"] = precision
    properties = {SETTINGS: json.dumps({"format_version": FORMAT_VERSION} | names | figures)}
    if labels:
        properties[LABELS] = json.dumps(labels)
    onnx.helper.set_model_props(model, properties)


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
