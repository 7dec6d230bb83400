"""Classifiers from timm and torchvision, with the library's own weights or with a state dict of the user's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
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
    _, height, width = shape
    larger = (int(height / crop), int(width / crop))
    return Preprocessing(
        size=(height, width),
        resize=larger if data["crop_mode"] == "squash" else min(larger),
        interpolation="bilinear" if data["interpolation"] == "bilinear" else "bicubic",
        mean=data["mean"],
        std=data["std"],
    )


def read_torchvision(name: str) -> Pretrained:
    from torchvision import models

    architecture, weights, preprocessing = _torchvision_weights(name)
    with foreign_code():
        network = models.get_model(architecture, weights=weights)
    return Pretrained(network, preprocessing, weights.meta["categories"], None, {"architecture": architecture})


def _torchvision_weights(name: str) -> tuple[str, Any, Preprocessing]:
    """The architecture in `NAME` or `NAME.WEIGHTS`, torchvision's record of the weights, and what they expect."""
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
    return architecture, weights, preprocessing


# A state dict in the architecture that the user names.


def from_architecture(stored: Mapping[str, Tensor], options: Mapping[str, Any]) -> Pretrained:
    """`arch` is `NAME`, `torchvision/NAME` or `timm/NAME`. A bare name means the first of them that fits."""
    import timm
    from torchvision import models

    library, _, name = str(options["arch"]).rpartition("/")
    builders = []
    if library in ("", "torchvision") and name.partition(".")[0] in models.list_models(module=models):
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

    architecture, weights, usual = _torchvision_weights(name)
    preprocessing = with_options(usual, options)
    settings: dict[str, Any] = {"image_size": preprocessing.size[0]} if architecture.startswith("vit_") else {}
    if architecture in ("googlenet", "inception_v3"):  # as torchvision builds them for its own weights
        auxiliary = any(key.lower().startswith("aux") for key in stored)
        settings = {"aux_logits": auxiliary, "transform_input": True, "init_weights": False}
    network, classes = _filled(
        lambda count: models.get_model(architecture, num_classes=count or 1, **settings),
        stored,
        f"the weights of torchvision's {architecture}",
    )
    if "size" in options:
        require_size(network, 3, preprocessing.size)
    labels = weights.meta["categories"] if classes == _IMAGENET_CLASSES else None
    return Pretrained(network, preprocessing, labels, None, {"architecture": architecture})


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
