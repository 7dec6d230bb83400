"""The CIFAR classifiers that purification papers use, recognised by the names of their tensors.

RobustBench's WideResNets, with ReLU or Swish, and DiffPure's CIFAR ResNet-50 and WRN-70-16 load as they are. Few
files record their normalisation, so each gets that of its architecture's public weights, or the one that
RobustBench has for a file of that name. `mean=` and `std=` replace it. No real file has been tried.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from unperturb.errors import UnperturbError
from unperturb.models.architectures.classifiers import BottleneckResNet, CifarResNet, SwishWideResNet, WideResNet
from unperturb.models.classifier import CIFAR10_LABELS, NORMALISATIONS, Preprocessing, Pretrained
from unperturb.models.torch_files import StoredTensors

_Normalisation = Mapping[str, Sequence[float]]

_NONE: _Normalisation = {"mean": (0, 0, 0), "std": (1, 1, 1)}
_CENTRED: _Normalisation = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_AUGUSTIN: _Normalisation = {"mean": (0.4914, 0.482159, 0.446531), "std": (0.247032, 0.243485, 0.261588)}
# RobustBench's files whose normalisation is in their class, by their name and their number of classes.
_ROBUSTBENCH: Mapping[tuple[str, int], _Normalisation] = {
    ("Augustin2020Adversarial", 10): _AUGUSTIN,
    ("Augustin2020Adversarial_34_10", 10): _AUGUSTIN,
    ("Augustin2020Adversarial_34_10_extra", 10): _AUGUSTIN,
    ("Chen2020Efficient", 10): NORMALISATIONS["cifar10"],
    ("Chen2020Efficient", 100): {"mean": (0.5071, 0.4867, 0.4408), "std": (0.2675, 0.2565, 0.2761)},
    ("Engstrom2019Robustness", 10): {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2023, 0.1994, 0.2010)},
    ("Hendrycks2019Using", 10): _CENTRED,
    ("Hendrycks2019Using", 100): _CENTRED,
    ("Hendrycks2020AugMix_WRN", 10): _CENTRED,
    ("Hendrycks2020AugMix_WRN", 100): _CENTRED,
    ("Jia2022LAS-AT_70_16", 10): _NONE,  # which has the shapes of DiffPure's WRN-70-16
    ("Rice2020Overfitting", 10): NORMALISATIONS["cifar10"],
    ("Rony2019Decoupling", 10): {"mean": (0.491, 0.482, 0.447), "std": (0.247, 0.243, 0.262)},
    ("Wu2020Adversarial", 100): {"mean": (0.507075, 0.486549, 0.440918), "std": (0.267334, 0.256438, 0.27615)},
}
_STANDARDISES_EACH_IMAGE = "Ding2020MMA"


def recognise(stored: Mapping[str, Tensor], path: Path) -> Pretrained:
    """A file that has the name which RobustBench saves it under gets that model's normalisation."""
    advice = (
        "For other weights, name their timm or torchvision architecture, "
        f"as in {path.name},arch=resnet18, or give a factory (package.module:function)"
    )
    if "block1.layer.0.conv1.weight" in stored:
        build, tensors = _wide_resnet, StoredTensors(stored, "a WideResNet")
    elif "layer.0.block.0.conv_0.weight" in stored:
        build, tensors = _swish_wide_resnet, StoredTensors(stored, "a Swish WideResNet")
    elif "linear.weight" in stored and "layer1.0.conv3.weight" in stored:
        build, tensors = _bottleneck_resnet, StoredTensors(stored, "a CIFAR ResNet-50")
    elif "linear.weight" in stored and "layer1.0.conv1.weight" in stored:  # as many other ResNets have
        build, tensors = _cifar_resnet, StoredTensors(stored, "a CIFAR ResNet", advice)
    else:
        raise UnperturbError(f"expected the weights of a CIFAR ResNet or WideResNet. {advice}")

    with torch.device("meta"):
        network, classes, normalisation = build(tensors)
    may_be_robustbenchs = isinstance(network, WideResNet | BottleneckResNet)
    if may_be_robustbenchs:
        normalisation = _ROBUSTBENCH.get((path.stem, classes), normalisation)
    if "mu" in tensors and "sigma" in tensors:
        normalisation = _recorded(tensors, "mu", "sigma", 1, 3, 1, 1)
    tensors.fill(network)
    tensors.require_all_taken()
    if isinstance(network, CifarResNet):  # its fingerprint covers float32 weights, and the file's counts of batches
        network.float().load_state_dict(stored, strict=False)
    if may_be_robustbenchs and path.stem == _STANDARDISES_EACH_IMAGE:
        network = _Standardised(network)
    preprocessing = Preprocessing(size=(32, 32), resize=32, mean=normalisation["mean"], std=normalisation["std"])
    return Pretrained(network, preprocessing, CIFAR10_LABELS if classes == 10 else None, channels_last=True)


def _recorded(tensors: StoredTensors, mean: str, std: str, *shape: int) -> _Normalisation:
    return {key: tensors.take(name, *shape).flatten().tolist() for key, name in (("mean", mean), ("std", std))}


# Each of these gives an empty network of the tensors' dimensions, its number of classes, and its normalisation.
_Built = tuple[nn.Module, int, _Normalisation]


def _cifar_resnet(tensors: StoredTensors) -> _Built:
    classes = tensors.lengths("linear.weight", 2)[0]
    return CifarResNet(tensors.count("layer1.{}.conv1.weight"), classes), classes, NORMALISATIONS["imagenet"]


def _bottleneck_resnet(tensors: StoredTensors) -> _Built:
    blocks = [tensors.count(f"layer{stage}.{{}}.conv1.weight") for stage in (1, 2, 3, 4)]
    classes = tensors.lengths("linear.weight", 2)[0]
    return BottleneckResNet(blocks, classes), classes, NORMALISATIONS["cifar10"]


def _wide_resnet(tensors: StoredTensors) -> _Built:
    tensors.drop("sub_block1.")  # some files carry this group, which is never run
    classes, features = tensors.lengths("fc.weight", 2)
    sizes = 6 * tensors.count("block1.layer.{}.conv1.weight") + 4, max(1, features // 64)
    return WideResNet(*sizes, classes), classes, NORMALISATIONS["cifar10"] if sizes == (70, 16) else _NONE


def _swish_wide_resnet(tensors: StoredTensors) -> _Built:
    classes, features = tensors.lengths("logits.weight", 2)
    sizes = 6 * tensors.count("layer.0.block.{}.conv_0.weight") + 4, max(1, features // 64)
    usual = NORMALISATIONS["cifar100" if classes == 100 else "cifar10"]
    normalisation = _recorded(tensors, "mean", "std", 3, 1, 1) if "mean" in tensors else usual
    return SwishWideResNet(*sizes, classes), classes, normalisation


class _Standardised(nn.Module):
    """Gives its network each image with mean 0 and deviation 1. The floor keeps a plain image finite."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def fingerprint_settings(self) -> dict[str, bool]:
        return {"standardised": True}

    def forward(self, x: Tensor) -> Tensor:
        variance = x.var((1, 2, 3), keepdim=True).clamp_min(1 / x.shape[1:].numel())
        return self.network((x - x.mean((1, 2, 3), keepdim=True)) * variance.rsqrt())
