"""The whole graph: the classifier's resizing, the method traced as it is, and the classifier."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torchvision.transforms import Normalize, v2

from unperturb.attacks.threat import whole_levels
from unperturb.defences.adapter import as_preprocessor
from unperturb.defences.base import Defence, Defended
from unperturb.deploy.models import as_purifier
from unperturb.deploy.onnx.operators import in_real_arithmetic, resize
from unperturb.deploy.onnx.tracing import (
    Applied,
    Shape,
    define,
    draw_afresh,
    draw_from_input,
    inlined,
    open_call,
    open_calls,
    refuse_other_scales,
    trace,
    tracing_key,
)
from unperturb.deploy.onnx.wrapping import linked, taking_logits_from_inside, with_users_graphs
from unperturb.deploy.options import PRODUCER
from unperturb.errors import UnperturbError, causes, explained, foreign_code, summary
from unperturb.keys import Key
from unperturb.models.architectures.int8 import with_rounding_laid_out
from unperturb.models.classifier import Classifier
from unperturb.options import LARGEST_SIDE
from unperturb.purify.denoisers import Preconditioned, Scalings
from unperturb.purify.guides import Contrast, Guide, Recombination
from unperturb.purify.noise import ManiNoise, Noise, Rings
from unperturb.purify.preprocessor import Preprocessor
from unperturb.purify.purifier import Purifier
from unperturb.purify.tiling import Tiled, Windowed
from unperturb.runtime.modules import with_attributes, with_parts

Size = tuple[int, int]
IMAGES, PURIFIED, LOGITS, SCORE, FLAGGED = "images", "purified", "logits", "score", "flagged"
_FREE: Shape = ("height", "width")
_IR_VERSION = 8  # opset 18's own; the exporter's newer one would only shut out older runtimes
_LARGEST_FILE = 2**31 - 2**26  # protobuf's limit, less room for the nodes
_SLACK = 0.25  # outside [0, 1], as the library allows
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Graph:
    """An ONNX model, and what it takes to check it.

    Attributes:
        preprocessor: The method as it runs at this size.
        shape: That of the images.
        purified_shape: Theirs when they are purified, which is after any resizing.
        draws: The name of the tensor that holds each draw of noise.
        reference: The same computation in torch, from images and a key to the outputs in their order.
        rounds_activations: Whether it holds a quantised graph of the user's.
    """

    model: onnx.ModelProto
    preprocessor: Preprocessor
    shape: Shape
    purified_shape: Shape
    draws: dict[int, str]
    reference: Callable[[Tensor, Key], tuple[Tensor, ...]]
    rounds_activations: bool = False


def parts_of(method: Preprocessor | Defence) -> tuple[Preprocessor, Defence | None]:
    """Its part from images to images, and itself if it gives a model's answers."""
    if isinstance(method, Preprocessor):
        return method, None
    if not isinstance(method, Defended):
        raise UnperturbError("a method must turn images into images to be exported")
    return as_preprocessor(method.purifier), method


def build_graph(method: Preprocessor | Defence, *, size: Size | None = None, noise_input: bool = False) -> Graph:
    """`method` is on the CPU, in float32 or int8. Without `size`, the sides are free where they can be."""
    preprocessor, defence = parts_of(method)
    defence, users = (None, []) if defence is None else with_users_graphs(defence)
    if (weights := sum(weight.nbytes for weight in method.parameters())) > _LARGEST_FILE:
        raise UnperturbError(f"the weights take {weights / 1e9:.1f} GB, and one ONNX file holds at most 2 GB")

    sized = defence.classifier if defence is not None and isinstance(defence.classifier, Classifier) else None
    purified_size = size if sized is None else sized.preprocessing.size
    if purifier := as_purifier(preprocessor):
        preprocessor, purified_size = _for_one_size(purifier, purified_size)
        channels = getattr(preprocessor.denoiser, "channels", 3)
    else:
        preprocessor.check_exportable()
        channels = getattr(preprocessor.network, "channels", 3 if sized is None else len(sized.preprocessing.mean))
    shape: Shape = ("batch", channels, *((purified_size if sized is None else size) or _FREE))
    purified_shape: Shape = ("batch", channels, *(purified_size or _FREE))
    outputs = [PURIFIED] if defence is None else [LOGITS, SCORE, FLAGGED] if defence.screens else [LOGITS]
    defence = defence and with_attributes(defence, purifier=preprocessor)
    if defence is not None:  # a gate or a guard learns from real outputs whether they are probabilities
        with torch.no_grad(), suppress(UnperturbError), foreign_code():  # the trace explains a model that fails
            trial = Key(0).normal(torch.empty(1, channels, *(purified_size or (64, 64)))).sigmoid()
            defence.model_logits(trial, Key(0))
            if defence.unprotected_part:
                defence.decide(trial, Key(0))
    if defence is not None and users:  # which so learn the widths of their outputs
        with torch.no_grad(), explained("run the ONNX model"), foreign_code():
            defence.decide(trial, Key(0))

    # A gate's thresholds were set on images that were rounded to 8 bits after their resizing.
    run = partial(_outputs, rounded=SCORE in outputs and shape != purified_shape)
    parts = _TraceableParts(purified_shape)
    try:
        traced = parts.preprocessor(preprocessor)
        around = defence and with_attributes(defence, **_traceable_classifiers(defence) | {"purifier": traced})
        around = around and taking_logits_from_inside(around)
        whole = partial(run, traced, around, sized and partial(resize, sized.preprocessing))
        module = Applied(lambda x: whole(x, tracing_key()), around or traced)
        # DiffPure's steps each have a factor near one, and dropping those adds up.
        model = trace(module, {IMAGES: shape}, *outputs, rewrite=False)
    except UnperturbError as error:
        hint = "" if purified_size else " If a part of your own takes one size only, give --size."
        raise UnperturbError(f"this model cannot be exported: {_reason(error).rstrip('.')}.{hint}") from error
    parts.link(model)
    draws = draw_from_input(model, purified_shape) if noise_input else draw_afresh(model)
    if noise_input and not draws:
        raise UnperturbError("this method adds no noise: leave out --noise-input")
    refuse_other_scales(model, -_SLACK, 1 + _SLACK)
    model.ir_version = _IR_VERSION
    model = linked(model, users)
    _declare(model, shape)
    reference = partial(run, preprocessor, defence, sized and sized.resize)
    is_quantised = any(each.is_quantised for each in users)
    return Graph(inlined(model), preprocessor, shape, purified_shape, draws, reference, is_quantised)


def _for_one_size(purifier: Purifier, size: Size | None) -> tuple[Purifier, Size | None]:
    """With the noise and the one denoiser that it picks, and any size that it needs. A free size is a photo's."""
    rounds, denoiser = purifier.rounds, purifier.denoiser
    parts = [part for each in rounds for part in (each.noise, *each.guides)]
    if rounds[0].resize:
        raise UnperturbError("a method with resize cannot be exported: leave that setting out")
    if len(rounds) > 1 and any(each.adaptive for each in rounds):
        raise UnperturbError("an adaptive round can be exported only as the method's one round")
    if any(isinstance(part, Contrast) for part in parts):
        raise UnperturbError(
            "cgdm cannot be exported: each step differentiates a classifier, and ONNX Runtime takes no "
            "gradients. diffpure is the same method without that guide"
        )
    if size is None and isinstance(denoiser, Tiled) and not isinstance(denoiser, Windowed):
        size = denoiser.size
    if size is None and any(isinstance(part, ManiNoise | Recombination) for part in parts):
        raise UnperturbError(
            "a method that works on frequencies is exported for one size: give it, as in --size 224"
        )
    sides = size or (LARGEST_SIDE, LARGEST_SIDE)
    picked = denoiser.pick(*sides) if hasattr(denoiser, "pick") else denoiser
    return with_attributes(purifier.for_size(*sides), denoiser=picked), size


def _outputs(
    preprocessor: Preprocessor,
    defence: Defence | None,
    resized: Callable[[Tensor], Tensor] | None,
    images: Tensor,
    key: Key,
    *,
    rounded: bool,
) -> tuple[Tensor, ...]:
    if defence is None:
        return (preprocessor(images, key=key),)
    images = resized(images) if resized else images
    decision = defence.decide(whole_levels(images) if rounded else images, key)
    if not isinstance(decision.outputs, Tensor):
        raise UnperturbError(f"it must return one tensor, not {type(decision.outputs).__name__}")
    return tuple(each for each in (decision.outputs, decision.score, decision.flagged) if each is not None)


def _reason(error: BaseException) -> str:
    """The first line of the first cause. The exporter wraps that in pages of advice for its developers."""
    if any(isinstance(cause, GuardOnDataDependentSymNode) for cause in causes(error)):
        return (
            "it branches on the values of a tensor. If that is torchvision's function normalize, use the module "
            "Normalize instead"
        )
    while error.__cause__ is not None:
        error = error.__cause__
    return summary(Exception(str(error).strip().partition("\n")[0] or error))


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
    model.producer_name, model.producer_version = PRODUCER, version("unperturb")


def _traceable_classifiers(defence: Defence) -> dict[str, nn.Module]:
    """Those among its parts. A guard, for one, may resize the images again."""
    parts = {name: with_parts(part, _traceable_normalise) for name, part in defence.named_children()}
    return {
        name: with_attributes(part, resize=partial(resize, part.preprocessing))
        if isinstance(part, Classifier)
        else part
        for name, part in parts.items()
    }


def _traceable_normalise(part: nn.Module) -> nn.Module | None:
    """torchvision's first version tests its deviations in a tensor, whose values a trace does not have."""
    if type(part) is not Normalize:
        return None
    return v2.Normalize(*(torch.as_tensor(each).flatten().tolist() for each in (part.mean, part.std)))


class _TraceableParts:
    """Makes traceable copies that purify images of `shape`. After the trace, `link` defines their open calls."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._bodies: dict[str, onnx.ModelProto] = {}
        self._guides: list[Recombination] = []
        self._scalings: Callable[[Tensor], Scalings] | None = None

    def preprocessor(self, preprocessor: Preprocessor) -> Preprocessor:
        """One without rounds is traced as it is."""
        if (purifier := as_purifier(preprocessor)) is None:
            return preprocessor
        rounds = [
            replace(each, noise=self._noise(each.noise), guides=[*map(self._guide, each.guides)])
            for each in purifier.rounds
        ]
        adapted = next((each.sigmas[0] for each in rounds if purifier.adapts(each, torch.empty(0))), None)
        return Purifier(self._with_remover(with_rounding_laid_out(purifier.denoiser), adapted), rounds)

    def link(self, model: onnx.ModelProto) -> None:
        for number, node in enumerate(open_calls(model, "Denoise")):
            assert self._scalings is not None
            sigma = torch.tensor([node.attribute.pop().f], dtype=torch.float64).clamp_min(1e-8)
            values, name = torch.cat(self._scalings(sigma)).float().numpy(), f"scalings.{number}"
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
            node.input.append(name)
        for name, body in self._bodies.items():
            if open_calls(model, name):
                define(model, name, body)

    @property
    def _size(self) -> Size:
        return int(self._shape[2]), int(self._shape[3])

    def _with_remover(self, denoiser: Any, adapted: float | None) -> Any:
        stand_in = self._denoiser(denoiser) if adapted is None else self._at_two_levels(denoiser, adapted)
        if (remover := getattr(denoiser, "remover", None)) is None:
            return stand_in
        self._bodies["Remove"] = trace(Applied(self._remover(remover), remover), {"x": self._shape}, "attack")
        whole: Any = Applied(stand_in, denoiser)
        whole.remover = lambda x: open_call("Remove", x)
        whole.sigma_factors = getattr(denoiser, "sigma_factors", None)
        whole.remover_limit = getattr(denoiser, "remover_limit", None)
        return whole

    def _at_two_levels(self, denoiser: Any, sigma: float) -> Any:
        """For an adaptive round, whose one call gives each image its own sigma."""
        inner = denoiser.denoiser if isinstance(denoiser, Tiled) else denoiser
        if isinstance(inner, Preconditioned):
            levels = sigma * torch.tensor(sorted(denoiser.sigma_factors(torch.empty(0))), dtype=torch.float64)
            (low, high), middle = torch.stack(inner.scalings(levels)).float().split(1, 1), float(levels.mean())
            inner = with_attributes(inner, scalings=lambda each: Scalings(*torch.where(each > middle, high, low)))
        return self._tiled_like(denoiser, inner)

    def _remover(self, remover: Any) -> Callable[[Tensor], Tensor]:
        if not isinstance(remover, Tiled):
            return remover
        whole = self._tiled_like(remover, remover.denoiser)
        return lambda x: whole(x, 0.0)

    def _denoiser(self, denoiser: Any) -> Any:
        inner = denoiser.denoiser if isinstance(denoiser, Tiled) else denoiser
        if not isinstance(inner, Preconditioned):  # a user's own may do anything with sigma: each call is traced
            return self._tiled_like(denoiser, inner)
        # Sigma reaches the function as its scalings, because some conventions look those up in NumPy.
        given: list[Tensor] = []
        scaled = with_attributes(
            inner, scalings=lambda sigma: Scalings(*given.pop()[:, None].expand(-1, sigma.shape[0]))
        )
        whole = self._tiled_like(denoiser, scaled)

        def denoise(x: Tensor, scalings: Tensor) -> Tensor:
            given.append(scalings)
            return whole(x, 1.0)

        inputs = {"x": self._shape, "scalings": [len(Scalings._fields)]}
        self._bodies["Denoise"], self._scalings = trace(Applied(denoise, whole), inputs, "estimate"), inner.scalings
        return lambda x, sigma: open_call("Denoise", x, sigma=float(sigma))

    def _tiled_like(self, denoiser: Any, inner: Any) -> Any:
        """With a free size, a denoiser that tiles only to bound its memory sees the image whole."""
        if not isinstance(denoiser, Tiled) or (isinstance(denoiser, Windowed) and isinstance(self._shape[2], str)):
            return inner
        covers = denoiser.covers(torch.empty(0, 0, *self._size))
        return with_attributes(denoiser, denoiser=inner, covers=lambda x: covers)

    def _noise(self, noise: Noise) -> Noise:
        if type(noise) is not ManiNoise:
            return noise
        rings = Rings(*self._size, noise.bands, _CPU)
        adapt = in_real_arithmetic(lambda white, image: noise.adapt(white, image, rings))
        return lambda image, key: adapt(key.normal(image), image)

    def _guide(self, guide: Guide) -> Guide:
        if type(guide) is not Recombination:
            return guide
        if guide not in self._guides:
            self._guides.append(guide)
        if (name := f"Recombine{self._guides.index(guide)}") not in self._bodies:
            disc = guide.disc(*self._size, _CPU)
            body = Applied(in_real_arithmetic(lambda estimate, image: guide.displacement(estimate, image, disc)))
            self._bodies[name] = trace(body, {"estimate": self._shape, "image": self._shape}, "displacement")
        return lambda step: open_call(name, step.estimate, step.image)
