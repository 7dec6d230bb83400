"""Thumbnails and photos, which take other noise and other denoisers."""

from typing import Any

from torch import Tensor, nn

LARGEST_THUMBNAIL = 64  # pixels a side


def is_photo(height: int, width: int) -> bool:
    return max(height, width) > LARGEST_THUMBNAIL


class BySize(nn.Module):
    """Gives `small` the images with no side above `largest_small`, and `large` the rest. Both have removers."""

    def __init__(
        self, small: nn.Module, large: nn.Module, largest_small: int, suited_settings: dict[str, Any]
    ) -> None:
        super().__init__()
        self.small, self.large, self.largest_small = small, large, largest_small
        self.channels: Any = large.channels
        self.suited_settings = suited_settings

    def fingerprint_settings(self) -> dict[str, int]:
        return {"largest_small": self.largest_small}

    def pick(self, height: int, width: int) -> Any:
        return self.small if max(height, width) <= self.largest_small else self.large

    def tile_count(self, channels: int, height: int, width: int) -> int:
        return self.pick(height, width).tile_count(channels, height, width)

    def remover(self, x: Tensor) -> Tensor:
        return self.pick(*x.shape[-2:]).remover(x)

    def sigma_factors(self, x: Tensor) -> tuple[float, float]:
        return self.pick(*x.shape[-2:]).sigma_factors(x)

    def remover_limit(self, x: Tensor) -> float | None:
        return self.pick(*x.shape[-2:]).remover_limit(x)

    def forward(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        return self.pick(*x.shape[-2:])(x, sigma)
