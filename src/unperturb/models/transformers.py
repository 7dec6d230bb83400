"""Classifiers, backbones, detectors and segmentation models from transformers."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.tensors import at_least_float32
from unperturb.errors import UnperturbError, foreign_code, require_extra
from unperturb.models.classifier import Pretrained
from unperturb.models.image_processors import read_processor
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
    elif architecture.endswith("ForSemanticSegmentation"):
        task, loader = "segment", transformers.AutoModelForSemanticSegmentation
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
    preprocessing, sides, padded = read_processor(repository, model.config, options, task)
    if task == "detect" and (sides or preprocessing.fit != "whole"):  # a crop would shift the boxes
        preprocessing = replace(preprocessing, resize=preprocessing.size, fit="stretch", fill=None)
    names = [model.config.id2label.get(index, str(index)) for index in range(model.config.num_labels)]
    network = _NETWORKS.get(task, _Logits)(model, padded)
    config |= {"padded to": padded} if padded else {}
    return Pretrained(network, preprocessing, None if task == "embed" else names, task, config, sides=sides)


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


# Each task's output.


class _Output(nn.Module):
    """The library's own output. Its processors pad last, with zeros below and to the right, and say where."""

    def __init__(self, model: Any, padded: tuple[int, int] | None) -> None:
        super().__init__()
        self.model, self._padded = model, padded

    def forward(self, x: Tensor) -> Any:
        return self.model(**self._inputs(x))

    def _inputs(self, x: Tensor) -> dict[str, Tensor]:
        if self._padded is None:
            return {"pixel_values": x}
        margins = (0, self._padded[1] - x.shape[3], 0, self._padded[0] - x.shape[2])
        if min(margins) < 0:
            raise UnperturbError(f"an image of {x.shape[2]} × {x.shape[3]} pixels exceeds its processor's pad_size")
        inputs = {"pixel_values": functional.pad(x, margins)}
        if "pixel_mask" in inspect.signature(self.model.forward).parameters:
            inputs["pixel_mask"] = functional.pad(torch.ones_like(x[:, 0], dtype=torch.long), margins)
        return inputs


class _Logits(_Output):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).logits


class _Embeddings(_Output):
    """The model's pooled output. Without one, its first token, or the mean of its last feature map."""

    def forward(self, x: Tensor) -> Tensor:
        # A model of both images and text cannot be called on images alone.
        output = getattr(self.model, "get_image_features", self.model)(**self._inputs(x))
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        hidden = output.last_hidden_state
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))


class _Detections(_Output):
    def forward(self, x: Tensor) -> Tensor:
        output = super().forward(x)
        return detections(output.logits, output.pred_boxes, self.model.config.num_labels)


_NETWORKS: Mapping[str | None, type[_Output]] = {"embed": _Embeddings, "detect": _Detections, "segment": _Output}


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
