"""The whole graph: the method traced as it is, and the classifier behind it."""

from dataclasses import dataclass
from importlib.metadata import version

import onnx
from torch import Tensor, nn

from unperturb._util.errors import UnperturbError, summary
from unperturb.config.deploy import PRODUCER
from unperturb.defences.defended import Defended
from unperturb.defences.diffusion.guides import Recombination
from unperturb.defences.diffusion.noises import ManiNoise
from unperturb.defences.preprocessor import Preprocessor
from unperturb.deploy.onnx.noise import draw_afresh, draw_from_input, tracing_key
from unperturb.deploy.onnx.stand_ins import StandIns
from unperturb.deploy.onnx.tracing import Applied, Shape, trace
from unperturb.diffusion.tiling import Tiled, Windowed
from unperturb.models.architectures.classifier import Classifier

IMAGES, PURIFIED, LOGITS = "images", "purified", "logits"
_IR_VERSION = 8  # opset 18's own; the exporter's newer one would only shut out older runtimes
_LARGEST_FILE = 2**31 - 2**26  # protobuf's limit, less room for the nodes


@dataclass(frozen=True)
class Graph:
    """`shape` is that of the images, and `draws` names the tensor that holds each draw of noise."""

    model: onnx.ModelProto
    shape: Shape
    draws: dict[int, str]


def build_graph(
    preprocessor: Preprocessor,
    classifier: nn.Module | None = None,
    *,
    size: tuple[int, int] | None = None,
    noise_input: bool = False,
) -> Graph:
    """Both modules are in float32 on the CPU. Without `size`, the height and width are free where they can be."""
    _refuse_what_cannot_fit(preprocessor, classifier)
    if noise_input and preprocessor.random is False:
        raise UnperturbError("this method adds no noise: leave out --noise-input")
    size = size or _needed_size(preprocessor, classifier)
    sides: tuple[int | str, ...] = size or ("height", "width")
    shape: tuple[int | str, ...] = ("batch", _channels(preprocessor, classifier), *sides)
    parts = StandIns(shape)
    try:
        traced: nn.Module = parts.preprocessor(preprocessor)
        if classifier is not None:
            traced = Defended(traced, parts.classifier(classifier))
        whole = Applied(lambda images: _one_tensor(traced(images, key=tracing_key())), traced)
        # DiffPure's steps each have a factor near one, and dropping those adds up.
        model = trace(whole, {IMAGES: shape}, PURIFIED if classifier is None else LOGITS, rewrite=False)
    except UnperturbError as error:
        hint = "" if size else " If a part of your own takes one size only, give --size."
        raise UnperturbError(f"this model cannot be exported: {_reason(error).rstrip('.')}.{hint}") from error
    parts.link(model)
    draws = draw_from_input(model, shape) if noise_input else draw_afresh(model)
    _declare(model, shape, gives_images=classifier is None)
    return Graph(model, shape, draws)


def signature(graph: Graph) -> str:
    """Such as "images (batch, 3, height, width) -> logits (batch, 10)"."""

    def text(value: onnx.ValueInfoProto) -> str:
        lengths = (str(axis.dim_param or axis.dim_value) for axis in value.type.tensor_type.shape.dim)
        return f"{value.name} ({', '.join(lengths)})"

    return f"{', '.join(map(text, graph.model.graph.input))} -> {text(graph.model.graph.output[0])}"


def _refuse_what_cannot_fit(preprocessor: Preprocessor, classifier: nn.Module | None) -> None:
    preprocessor.check_exportable()
    weights = sum(
        weight.nbytes for weight in nn.ModuleList([preprocessor, classifier or nn.Identity()]).parameters()
    )
    if weights > _LARGEST_FILE:
        raise UnperturbError(f"the weights take {weights / 1e9:.1f} GB, and one ONNX file holds at most 2 GB")


def _one_tensor(returned: object) -> Tensor:
    if not isinstance(returned, Tensor):
        raise UnperturbError(f"it must return one tensor, not {type(returned).__name__}")
    return returned


def _channels(preprocessor: Preprocessor, classifier: nn.Module | None) -> int:
    """The denoiser's. A method without one takes its network's, or else the classifier's."""
    if preprocessor.rounds:
        return getattr(preprocessor.denoiser, "channels", 3)
    usual = len(classifier.preprocessing.mean) if isinstance(classifier, Classifier) else 3
    return getattr(preprocessor.network, "channels", usual)


def _needed_size(preprocessor: Preprocessor, classifier: nn.Module | None) -> tuple[int, int] | None:
    if not preprocessor.rounds:
        return None
    if isinstance(preprocessor.denoiser, Tiled) and not isinstance(preprocessor.denoiser, Windowed):
        return preprocessor.denoiser.size
    parts = [part for each in preprocessor.rounds for part in (each.noise, *each.guides)]
    if not any(isinstance(part, ManiNoise | Recombination) for part in parts):
        return None
    if isinstance(classifier, Classifier):
        return classifier.preprocessing.size
    raise UnperturbError("a method that works on frequencies is exported for one size: give it, as in --size 224")


def _reason(error: BaseException) -> str:
    """The first line of the first cause. The exporter wraps that in pages of advice for its developers."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0]
    return (
        "it branches on the values of a tensor" if "data-dependent" in line else summary(Exception(line or error))
    )


def _declare(model: onnx.ModelProto, shape: Shape, *, gives_images: bool) -> None:
    (output,) = model.graph.output
    lengths = [axis.dim_value or None for axis in output.type.tensor_type.shape.dim]
    if not gives_images and len(lengths) != 2:
        raise UnperturbError("the classifier must return a tensor of logits, one row an image")
    for value, declared in (
        (model.graph.input[0], shape),
        (output, shape if gives_images else (shape[0], lengths[1])),
    ):
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, declared))
    model.ir_version = _IR_VERSION
    model.producer_name, model.producer_version = PRODUCER, version("unperturb")
