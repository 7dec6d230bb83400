"""The baselines that a purifier has to beat: JPEG compression (Dziugaite et al. 2016), and fewer grey levels."""

import io
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from pydantic import Field
from torch import Tensor

from unperturb.errors import UnperturbError
from unperturb.purify.preprocessor import StraightThrough

_LONGEST_SIDE = 65_500  # libjpeg's


class Jpeg(StraightThrough):
    """Encodes and decodes each image with Pillow, which halves the resolution of its colour."""

    def __init__(self, quality: int) -> None:
        super().__init__()
        self.quality = quality

    def fingerprint_settings(self) -> dict[str, int]:
        return {"quality": self.quality}

    def transform(self, images: Tensor) -> Tensor:
        if images.shape[1] not in (1, 3) or max(images.shape[2:]) > _LONGEST_SIDE:
            raise UnperturbError(f"jpeg takes images of 1 or 3 channels, and sides of up to {_LONGEST_SIDE:,}")
        decoded = []
        for levels in (255 * images).round().byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy():
            Image.fromarray(levels).save(file := io.BytesIO(), "JPEG", quality=self.quality)
            file.seek(0)
            decoded.append(np.atleast_3d(np.asarray(JpegImageFile(file))))
        return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).contiguous() / 255

    def check_exportable(self) -> None:
        raise UnperturbError("jpeg cannot be exported, since ONNX has no JPEG encoder")


def jpeg(*, quality: Annotated[int, Field(ge=1, le=100)] = 50) -> Jpeg:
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
    return BitDepth(bits)
