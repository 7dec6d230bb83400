"""What ONNX lacks, in arithmetic that it has: complex numbers, Fourier transforms and antialiased resizing.

Under `RealArithmetic`, torch code on spectra runs unchanged. It covers what MANI and FreqPure use.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unperturb.errors import UnperturbError
from unperturb.models.classifier import WIDEST, Preprocessing


@dataclass
class _Complex:
    real: Tensor
    imag: Tensor

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Being here lets torch's functions accept one, and hand it to the mode."""
        return NotImplemented

    @property
    def shape(self) -> torch.Size:
        return self.real.shape

    def each(self, function: Callable[[Tensor], Tensor]) -> "_Complex":
        return _Complex(function(self.real), function(self.imag))

    def __getitem__(self, index: Any) -> "_Complex":
        return self.each(lambda part: part[index])

    def __setitem__(self, index: Any, value: "_Complex") -> None:
        self.real[index], self.imag[index] = value.real, value.imag

    def __sub__(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "_Complex | Tensor | float") -> "_Complex":
        if not isinstance(other, _Complex):
            return self.each(lambda part: part * other)
        return _Complex(
            self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
        )

    __rmul__ = __mul__

    def new_zeros(self, *shape: int) -> "_Complex":
        return self.each(lambda part: part.new_zeros(shape))

    def conj(self) -> "_Complex":
        return _Complex(self.real, -self.imag)

    def abs(self) -> Tensor:
        return (self.real * self.real + self.imag * self.imag).sqrt()

    def sgn(self) -> "_Complex":
        modulus = self.abs().clamp_min(1e-30)
        return self.each(lambda part: part / modulus)


class RealArithmetic(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        is_complex = any(isinstance(argument, _Complex | complex) for argument in args)
        replacement = _TRANSFORMS.get(func) or (_ARITHMETIC[func.__name__] if is_complex else func)
        return replacement(*args, **kwargs or {})


def _matrix(length: int, inputs: int, outputs: int, sign: int, norm: str | None) -> np.ndarray:
    """The first rows and columns of the DFT's matrix. Sizes are fixed, and a product is exact on any runtime."""
    turns = np.outer(np.arange(inputs), np.arange(outputs)) % length / length
    return np.exp(sign * 2j * np.pi * turns) / length ** (0.5 if norm == "ortho" else sign > 0)


def _parts(matrix: np.ndarray) -> _Complex:
    return _Complex(*(torch.from_numpy(part.astype(np.float32)) for part in (matrix.real, matrix.imag)))


def _rfft(x: Tensor, norm: str | None = None) -> _Complex:
    length = x.shape[-1]
    return _parts(_matrix(length, length, length // 2 + 1, -1, norm)).each(lambda part: x @ part)


def _irfft(x: _Complex, n: int, norm: str | None = None) -> Tensor:
    matrix = _matrix(n, x.shape[-1], n, 1, norm)
    matrix[1 : (n + 1) // 2] *= 2  # these stand for their mirror images too
    basis = _parts(matrix)
    return x.real @ basis.real - x.imag @ basis.imag


def _fft(x: _Complex, dim: int, norm: str | None = None, sign: int = -1) -> _Complex:
    length = x.shape[dim]
    basis, x = _parts(_matrix(length, length, length, sign, norm)), x.each(lambda part: part.transpose(dim, -1))
    product = _Complex(x.real @ basis.real - x.imag @ basis.imag, x.real @ basis.imag + x.imag @ basis.real)
    return product.each(lambda part: part.transpose(dim, -1))


def _times(x: Tensor, other: _Complex | complex) -> _Complex:
    return other * x if isinstance(other, _Complex) else _Complex(x * other.real, x * other.imag)


_TRANSFORMS: dict[Any, Callable[..., Any]] = {
    torch.fft.rfft: _rfft,
    torch.fft.irfft: _irfft,
    torch.fft.fft: _fft,
    torch.fft.ifft: lambda x, dim, norm=None: _fft(x, dim, norm, sign=1),
    torch.fft.rfft2: lambda x: _fft(_rfft(x), -2),
    torch.fft.irfft2: lambda x, s: _irfft(_fft(x, -2, sign=1), s[1]),
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "mul": _times,
    "__mul__": _times,
    "__rmul__": _times,
    "angle": lambda x: torch.atan2(x.imag, x.real),
    "exp": lambda x: _Complex(x.imag.cos(), x.imag.sin()) * x.real.exp(),
    "ones_like": lambda x: _Complex(torch.ones_like(x.real), torch.zeros_like(x.imag)),
    "where": lambda mask, x, y: _Complex(torch.where(mask, x.real, y.real), torch.where(mask, x.imag, y.imag)),
}


def in_real_arithmetic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def real(first: Tensor, second: Tensor) -> Tensor:
        with RealArithmetic():
            return function(first, second)

    return real


def resize(preprocessing: Preprocessing, images: Tensor) -> Tensor:
    """`Classifier.resize`, without its branches on the images' size, which would tie a trace to one size.

    It is two matrix products, since OpenVINO, for one, silently ignores the antialiasing of ONNX's `Resize`.
    """
    if all(isinstance(side, int) for side in images.shape[2:]) and images.shape[2:] == preprocessing.size:
        return images
    if preprocessing.fit != "stretch" or preprocessing.fill or preprocessing.interpolation not in _KERNELS:
        height, width = preprocessing.size
        raise UnperturbError(
            f"its resizing has no ONNX form here, so give --size {height}x{width} and resize first"
        )
    given = kept = torch.stack([torch.scalar_tensor(side, dtype=torch.int64) for side in images.shape[2:]])
    size, target = torch.tensor(preprocessing.size), torch.tensor(preprocessing.resize)
    if isinstance(preprocessing.resize, int):
        kept = torch.minimum(given, WIDEST * given.min())
        target = target * kept // given.min()
    resized = torch.where((given - size).abs().sum() == 0, size, torch.maximum(target, size))
    start, margin, scale = ((given - kept) / 2).round(), (resized - size) / 2, kept / resized
    crop = margin.floor() if preprocessing.rounds_down else margin.round()

    def weights(axis: int) -> Tensor:
        """What each pixel of the crop takes from each given one. Shrinking widens the kernel."""
        pixels = torch.arange(images.shape[2 + axis]) + 0.5 - start[axis]
        centres = (torch.arange(preprocessing.size[axis]) + 0.5 + crop[axis]) * scale[axis]
        distance = (pixels - centres[:, None]).abs() / scale[axis].clamp_min(1)
        kernel = _KERNELS[preprocessing.interpolation](distance.clamp_max(2)) * (
            (pixels > 0) & (pixels < kept[axis])
        )
        return kernel / kernel.sum(1, keepdim=True)

    return (weights(0) @ images @ weights(1).T).clamp(0, 1)


# Of the distance, from 0 to 2. The cubic is Keys's, with a = -0.5.
_KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: (1 - x).clamp_min(0),
    "bicubic": lambda x: torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2),
}
