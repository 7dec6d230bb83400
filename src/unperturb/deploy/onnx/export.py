"""The steps of `unperturb export`: load, trace, check and write."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from unperturb._util.choices import parse_choice
from unperturb._util.files import atomic_write
from unperturb.defences.adapter import as_preprocessor
from unperturb.defences.defended import Defended
from unperturb.defences.loading import build_defence
from unperturb.deploy.onnx.check import check
from unperturb.deploy.onnx.graph import Graph, build_graph
from unperturb.deploy.options import ExportConfig
from unperturb.deploy.preprocessing import load_models
from unperturb.errors import UnperturbError
from unperturb.models.architectures.classifier import Classifier, class_names
from unperturb.models.formats.classifiers import load_classifier
from unperturb.models.formats.specs import local_path
from unperturb.purify.preprocessor import Preprocessor


class OnnxExport:
    def __init__(self, config: ExportConfig) -> None:
        self.method = config.resolve(config.method)
        screened = self.method.screened
        precision = screened.precision if screened and config.precision == "auto" else config.precision
        self.config = replace(config, precision="int8" if precision == "int8" else "float32", device="cpu")
        self.whole: Preprocessor | Defended
        if config.classifier is None:
            self.whole, self.classifier = load_models(self.config)
            self.preprocessor = self.whole
        else:
            self.classifier = load_classifier(config.classifier, device="cpu", trust_code=config.trust_code)
            defence = build_defence(self.method, self.classifier, self.config.precision, "cpu")
            if not isinstance(defence, Defended):
                raise UnperturbError(f"{config.method_name} must turn images into images to be exported")
            self.whole, self.preprocessor = defence, as_preprocessor(defence.purifier)
        self.preprocessor.check_exportable()

    def trace(self) -> Graph:
        """The graph, with its metadata."""
        config, rounds = self.config, self.preprocessor.rounds
        graph = build_graph(self.whole, size=self._sides(), noise_input=config.noise_input)
        specs = {
            "method": config.method_name,
            "denoiser": self.method.denoiser_for(rounds) if rounds else None,
            "classifier": config.classifier,
        }
        labels = None if self.classifier is None else class_names(self.classifier)
        describe(graph.model, graph.preprocessor, specs, labels, self.method.settings)
        return graph

    def _sides(self) -> tuple[int, int] | None:
        """A gate's thresholds hold only at the size at which they were set."""
        size, given = self.method.screened.size if self.method.screened else "auto", self.config.sides
        is_sized = isinstance(self.classifier, Classifier)
        if size == "auto" or (size == "native" and not is_sized):
            return given
        if is_sized or given not in (None, (int(size),) * 2):
            advice = "screen again with --size auto" if is_sized else "leave out --size"
            raise UnperturbError(
                f"the gate's thresholds were set at --size {size}, which this file would not keep to: {advice}"
            )
        return int(size), int(size)

    def write(self, graph: Graph) -> float:
        """Writes the file if the graph agrees with torch, and returns their largest difference."""
        difference = check(graph, in_int8=self.preprocessor.describe().get("precision") == "int8")
        with atomic_write(self.config.file) as file:
            file.write(graph.model.SerializeToString())
        return difference


# What a file says about itself. Nothing in it may name a folder of the machine that made it.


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
