"""The baselines that a purifier has to beat: JPEG compression (Dziugaite et al. 2016), and fewer grey levels."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from unperturb._util.tensors import through_jpeg
from unperturb.errors import UnperturbError
from unperturb.purify.preprocessor import StraightThrough


class Jpeg(StraightThrough):
    """Encodes and decodes each image with Pillow, which halves the resolution of its colour."""

    def __init__(self, quality: int) -> None:
        super().__init__()
        self.quality = quality

    def fingerprint_settings(self) -> dict[str, int]:
        return {"quality": self.quality}

    def transform(self, images: Tensor) -> Tensor:
        return through_jpeg(images, self.quality)

    def check_exportable(self) -> None:
        raise UnperturbError("jpeg cannot be exported, since ONNX has no JPEG encoder")


def jpeg(*, quality: Annotated[int, Field(ge=1, le=100)] = 50) -> Jpeg:
    """Saves each image as a JPEG and reads it again. Its gradient is the identity's.

    Args:
        quality: The JPEG's quality, from 1 to 100.
    """
    return Jpeg(quality)


class BitDepth(StraightThrough):
    """Rounds each value to the nearest of 2^bits even levels (Xu et al. 2018, "Feature Squeezing")."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = bits

    def fingerprint_settings(self) -> dict[str, int]:
        return {"bits": self.bits}

    def transform(self, images: Tensor) -> Tensor:
        return (images * (2**self.bits - 1)).round() / (2**self.bits - 1)


def bit_depth(*, bits: Annotated[int, Field(ge=1, le=8)] = 3) -> BitDepth:
    """Rounds each value to one of a few even levels. Its gradient is the identity's.

    Args:
        bits: The bits to keep, from 1 to 8.
    """
    return BitDepth(bits)
