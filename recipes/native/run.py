"""Runs unperturb with convolutions and matrix products made for this CPU: `python recipes/native/run.py train ...`.

It is for long trainings on one core, in float32. It needs GCC or Clang, and changes results only by rounding.
"""

import contextlib
import ctypes
import functools
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb.cli.app import run
from unperturb.training import networks

_NARROWEST, _WIDEST, _FEWEST_PIXELS = 8, 4096, 192
_FEWEST_MULTIPLICATIONS = 1 << 21
_KEPT: list[torch.library.Library] = []
_CONVOLVE, _CONVOLVE_TRANSPOSED = nn.Conv2d._conv_forward, nn.ConvTranspose2d.forward


@functools.cache
def library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, Path(__file__).with_name("winograd.c"), "-o", f"{folder}/w.so"], check=True)
        return ctypes.CDLL(f"{folder}/w.so")


def call(name: str, *arguments: Tensor | int) -> None:
    plain = (
        ctypes.c_void_p(each.data_ptr()) if isinstance(each, Tensor) else ctypes.c_long(each) for each in arguments
    )
    getattr(library(), name)(*plain)


def filters_of(weight: Tensor, *, backward: bool) -> Tensor:
    """Transformed, and kept with a frozen weight until it changes."""
    frozen = isinstance(weight, nn.Parameter) and not weight.requires_grad
    kept = weight.__dict__.setdefault("filters", {}) if frozen else {}
    if kept.get(backward, (None,))[0] != weight._version:
        turned = weight.flip(2, 3).transpose(0, 1) if backward else weight
        outputs, inputs = turned.shape[:2]
        kept[backward] = weight._version, weight.new_empty(outputs // 16, 36, inputs + 1, 16)
        call("transform_filters", turned.permute(2, 3, 1, 0).contiguous(), inputs, outputs, kept[backward][1])
    return kept[backward][1]


def convolved(x: Tensor, filters: Tensor) -> Tensor:
    batch, inputs, height, width = x.shape
    y = torch.empty(batch, 16 * len(filters), height, width, memory_format=torch.channels_last)
    call("convolve", x, batch, height, width, inputs, y.shape[1], filters, y)
    return y


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        ctx.weight = weight
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        return convolved(x, filters_of(weight, backward=False))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x,), (outputs, inputs) = ctx.saved_tensors, ctx.weight.shape[:2]
        gradient, of_x, of_weight = gradient.contiguous(memory_format=torch.channels_last), None, None
        if ctx.needs_input_grad[0]:
            of_x = convolved(gradient, filters_of(ctx.weight, backward=True))
        if x is not None:
            total = x.new_empty(3, 3, inputs, outputs)
            call("filter_gradient", x, gradient, len(x), *x.shape[2:], inputs, outputs, total)
            of_weight = total.permute(3, 2, 0, 1)
        return of_x, of_weight


def by_winograd(x: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape[:2]
    if inputs % 16 or outputs % 16:
        weight = functional.pad(weight, (0, 0, 0, 0, 0, -inputs % 16, 0, -outputs % 16))
    if inputs % 16:
        x = functional.pad(x.permute(0, 2, 3, 1), (0, -inputs % 16)).permute(0, 3, 1, 2)
    y = Convolution.apply(x, weight)
    return y[:, :outputs] if outputs % 16 else y


def by_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution whose windows tile the image is one matrix product."""
    (batch, inputs, height, width), (rows, columns) = x.shape, weight.shape[2:]
    windows = x.permute(0, 2, 3, 1).reshape(batch, height // rows, rows, width // columns, columns * inputs)
    y = functional.linear(windows.transpose(2, 3).flatten(3), weight.permute(0, 2, 3, 1).flatten(1), bias)
    return y.permute(0, 3, 1, 2)


def is_plain(layer: nn.Conv2d | nn.ConvTranspose2d, x: Tensor) -> bool:
    usual = x.is_cpu and x.dtype == layer.weight.dtype == torch.float32 and x.ndim == 4 and len(x) > 0
    form = layer.in_channels, layer.dilation, layer.groups, layer.padding_mode
    return usual and form == (x.shape[1], (1, 1), 1, "zeros")


def convolve(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not is_plain(layer, x):
        return _CONVOLVE(layer, x, weight, bias)
    (outputs, inputs, rows, columns), (height, width) = weight.shape, x.shape[2:]
    if layer.stride == (rows, columns) and layer.padding == (0, 0) and not (height % rows or width % columns):
        return by_product(x, weight, bias)
    suits = (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
    suits = suits and height >= 3 and _NARROWEST <= min(outputs, inputs) <= max(outputs, inputs) <= _WIDEST
    if suits and (x.numel() >= _FEWEST_PIXELS * inputs or not weight.requires_grad):
        y = by_winograd(x, weight)
        return y if bias is None else y + bias[:, None, None]
    return _CONVOLVE(layer, x.contiguous(memory_format=torch.channels_last), weight, bias)


def convolve_transposed(layer: nn.ConvTranspose2d, x: Tensor, output_size: Any = None) -> Tensor:
    tiles = layer.stride == layer.kernel_size and layer.padding == layer.output_padding == (0, 0)
    if not (is_plain(layer, x) and tiles and output_size is None):
        return _CONVOLVE_TRANSPOSED(layer, x, output_size)
    (batch, _, height, width), (rows, columns) = x.shape, layer.kernel_size
    bias = None if layer.bias is None else layer.bias.repeat(rows * columns)
    y = functional.linear(x.permute(0, 2, 3, 1), layer.weight.permute(2, 3, 1, 0).flatten(0, 2), bias)
    y = y.unflatten(3, (rows, -1)).transpose(2, 3).reshape(batch, height * rows, width * columns, -1)
    return y.permute(0, 3, 1, 2)


def suits_onednn(a: Tensor, b: Tensor) -> bool:
    fit = a.ndim == b.ndim == 2 and a.shape[1] == len(b) and a.dtype == b.dtype == torch.float32
    return fit and a.numel() * b.shape[1] >= _FEWEST_MULTIPLICATIONS


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`mm` by oneDNN. Torch's own is MKL's, which leaves an AMD's AVX-512 unused."""
    if not suits_onednn(a, b):
        return torch.mm(a, b, out=a.new_empty(0))
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), weight, bias, "none", [], "")


def product_added(start: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if not (suits_onednn(a, b) and beta):
        return torch.addmm(start, a, b, beta=beta, alpha=alpha, out=a.new_empty(0))
    if start.shape == b.shape[1:] and beta == alpha == 1:
        return product(a, b, start.contiguous())
    return product(a, b).mul_(alpha).add_(start, alpha=beta)


def replaced_products() -> torch.library.Library:
    """They stay replaced while the result is kept."""
    kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        kernels.impl("mm", product, "CPU")
        kernels.impl("addmm", product_added, "CPU")
    return kernels


def install() -> None:
    torch.set_num_threads(1)
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        _KEPT.append(replaced_products())
    nn.Conv2d._conv_forward = convolve
    nn.ConvTranspose2d.forward = convolve_transposed
    networks.Winograd = contextlib.nullcontext


if __name__ == "__main__":
    install()
    sys.exit(run(sys.argv[1:]))
