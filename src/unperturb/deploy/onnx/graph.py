"""The whole graph: the classifier's resizing, the method traced as it is, and the classifier."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import onnx
from torch import Tensor, nn

from unperturb.attacks.threat import whole_levels
from unperturb.defences.adapter import as_preprocessor
from unperturb.defences.defended import Defended
from unperturb.deploy.onnx.noise import draw_afresh, draw_from_input, tracing_key
from unperturb.deploy.onnx.traceable import TraceableParts
from unperturb.deploy.onnx.tracing import Applied, Shape, inlined, trace
from unperturb.deploy.options import PRODUCER
from unperturb.errors import UnperturbError, summary
from unperturb.evaluation.options import LARGEST_SIDE
from unperturb.keys import Key
from unperturb.models.architectures.classifier import Classifier
from unperturb.purify.guides import Recombination
from unperturb.purify.noise import ManiNoise
from unperturb.purify.preprocessor import Preprocessor
from unperturb.purify.tiling import Tiled, Windowed
from unperturb.runtime.modules import with_attributes

IMAGES, PURIFIED, LOGITS, SCORE, FLAGGED = "images", "purified", "logits", "score", "flagged"
_FREE: Shape = ("height", "width")
_IR_VERSION = 8  # opset 18's own; the exporter's newer one would only shut out older runtimes
_LARGEST_FILE = 2**31 - 2**26  # protobuf's limit, less room for the nodes


@dataclass(frozen=True)
class Graph:
    """An ONNX model, and what it takes to check it.

    Attributes:
        preprocessor: The method as it runs at this size.
        shape: That of the images.
        purified_shape: Theirs when they are purified, which is after any resizing.
        draws: The name of the tensor that holds each draw of noise.
        reference: The same computation in torch, from images and a key to the outputs in their order.
    """

    model: onnx.ModelProto
    preprocessor: Preprocessor
    shape: Shape
    purified_shape: Shape
    draws: dict[int, str]
    reference: Callable[[Tensor, Key], tuple[Tensor, ...]]


def build_graph(
    method: Preprocessor | Defended, *, size: tuple[int, int] | None = None, noise_input: bool = False
) -> Graph:
    """`method` is on the CPU, in float32 or int8. Without `size`, the sides are free where they can be."""
    defence = method if isinstance(method, Defended) else None
    preprocessor = as_preprocessor(method if defence is None else defence.purifier)
    sized = defence.classifier if defence is not None and isinstance(defence.classifier, Classifier) else None
    _refuse_what_cannot_fit(preprocessor, method)
    if noise_input and preprocessor.random is False:
        raise UnperturbError("this method adds no noise: leave out --noise-input")

    purified_size = sized.preprocessing.size if sized is not None else size or _needed_size(preprocessor)
    preprocessor = _for_size(preprocessor, purified_size)
    channels = _channels(preprocessor, sized)
    shape: Shape = ("batch", channels, *((purified_size if sized is None else size) or _FREE))
    purified_shape: Shape = ("batch", channels, *(purified_size or _FREE))
    method = preprocessor if defence is None else with_attributes(defence, purifier=preprocessor)
    outputs = [PURIFIED] if defence is None else [LOGITS, SCORE, FLAGGED] if defence.screens else [LOGITS]

    # A gate's thresholds were set on images that were rounded to 8 bits after their resizing.
    run = partial(_outputs, rounded=SCORE in outputs and shape != purified_shape)
    parts = TraceableParts(purified_shape)
    try:
        traced = parts.defence(method) if isinstance(method, Defended) else parts.preprocessor(method)
        whole = partial(run, traced, sized and parts.resizer(sized, shape))
        # DiffPure's steps each have a factor near one, and dropping those adds up.
        model = trace(Applied(lambda x: whole(x, tracing_key()), traced), {IMAGES: shape}, *outputs, rewrite=False)
    except UnperturbError as error:
        hint = "" if purified_size else " If a part of your own takes one size only, give --size."
        if any(hasattr(part, "checked_on") for part in method.modules()):
            hint = " Few models that come from ONNX files can be. Export the purifier alone, and run it first."
        raise UnperturbError(f"this model cannot be exported: {_reason(error).rstrip('.')}.{hint}") from error
    parts.link(model)
    draws = draw_from_input(model, purified_shape) if noise_input else draw_afresh(model)
    _declare(model, shape)
    return Graph(
        inlined(model), preprocessor, shape, purified_shape, draws, partial(run, method, sized and sized.resize)
    )


def _outputs(
    method: Preprocessor | Defended,
    resize: Callable[[Tensor], Tensor] | None,
    images: Tensor,
    key: Key,
    *,
    rounded: bool,
) -> tuple[Tensor, ...]:
    if not isinstance(method, Defended):
        return (_one_tensor(method(images, key=key)),)
    images = resize(images) if resize else images
    decision = method.decide(whole_levels(images) if rounded else images, key)
    screening = () if decision.score is None or decision.flagged is None else (decision.score, decision.flagged)
    return _one_tensor(decision.outputs), *screening


def signature(graph: Graph) -> str:
    """Such as "images (batch, 3, height, width) -> logits (batch, 10)"."""

    def text(value: onnx.ValueInfoProto) -> str:
        lengths = (str(axis.dim_param or axis.dim_value) for axis in value.type.tensor_type.shape.dim)
        return f"{value.name} ({', '.join(lengths)})"

    return " -> ".join(", ".join(map(text, side)) for side in (graph.model.graph.input, graph.model.graph.output))


def _refuse_what_cannot_fit(preprocessor: Preprocessor, whole: nn.Module) -> None:
    preprocessor.check_exportable()
    if (weights := sum(weight.nbytes for weight in whole.parameters())) > _LARGEST_FILE:
        raise UnperturbError(f"the weights take {weights / 1e9:.1f} GB, and one ONNX file holds at most 2 GB")


def _one_tensor(returned: object) -> Tensor:
    if not isinstance(returned, Tensor):
        raise UnperturbError(f"it must return one tensor, not {type(returned).__name__}")
    return returned


def _channels(preprocessor: Preprocessor, classifier: Classifier | None) -> int:
    """The denoiser's. A method without one takes its network's, or else the classifier's."""
    if preprocessor.rounds:
        return getattr(preprocessor.denoiser, "channels", 3)
    return getattr(preprocessor.network, "channels", len(classifier.preprocessing.mean) if classifier else 3)


def _needed_size(preprocessor: Preprocessor) -> tuple[int, int] | None:
    if not preprocessor.rounds:
        return None
    if isinstance(preprocessor.denoiser, Tiled) and not isinstance(preprocessor.denoiser, Windowed):
        return preprocessor.denoiser.size
    parts = [part for each in preprocessor.rounds for part in (each.noise, *each.guides)]
    if any(isinstance(part, ManiNoise | Recombination) for part in parts):
        raise UnperturbError(
            "a method that works on frequencies is exported for one size: give it, as in --size 224"
        )
    return None


def _for_size(preprocessor: Preprocessor, size: tuple[int, int] | None) -> Preprocessor:
    """With the noise and the one denoiser that it would pick. A free size is taken to be a photo's."""
    sides = size or (LARGEST_SIDE, LARGEST_SIDE)
    preprocessor = preprocessor.for_size(*sides)
    if (pick := getattr(getattr(preprocessor, "denoiser", None), "pick", None)) is None:
        return preprocessor
    return with_attributes(preprocessor, denoiser=pick(*sides))


def _reason(error: BaseException) -> str:
    """The first line of the first cause. The exporter wraps that in pages of advice for its developers."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0]
    return (
        "it branches on the values of a tensor" if "data-dependent" in line else summary(Exception(line or error))
    )


def _declare(model: onnx.ModelProto, shape: Shape) -> None:
    output, *screening = model.graph.output
    lengths = [axis.dim_value or None for axis in output.type.tensor_type.shape.dim]
    if output.name == LOGITS and len(lengths) != 2:
        raise UnperturbError("the classifier must return a tensor of logits, one row an image")
    for value, declared in (
        (model.graph.input[0], shape),
        (output, (shape[0], lengths[1]) if output.name == LOGITS else shape),
        *((each, shape[:1]) for each in screening),
    ):
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, declared))
    model.ir_version = _IR_VERSION
    model.producer_name, model.producer_version = PRODUCER, version("unperturb")
