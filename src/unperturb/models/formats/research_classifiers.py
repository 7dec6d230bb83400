"""The CIFAR classifiers that purification papers use: the small ResNets, WideResNets, and DiffPure's ResNet-50."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from unperturb.errors import UnperturbError
from unperturb.models.architectures.classifier import Preprocessing
from unperturb.models.architectures.resnets import BottleneckResNet, CifarResNet, SwishWideResNet, WideResNet
from unperturb.models.formats.pretrained import Pretrained
from unperturb.models.formats.stored_tensors import StoredTensors

CIFAR10_LABELS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
# No file holds its normalisation, so each architecture gets that of its public weights.
_UNNORMALISED = Preprocessing(size=(32, 32), resize=32, mean=(0, 0, 0), std=(1, 1, 1))
_DIFFPURE = replace(_UNNORMALISED, mean=(0.4914, 0.4822, 0.4465), std=(0.2471, 0.2435, 0.2616))
_CIFAR100 = replace(_UNNORMALISED, mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762))
_AKAMASTER = replace(_UNNORMALISED, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))  # ImageNet's


def from_cifar_resnet(stored: Mapping[str, Tensor]) -> Pretrained:
    blocks = len({name.split(".")[1] for name in stored if name.startswith("layer1.")})
    classes = StoredTensors(stored, "a CIFAR ResNet").lengths("linear.weight", 2)[0]
    network = CifarResNet(blocks, classes=classes)
    if _shapes(stored) != _shapes(network.state_dict()):
        raise UnperturbError(
            "its tensors are not those of a CIFAR ResNet. For other weights, name their timm or torchvision "
            "architecture, as in weights.pt,arch=resnet18, or give a factory (package.module:function)"
        )
    network.load_state_dict(stored, strict=False)
    return Pretrained(network, _AKAMASTER, CIFAR10_LABELS if classes == 10 else None)


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items() if "num_batches_tracked" not in name}


def from_wide_resnet(stored: Mapping[str, Tensor]) -> Pretrained:
    tensors = StoredTensors(stored, "a WideResNet")
    depth = 6 * tensors.count("block1.layer.{}.conv1.weight") + 4
    classes, features = tensors.lengths("fc.weight", 2)
    widening = max(1, features // 64)
    with torch.device("meta"):
        network = WideResNet(depth, widening, classes)
    tensors.drop("sub_block1.")  # some files carry this group, which is never run
    tensors.fill(network)
    tensors.require_all_taken()
    preprocessing = _DIFFPURE if (depth, widening) == (70, 16) else _UNNORMALISED
    return Pretrained(network, preprocessing, CIFAR10_LABELS if classes == 10 else None)


def from_swish_wide_resnet(stored: Mapping[str, Tensor]) -> Pretrained:
    tensors = StoredTensors(stored, "a Swish WideResNet")
    depth = 6 * tensors.count("layer.0.block.{}.conv_0.weight") + 4
    classes, features = tensors.lengths("logits.weight", 2)
    with torch.device("meta"):
        network = SwishWideResNet(depth, max(1, features // 64), classes)
    preprocessing = _CIFAR100 if classes == 100 else _DIFFPURE
    if "mean" in tensors:  # some files do record their normalisation
        mean, std = (tensors.take(name, 3, 1, 1).flatten().tolist() for name in ("mean", "std"))
        preprocessing = replace(preprocessing, mean=mean, std=std)
    tensors.fill(network)
    tensors.require_all_taken()
    return Pretrained(network, preprocessing, CIFAR10_LABELS if classes == 10 else None)


def from_bottleneck_resnet(stored: Mapping[str, Tensor]) -> Pretrained:
    tensors = StoredTensors(stored, "a CIFAR ResNet-50")
    blocks = [tensors.count(f"layer{stage}.{{}}.conv1.weight") for stage in (1, 2, 3, 4)]
    classes = tensors.lengths("linear.weight", 2)[0]
    with torch.device("meta"):
        network = BottleneckResNet(blocks, classes)
    tensors.fill(network)
    tensors.require_all_taken()
    return Pretrained(network, _DIFFPURE, CIFAR10_LABELS if classes == 10 else None)
