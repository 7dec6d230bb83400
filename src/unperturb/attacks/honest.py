"""What a camera does to a picture. These run as attacks do, but aim for nothing and have no budget."""

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor
from torchvision.transforms.v2.functional import adjust_sharpness

from unperturb._util.checked import checked
from unperturb._util.tensors import through_jpeg
from unperturb.attacks.target import Passes, Positive, Target
from unperturb.attacks.threat import NO_BUDGET, Threat, whole_levels
from unperturb.keys import Key


class _Condition(ABC):
    steps: ClassVar[int] = 1
    own_threat: ClassVar[Threat] = NO_BUDGET

    @abstractmethod
    def apply(self, images: Tensor, key: Key) -> Tensor: ...

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        return whole_levels(self.apply(images, key))

    def passes(self, random: bool) -> Passes:
        return Passes(0, 0)


@checked
class SensorNoise(_Condition):
    """Gaussian noise.

    Args:
        deviation: Its deviation, for pixels in [0, 1].
    """

    deviation: Positive = 2 / 255

    def apply(self, images: Tensor, key: Key) -> Tensor:
        return images + self.deviation * key.normal(images)


@checked
class Sharpening(_Condition):
    """Sharpening as in Pillow.

    Args:
        factor: Multiplies the difference from a blurred copy.
    """

    factor: Positive = 2

    def apply(self, images: Tensor, key: Key) -> Tensor:
        return adjust_sharpness(images, self.factor)


@checked
class Recompression(_Condition):
    """The picture is saved as a JPEG and read again.

    Args:
        quality: The JPEG's quality.
    """

    quality: Annotated[int, Field(ge=1, le=100)] = 75

    def apply(self, images: Tensor, key: Key) -> Tensor:
        return through_jpeg(images, self.quality)


@checked
class LowLight(_Condition):
    """The picture is darkened.

    Args:
        share: Multiplies the pixels.
    """

    share: Annotated[float, Field(gt=0, le=1)] = 0.4

    def apply(self, images: Tensor, key: Key) -> Tensor:
        return self.share * images
