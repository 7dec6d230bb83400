"""Classifiers from timm, torchvision and `train`, each with the preprocessing that its library states."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from unperturb.errors import UnperturbError, foreign_code
from unperturb.models.architectures.classifier import Preprocessing
from unperturb.models.formats.pretrained import Pretrained, as_classifier
from unperturb.models.formats.registry import TORCHVISION_PREFIX
from unperturb.models.formats.request import ModelRequest
from unperturb.models.formats.specs import Repository
from unperturb.models.formats.trained import is_trained, load_trained_classifier

# The rest of a timm config is preprocessing, which is recorded as it is used, and notes.
_TIMM_SETTINGS = ("architecture", "model_args", "global_pool")


def load_trained(request: ModelRequest[Repository]) -> nn.Module:
    is_trained(request.source)  # which refuses a model whose training has not finished
    return as_classifier(load_trained_classifier(request.source), request)


def load_timm(request: ModelRequest[Repository]) -> nn.Module:
    import timm

    repository = request.source
    name = f"{'local-dir' if repository.is_local else 'hf-hub'}:{repository.name}"
    with foreign_code():
        network = timm.create_model(name, pretrained=True)
    config = repository.config("config.json") or {}
    return as_classifier(from_timm(network, {key: config.get(key) for key in _TIMM_SETTINGS}), request)


def from_timm(network: Any, config: Mapping[str, Any]) -> Pretrained:
    """A timm network with its preprocessing and labels. One with no head gives embeddings."""
    import timm

    with foreign_code():
        data = timm.data.resolve_model_data_config(network)
    preprocessing = _timm_preprocessing(data)
    if not network.num_classes:
        return Pretrained(network, preprocessing, None, "embed", config)
    labels = network.pretrained_cfg.get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(str(index), str(index)) for index in range(network.num_classes)]
    if labels is None and (subset := timm.data.infer_imagenet_subset(network)):
        imagenet = timm.data.ImageNetInfo(subset)
        labels = [imagenet.index_to_description(index) for index in range(network.num_classes)]
    if not isinstance(labels, list | tuple | None):
        raise UnperturbError(f"its label_names must be a list of names, not {labels!r}")
    return Pretrained(network, preprocessing, labels, None, config)


def _timm_preprocessing(data: Mapping[str, Any]) -> Preprocessing:
    shape, crop = data["input_size"], data["crop_pct"]
    if not (isinstance(shape, list | tuple) and len(shape) == 3 and all(type(side) is int for side in shape)):
        raise UnperturbError(f"its input_size must be the channels, height and width, not {shape!r}")
    if not (isinstance(crop, int | float) and 0.01 < crop < 100):
        raise UnperturbError(f"its crop_pct must be a share of the image, not {crop!r}")
    _, height, width = shape
    larger = (int(height / crop), int(width / crop))
    return Preprocessing(
        size=(height, width),
        resize=larger if data["crop_mode"] == "squash" else min(larger),
        interpolation="bilinear" if data["interpolation"] == "bilinear" else "bicubic",
        mean=data["mean"],
        std=data["std"],
    )


def load_torchvision(request: ModelRequest[str]) -> nn.Module:
    from torchvision import models

    architecture, weights = torchvision_weights(request.source.removeprefix(TORCHVISION_PREFIX))
    with foreign_code():
        network = models.get_model(architecture, weights=weights)
    config = {"architecture": architecture}
    model = Pretrained(network, torchvision_preprocessing(weights), weights.meta["categories"], None, config)
    return as_classifier(model, request)


def torchvision_weights(name: str) -> tuple[str, Any]:
    """The architecture in `NAME` or `NAME.WEIGHTS`, and torchvision's record of those weights."""
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture not in models.list_models(module=models):
        raise UnperturbError(f"torchvision has no image classifier named {architecture!r}")
    versions = models.get_model_weights(architecture).__members__
    weights = versions.get(version.upper() or "DEFAULT")
    if weights is None:
        raise UnperturbError(f"its weights are named {', '.join(versions)}")
    return architecture, weights


def torchvision_preprocessing(weights: Any) -> Preprocessing:
    transform = weights.transforms()
    return Preprocessing(
        size=(transform.crop_size[0], transform.crop_size[0]),
        resize=transform.resize_size[0],
        interpolation=transform.interpolation.value,
        mean=transform.mean,
        std=transform.std,
    )
