"""Classifiers, backbones and detectors from transformers."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from unperturb._util.errors import foreign_code
from unperturb._util.extras import require_extra
from unperturb.models.architectures.detector import Detector, detections
from unperturb.models.formats.image_processors import measured_preprocessing
from unperturb.models.formats.pretrained import Pretrained, as_classifier, without_provenance
from unperturb.models.formats.request import ModelRequest
from unperturb.models.formats.specs import Repository, require_all_weights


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


def load_transformers(request: ModelRequest[Repository]) -> nn.Module:
    require_extra("transformers", "transformers", feature="it")
    import transformers

    repository = request.source
    config = without_provenance(repository.config("config.json") or {})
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
        model, loading_info = loader.from_pretrained(
            repository.name, trust_remote_code=False, output_loading_info=True
        )
    require_all_weights(_as_backbone(model, loading_info) if task == "embed" else loading_info)
    with foreign_code():
        processor = transformers.AutoImageProcessor.from_pretrained(repository.name, trust_remote_code=False)
    preprocessing = measured_preprocessing(processor)
    if task == "embed":
        return as_classifier(Pretrained(_Embeddings(model), preprocessing, None, task, config), request)
    labels = [model.config.id2label.get(index, str(index)) for index in range(model.config.num_labels)]
    if task != "detect":
        return as_classifier(Pretrained(_Logits(model), preprocessing, labels, task, config), request)
    whole = replace(preprocessing, resize=preprocessing.size)  # a crop would shift the boxes
    detector = Pretrained(_Detections(model, len(labels)), whole, labels, task, config)
    if "size" in request.options or not (longest := processor.size.get("longest_edge")):
        return as_classifier(detector, request)
    return as_classifier(detector, request, kind=partial(Detector, longest=longest))


def _as_backbone(model: Any, loading_info: dict[str, Any]) -> dict[str, Any]:
    """Removes what would make embeddings random: a pooling layer that was never saved, and MAE's masking."""
    missing = [name for name in loading_info["missing_keys"] if not name.startswith("pooler.")]
    if len(missing) < len(loading_info["missing_keys"]):
        model.pooler = None
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0
    return {"missing_keys": missing}
