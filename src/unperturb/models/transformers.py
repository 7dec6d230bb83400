"""Classifiers, backbones and detectors from transformers."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from unperturb._util.tensors import antialiased, at_least_float32
from unperturb.errors import UnperturbError, foreign_code, require_extra, warn
from unperturb.models.classifier import Classifier, Preprocessing, Pretrained
from unperturb.models.specs import CONFIG, Repository


def read_transformers(repository: Repository, options: Mapping[str, Any]) -> Pretrained:
    require_extra("transformers", "transformers", feature="it")
    import transformers

    config = without_provenance(repository.config(CONFIG) or {})
    saved_as = config.get("architectures")
    architecture = str(saved_as[0]) if isinstance(saved_as, list) and saved_as else ""
    task: str | None
    if architecture.endswith("ForObjectDetection"):
        task, loader = "detect", transformers.AutoModelForObjectDetection
    elif architecture.endswith(("Model", "Backbone")):
        task, loader = "embed", transformers.AutoModel
    else:
        task = "multilabel" if config.get("problem_type") == "multi_label_classification" else None
        loader = transformers.AutoModelForImageClassification
    with foreign_code():
        model, loading = loader.from_pretrained(repository.name, trust_remote_code=False, output_loading_info=True)
    require_all_weights(
        _as_backbone(model, loading["missing_keys"]) if task == "embed" else loading["missing_keys"]
    )
    with foreign_code():
        processor = transformers.AutoImageProcessor.from_pretrained(repository.name, trust_remote_code=False)
    preprocessing = measured_preprocessing(processor)
    if task == "embed":
        return Pretrained(_Embeddings(model), preprocessing, None, task, config)
    labels = [model.config.id2label.get(index, str(index)) for index in range(model.config.num_labels)]
    if task != "detect":
        return Pretrained(_Logits(model), preprocessing, labels, task, config)
    whole = replace(preprocessing, resize=preprocessing.size)  # a crop would shift the boxes
    detector = Pretrained(_Detections(model, len(labels)), whole, labels, task, config)
    if "size" in options or not (longest := processor.size.get("longest_edge")):
        return detector
    return replace(detector, wrapper=partial(Detector, longest=longest))


def without_provenance(config: Mapping[str, Any]) -> dict[str, Any]:
    """A library's config without the notes on where, and by which version, it was saved."""
    return {
        name: without_provenance(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not name.startswith("_") and name != "transformers_version"
    }


def require_all_weights(missing_keys: Iterable[str]) -> None:
    """transformers and diffusers fill a missing tensor with random numbers, and only log it."""
    if missing := sorted(missing_keys):
        raise UnperturbError(f"its weights lack {len(missing)} tensors, such as {missing[0]}")


def _as_backbone(model: Any, missing_keys: list[str]) -> list[str]:
    """Removes what would make embeddings random: a pooling layer that was never saved, and MAE's masking.

    It returns the keys that are still missing.
    """
    missing = [name for name in missing_keys if not name.startswith("pooler.")]
    if len(missing) < len(missing_keys):
        model.pooler = None
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0
    return missing


# Each task's output as one tensor.


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(pixel_values=x).logits


class _Embeddings(nn.Module):
    """The model's pooled output. Without one, its first token, or the mean of its last feature map."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        # A model of both images and text cannot be called on images alone.
        output = getattr(self.model, "get_image_features", self.model)(pixel_values=x)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        hidden = output.last_hidden_state
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))


class _Detections(nn.Module):
    def __init__(self, model: nn.Module, classes: int) -> None:
        super().__init__()
        self.model, self.classes = model, classes

    def forward(self, x: Tensor) -> Tensor:
        output = self.model(pixel_values=x)
        return detections(output.logits, output.pred_boxes, self.classes)


def detections(logits: Tensor, boxes: Tensor, classes: int) -> Tensor:
    """(N, K, 6): x1, y1, x2 and y2 as shares of the image, the likeliest real class, and that class's log-odds.

    `boxes` holds each centre, width and height. With one more logit than `classes`, the last means "no object"
    and they compete in a softmax. Otherwise each logit is already its class's log-odds.
    """
    logits, (centres, sides) = at_least_float32(logits), at_least_float32(boxes).chunk(2, -1)
    log_odds, best = logits[..., :classes].max(-1, keepdim=True)
    if logits.shape[-1] > classes:
        log_odds = log_odds - logits.scatter(-1, best, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.cat([centres - sides / 2, centres + sides / 2, best.to(logits), log_odds], -1)


class Detector(Classifier):
    """A detector that keeps each image's proportions, with its longer side at most `longest` pixels.

    `resize` still gives squares, so that photos of different shapes can share a batch.
    """

    def __init__(self, *arguments: Any, longest: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.longest = longest

    def fingerprint_settings(self) -> dict[str, Any]:
        return super().fingerprint_settings() | {"longest": self.longest}

    def _at_network_size(self, images: Tensor) -> Tensor:
        sides = images.shape[2:]
        scale = min(min(self.preprocessing.size) / min(sides), self.longest / max(sides))
        size = tuple(max(1, int(side * scale + 1e-6)) for side in sides)
        if size == sides:
            return images
        mode = self.preprocessing.interpolation
        return antialiased(images, size, mode).clamp(0, 1)


# What an image processor does, found by trying it: each family reads its settings in its own way.

_SIDE = 512
# The grey levels that a ramp gains from top to bottom and from left to right. With primes, rounding evens out.
_RISE = (101, 149)
_ROUGHEST = 2.0  # grey levels. Rounding leaves a resized ramp much nearer to a plane than this


def measured_preprocessing(processor: Any) -> Preprocessing:
    plain = [Image.new("RGB", (_SIDE, _SIDE), colour) for colour in ("black", "white", "red")]
    values = _processed(processor, [*plain, _ramp(_SIDE)])
    height, width = values.shape[2:]
    black, white, red = values[:3, :, height // 2, width // 2]
    square, wide = (
        _resized_to(255 * (picture[0] - black[0]) / (white[0] - black[0]))
        for picture in (values[3], _processed(processor, [_ramp(2 * _SIDE)])[0])
    )
    resize: int | tuple[int, int]
    if square is None or wide is None:
        warn("its image processor pads or otherwise changes a picture, and here the picture is only resized")
        resize = (height, width)
    else:
        resize = square if square == wide else square[0]  # it stretches, or else keeps the shape
    bgr = bool(red[0] < (black[0] + white[0]) / 2)
    if bgr:
        black, white = black.flip(0), white.flip(0)
    is_bilinear = getattr(processor, "resample", None) == Image.Resampling.BILINEAR
    return Preprocessing(
        size=(height, width),
        resize=resize,
        interpolation="bilinear" if is_bilinear else "bicubic",
        mean=(-black / (white - black)).tolist(),
        std=(1 / (white - black)).tolist(),
        bgr=bgr,
    )


def _processed(processor: Any, pictures: list[Image.Image]) -> Tensor:
    with foreign_code():
        values = processor(pictures, return_tensors="pt")["pixel_values"]
    if values.ndim != 4:
        raise UnperturbError("its image processor does not give one picture for each image")
    return values.double()


def _ramp(width: int) -> Image.Image:
    levels = np.add.outer(np.arange(_SIDE) * _RISE[0] / _SIDE, np.arange(width) * _RISE[1] / width)
    return Image.fromarray((2 + levels).round().astype(np.uint8)).convert("RGB")


def _resized_to(levels: Tensor) -> tuple[int, int] | None:
    """The whole ramp's height and width, from its slopes in this crop of it. None if it is no longer a ramp."""
    inner = levels[1:-1, 1:-1] - levels[1:-1, 1:-1].mean()  # a filter bends the edge
    rows, columns = (torch.arange(length) - (length - 1) / 2 for length in inner.shape)
    down = (inner.mean(1) * rows).sum() / rows.square().sum()
    across = (inner.mean(0) * columns).sum() / columns.square().sum()
    roughness = (inner - down * rows[:, None] - across * columns).std()
    if not (roughness < _ROUGHEST and down > 0 and across > 0):
        return None
    return round(_RISE[0] / float(down)), round(_RISE[1] / float(across))
