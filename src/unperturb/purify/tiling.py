"""Denoisers on images of any size: in tiles, or with one network for thumbnails and another for photos."""

import itertools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unperturb._util.choices import is_ours
from unperturb._util.tensors import at_least_float32, device_of
from unperturb.errors import UnperturbError
from unperturb.purify.denoisers import Preconditioned, sigma_per_image

# A denoiser of one size and channel count, on images of any.


# Pixels in one network call. A CPU slows down once activations leave its cache; a GPU needs filling.
_CPU_CALL_PIXELS = 16 * 32 * 32
_GPU_CALL_PIXELS = 512 * 32 * 32
# Calls' worth of tiles cut at a time, which bounds the memory beside the input and the output.
_BAND_CALLS = 8


class _Cover(NamedTuple):
    """Tiles along one axis, both (tiles, tile length). At each pixel the weights sum to one."""

    pixels: Tensor
    weights: Tensor

    def spans(self) -> list[tuple[slice, Tensor]]:
        """Each tile's place and weights, if none is mirrored."""
        starts, length = self.pixels[:, 0].tolist(), self.pixels.shape[1]
        return [(slice(start, start + length), each) for start, each in zip(starts, self.weights, strict=True)]


def _cover(length: int, tile: int, count: int, like: Tensor) -> _Cover:
    offsets = torch.arange(tile)
    if length < tile:
        # Centre the image in the tile and mirror it outwards; the mirrored part has no weight.
        unfolded = (offsets - (tile - length) // 2)[None]
        folded = unfolded % (2 * length)
        pixels = torch.minimum(folded, 2 * length - 1 - folded)
        weights = (pixels == unfolded).double()
    else:
        starts = torch.linspace(0, length - tile, count, dtype=torch.float64)
        pixels = starts.round().long()[:, None] + offsets
        # Tents, which make a linear cross-fade over the whole of each overlap.
        weights = (torch.minimum(offsets, tile - 1 - offsets).double() + 0.5).expand_as(pixels)
        weights = weights / pixels.flatten().bincount(weights.flatten())[pixels]
    return _Cover(pixels.to(like.device), weights.to(like))


class Tiled(nn.Module):
    """Runs `denoiser` on overlapping tiles and blends the estimates.

    Tiles are blended at every call, not once at the end, so a multi-step method carries one seamless state.

    Args:
        denoiser: Any `(x, sigma)` module. It is given one sigma a tile, as a tensor.
        size: The side, or the height and width, that it takes.
        channels: The channels that it takes.
    """

    _overlap_divisor = 4
    _cpu_call_pixels = _CPU_CALL_PIXELS

    def __init__(self, denoiser: nn.Module, size: int | tuple[int, int], channels: int = 3) -> None:
        super().__init__()
        if not isinstance(denoiser, nn.Module):
            raise UnperturbError(f"Tiled takes a torch.nn.Module, not {type(denoiser).__name__}")
        self.denoiser = denoiser
        self.size = (size, size) if isinstance(size, int) else size
        self.channels = channels

    def fingerprint_settings(self) -> dict[str, Any]:
        return {"size": self.size, "channels": self.channels, "overlap_divisor": self._overlap_divisor}

    def tile_count(self, channels: int, height: int, width: int) -> int:
        """How many tiles the inner denoiser sees for one image."""
        planes = channels if self.channels == 1 else 1
        return planes * math.prod(map(self._count, (height, width), self._tile(height, width)))

    def covers(self, x: Tensor) -> list[_Cover]:
        """The tiles along the height of `x`, and along its width."""
        axes = zip(x.shape[2:], self._tile(*x.shape[2:]), strict=True)
        return [_cover(*axis, self._count(*axis), x) for axis in axes]

    def _tile(self, height: int, width: int) -> tuple[int, int]:
        return self.size

    def _count(self, length: int, tile: int) -> int:
        """The fewest tiles that cover `length` and overlap enough."""
        return 1 + max(0, math.ceil((length - tile) / (tile - tile // self._overlap_divisor)))

    def forward(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        if x.ndim != 4:
            raise UnperturbError(f"x must have shape (batch, channels, height, width), not {tuple(x.shape)}")
        if x.shape[0] == 0:
            return x.clone()
        state = at_least_float32(x).to(device_of(self))
        return self._any_channels(state, sigma_per_image(sigma, x)).to(x.device)

    def _any_channels(self, x: Tensor, sigma: Tensor) -> Tensor:
        channels = x.shape[1]
        if channels == self.channels:
            return self._any_size(x, sigma)
        if self.channels == 1:
            planes = x.flatten(0, 1)[:, None]
            return self._any_size(planes, sigma.repeat_interleave(channels)).reshape(x.shape)
        if channels == 1:
            # One noise repeated in C channels has the brightness of independent noise √C times as strong.
            widened = x.expand(-1, self.channels, -1, -1)
            return self._any_size(widened, sigma * math.sqrt(self.channels)).mean(1, keepdim=True)
        raise UnperturbError(f"the denoiser takes images of 1 or {self.channels} channels, not {channels}")

    def _any_size(self, x: Tensor, sigma: Tensor) -> Tensor:
        tile = self._tile(*x.shape[2:])
        if x.shape[2:] == tile:
            return self._denoise(x, sigma, recompute=False)
        rows, columns = self.covers(x)
        if torch.compiler.is_exporting():  # a graph's calls cannot depend on its batch
            tile_rows = len(rows.pixels)
        elif self._tiles_a_call(x, tile) == 1 and not x.requires_grad and all(map(operator.ge, x.shape[2:], tile)):
            return self._tile_by_tile(x, sigma, rows, columns)
        else:
            tile_rows = max(1, _BAND_CALLS * self._tiles_a_call(x, tile) // (len(x) * len(columns.pixels)))
        estimate = torch.zeros_like(x)
        for pixels, weights in zip(rows.pixels.split(tile_rows), rows.weights.split(tile_rows), strict=True):
            band = self._denoise_band(x.index_select(2, pixels.flatten()), sigma, columns, tile)
            estimate.index_add_(2, pixels.flatten(), band * weights.reshape(-1, 1))
        return estimate

    def _tile_by_tile(self, x: Tensor, sigma: Tensor, rows: _Cover, columns: _Cover) -> Tensor:
        """The same with no copy of a band, so a large tile stays in the cache. Its gradient would be slow."""
        estimate = torch.zeros_like(x)
        for (down, row_weights), (across, weights) in itertools.product(rows.spans(), columns.spans()):
            tiles = x[:, :, down, across].clone(memory_format=torch.contiguous_format)
            found = self._denoise(tiles, sigma, recompute=False)
            estimate[:, :, down, across].addcmul_(found, row_weights[:, None] * weights)
        return estimate

    def _denoise_band(self, band: Tensor, sigma: Tensor, columns: _Cover, tile: tuple[int, int]) -> Tensor:
        """Denoise whole rows of tiles, stacked along the height, and blend them along the width."""
        (batch, channels, _, _), (height, width) = band.shape, tile
        if torch.compiler.is_exporting() or band.shape[3] < width:
            cut = band.index_select(3, columns.pixels.flatten())
        else:  # the same, many times as fast
            cut = torch.cat([band[..., start : start + width] for start in columns.pixels[:, 0].tolist()], 3)
        grid = cut.reshape(batch, channels, -1, height, len(columns.pixels), width).permute(0, 2, 4, 1, 3, 5)
        tiles = grid.flatten(0, 2)
        estimates = self._denoise(tiles, sigma.repeat_interleave(grid.shape[1] * grid.shape[2]), recompute=True)
        joined = estimates.reshape(grid.shape).permute(0, 3, 1, 4, 2, 5).reshape(cut.shape)
        weighted = joined * columns.weights.flatten()
        return torch.zeros_like(band).index_add_(3, columns.pixels.flatten(), weighted)

    def _denoise(self, tiles: Tensor, sigma: Tensor, *, recompute: bool) -> Tensor:
        """With `recompute`, backpropagation holds one call's activations however many tiles a photo has."""
        if torch.compiler.is_exporting():
            return self.denoiser(tiles, sigma.to(tiles))
        count = self._tiles_a_call(tiles, tiles.shape[2:])
        # Ours read sigma on the CPU, and fetching it back would stall a GPU at every call.
        levels = sigma.to(tiles.dtype) if isinstance(self.denoiser, Preconditioned) else sigma.to(tiles)
        calls = zip(tiles.split(count), levels.split(count), strict=True)
        if recompute and tiles.requires_grad:
            options: Any = {"use_reentrant": False, "preserve_rng_state": not is_ours(self.denoiser)}
            return torch.cat([checkpoint(self.denoiser, *call, **options) for call in calls])
        return torch.cat([self.denoiser(*call) for call in calls])

    def _tiles_a_call(self, x: Tensor, tile: tuple[int, ...]) -> int:
        return max(1, (self._cpu_call_pixels if x.is_cpu else _GPU_CALL_PIXELS) // math.prod(tile))


class Windowed(Tiled):
    """For a denoiser that takes any size: it sees an image whole up to `size`, and tiles only bound the memory."""

    _overlap_divisor = 12
    _cpu_call_pixels = 4 * _CPU_CALL_PIXELS

    def _tile(self, height: int, width: int) -> tuple[int, int]:
        """The smallest tile that needs no more tiles than the largest."""

        def side(length: int, largest: int) -> int:
            count = self._count(length, largest)
            return min(length, largest, math.ceil(length / (count - (count - 1) / self._overlap_divisor)) + 1)

        return side(height, self.size[0]), side(width, self.size[1])


# Thumbnails and photos, which take other noise and other denoisers.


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
