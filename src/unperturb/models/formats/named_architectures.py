"""A state dict in the torchvision or timm architecture that the user names."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from unperturb.errors import UnperturbError, foreign_code
from unperturb.models.formats.classifier_libraries import from_timm, torchvision_preprocessing, torchvision_weights
from unperturb.models.formats.preprocessing_options import chosen_size, with_options
from unperturb.models.formats.pretrained import Pretrained, require_size
from unperturb.models.formats.stored_tensors import StoredTensors

_IMAGENET_CLASSES = 1000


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


def _torchvision(name: str, stored: Mapping[str, Tensor], options: Mapping[str, Any]) -> Pretrained:
    from torchvision import models

    architecture, weights = torchvision_weights(name)
    preprocessing = with_options(torchvision_preprocessing(weights), options)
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
    model = from_timm(network, {"architecture": name})
    if grey:
        mean, std = ([sum(each) / len(each)] for each in (model.preprocessing.mean, model.preprocessing.std))
        model = model._replace(preprocessing=replace(model.preprocessing, mean=mean, std=std))
    return model
