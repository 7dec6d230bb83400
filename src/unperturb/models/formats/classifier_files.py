"""Classifiers that come as a file of weights, whose architecture is recognised or is named by the user."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from unperturb._util.errors import UnperturbError
from unperturb.models.formats import research_classifiers
from unperturb.models.formats.checkpoint_files import read_checkpoint, state_dict_in
from unperturb.models.formats.named_architectures import from_architecture
from unperturb.models.formats.pretrained import Pretrained, as_classifier
from unperturb.models.formats.request import ModelRequest
from unperturb.models.formats.robustbench import as_in_robustbench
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
