"""Guides: `(step) -> displacement`, added to the state that the solver returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from unperturb._util.checked import checked
from unperturb._util.tensors import queued, refuse_batch_statistics
from unperturb.keys import Key
from unperturb.purify.noise import frequency_radius
from unperturb.purify.schedules import VP
from unperturb.purify.solvers import Step
from unperturb.purify.tiling import is_photo

Guide = Callable[[Step], Tensor | tuple[Tensor, Tensor]]  # the second is for its next step's `memory`
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_RADIUS_PIXELS = 32  # radii are cycles per this many pixels, which on CIFAR-10 are the papers' bins
_AMPLITUDE_RADIUS, _PHASE_RADIUS, _PHOTO_RADIUS = 3.0, 2.0, 5 * _RADIUS_PIXELS / 224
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

    A radius of None follows the image's size. It is the default up to 64 pixels, and 5 cycles per 224 pixels on a
    photo, where a larger one would copy much of an attack back.

    Args:
        amplitude_radius: Within this many cycles per 32 pixels, the estimate takes the input's amplitude.
        phase_radius: Within this many, the estimate's phase is kept within `delta` of the input's.
        delta: That limit on the phase, in radians.
    """

    amplitude_radius: NonNegative | None = _AMPLITUDE_RADIUS
    phase_radius: NonNegative | None = _PHASE_RADIUS
    delta: NonNegative = 0.2

    def __call__(self, step: Step) -> Tensor:
        height, width = step.x.shape[2:]
        return self.displacement(step.estimate, step.image, self.disc(height, width, step.x.device))

    def for_size(self, height: int, width: int) -> "Recombination":
        """With both radii spelled out, as they are on such an image."""
        usual = (_PHOTO_RADIUS, _PHOTO_RADIUS) if is_photo(height, width) else (_AMPLITUDE_RADIUS, _PHASE_RADIUS)
        given = {"amplitude_radius": self.amplitude_radius, "phase_radius": self.phase_radius}
        return replace(self, **{name: x for name, x in zip(given, usual, strict=True) if given[name] is None})

    def disc(self, height: int, width: int, device: torch.device) -> Disc:
        amplitude, phase = attrgetter("amplitude_radius", "phase_radius")(self.for_size(height, width))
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


# GDMP's guide (Wang et al. 2022).


_STRENGTHS = {"mse": 200, "ssim": 20}
_WINDOW, _DEVIATION = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2


@checked
class Proximity:
    """Moves the VP state x/√(1 + σ²) by −strength·σ·v·∇distance, where v is the DDPM step's variance.

    Args:
        distance: mse for the squared error, or ssim for −SSIM, summed over an image's values.
        strength: How hard a step is pulled: by default 200, or 20 for ssim. It is 3a/(2ε·B·n) in the terms of the
            original, which averages over B images of n values.
        noisy_target: Whether the input is first noised afresh to the step's level.
    """

    distance: Literal["mse", "ssim"] = "mse"
    strength: NonNegative | None = None
    noisy_target: bool = True

    def __call__(self, step: Step) -> Tensor:
        scale, scale_next = math.hypot(1, step.sigma), math.hypot(1, step.sigma_next)
        variance = (step.sigma_next / scale_next) ** 2 * (1 - (step.sigma_next / step.sigma) ** 2)
        strength = _STRENGTHS[self.distance] if self.strength is None else self.strength
        rate = strength * step.sigma * variance * scale_next
        if self.noisy_target:
            target = step.key.normal(step.x).mul_(step.sigma).add_(step.reference)
        else:
            target = step.reference.mul_(scale)
        if self.distance == "mse":
            # A long step would otherwise overshoot the target.
            return target.sub_(step.x).mul_(min(1, 2 * rate / scale))
        channels = zip(step.x.split(1, 1), target.split(1, 1), strict=True)
        return torch.cat([ssim_gradient(x / scale, y / scale) for x, y in channels], 1).mul_(rate)


def ssim_gradient(x: Tensor, y: Tensor) -> Tensor:
    """Of the sum of the SSIM map, in `x`. Both have one channel; the window is zero-padded, so self-adjoint."""
    mean_x, mean_y = _blur(x), _blur(y)
    brightness_scale = mean_x.square() + mean_y.square() + _C1
    structure_scale = _blur(x.square() + y.square()) - brightness_scale + (_C1 + _C2)
    brightness = (2 * mean_x * mean_y + _C1) / brightness_scale
    structure = (2 * (_blur(x * y) - mean_x * mean_y) + _C2) / structure_scale
    # The map's derivatives in the local means of x·y, x² and x.
    by_product = 2 * brightness / structure_scale
    by_square = -by_product * structure / 2
    by_mean = 2 * structure * (mean_y - brightness * mean_x) / brightness_scale
    by_mean = by_mean - by_product * mean_y - 2 * by_square * mean_x
    return _blur(by_mean) + 2 * x * _blur(by_square) + y * _blur(by_product)


def _blur(plane: Tensor) -> Tensor:
    offsets = torch.arange(_WINDOW, dtype=plane.dtype, device=plane.device) - _WINDOW // 2
    window = (-offsets.square() / (2 * _DEVIATION**2)).softmax(0)
    with torch.autocast(plane.device.type, enabled=False):  # variances are small differences of these sums
        rows = functional.conv2d(plane, window.reshape(1, 1, 1, -1), padding="same")
        return functional.conv2d(rows, window.reshape(1, 1, -1, 1), padding="same")


# CGDM's guide (Bai et al. 2024).


_BLOCKS = 3
_STRIDE = 1e-3
_WIDEST = 64  # each image has a head of its own, which at 1,000 classes would otherwise take 200 MB
_NEGATIVES = 2 / math.e  # the loss's floor for the other images' weight, which is all there is for one image
_BETAS, _ADAM_EPS = (0.9, 0.999), 1e-8


@checked
class Contrast:
    """Keeps the features of each state near those of the state before, as the original does for one image.

    The features are a classifier's logits behind a random head, which takes an Adam step on the same loss at
    each step. The memory holds the last logits, the head, and Adam's two moments.

    Args:
        features: From images in [0, 1] to logits.
        strength: The paper's κ. The noise prediction gains κ times the loss's gradient in the VP state.
        start: The first step that is guided, counted from 0.
        head_rate: Adam's learning rate.
    """

    features: Callable[[Tensor], Tensor]
    strength: NonNegative = 500.0
    start: Annotated[int, Field(ge=1)] = 1
    head_rate: NonNegative = 0.01

    def __post_init__(self) -> None:
        refuse_batch_statistics(self.features)

    def __call__(self, step: Step) -> Tensor | tuple[Tensor, Tensor]:
        with torch.autocast(step.x.device.type, enabled=False):  # which is too coarse for second derivatives
            return self._guide(step)

    def _guide(self, step: Step) -> Tensor | tuple[Tensor, Tensor]:
        if step.index < self.start - 1:
            return torch.zeros_like(step.x)
        state = step.x / math.hypot(1, step.sigma)
        logits = self._logits(state)
        if step.memory is None:
            head = _random_head(logits, step.key)
            return torch.zeros_like(step.x), torch.cat([logits, head, 0 * head, 0 * head], 1)

        before, rest = step.memory.tensor_split([logits.shape[1]], 1)
        head, mean, square = rest.chunk(3, 1)
        by_state, by_head = inner_gradients(self._losses, [state, head], before)
        mean, square = by_head.lerp(mean, _BETAS[0]), by_head.square().lerp(square, _BETAS[1])
        first, second = (1 - beta ** (step.index - self.start + 1) for beta in _BETAS)
        head = head - self.head_rate / first * mean * (square / second + _ADAM_EPS**2).rsqrt()
        # As over the original's stride, whatever ours: the gradient already grows with the gap between states.
        beta_dt = VP().beta(VP().time(step.sigma)) * _STRIDE
        rate = beta_dt * math.hypot(1, step.sigma) / step.sigma * math.hypot(1, step.sigma_next)
        return -self.strength * rate * by_state, torch.cat([logits, head, mean, square], 1)

    def _logits(self, state: Tensor) -> Tensor:
        return self.features(((state + 1) / 2).clamp(0, 1)).to(state)

    def _losses(self, state: Tensor, head: Tensor, before: Tensor) -> Tensor:
        now, then = _project(torch.stack([self._logits(state), before], 1), head).unbind(1)
        return torch.log1p(_NEGATIVES * (-functional.cosine_similarity(now, then)).exp())


def _random_head(logits: Tensor, key: Key) -> Tensor:
    """Each block's gate, up and down matrices, with the variance that torch gives a new linear layer."""
    classes = logits.shape[1]
    hidden = min(2 * classes, _WIDEST)
    weights = key.normal(logits.new_empty(len(logits), _BLOCKS, 3, classes * hidden))
    return (weights * (3 * logits.new_tensor([classes, classes, hidden])).rsqrt()[:, None]).flatten(1)


def _project(logits: Tensor, head: Tensor) -> Tensor:
    """Residual gated-SiLU blocks on (images, rows, classes)."""
    for block in head.reshape(len(head), _BLOCKS, 3, logits.shape[2], -1).unbind(1):
        gate, up, down = block.unbind(1)
        logits = logits + (functional.silu(logits @ gate) * (logits @ up)) @ down.mT
    return logits


# Gradients that a defence takes as part of its own work.


def inner_gradients(
    losses: Callable[..., Tensor], points: Sequence[Tensor], *given: Tensor | None
) -> tuple[Tensor, ...]:
    """The gradient of `losses(*points, *given).sum()` in each point, in any grad mode.

    The results can be differentiated in turn, in `points` and in `given`. Treating them as constants would
    hide a part of the defence from an attacker's gradient.
    """
    again = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (*points, *given))
    # The fused attention kernels have no second derivative.
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        # Copies, because a tensor made in inference mode cannot enter a graph.
        own = [(point if again else point.detach()).clone().requires_grad_() for point in points]
        others = [each if again or each is None else each.detach().clone() for each in given]
        return torch.autograd.grad(losses(*own, *others).sum(), own, create_graph=again)
