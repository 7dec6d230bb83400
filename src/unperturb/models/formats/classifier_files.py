"""Classifiers that come as a file of weights, whose architecture is recognised or is named by the user."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from unperturb.errors import UnperturbError
from unperturb.models.formats import research_classifiers
from unperturb.models.formats.checkpoint_files import read_checkpoint, state_dict_in
from unperturb.models.formats.named_architectures import from_architecture
from unperturb.models.formats.preprocessing_options import NORMALISATIONS
from unperturb.models.formats.pretrained import Pretrained, as_classifier
from unperturb.models.formats.request import ModelRequest
from unperturb.models.formats.specs import Repository
from unperturb.models.formats.stored_tensors import StoredTensors
from unperturb.models.formats.trained import WEIGHTS, is_trained


def load_weights(request: ModelRequest[Path]) -> nn.Module:
    path = request.source
    # Our own WideResNets name their tensors as RobustBench's do, and would load with the wrong normalisation.
    if path.name == WEIGHTS and is_trained(Repository(str(path.parent), path.parent, is_local=True)):
        raise UnperturbError("it is part of a model that train made: give its folder")
    stored = state_dict_in(read_checkpoint(path, "a state dict, or an ONNX, TorchScript or .pt2 file"))
    if not stored:
        raise UnperturbError("it holds no state dict. Save one with torch.save(model.state_dict(), path)")
    if "arch" in request.options:
        return as_classifier(from_architecture(stored, request.options), request)
    # These architectures are our own, and are known to take that layout and gain by it.
    return as_classifier(_normalised(stored, path), request, channels_last=request.device.type == "cpu")


def _normalised(stored: Mapping[str, Tensor], path: Path) -> Pretrained:
    """Some of RobustBench's files hold their normalisation, as `mu` and `sigma`."""
    if not {"mu", "sigma"} <= stored.keys():
        return _recognise(stored, path)
    tensors = StoredTensors(stored, "a mean and a deviation for each channel")
    mean, std = (tensors.take(name, 1, 3, 1, 1).flatten().tolist() for name in ("mu", "sigma"))
    model = _recognise({name: tensor for name, tensor in stored.items() if name not in ("mu", "sigma")}, path)
    return model._replace(preprocessing=replace(model.preprocessing, mean=mean, std=std))


def _recognise(stored: Mapping[str, Tensor], path: Path) -> Pretrained:
    if "block1.layer.0.conv1.weight" in stored:
        return as_in_robustbench(research_classifiers.from_wide_resnet(stored), path, len(stored["fc.bias"]))
    if "layer.0.block.0.conv_0.weight" in stored:
        return research_classifiers.from_swish_wide_resnet(stored)
    if "linear.weight" in stored and "layer1.0.conv3.weight" in stored:
        model = research_classifiers.from_bottleneck_resnet(stored)
        return as_in_robustbench(model, path, len(stored["linear.bias"]))
    if "linear.weight" in stored and "layer1.0.conv1.weight" in stored:
        return research_classifiers.from_cifar_resnet(stored)
    raise UnperturbError(
        "expected the weights of a CIFAR ResNet or WideResNet. For other weights, name their timm or torchvision "
        f"architecture, as in {path.name},arch=resnet18, or give a factory (package.module:function) that builds it"
    )


# RobustBench's checkpoints whose normalisation is in their class and not in their file, by the file's name.


_Normalisation = Mapping[str, Sequence[float]]

_NONE: _Normalisation = {"mean": (0, 0, 0), "std": (1, 1, 1)}
_CENTRED: _Normalisation = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_AUGUSTIN: _Normalisation = {"mean": (0.4914, 0.482159, 0.446531), "std": (0.247032, 0.243485, 0.261588)}
# By name and number of classes: CIFAR-10 and CIFAR-100 have files of one name that differ in this.
_NORMALISATIONS: Mapping[tuple[str, int], _Normalisation] = {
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


def as_in_robustbench(model: Pretrained, path: Path, classes: int) -> Pretrained:
    """A file that has the name which RobustBench saves it under gets that model's normalisation."""
    if path.stem == _STANDARDISES_EACH_IMAGE:
        return model._replace(network=_Standardised(model.network))
    known = _NORMALISATIONS.get((path.stem, classes))
    if known is None:
        return model
    return model._replace(preprocessing=replace(model.preprocessing, mean=known["mean"], std=known["std"]))
