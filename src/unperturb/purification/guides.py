"""Guides: `(step) -> displacement`, added to the state that the solver returns."""

import math
from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unperturb.checked import checked
from unperturb.diffusion.step import Step
from unperturb.purification.spectra import frequency_radius

Guide = Callable[[Step], Tensor | tuple[Tensor, Tensor]]  # the second is for its next step's `memory`
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_RADIUS_PIXELS = 32  # radii are cycles per this many pixels, which on CIFAR-10 are the papers' bins
_ON_EDGE = 1e-12  # a coefficient exactly on a disc's edge is inside it, whatever the rounding
_NO_PHASE = 1e-5  # a smaller coefficient is rounding error; 8-bit quantisation alone gives 1e-3


@checked
class Recombination:
    """FreqPure: gives the estimate the input's low frequencies, where an attack has little energy.

    The edit is added to the next state whole, which is a DDPM step with the edited estimate and the
    unedited noise prediction.

    Args:
        amplitude_radius: Within it, the estimate takes the input's amplitude. In cycles per 32 pixels.
        phase_radius: Within it, the estimate's phase is kept within `delta` of the input's.
        delta: In radians.
    """

    amplitude_radius: NonNegative = 3.0
    phase_radius: NonNegative = 2.0
    delta: NonNegative = 0.2

    def __call__(self, step: Step) -> Tensor:
        height, width = step.x.shape[2:]
        reach = max(self.amplitude_radius, self.phase_radius)
        columns = min(math.ceil(reach * width / _RADIUS_PIXELS), width // 2) + 1
        radius = frequency_radius(height, width, step.x.device, columns) * (_RADIUS_PIXELS * (1 - _ON_EDGE))
        disc = radius <= reach
        displacement = torch.empty_like(step.estimate)
        # One channel at a time, to keep a photo's spectra small. The edit is made on the [0, 1] scale,
        # because on [-1, 1] the phase of the mean would flip with its sign.
        for channel in range(displacement.shape[1]):
            estimate = _coefficients((step.estimate[:, channel] + 1).div_(2), disc)
            edited = self._recombine(estimate, _coefficients(step.image[:, channel], disc), radius[disc])
            displacement[:, channel] = _plane(2 * (edited - estimate), disc, width)
        return displacement

    def _recombine(self, estimate: Tensor, reference: Tensor, radius: Tensor) -> Tensor:
        # Where one spectrum has no phase it borrows the other's, which also keeps gradients finite.
        phase = _unit(estimate, fallback=_unit(reference, fallback=torch.ones_like(reference)))
        reference_phase = _unit(reference, fallback=phase)
        drift = torch.angle(phase * reference_phase.conj())
        projected = reference_phase * torch.exp(1j * drift.clamp(-self.delta, self.delta))
        amplitude = torch.where(radius <= self.amplitude_radius, reference.abs(), estimate.abs())
        return amplitude * torch.where(radius <= self.phase_radius, projected, phase)


def _coefficients(plane: Tensor, disc: Tensor) -> Tensor:
    """rfft2(plane) within `disc`, a mask of its first columns. The other columns are never transformed."""
    return torch.fft.fft(torch.fft.rfft(plane, norm="ortho")[..., : disc.shape[1]], dim=1, norm="ortho")[:, disc]


def _plane(coefficients: Tensor, disc: Tensor, width: int) -> Tensor:
    """The image whose only coefficients are these."""
    spectrum = coefficients.new_zeros(len(coefficients), *disc.shape)
    spectrum[:, disc] = coefficients
    return torch.fft.irfft(torch.fft.ifft(spectrum, dim=1, norm="ortho"), n=width, norm="ortho")


def _unit(spectrum: Tensor, fallback: Tensor) -> Tensor:
    return torch.where(spectrum.abs() > _NO_PHASE, spectrum, fallback).sgn()
