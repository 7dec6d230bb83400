"""Fewer grey levels as a defence (Xu et al. 2018, "Feature Squeezing")."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from unperturb.purify.preprocessor import StraightThrough


class BitDepth(StraightThrough):
    """Rounds each value to the nearest of 2^bits even levels."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = bits

    def fingerprint_settings(self) -> dict[str, int]:
        return {"bits": self.bits}

    def transform(self, images: Tensor) -> Tensor:
        return (images * (2**self.bits - 1)).round() / (2**self.bits - 1)


def bit_depth(*, bits: Annotated[int, Field(ge=1, le=8)] = 3) -> BitDepth:
    return BitDepth(bits)
