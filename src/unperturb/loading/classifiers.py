"""`load_classifier`."""

from pathlib import Path

import torch
from torch import nn

from unperturb.errors import UnperturbError
from unperturb.loading.classifier_files import from_weights_file
from unperturb.loading.classifier_libraries import Loaded, from_timm, from_torchvision, from_transformers
from unperturb.loading.specs import Spec, explained, is_function, locate
from unperturb.loading.trained import is_trained, load_trained_classifier
from unperturb.loading.user_modules import from_factory
from unperturb.networks.classifier import Classifier
from unperturb.networks.precision import Frozen, choose_device, choose_dtype


def load_classifier(
    spec: Spec, *, precision: str = "float32", device: str | torch.device | None = None
) -> nn.Module:
    """Load a module from float NCHW images in [0, 1] to logits. It resizes and normalises them itself.

    Args:
        spec: The hub id or folder of a timm or transformers model; `torchvision/NAME` or
            `torchvision/NAME.WEIGHTS`; the weights file of a CIFAR ResNet; or `package.module:function`
            for a factory whose module takes images in [0, 1].
        precision: "float32" gives the labels that the model gives elsewhere; "auto" is faster.
        device: By default CUDA where there is one, otherwise the CPU.
    """
    target = choose_device(device)
    dtype = choose_dtype(precision, target)
    with explained(f"load the classifier {spec}"):
        if str(spec).startswith("torchvision.models:"):
            raise UnperturbError(f"it would have random weights; use torchvision/{str(spec).split(':')[1]}")
        if is_function(spec):
            return from_factory(str(spec), precision, target)
        network, preprocessing, labels = _load(spec)
        return Classifier(Frozen(network, dtype, target), preprocessing, labels).eval()


def _load(spec: Spec) -> Loaded:
    if isinstance(spec, str) and spec.startswith("torchvision/") and not Path(spec).exists():
        return from_torchvision(spec.removeprefix("torchvision/"))
    found = locate(spec)
    if isinstance(found, Path):
        return from_weights_file(found)
    if is_trained(found):
        return load_trained_classifier(found)
    config = found.config("config.json") or {}
    if "architecture" in config:
        return from_timm(found)
    if "model_type" in config:
        return from_transformers(found)
    raise UnperturbError("expected the config.json of a timm or transformers model")
