"""The classifiers that `train` makes, by name."""

import re

from torch import nn

from unperturb.errors import UnperturbError
from unperturb.networks.airbench import AirbenchNet
from unperturb.networks.cifar_resnet import CifarResNet
from unperturb.networks.lenet import LeNet
from unperturb.networks.wide_resnet import WideResNet

_NAME = re.compile(r"lenet|airbench|resnet-?(?P<layers>\d{1,3})|wrn-?(?P<depth>\d{1,3})-(?P<widening>[1-9]|[12]\d)")


def build_classifier(name: str, *, classes: int, channels: int, size: int) -> nn.Module:
    found = _NAME.fullmatch(name.lower())
    if not found:
        raise UnperturbError(f"architecture must be lenet, airbench, resnet-DEPTH or wrn-DEPTH-WIDTH, not {name!r}")
    if found["layers"]:
        blocks, rest = divmod(int(found["layers"]) - 2, 6)
        if rest or blocks < 1:
            raise UnperturbError(f"a CIFAR ResNet has a depth of 8, 14, 20, 26, …, not {found['layers']}")
        return CifarResNet(blocks, classes, channels)
    if found["depth"]:
        if (depth := int(found["depth"])) % 6 != 4 or depth < 10:
            raise UnperturbError(f"a WideResNet has a depth of 10, 16, 22, 28, …, not {depth}")
        return WideResNet(depth, int(found["widening"]), classes, channels)
    return AirbenchNet(classes, channels) if found[0] == "airbench" else LeNet(classes, channels, size)
