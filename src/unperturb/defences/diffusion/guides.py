"""Guides: `(step) -> displacement`, added to the state that the solver returns."""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from unperturb._util.checked import checked
from unperturb._util.tensors import queued
from unperturb.defences.diffusion.spectra import frequency_radius
from unperturb.diffusion.by_size import is_photo
from unperturb.diffusion.step import Step

Guide = Callable[[Step], Tensor | tuple[Tensor, Tensor]]  # the second is for its next step's `memory`
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_RADIUS_PIXELS = 32  # radii are cycles per this many pixels, which on CIFAR-10 are the papers' bins
_AMPLITUDE_RADIUS, _PHASE_RADIUS, _PHOTO_RADIUS = 3.0, 2.0, 10 * _RADIUS_PIXELS / 224
_ON_EDGE = 1e-12  # a coefficient exactly on a disc's edge is inside it, whatever the rounding
_NO_PHASE = 1e-5  # a smaller coefficient is rounding error; 8-bit quantisation alone gives 1e-3


class Disc(NamedTuple):
    """The coefficients to edit, all in the first `span` columns of `rfft2`, and which edits each one gets."""

    span: int
    rows: Tensor
    columns: Tensor
    amplitude: Tensor
    phase: Tensor


@checked
class Recombination:
    """FreqPure: gives the estimate the input's low frequencies, where an attack has little energy.

    The edit is added to the next state whole, which is a DDPM step with the edited estimate and the
    unedited noise prediction.

    Args:
        amplitude_radius: Within it, the estimate takes the input's amplitude. In cycles per 32 pixels.
        phase_radius: Within it, the estimate's phase is kept within `delta` of the input's.
        delta: In radians.

    A radius of None follows the image's size, as FreqPure's recipes do. It is the default up to 64 pixels, and on
    a photo it is 10 cycles per 224 pixels.
    """

    amplitude_radius: NonNegative | None = _AMPLITUDE_RADIUS
    phase_radius: NonNegative | None = _PHASE_RADIUS
    delta: NonNegative = 0.2

    def __call__(self, step: Step) -> Tensor:
        height, width = step.x.shape[2:]
        return self.displacement(step.estimate, step.image, self.disc(height, width, step.x.device))

    def disc(self, height: int, width: int, device: torch.device) -> Disc:
        amplitude, phase = (
            given if given is not None else _PHOTO_RADIUS if is_photo(height, width) else usual
            for given, usual in ((self.amplitude_radius, _AMPLITUDE_RADIUS), (self.phase_radius, _PHASE_RADIUS))
        )
        reach = max(amplitude, phase)
        span = min(math.ceil(reach * width / _RADIUS_PIXELS), width // 2) + 1
        radius = frequency_radius(height, width, span) * (_RADIUS_PIXELS * (1 - _ON_EDGE))
        rows, columns = (radius <= reach).nonzero(as_tuple=True)
        radius = radius[rows, columns]
        parts = (rows, columns, radius <= amplitude, radius <= phase)
        return Disc(span, *(queued(part, device) for part in parts))

    def displacement(self, estimate: Tensor, image: Tensor, disc: Disc) -> Tensor:
        displacement = torch.empty_like(estimate)
        # One channel at a time, to keep a photo's spectra small. The edit is made on the [0, 1] scale,
        # because on [-1, 1] the phase of the mean would flip with its sign.
        for channel in range(displacement.shape[1]):
            before = _coefficients((estimate[:, channel] + 1).div_(2), disc)
            edited = self._recombine(before, _coefficients(image[:, channel], disc), disc)
            displacement[:, channel] = _plane(2 * (edited - before), disc, *estimate.shape[2:])
        return displacement

    def _recombine(self, estimate: Tensor, reference: Tensor, disc: Disc) -> Tensor:
        # Where one spectrum has no phase it borrows the other's, which also keeps gradients finite.
        phase = _unit(estimate, fallback=_unit(reference, fallback=torch.ones_like(reference)))
        reference_phase = _unit(reference, fallback=phase)
        drift = torch.angle(phase * reference_phase.conj())
        projected = reference_phase * torch.exp(1j * drift.clamp(-self.delta, self.delta))
        amplitude = torch.where(disc.amplitude, reference.abs(), estimate.abs())
        return amplitude * torch.where(disc.phase, projected, phase)


def _coefficients(plane: Tensor, disc: Disc) -> Tensor:
    """rfft2(plane) within `disc`. The columns beyond it are never transformed."""
    spectrum = torch.fft.fft(torch.fft.rfft(plane, norm="ortho")[..., : disc.span], dim=1, norm="ortho")
    return spectrum[:, disc.rows, disc.columns]


def _plane(coefficients: Tensor, disc: Disc, height: int, width: int) -> Tensor:
    """The image whose only coefficients are these."""
    spectrum = coefficients.new_zeros(coefficients.shape[0], height, disc.span)
    spectrum[:, disc.rows, disc.columns] = coefficients
    return torch.fft.irfft(torch.fft.ifft(spectrum, dim=1, norm="ortho"), n=width, norm="ortho")


def _unit(spectrum: Tensor, fallback: Tensor) -> Tensor:
    return torch.where(spectrum.abs() > _NO_PHASE, spectrum, fallback).sgn()
