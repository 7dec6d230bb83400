"""Models from timm and torchvision, with the library's own weights or with a state dict of the user's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from unperturb.errors import UnperturbError, foreign_code
from unperturb.models.classifier import Preprocessing, Pretrained, chosen_size, require_size, with_options
from unperturb.models.specs import CONFIG, Repository
from unperturb.models.torch_files import StoredTensors

# The rest of a timm config is preprocessing, which is recorded as it is used, and notes.
_TIMM_SETTINGS = ("architecture", "model_args", "global_pool")
_IMAGENET_CLASSES = 1000


def read_timm(repository: Repository) -> Pretrained:
    import timm

    with foreign_code():
        network = timm.create_model(repository.prefixed_name, pretrained=True)
    config = repository.config(CONFIG) or {}
    return _from_timm(network, {key: config.get(key) for key in _TIMM_SETTINGS})


def _from_timm(network: Any, config: Mapping[str, Any]) -> Pretrained:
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
    channels, height, width = shape
    larger, mode = (int(height / crop), int(width / crop)), data["crop_mode"]
    plain = Preprocessing(
        size=(height, width), resize=larger, interpolation=data["interpolation"], mean=data["mean"], std=data["std"]
    )
    if channels == 3:  # timm applies a lone number to every channel
        mean, std = (each if len(each) > 1 else [*each] * 3 for each in (plain.mean, plain.std))
        plain = replace(plain, mean=mean, std=std)
    if mode == "border":
        return replace(plain, fit="inside", fill=[round(255 * each) / 255 for each in plain.mean])
    if crop > 1:
        plain = replace(plain, fill=[0])
    if mode == "squash":
        return plain
    return replace(plain, resize=larger[0]) if larger[0] == larger[1] else replace(plain, fit="cover")


def read_torchvision(name: str) -> Pretrained:
    from torchvision import models

    architecture, weights = _torchvision_weights(name)
    with foreign_code():
        network = models.get_model(architecture, weights=weights)
    return _from_torchvision(network, architecture, weights, weights.meta["categories"])


def _torchvision_names() -> list[str]:
    from torchvision import models

    return [*models.list_models(module=models), *models.list_models(module=models.segmentation)]


def _torchvision_weights(name: str) -> tuple[str, Any]:
    """The architecture in `NAME` or `NAME.WEIGHTS`, and torchvision's record of the weights."""
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture not in _torchvision_names():
        raise UnperturbError(f"torchvision has no image classifier or segmentation model named {architecture!r}")
    versions = models.get_model_weights(architecture).__members__
    weights = versions.get(version.upper() or "DEFAULT")
    if weights is None:
        raise UnperturbError(f"its weights are named {', '.join(versions)}")
    return architecture, weights


def _torchvision_preprocessing(weights: Any) -> Preprocessing:
    """A segmentation model's transform has no crop."""
    transform = weights.transforms()
    (side,), (crop,) = transform.resize_size, getattr(transform, "crop_size", [None])
    return Preprocessing(
        size=(crop or side, crop or side),
        resize=side if crop else (side, side),
        fit="stretch" if crop else "whole",
        interpolation=transform.interpolation.value,
        mean=transform.mean,
        std=transform.std,
    )


def _from_torchvision(network: nn.Module, architecture: str, weights: Any, labels: list[str] | None) -> Pretrained:
    model = Pretrained(network, _torchvision_preprocessing(weights), labels, None, {"architecture": architecture})
    if model.preprocessing.fit != "whole":
        return model
    return replace(model, task="segment", sides=_ShorterSide(model.preprocessing.size[0]))


@dataclass(frozen=True)
class _ShorterSide:
    length: int

    @property
    def settings(self) -> dict[str, int]:
        return {"shortest": self.length}

    def __call__(self, height: int, width: int) -> tuple[int, int]:
        return self.length * height // min(height, width), self.length * width // min(height, width)


# A state dict in the architecture that the user names.


def from_architecture(stored: Mapping[str, Tensor], options: Mapping[str, Any]) -> Pretrained:
    """`arch` is `NAME`, `torchvision/NAME` or `timm/NAME`. A bare name means the first of them that fits."""
    import timm

    library, _, name = str(options["arch"]).rpartition("/")
    builders = []
    if library in ("", "torchvision") and name.partition(".")[0] in _torchvision_names():
        builders.append(_torchvision)
    if library in ("", "timm") and timm.is_model(name):
        builders.append(_timm)
    if not builders:
        raise UnperturbError(
            f"arch must name an architecture of torchvision or timm, such as resnet18, not {options['arch']!r}"
        )
    problems = []
    for build in builders:
        try:
            return build(name, stored, options)
        except UnperturbError as error:
            problems.append(str(error))
    raise UnperturbError("; ".join(problems))


def _torchvision(name: str, stored: Mapping[str, Tensor], options: Mapping[str, Any]) -> Pretrained:
    from torchvision import models

    architecture, weights = _torchvision_weights(name)
    usual = _torchvision_preprocessing(weights)
    preprocessing = with_options(usual, options)
    settings: dict[str, Any] = {"image_size": preprocessing.size[0]} if architecture.startswith("vit_") else {}
    if architecture in ("googlenet", "inception_v3"):  # as torchvision builds them for its own weights
        auxiliary = any(key.lower().startswith("aux") for key in stored)
        settings = {"aux_logits": auxiliary, "transform_input": True, "init_weights": False}
    if usual.fit == "whole":  # whose backbone's weights would otherwise be downloaded
        settings = {"weights_backbone": None} | (
            {"aux_loss": True} if any(key.startswith("aux") for key in stored) else {}
        )
    network, classes = _filled(
        lambda count: models.get_model(architecture, num_classes=count or 1, **settings),
        stored,
        f"the weights of torchvision's {architecture}",
    )
    if "size" in options:
        require_size(network, 3, preprocessing.size)
    names = weights.meta["categories"]
    return _from_torchvision(network, architecture, weights, names if classes == len(names) else None)


def _timm(name: str, stored: Mapping[str, Tensor], options: Mapping[str, Any]) -> Pretrained:
    import timm

    with foreign_code():
        usual = timm.models.get_pretrained_cfg(name)
    stem = stored.get(f"{getattr(usual, 'first_conv', None)}.weight")
    grey = stem is not None and stem.shape[1:2] == (1,)
    settings: dict[str, Any] = {"in_chans": 1} if grey else {}
    if (size := chosen_size(options)) and getattr(usual, "fixed_input_size", False):
        settings["img_size"] = size[0] if size[0] == size[1] else size
    network, _ = _filled(
        lambda count: timm.create_model(name, num_classes=count, **settings),
        stored,
        f"the weights of timm's {name}",
    )
    model = _from_timm(network, {"architecture": name})
    if grey:
        mean, std = ([sum(each) / len(each)] for each in (model.preprocessing.mean, model.preprocessing.std))
        model = replace(model, preprocessing=replace(model.preprocessing, mean=mean, std=std))
    return model


def _filled(build: Callable[[int], nn.Module], stored: Mapping[str, Tensor], expected: str) -> tuple[Any, int]:
    """The network with the stored weights, and its number of classes, which is 0 if the file has no head."""
    tensors = StoredTensors(stored, expected)
    with foreign_code():
        network = build(_IMAGENET_CLASSES)
    head = [name for name, weight in network.state_dict().items() if weight.shape[:1] == (_IMAGENET_CLASSES,)]
    classes = next((len(stored[name]) for name in reversed(head) if name in stored and stored[name].ndim), 0)
    if classes != _IMAGENET_CLASSES:
        with foreign_code():
            network = build(classes)
    tensors.fill(network)
    tensors.require_all_taken()
    return network.float().eval(), classes
