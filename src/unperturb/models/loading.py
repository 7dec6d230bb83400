"""`load_classifier` and `load_denoiser`: each calls the reader of a spec's format, in the precision asked for."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unperturb._util.choices import imported, is_function
from unperturb._util.tensors import check_images, dtype_name
from unperturb.errors import UnperturbError, explained, foreign_code, require_extra, warn
from unperturb.models import (
    clip,
    paper_classifiers,
    paper_denoisers,
    timm_torchvision,
    torch_files,
    trained,
    vision_language,
)
from unperturb.models.architectures.int8 import in_int8
from unperturb.models.architectures.int8_layers import kernels_work
from unperturb.models.classifier import Colours, GraphInput, Pretrained, class_names, graph_classifier, normalise
from unperturb.models.specs import CHECKPOINTS, ONE_STEP, Spec, is_trained, loading_errors, locate, pinned, resolve
from unperturb.models.transformers import read_transformers
from unperturb.runtime.devices import choose_device, precision_of
from unperturb.runtime.modules import like, ordinary_modes
from unperturb.runtime.precision import (
    QUANTISED_BY_TORCH,
    Frozen,
    choose_dtype,
    float_twin,
    gradient_possible,
    has_int8,
    input_dtype,
    is_quantised,
    is_recurrent,
)

# The denoisers on which int8 was measured to cost about a point at most, and so is what "auto" means on a CPU.
_ONE_STEP_IN_INT8 = ("default@2", "small@1", "photo@1", "default@3", "small@2", "photo@2")
_SEVERAL_STEPS_IN_INT8 = ("diffusion@1", "google/ddpm-cifar10-32")


def load_classifier(
    spec: Spec,
    *,
    precision: str = "float32",
    device: str | torch.device | None = None,
    classes: clip.Lines | None = None,
    templates: clip.Lines | None = None,
    trust_code: bool = False,
    prompt: str | None = None,
) -> nn.Module:
    """Load a module from float NCHW images in [0, 1] to logits. It resizes and normalises them itself.

    Its `labels` are the class names or None, and if it states a size, `resize(images)` gives images of that size.
    A model for another task has the attribute `task`: "embed", "multilabel", "detect" or "segment".
    For a vision-language model, `model.texts(model(images))` gives the answers.

    Args:
        spec: The hub id or folder of a timm, transformers or open_clip model; `torchvision/NAME` or
            `open_clip/NAME`, each with an optional `.WEIGHTS`; an ONNX, TorchScript or .pt2 file; a file of
            weights, as in `weights.pt,arch=resnet18`; or `package.module:function` for a factory whose module
            takes images in [0, 1]. "wang2023-wrn-28-10" (for CIFAR-10) and "fare4-vit-b-32" (a CLIP) are
            published robust models. `size=`, `mean=`, `std=` and `channels=bgr` may follow it.
            docs/reference/inputs.md has the details.
        precision: "float32" gives the labels that the model gives elsewhere; "auto" is faster.
        device: By default CUDA, then MPS, then the CPU: the first that works.
        classes: For CLIP, a list of names, a text file of them, "cifar10", or "imagenet" (the default).
        templates: For CLIP, a list or a text file of prompts with `{}` for the name, or "imagenet" for
            OpenAI's 80. Both can also follow the spec, as in `open_clip/RN50,classes=cifar10`.
        trust_code: Whether to load TorchScript and .pt2 files, which can run code.
        prompt: For a vision-language model, what it is asked about each image.
    """
    given = {"classes": classes, "templates": templates, "prompt": prompt}
    prompts = {name: value for name, value in given.items() if value is not None}
    device = choose_device(device)
    dtype = choose_dtype(precision, device)
    with ordinary_modes(), loading_errors(spec, "classifier"):
        kind, source, options = resolve(spec, "classifier", trust_code, prompts)
        if kind == "factory":
            model = from_factory(source, precision, device)
            if "size" in options:
                graph = GraphInput(channels=_channels(options))
                model = graph_classifier(model, class_names(model), options, graph=graph)
            elif options:
                model = _Normalised(model, options)
        elif kind == "open_clip":
            model = clip.load_clip(source, options, dtype, device)
        elif kind == "transformers" and vision_language.is_generative(source):
            model = vision_language.load(source, options, dtype, device)
        elif kind in ("onnx", "torchscript", "pt2"):
            model = _load_graph(kind, source, options, device)
            if precision not in ("auto", "float32", precision_of(model)):
                warn(f"{source.name} runs in the precision that it was saved in, not in {precision}")
        else:
            model = _read_network(kind, source, options).as_classifier(options, dtype, device)
        if isinstance(source, Path) and not options.keys() & {"mean", "std"}:
            model.normalisation_is_assumed = True  # type: ignore[assignment]  # an evaluation then tries others
        if is_quantised(model):
            model.differentiable, model.gradients = False, QUANTISED_BY_TORCH  # type: ignore[assignment]
        return in_int8(model.eval()) if precision == "int8" != precision_of(model) else model.eval()


def _load_graph(kind: str, path: Path, options: Mapping[str, Any], device: torch.device) -> nn.Module:
    if kind != "onnx":
        return torch_files.load_program(kind, path, options, device)
    require_extra("onnx", "onnx", "onnxruntime", "onnx2pytorch", feature="it")
    from unperturb.models.onnx import load_onnx

    return load_onnx(path, options, device)


def _read_network(kind: str, source: Any, options: Mapping[str, Any]) -> Pretrained:
    match kind:
        case "trained":
            return trained.read_classifier(source)
        case "timm":
            return timm_torchvision.read_timm(source)
        case "torchvision":
            return timm_torchvision.read_torchvision(source)
        case "transformers":
            return read_transformers(source, options)
        case "published":
            from unperturb.models.downloads import fetched

            source = fetched(CHECKPOINTS[source])
    trained.refuse_lone_weights(source)
    stored = torch_files.read_state_dict(source)
    if "arch" in options:
        return timm_torchvision.from_architecture(stored, options)
    return paper_classifiers.recognise(stored, source)


def load_denoiser(
    spec: Spec | None = None, *, precision: str = "auto", device: str | torch.device | None = None
) -> nn.Module:
    """Load a module `denoiser(x, sigma)`: the unclipped estimate of clean from x = clean + sigma * noise.

    Clean pixels are in [-1, 1], and `sigma` is a float or one value an image.

    Args:
        spec: A bundled model, such as "default" or "robust"; a folder from `unperturb train`; the hub id or
            folder of a diffusers pixel-space UNet; a checkpoint file of EDM, score-SDE or guided-diffusion;
            or `package.module:function` for a factory of such a module.
        precision: "auto" is the fastest that suits the model and the hardware. The others are "int8", "float32",
            "bfloat16", "float16" and "float64". int8 needs an x86 CPU, and takes its ranges from synthetic images
            with noise near the denoiser's own sigma, or from 0.02 to 0.5. Far from those, compare it with float32.
        device: By default CUDA, then MPS, then the CPU: the first that works.
    """
    spec, device = ONE_STEP if spec is None else spec, choose_device(device)
    dtype = twin_dtype = choose_dtype(precision, device)
    if precision == "auto" and device.type == "cpu" and has_int8() and kernels_work():
        if pinned(spec) in (*_ONE_STEP_IN_INT8, *_SEVERAL_STEPS_IN_INT8):
            precision, dtype = "int8", torch.float32
        if pinned(spec) in _ONE_STEP_IN_INT8:  # stored runs took their gradients in float32
            twin_dtype = torch.float32
    with ordinary_modes(), loading_errors(spec, "denoiser"):
        kind, source, _ = resolve(spec, "denoiser")
        if kind == "factory":
            model = from_factory(source, precision, device)
        elif kind == "trained":
            model = trained.load_denoiser(source, dtype, device)
        elif kind == "checkpoint":
            model = paper_denoisers.load_checkpoint(source, dtype, device)
        elif kind == "published":
            from unperturb.models.downloads import fetched

            path = fetched(CHECKPOINTS[source])
            with explained(f"read {path}"):
                model = paper_denoisers.load_checkpoint(path, dtype, device)
        else:
            from unperturb.models.diffusers import load_diffusers  # whose library takes seconds to import

            model = load_diffusers(source, dtype, device)
        return in_int8(model.eval(), twin_dtype) if precision == "int8" else model.eval()


def suited_settings(denoiser: object) -> dict[str, Any]:
    """The settings of `one-shot` that a spec or a loaded denoiser was trained for. Most have none."""
    spec = ONE_STEP if denoiser is None else denoiser
    if not isinstance(spec, str | os.PathLike) or is_function(spec):
        return dict(getattr(spec, "suited_settings", {}))
    with explained(f"load the denoiser {spec}"):
        found = locate(spec)
        return {} if isinstance(found, Path) or not is_trained(found) else trained.stored_settings(found)


# Models that the user's own code builds.


def from_factory(spec: str, precision: str, device: torch.device) -> nn.Module:
    with imported(spec) as factory, foreign_code():
        module = factory()
    if not isinstance(module, nn.Module):
        raise UnperturbError(f"a factory must return a torch.nn.Module, not {type(module).__name__}")
    module = placed(module.eval().requires_grad_(False), precision, device)
    return _Recurrent(module) if device.type == "cuda" and is_recurrent(module) else module


def placed(module: Any, precision: str, device: torch.device | None) -> Any:
    """Moves or casts a user's module only when asked: which of its sums survive half precision is unknown."""
    if not isinstance(module, nn.Module):
        return module
    if precision == "auto":
        return module.to(device)
    dtype = choose_dtype(precision, device or torch.device("cpu"))
    if precision == "int8":
        return in_int8(module.to(device))
    module = float_twin(module, Frozen)  # another's quantised model must go on giving its own answers
    stored = module.state_dict().values()  # of which a quantised layer's are not all tensors
    weights = [weight for weight in stored if isinstance(weight, Tensor) and weight.is_floating_point()]
    if dtype.itemsize > 2 and any(weight.dtype != dtype for weight in weights):
        module = copy.deepcopy(module).to(dtype)  # the caller may go on using theirs
    return (module if dtype == torch.float32 else _InPrecision(module, dtype)).to(device)


class _Wrapper(nn.Module):
    """Stands for a user's module, with its attributes and its signature."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        for name in ("channels", "labels", "task", "differentiable", "gradients", "has_float_twin"):
            if hasattr(module, name):
                setattr(self, name, getattr(module, name))

    @property
    def __wrapped__(self) -> nn.Module:
        """Whose signature this one's `forward` has."""
        return self.module


def _channels(options: Mapping[str, Any]) -> int:
    return 1 if isinstance(mean := options.get("mean", options.get("std")), list) and len(mean) == 1 else 3


class _Normalised(_Wrapper):
    """The module may take grey images, so they stay grey unless the options tell the colours apart."""

    def __init__(self, module: nn.Module, options: Mapping[str, Any]) -> None:
        super().__init__(module)
        self._colours = Colours([0.0] * _channels(options), [1.0] * _channels(options)).amended(options)

    def fingerprint_settings(self) -> dict[str, Any]:
        return self._colours._asdict()

    def forward(self, images: Tensor, **key: Any) -> Any:
        check_images(images)
        mean, std, bgr = self._colours
        if images.shape[1] == 1 == len(set(mean)) == len(set(std)) and not bgr:
            mean, std = mean[:1], std[:1]
        return self.module(normalise(images, mean, std, bgr), **key)


class _Recurrent(_Wrapper):
    def forward(self, x: Tensor, *conditions: Any, **options: Any) -> Any:
        with gradient_possible(x, recurrent=True):
            return self.module(x, *conditions, **options)


class _InPrecision(_Wrapper):
    """Half precision by autocast, which leaves the weights alone; float64 by casting the input.

    After a later cast, such as `.half()`, it runs in the precision of that cast.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(module)
        self.dtype, self.precision, self._loaded_in = dtype, dtype_name(dtype), input_dtype(module)

    def forward(self, x: Tensor, *conditions: Any, **options: Any) -> Any:
        if (dtype := input_dtype(self.module)) != self._loaded_in:
            return like(self.module(x.to(dtype), *conditions, **options), x)
        if self.dtype == torch.float64:
            return like(self.module(x.double(), *conditions, **options), x)
        with torch.autocast(x.device.type, self.dtype):
            return like(self.module(x, *conditions, **options), x)
