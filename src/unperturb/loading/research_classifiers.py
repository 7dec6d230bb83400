"""The CIFAR classifiers that purification papers use: RobustBench's WideResNets, and DiffPure's ResNet-50."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from unperturb.loading.classifier_files import _CIFAR10_LABELS
from unperturb.loading.classifier_libraries import Loaded
from unperturb.loading.stored_tensors import StoredTensors
from unperturb.networks.bottleneck_resnet import BottleneckResNet
from unperturb.networks.classifier import Preprocessing
from unperturb.networks.wide_resnet import WideResNet

# No file holds its normalisation, so each architecture gets that of its public weights.
_UNNORMALISED = Preprocessing(size=(32, 32), resize=32, mean=(0, 0, 0), std=(1, 1, 1))
_DIFFPURE = replace(_UNNORMALISED, mean=(0.4914, 0.4822, 0.4465), std=(0.2471, 0.2435, 0.2616))


def from_wide_resnet(stored: Mapping[str, Tensor]) -> Loaded:
    tensors = StoredTensors(stored, "a WideResNet")
    depth = 6 * tensors.count("block1.layer.{}.conv1.weight") + 4
    classes, features = tensors.shape("fc.weight")
    widening = max(1, features // 64)
    with torch.device("meta"):
        network = WideResNet(depth, widening, classes)
    tensors.drop("sub_block1.")  # some files carry this group, which is never run
    tensors.fill(network)
    tensors.require_all_taken()
    preprocessing = _DIFFPURE if (depth, widening) == (70, 16) else _UNNORMALISED
    return Loaded(network, preprocessing, _CIFAR10_LABELS if classes == 10 else None)


def from_bottleneck_resnet(stored: Mapping[str, Tensor]) -> Loaded:
    tensors = StoredTensors(stored, "a CIFAR ResNet-50")
    blocks = [tensors.count(f"layer{stage}.{{}}.conv1.weight") for stage in (1, 2, 3, 4)]
    classes = tensors.shape("linear.weight")[0]
    with torch.device("meta"):
        network = BottleneckResNet(blocks, classes)
    tensors.fill(network)
    tensors.require_all_taken()
    return Loaded(network, _DIFFPURE, _CIFAR10_LABELS if classes == 10 else None)
