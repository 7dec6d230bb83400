"""The noise that starts a round: `(image, key) -> noise`, with the image in [-1, 1]."""

from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from unperturb._util.checked import checked
from unperturb._util.tensors import queued, widest_float
from unperturb.keys import Key

# Frequencies in cycles per pixel, so that a radius means the same detail on any size and shape of image.


def frequency_radius(height: int, width: int, columns: int | None = None) -> Tensor:
    """The radius of each coefficient of `rfft2`, or of those in its first `columns` columns, on the CPU."""
    # Whole numbers up to the root, so that a coefficient on a ring's edge falls alike everywhere. NumPy's root
    # is correctly rounded, and torch's is not on every CPU.
    rows = np.arange(height, dtype=np.float64)
    vertical = np.minimum(rows, height - rows) * width
    horizontal = np.arange(width // 2 + 1, dtype=np.float64)[:columns] * height
    return torch.from_numpy(np.sqrt(vertical[:, None] ** 2 + horizontal**2) / (height * width))


class Rings:
    """`count` rings of equal width, from frequency zero to the corner of an image's spectrum."""

    def __init__(self, height: int, width: int, count: int, device: torch.device) -> None:
        radius = frequency_radius(height, width)
        self.index = queued((count * radius / radius.max().clamp_min(1e-9)).long().clamp_max_(count - 1), device)
        radius = queued(radius.to(widest_float(device)), device)
        self._count = count
        # rfft2 leaves out the mirror image of these columns.
        self._multiplicity = radius.new_ones(radius.shape[1])
        self._multiplicity[1 : (width + 1) // 2] = 2
        self.sizes = self._sum(radius.new_ones(1, *radius.shape))[0]

    def mean(self, values: Tensor) -> Tensor:
        """Each ring's mean over the whole spectrum, from (batch, rfft2's shape) to (batch, rings)."""
        return (self._sum(values) / self.sizes.clamp_min(1)).to(values.dtype)

    def _sum(self, values: Tensor) -> Tensor:
        # In float64 where there is one: a photo's ring holds millions of terms, added one by one.
        terms = (values * self._multiplicity).flatten(1)
        sums = terms.new_zeros(values.shape[0], self._count)
        return sums.scatter_add(1, self.index.flatten().expand_as(terms), terms)


Noise = Callable[[Tensor, Key], Tensor]
Reading = Annotated[Literal["A", "A'", "B", "C"], BeforeValidator(lambda name: str(name).replace("′", "'"))]

_PIXELS = (1, 2)
_WEIGHT_FLOOR = 1e-8  # the paper's ε₀
_EMPTY_RING = 1e-5  # a smaller mean modulus, orthonormal, is rounding error; 8-bit quantisation gives 1e-3
_FLAT = 1e-6  # a channel that varies less than this has no spectrum to adapt to


@checked
class WhiteNoise:
    """Independent standard normal noise."""

    def __call__(self, image: Tensor, key: Key) -> Tensor:
        return key.normal(image)


@checked
class ManiNoise:
    """Magnitude-adaptive noise (MANI-Pure, §3.2), for each image and channel.

    Ring i of the spectrum has the mean modulus M_i and the weight 1 / (M_i^γ + ε₀). With Ω those weights
    and g = IDFT(Ω·DFT(image)), white noise z becomes:

        A    z·m / rms(m), where m is g rescaled to [0, 1]
        A'   z·m, which has less than unit power
        B    z·|g| / rms(g)
        C    IDFT(Ω·DFT(z)) / rms(Ω)

    A constant channel gets z itself.

    Args:
        reading: Which of A, A', B and C shapes the noise. The paper leaves the choice open.
        bands: The number of rings in the spectrum.
        gamma: The paper's γ. The higher it is, the more weight the faint rings get.
    """

    reading: Reading = "A"
    bands: Annotated[int, Field(ge=1, le=1024)] = 8
    gamma: Annotated[float, Field(ge=0, le=4)] = 1.8

    def __call__(self, image: Tensor, key: Key) -> Tensor:
        rings = Rings(image.shape[2], image.shape[3], self.bands, image.device)
        return self.adapt(key.normal(image), image, rings)

    def adapt(self, noise: Tensor, image: Tensor, rings: Rings) -> Tensor:
        """Shapes white `noise` in place."""
        # One channel at a time, to keep a photo's spectra small.
        for channel in range(image.shape[1]):
            plane = image[:, channel]
            flat = plane.amax(_PIXELS, keepdim=True) - plane.amin(_PIXELS, keepdim=True) < _FLAT
            white = noise[:, channel].detach().clone()
            noise[:, channel] = torch.where(flat, white, self._shape(white, plane, flat, rings))
        return noise

    def _shape(self, white: Tensor, plane: Tensor, flat: Tensor, rings: Rings) -> Tensor:
        spectrum = torch.fft.rfft2((plane + 1).div_(2))
        weights = self._weights(rings.mean(spectrum.abs()), pixels=plane[0].numel())
        if self.reading == "C":
            power = weights.to(rings.sizes).square() @ (rings.sizes / rings.sizes.sum())
            spectrum = torch.fft.rfft2(white) * (weights / power.sqrt().to(weights)[:, None])[:, rings.index]
            return torch.fft.irfft2(spectrum, s=plane.shape[1:])
        spectrum = spectrum * weights[:, rings.index]
        filtered = torch.fft.irfft2(spectrum, s=plane.shape[1:])
        del spectrum
        return white * self._map(filtered, flat)

    def _weights(self, magnitudes: Tensor, pixels: int) -> Tensor:
        # An empty ring would get the largest weight, and the map would be magnified rounding error.
        empty = magnitudes < _EMPTY_RING * pixels**0.5
        weights = 1 / (torch.where(empty, 1, magnitudes) ** self.gamma + _WEIGHT_FLOOR)
        return torch.where(empty & ~empty.all(1, keepdim=True), 0, weights)

    def _map(self, filtered: Tensor, flat: Tensor) -> Tensor:
        raised = filtered.abs() if self.reading == "B" else filtered - filtered.amin(_PIXELS, keepdim=True)
        # Replaced before any division, since a 0/0 poisons the gradient even where it is not selected.
        raised = torch.where(flat | (raised.amax(_PIXELS, keepdim=True) == 0), 1, raised)
        unit = raised / raised.amax(_PIXELS, keepdim=True)
        return unit if self.reading == "A'" else unit * unit.square().mean(_PIXELS, keepdim=True).rsqrt()


_BRIGHTEST = 200  # one pixel in so many
_LEAST_EXPOSURE = 0.1


def exposure(images: Tensor) -> Tensor:
    """For each image in [0, 1], the level that only a lamp or a glint exceeds, ready to broadcast.

    It is a percentile, so an attack moves it by no more than the most that it moves a pixel.
    """
    levels = images.amax(1).flatten(1)
    brightest = levels.topk(levels.shape[1] // _BRIGHTEST + 1, sorted=False).values
    return brightest.amin(1).clamp(_LEAST_EXPOSURE, 1.0)[:, None, None, None]
