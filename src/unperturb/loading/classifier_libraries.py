"""Classifiers from timm, torchvision and transformers, each with the preprocessing that its library states."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor, nn

from unperturb.errors import UnperturbError
from unperturb.extras import require_extra
from unperturb.loading.specs import Repository, require_all_weights
from unperturb.networks.classifier import Preprocessing


class Pretrained(NamedTuple):
    network: nn.Module
    preprocessing: Preprocessing
    labels: Sequence[str] | None


def from_timm(repository: Repository) -> Pretrained:
    import timm

    source = "local-dir" if repository.is_local else "hf-hub"
    network = timm.create_model(f"{source}:{repository.name}", pretrained=True)
    if not network.num_classes:
        raise UnperturbError("it has no classification head")
    data = timm.data.resolve_model_data_config(network)
    _, height, width = data["input_size"]
    larger = (int(height / data["crop_pct"]), int(width / data["crop_pct"]))
    preprocessing = Preprocessing(
        size=(height, width),
        resize=larger if data["crop_mode"] == "squash" else min(larger),
        interpolation="bilinear" if data["interpolation"] == "bilinear" else "bicubic",
        mean=data["mean"],
        std=data["std"],
    )
    labels = network.pretrained_cfg.get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(str(index), str(index)) for index in range(network.num_classes)]
    if labels is None and (subset := timm.data.infer_imagenet_subset(network)):
        imagenet = timm.data.ImageNetInfo(subset)
        labels = [imagenet.index_to_description(index) for index in range(network.num_classes)]
    return Pretrained(network, preprocessing, labels)


def from_torchvision(name: str) -> Pretrained:
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture not in models.list_models(module=models):
        raise UnperturbError(f"torchvision has no image classifier named {architecture!r}")
    versions = models.get_model_weights(architecture).__members__
    weights = versions.get(version.upper() or "DEFAULT")
    if weights is None:
        raise UnperturbError(f"its weights are named {', '.join(versions)}")
    transform = weights.transforms()
    preprocessing = Preprocessing(
        size=(transform.crop_size[0], transform.crop_size[0]),
        resize=transform.resize_size[0],
        interpolation=transform.interpolation.value,
        mean=transform.mean,
        std=transform.std,
    )
    return Pretrained(models.get_model(architecture, weights=weights), preprocessing, weights.meta["categories"])


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(pixel_values=x).logits


def from_transformers(repository: Repository) -> Pretrained:
    require_extra("transformers", "transformers", feature="it")
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model, loading_info = AutoModelForImageClassification.from_pretrained(
        repository.name, trust_remote_code=False, output_loading_info=True
    )
    require_all_weights(loading_info)
    processor = AutoImageProcessor.from_pretrained(repository.name, trust_remote_code=False)
    labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
    return Pretrained(_Logits(model), _probe(processor), labels)


def _probe(processor: Any) -> Preprocessing:
    """Each family of processors spells its colour scaling differently, so measure it on plain pictures."""
    pictures = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    values = processor(pictures, return_tensors="pt")["pixel_values"]
    height, width = values.shape[2:]
    black, white, red = values[:, :, height // 2, width // 2].double()
    bgr = bool(red[0] < (black[0] + white[0]) / 2)
    if bgr:
        black, white = black.flip(0), white.flip(0)

    resize = processor.size.get("shortest_edge") or (processor.size["height"], processor.size["width"])
    if crop_pct := getattr(processor, "crop_pct", None):
        if not isinstance(resize, int):
            resize = (int(resize[0] / crop_pct), int(resize[1] / crop_pct))
        elif resize >= 384 and "ConvNext" in type(processor).__name__:
            resize = (resize, resize)  # this family squashes large inputs instead of cropping them
        else:
            resize = int(resize / crop_pct)
    return Preprocessing(
        size=(height, width),
        resize=resize,
        interpolation="bilinear" if processor.resample == Image.Resampling.BILINEAR else "bicubic",
        mean=(-black / (white - black)).tolist(),
        std=(1 / (white - black)).tolist(),
        bgr=bgr,
    )
