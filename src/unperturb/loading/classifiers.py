"""`load_classifier`."""

import os
from pathlib import Path

import torch
from torch import nn

from unperturb.choices import parse_choice
from unperturb.errors import UnperturbError, explained
from unperturb.loading import clip
from unperturb.loading.checkpoint_files import read_checkpoint, state_dict_in
from unperturb.loading.classifier_libraries import Pretrained, from_timm, from_torchvision, from_transformers
from unperturb.loading.modes import ordinary_modes
from unperturb.loading.prompts import Lines
from unperturb.loading.research_classifiers import from_bottleneck_resnet, from_cifar_resnet, from_wide_resnet
from unperturb.loading.specs import Repository, Spec, locate
from unperturb.loading.trained import WEIGHTS, is_trained, load_trained_classifier
from unperturb.loading.user_modules import from_factory
from unperturb.networks.classifier import Classifier
from unperturb.networks.precision import Frozen, choose_device, choose_dtype
from unperturb.user_code import is_function

_EXPECTED_FILE = "the weights of a CIFAR ResNet, a CIFAR ResNet-50 or a ReLU WideResNet"


@ordinary_modes()
def load_classifier(
    spec: Spec,
    *,
    precision: str = "float32",
    device: str | torch.device | None = None,
    classes: Lines | None = None,
    templates: Lines | None = None,
) -> nn.Module:
    """Load a module from float NCHW images in [0, 1] to logits. It resizes and normalises them itself.

    Args:
        spec: The hub id or folder of a timm, transformers or open_clip model; `torchvision/NAME` or
            `open_clip/NAME`, each with an optional `.WEIGHTS`; the weights file of a CIFAR ResNet or WideResNet; or
            `package.module:function` for a factory whose module takes images in [0, 1].
        precision: "float32" gives the labels that the model gives elsewhere; "auto" is faster.
        device: By default CUDA where there is one, otherwise the CPU.
        classes: For CLIP, a list of names, a text file of them, "cifar10", or "imagenet" (the default).
        templates: For CLIP, a list or a text file of prompts with `{}` for the name, or "imagenet" for
            OpenAI's 80. Both can also follow the spec, as in `open_clip/RN50,classes=cifar10`.
    """
    target = choose_device(device)
    dtype = choose_dtype(precision, target)
    with explained(f"load the classifier {spec}"):
        if str(spec).startswith("torchvision.models:"):
            raise UnperturbError(f"it would have random weights; use torchvision/{str(spec).split(':')[1]}")
        spec, prompts = parse_choice(spec) if isinstance(spec, str) and not os.path.exists(spec) else (spec, {})
        given = {"classes": classes, "templates": templates}
        if unknown := sorted(prompts.keys() - given.keys()):
            raise UnperturbError(f"it has no setting {unknown[0]!r}; a CLIP model has classes and templates")
        prompts |= {name: value for name, value in given.items() if value is not None}
        found = _find(spec)
        if isinstance(found, Repository) and found.config(clip.CONFIG):
            return clip.load_clip(found, dtype, target, **prompts)
        if isinstance(found, str) and found.startswith(clip.PREFIX):
            return clip.load_clip(found.removeprefix(clip.PREFIX), dtype, target, **prompts)
        if prompts:
            raise UnperturbError(f"only a CLIP model from open_clip takes {' and '.join(prompts)}")
        if is_function(spec):
            return from_factory(str(spec), precision, target)
        network, preprocessing, labels = _load(found)
        # A lone file is one of our own architectures, which are known to take that layout and gain by it.
        frozen = Frozen(network, dtype, target, channels_last=isinstance(found, Path) and target.type == "cpu")
        return Classifier(frozen, preprocessing, labels).eval()


def _find(spec: Spec) -> str | Path | Repository:
    """A factory, or a library's own name for a model, stays as it is."""
    is_name = isinstance(spec, str) and spec.startswith(("torchvision/", clip.PREFIX)) and not os.path.exists(spec)
    return str(spec) if is_name or is_function(spec) else locate(spec)


def _load(found: str | Path | Repository) -> Pretrained:
    if isinstance(found, str):
        return from_torchvision(found.removeprefix("torchvision/"))
    if isinstance(found, Path):
        return _from_file(found)
    if is_trained(found):
        return load_trained_classifier(found)
    config = found.config("config.json") or {}
    if "architecture" in config:
        return from_timm(found)
    if "model_type" in config:
        return from_transformers(found)
    raise UnperturbError("expected the config.json of a timm or transformers model, or open_clip's")


def _from_file(path: Path) -> Pretrained:
    # Our own WideResNets name their tensors as RobustBench's do, and would load with the wrong normalisation.
    if path.name == WEIGHTS and is_trained(Repository(str(path.parent), path.parent, is_local=True)):
        raise UnperturbError("it is part of a model that train made: give its folder")
    stored = state_dict_in(read_checkpoint(path, _EXPECTED_FILE))
    if "block1.layer.0.conv1.weight" in stored:
        return from_wide_resnet(stored)
    if "linear.weight" in stored and "layer1.0.conv1.weight" in stored:
        return from_bottleneck_resnet(stored) if "layer1.0.conv3.weight" in stored else from_cifar_resnet(stored)
    raise UnperturbError(
        f"expected {_EXPECTED_FILE}. For other weights, give their timm or transformers folder, "
        "or a factory (package.module:function) that builds the model"
    )
