"""Classifiers that come as one file of weights, recognised by its tensors."""

import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from unperturb.errors import UnperturbError, summary
from unperturb.loading.classifier_libraries import Loaded
from unperturb.networks.cifar_resnet import CifarResNet
from unperturb.networks.classifier import Preprocessing

_CIFAR10_LABELS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
# The public CIFAR ResNet weights (akamaster/pytorch_resnet_cifar10) were trained with ImageNet's statistics.
_CIFAR_PREPROCESSING = Preprocessing(
    size=(32, 32), resize=32, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)


def from_weights_file(path: Path) -> Loaded:
    weights = _read_tensors(path)
    blocks = len({name.split(".")[1] for name in weights if name.startswith("layer1.")})
    network = CifarResNet(blocks, classes=len(weights.get("linear.bias", _CIFAR10_LABELS)))
    if _shapes(weights) != _shapes(network.state_dict()):
        raise UnperturbError(
            "its tensors are not those of a CIFAR ResNet. For other weights, give their timm or "
            "transformers folder, or a factory (package.module:function) that builds the model"
        )
    network.load_state_dict(weights, strict=False)
    return Loaded(network, _CIFAR_PREPROCESSING, _CIFAR10_LABELS if network.linear.out_features == 10 else None)


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items() if "num_batches_tracked" not in name}


def _read_tensors(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # the header's length, then JSON
    stored: Any
    try:
        if is_safetensors:
            stored = safetensors.torch.load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UnperturbError("it is not a file of plain tensors, and code in a file is never run") from None
    except Exception as error:
        raise UnperturbError(f"it is not a whole safetensors or PyTorch file ({summary(error)})") from error
    stored = stored.get("state_dict", stored) if isinstance(stored, dict) else {}
    return {name.removeprefix("module."): value for name, value in stored.items() if isinstance(value, Tensor)}
