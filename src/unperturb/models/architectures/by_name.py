"""The networks that `train` makes, by name, and the sizes that they take. Checking either imports no torch."""

import re
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, Field

from unperturb._util.choices import Entry, Registry
from unperturb.errors import UnperturbError

if TYPE_CHECKING:
    from torch import nn

# Each target takes the images' channels, the widths, the blocks, and the factor that brings `time` near one.
DENOISER_ARCHITECTURES = Registry(
    "denoiser architecture",
    {
        "unet": Entry("a convolutional U-Net that takes images of any size", f"{__package__}.unet:UNet"),
        "light": Entry("a cheaper U-Net for photos, at one noise level", f"{__package__}.unet:LightDenoiser"),
    },
)
USUAL_DENOISER = "unet"

_CLASSIFIER = re.compile(
    r"(?P<guard>guard)(?:-(?P<width>[1-9]\d{1,2}))?|lenet|airbench(?P<mirror>-mirror)?|resnet-?(?P<layers>\d{1,3})|wrn-?(?P<depth>\d{1,3})-(?P<widening>[1-9]|[12]\d)"
)


def _denoiser_name(name: str) -> str:
    DENOISER_ARCHITECTURES.find(name)
    return name.lower()


DenoiserArchitecture = Annotated[str, AfterValidator(_denoiser_name)]
Preconditioning = Literal["edm", "vp", "ve"]
Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=2048)], ...], Field(min_length=1, max_length=6)]
Blocks = Annotated[tuple[Annotated[int, Field(ge=1, le=32)], ...], Field(min_length=1, max_length=6)]
_Factor = Annotated[float, Field(ge=0.1, le=10)]
SigmaFactors = tuple[_Factor, _Factor]
RemoverGain = Annotated[float, Field(ge=0, le=100)]
RemoverLimit = Annotated[float, Field(gt=0, le=255)]
Copies = Annotated[int, Field(ge=1, le=64)]
Side = Annotated[int, Field(ge=4, le=1024)]


def parse_classifier(name: str) -> re.Match[str]:
    if not (found := _CLASSIFIER.fullmatch(name.lower())):
        raise UnperturbError(
            "architecture must be lenet, airbench, airbench-mirror, guard, guard-WIDTH, resnet-DEPTH or "
            f"wrn-DEPTH-WIDTH, not {name!r}"
        )
    if found["layers"] and ((layers := int(found["layers"])) % 6 != 2 or layers < 8):
        raise UnperturbError(f"a CIFAR ResNet has a depth of 8, 14, 20, 26, …, not {layers}")
    if found["depth"] and ((depth := int(found["depth"])) % 6 != 4 or depth < 10):
        raise UnperturbError(f"a WideResNet has a depth of 10, 16, 22, 28, …, not {depth}")
    return found


def build_classifier(name: str, classes: int, channels: int, size: int) -> "nn.Module":
    from unperturb.models.architectures import classifiers

    found = parse_classifier(name)
    if found["layers"]:
        return classifiers.CifarResNet(int(found["layers"]) // 6, classes, channels)
    if found["depth"]:
        return classifiers.WideResNet(int(found["depth"]), int(found["widening"]), classes, channels)
    if found["guard"]:
        return classifiers.GuardNet(classes, channels, int(found["width"] or classifiers.USUAL_WIDTH))
    if found[0] == "lenet":
        return classifiers.LeNet(classes, channels, size)
    return classifiers.AirbenchNet(classes, channels, mirror=bool(found["mirror"]))
