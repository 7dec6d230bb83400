"""`export`: loads a method, traces it, describes it, checks it under ONNX Runtime against torch, and writes it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from unperturb._util.choices import parse_choice
from unperturb._util.files import atomic_write
from unperturb.defences.building import build_defence
from unperturb.deploy.models import as_purifier, denoiser_spec, load_model, load_preprocessor
from unperturb.deploy.onnx.graph import IMAGES, LOGITS, PURIFIED, SCORE, Graph, Size, build_graph, parts_of
from unperturb.deploy.onnx.tracing import NOISE, ReplayedKey
from unperturb.deploy.options import ExportConfig
from unperturb.errors import UnperturbError, explained, foreign_code
from unperturb.keys import Key
from unperturb.models.classifier import Classifier, class_names
from unperturb.models.specs import local_path
from unperturb.purify.guides import Recombination
from unperturb.purify.preprocessor import Preprocessor

FORMAT_VERSION = 1
SETTINGS, LABELS = "unperturb", "labels"
# Of a pixel, half an 8-bit level. Of a logit or a score, that share of the largest.
_TOLERANCES = dict.fromkeys((PURIFIED, LOGITS, SCORE), 0.5 / 255)
# One value that rounds the other way changes all that follow, and a score is a small difference of logits.
_INT8_TOLERANCES = {PURIFIED: 12 / 255, LOGITS: 0.1, SCORE: 0.5}
_ATTEMPTS = 4
_NUDGES, _NUDGE = 3, 0.02  # of a draw of noise, which is enough to make int8 round otherwise
_FREE_SIZES = ((37, 53), (32, 32))


class OnnxExport:
    def __init__(self, config: ExportConfig) -> None:
        self._method = method = config.chosen
        asked = method.screened.precision if method.screened and config.precision == "auto" else config.precision
        precision = "int8" if asked == "int8" else "float32"
        self._config = config = replace(config, precision=precision, device="cpu")
        self.classifier = model = load_model(config, config.classes)
        self._whole = load_preprocessor(config) if model is None else build_defence(method, model, precision, "cpu")
        self.preprocessor, _ = parts_of(self._whole)

    def trace(self) -> Graph:
        """The graph, with its metadata."""
        config, method = self._config, self._method
        graph = build_graph(self._whole, size=self._sides(), noise_input=config.noise_input)
        denoiser = denoiser_spec(method, self.preprocessor)
        specs = {"method": config.method_name, "denoiser": denoiser, "classifier": config.classifier}
        labels = None if self.classifier is None else class_names(self.classifier)
        describe(graph.model, graph.preprocessor, specs, labels, method.settings, graph.purified_shape[2:])
        return graph

    def _sides(self) -> Size | None:
        """A gate's thresholds hold only at the size at which they were set."""
        size, given = self._method.screened.size if self._method.screened else "auto", self._config.sides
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
        difference = check(graph)
        with atomic_write(self._config.file) as file:
            file.write(graph.model.SerializeToString())
        return difference


def signature(model: onnx.ModelProto) -> str:
    """Such as "images (batch, 3, height, width) -> logits (batch, 10)"."""

    def text(value: onnx.ValueInfoProto) -> str:
        lengths = (str(axis.dim_param or axis.dim_value) for axis in value.type.tensor_type.shape.dim)
        return f"{value.name} ({', '.join(lengths)})"

    return " -> ".join(", ".join(map(text, side)) for side in (model.graph.input, model.graph.output))


def describe(
    model: onnx.ModelProto,
    preprocessor: Preprocessor,
    specs: Mapping[str, str | None],
    labels: Sequence[str] | None,
    settings: Mapping[str, Any] = {},
    sides: Sequence[Any] = (),
) -> None:
    """Sets the file's metadata, in which nothing may name a folder of the machine that made it.

    The rounds are given as they run on images with these `sides`, since defaults and settings files may change.
    `settings` are those that the user gave, which are all that tells apart two methods without rounds.
    """
    purifier = as_purifier(preprocessor)
    rounds = [
        replace(
            each,
            guides=[guide.for_size(*sides) if type(guide) is Recombination else guide for guide in each.guides],
        )
        for each in (purifier.rounds if purifier else ())
    ]
    content = {
        "format_version": FORMAT_VERSION,
        **{role: spec and _short_name(spec) for role, spec in specs.items()},
        **{"sigma": None, "calls": preprocessor.calls} | preprocessor.describe(),
        "rounds": _plain(rounds),
        "settings": {name: _plain(value) for name, value in settings.items()},
    }
    users = {each.key: each.value for each in model.metadata_props}
    onnx.helper.set_model_props(
        model, users | {SETTINGS: json.dumps(content)} | ({LABELS: json.dumps(labels)} if labels else {})
    )


def _short_name(spec: str) -> str:
    return path.name if (path := local_path(spec)) else parse_choice(spec)[0]


def _plain(value: Any) -> Any:
    """A part as its class and fields. A string in one of a user's own may be a path."""
    if is_dataclass(value):
        values = {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
        return {"type": type(value).__name__} | values
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, str):
        return Path(value).name
    if isinstance(value, int | float | None):
        return value
    return getattr(value, "__name__", type(value).__name__)


def open_session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.intra_op_num_threads = torch.get_num_threads()
    with foreign_code():
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def check(graph: Graph) -> float:
    """The largest difference from torch in the first output, on batches of 1 and 2. Too large a one is an error."""
    sizes = _FREE_SIZES if isinstance(graph.shape[2], str) else [(int(graph.shape[2]), int(graph.shape[3]))] * 2
    differences = []
    with explained("check the graph under ONNX Runtime"):
        session = session_with_draws(graph)
    for batch, size in enumerate(sizes, start=1):
        # Rounding may decide a close call, such as whether a gate's answer stands. Other noise moves it away.
        for attempt in range(_ATTEMPTS if graph.draws else 1):
            with explained("check the graph under ONNX Runtime"):
                gaps = _gaps(graph, session, _images(batch, int(graph.shape[1]), *size), attempt)
            if not (too_large := [gap for gap, allowed in gaps if not gap <= allowed]):
                break
        else:
            raise UnperturbError(
                f"under ONNX Runtime the graph differs from torch by {too_large[0]:.2g}, so it was not written. "
                "Parts of your own must draw their noise from the key, and keep no state"
            )
        differences.append(gaps[0][0])
    return max(differences)


def _gaps(
    graph: Graph, session: onnxruntime.InferenceSession, images: Tensor, seed: int
) -> list[tuple[float, float]]:
    """For the first output and any score, its difference from torch's, and the most that rounding explains."""
    found, drawn = in_runtime(graph, session, images, seed)
    expected, nudged = in_torch(graph, images, drawn), []
    in_int8 = graph.rounds_activations or graph.preprocessor.describe().get("precision") == "int8"
    # A model may magnify int8's rounding by any factor. Torch shows by how much, unless it has noise of its own.
    if in_int8 and drawn and all(map(torch.allclose, expected, in_torch(graph, images, drawn))):
        for key in map(Key, range(_NUDGES)):
            others = [each + _NUDGE * key.fold(number).normal(each) for number, each in enumerate(drawn)]
            nudged.append(in_torch(graph, images, others))
    gaps, tolerances = [], _INT8_TOLERANCES if in_int8 else _TOLERANCES
    for at, output in enumerate(graph.model.graph.output[:2]):
        allowed = tolerances[output.name] * max(1, expected[at].abs().max().item())
        allowed += 2 * max((_gap(each, expected, at) for each in nudged), default=0)
        gaps.append((_gap(found, expected, at), allowed))
    return gaps


def _gap(found: list[Tensor], expected: list[Tensor], at: int) -> float:
    if found[at].shape != expected[at].shape:
        return np.inf
    differences = (found[at] - expected[at]).abs()
    if at == 0 and found[1:]:  # a score at its threshold may fall on either side, and then the other branch answers
        differences = differences[found[-1] == expected[-1]]
    return differences.max().item() if differences.numel() else 0


def session_with_draws(graph: Graph) -> onnxruntime.InferenceSession:
    """The graph itself, with its draws as further outputs: so one that makes its own noise can be checked too."""
    outputs, own = graph.model.graph.output, len(graph.model.graph.output)
    outputs.extend(onnx.ValueInfoProto(name=name) for name in graph.draws.values())
    try:
        return open_session(graph.model.SerializeToString())
    finally:
        del outputs[own:]


def in_runtime(
    graph: Graph, session: onnxruntime.InferenceSession, images: Tensor, seed: int
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and the draws of noise."""
    inputs = {IMAGES: images.numpy()}
    for noise in session.get_inputs()[1:]:
        sides = images.shape[2:] if isinstance(graph.purified_shape[2], str) else map(int, graph.purified_shape[2:])
        inputs[NOISE] = Key(seed).fold(NOISE).normal(torch.empty(len(images), *noise.shape[1:3], *sides)).numpy()
    with foreign_code():
        results = [*map(torch.from_numpy, session.run(None, inputs))]
    found, drawn = results[: len(graph.model.graph.output)], results[len(graph.model.graph.output) :]
    rows = [row.numpy().tobytes() for draw in drawn for row in draw if row.numel() > 1]
    if len(set(rows)) < len(rows):
        raise UnperturbError("it gave two images or two steps the same noise")
    return found, drawn


@torch.no_grad()
def in_torch(graph: Graph, images: Tensor, drawn: list[Tensor]) -> list[Tensor]:
    key = ReplayedKey(dict(zip(graph.draws, drawn, strict=True)), len(images))
    with foreign_code():  # a user's part may refuse a size that the trace did not show
        return [*graph.reference(images, key)]


def _images(*shape: int) -> Tensor:
    """Their spectrum falls with frequency, as a photo's does. Of two, one is dark and one looks attacked."""
    noise = Key(0).normal(torch.empty(shape))
    field = noise.cumsum(2).cumsum(3)
    images = 0.5 + 0.5 * field / field.abs().amax((1, 2, 3), keepdim=True)
    images[:-1] *= 0.3
    images[1:] += 8 / 255 * noise[1:].sign()
    return images.clamp(0, 1)
