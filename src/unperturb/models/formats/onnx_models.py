"""Loads an ONNX file. The libraries that it needs are an extra, so they are imported only here."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError, explained, foreign_code, require_extra
from unperturb.keys import Key
from unperturb.models.formats.graph_inputs import graph_preprocessing
from unperturb.models.formats.preprocessing_options import at_size
from unperturb.models.formats.request import ModelRequest

if TYPE_CHECKING:
    pass

# Tried in turn on a graph that declares no size. Some of those still take only one.
_TRIAL_SIDES = (64, 224, 32, 28)


def load_onnx(request: ModelRequest[Path]) -> nn.Module:
    require_extra("onnx", "onnx", "onnxruntime", "onnx2pytorch", feature="it")
    import onnx

    from unperturb.models.formats.onnx_classifier import AnySizeOnnxClassifier, OnnxClassifier
    from unperturb.models.formats.onnx_network import OnnxNetwork

    with explained("read it as ONNX"), foreign_code():
        model = onnx.load(request.source, format="protobuf")  # with any weights that it keeps beside it
        content = model.SerializeToString()
    if model.producer_name == "unperturb" and [output.name for output in model.graph.output] == ["purified"]:
        raise UnperturbError("it holds only a purifier. Export it with --classifier to get a model that classifies")
    network = OnnxNetwork(content, request.device)
    size, mean, std = graph_preprocessing(network.input, request)
    classifier: OnnxClassifier | AnySizeOnnxClassifier
    if size is None:
        classifier = AnySizeOnnxClassifier(network, mean, std, _labels(model))
    else:
        classifier = OnnxClassifier(network, at_size(size, mean, std), _labels(model))
    if obstacle := _convert(classifier, model, size, request.device):
        network.converted, network.obstacle = None, obstacle
    return classifier


def _convert(classifier: Any, model: Any, size: tuple[int, int] | None, device: torch.device) -> str | None:
    """Gives the classifier's network its conversion, and returns what is wrong with that, if anything is."""
    from unperturb.models.formats.onnx_classifier import mismatch, missing_gradient
    from unperturb.models.formats.onnx_conversion import convert

    network = classifier.network
    if not network.dtype.is_floating_point:
        return "it takes whole numbers"
    try:
        network.converted = convert(model).to(device)
    except UnperturbError as error:
        return f"it does not convert to torch ({error})"
    x = _trial_input(classifier, size)
    return mismatch(network, x) or mismatch(network, x[:1]) or missing_gradient(network, x[:1])


def _trial_input(classifier: Any, size: tuple[int, int] | None) -> Tensor:
    """Two images of noise, as the network sees them, at a size that ONNX Runtime accepts."""
    problems = []
    for sides in [size] if size else [(side, side) for side in _TRIAL_SIDES]:
        x = classifier.network_input(Key(0).normal(torch.empty(2, 3, *sides)).sigmoid())
        try:
            classifier.network.in_runtime(x, Key(0))
        except UnperturbError as error:
            problems.append(error)
        else:
            return x
    raise UnperturbError(
        f"{problems[0]}. If it takes another size, add that to its name, as in model.onnx,size=299"
    )


def _labels(model: Any) -> list[str] | None:
    """The class names that `export` records, as a JSON list in the metadata."""
    with suppress(ValueError, RecursionError):
        labels = json.loads(next((entry.value for entry in model.metadata_props if entry.key == "labels"), ""))
        if isinstance(labels, list):
            return [str(label) for label in labels]
    return None
