"""3 × 3 convolutions by Winograd's F(4 × 4, 3 × 3) (Lavin and Gray 2016), for training on a CPU in float32.

A tile of 4 × 4 outputs takes 36 multiplications in place of 144. Torch's CPU kernels do not use this method.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Interpolation at 0, 1, -1, 2, -2 and infinity. A Kronecker square applies a transform along both axes.
_INPUT, _FILTER, _OUTPUT = (
    torch.kron(*[torch.tensor(rows, dtype=torch.float64) / divisor] * 2)
    for rows, divisor in (
        (
            [
                [4, 0, -5, 0, 1, 0],
                [0, -4, -4, 1, 1, 0],
                [0, 4, -4, -1, 1, 0],
                [0, -2, -1, 2, 1, 0],
                [0, 2, -1, -2, 1, 0],
                [0, 4, 0, -5, 0, 1],
            ],
            1,
        ),
        ([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], 24),
        ([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], 1),
    )
)
# Below these, the transforms cost more than they save.
_NARROWEST = 64  # the harmonic mean of the channels in and out
_FEWEST_PIXELS = 512
# Numbers in one pass of the transforms, so that they stay in the cache.
_PASS_VALUES = 1 << 18


def _mixed(transform: Tensor, planes: Tensor) -> Tensor:
    """Applies `transform` along the first axis."""
    return (transform.to(planes) @ planes.flatten(1)).view(-1, *planes.shape[1:])


def _input_tiles(x: Tensor) -> Tensor:
    """(batch, height, width, channels) to the transforms of its overlapping tiles, (36, tiles, channels)."""
    padded = functional.pad(x, (0, 0, 1, 1 + -x.shape[2] % 4, 1, 1 + -x.shape[1] % 4))
    tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)
    return _mixed(_INPUT, tiles.reshape(36, -1, x.shape[3]))


def _blocks(y: Tensor) -> Tensor:
    """A view of (batch, height, width, channels) as (4, 4, batch, tile rows, tile columns, channels)."""
    return y.unflatten(2, (-1, 4)).unflatten(1, (-1, 4)).permute(2, 4, 0, 1, 3, 5)


def _images_a_pass(x: Tensor, filters: Tensor) -> int:
    return max(1, _PASS_VALUES // (x.shape[1] * x.shape[2] * max(filters.shape[1:])))


def _convolved(x: Tensor, filters: Tensor, kept: list[Tensor] | None = None) -> Tensor:
    """Channels come last in `x` and the result. `filters` is (36, in, out), and `kept` collects the tiles."""
    batch, height, width, _ = x.shape
    y = x.new_empty(batch, height + -height % 4, width + -width % 4, filters.shape[2])
    count = _images_a_pass(x, filters)
    for images, outputs in zip(x.split(count), map(_blocks, y.split(count)), strict=True):
        tiles = _input_tiles(images)
        outputs.copy_(_mixed(_OUTPUT, tiles @ filters).view(outputs.shape))
        if kept is not None:
            kept.append(tiles)
    return y[:, :height, :width]


def _filters(weight: Tensor) -> Tensor:
    return _mixed(_FILTER, weight.permute(2, 3, 0, 1).flatten(0, 1)).mT


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        kept: list[Tensor] = []
        y = _convolved(x.permute(0, 2, 3, 1), _filters(weight), kept if ctx.needs_input_grad[1] else None)
        ctx.save_for_backward(weight, *kept)
        return y.permute(0, 3, 1, 2).detach()  # or it is a view, which nothing may change in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        weight, *kept = ctx.saved_tensors
        gradient, of_x, of_weight = gradient.permute(0, 2, 3, 1), None, None
        filters = _filters(weight.flip(2, 3)).mT
        if ctx.needs_input_grad[0]:
            of_x = _convolved(gradient, filters).permute(0, 3, 1, 2)
        if kept:
            total = weight.new_zeros(36, *weight.shape[:2])
            for part, tiles in zip(gradient.split(_images_a_pass(gradient, filters)), kept, strict=True):
                padding = (0, 0, 0, -part.shape[2] % 4, 0, -part.shape[1] % 4)
                blocks = _blocks(functional.pad(part, padding) if any(padding) else part)
                total.baddbmm_(_mixed(_OUTPUT.T, blocks.reshape(16, -1, len(weight))).mT, tiles)
            of_weight = _mixed(_FILTER.T, total).unflatten(0, (3, 3)).permute(2, 3, 0, 1)
        return of_x, of_weight


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """`conv2d(x, weight, padding=1)` for 3 × 3 filters."""
    return _Convolution.apply(x, weight)


class Winograd(TorchFunctionMode):
    """Inside this context, in this thread, each `nn.Conv2d` that would gain uses `convolve`."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.conv2d and args[2:] == (None, (1, 1), (1, 1), (1, 1), 1) and _gains(*args[:2]):
            return convolve(*args[:2])
        return function(*args, **(kwargs or {}))


def _gains(x: Tensor, weight: Tensor) -> bool:
    outputs, inputs, *kernel = weight.shape
    wide = 2 * outputs * inputs >= _NARROWEST * (outputs + inputs)
    suits = x.is_cpu and x.dtype == torch.float32 and x.ndim == 4 and kernel == [3, 3]
    return suits and wide and x.numel() >= _FEWEST_PIXELS * inputs
