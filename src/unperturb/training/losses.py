"""A denoiser's loss is a weighted sum of terms. To add one, write its class and list it in `loss_terms`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb.purify.denoisers import per_image
from unperturb.training.settings import DenoiserSettings

# How differently a classifier sees two images. It needs no labels, and nothing of the architecture.


class Activations(NamedTuple):
    logits: Tensor
    features: list[Tensor]


class FeatureExtractor:
    """Runs a classifier, and keeps the last activation at each resolution: in a ResNet, each stage's output.

    Args:
        model: Whose layers are watched. Those of a TorchScript model cannot be, so it gives no features.
        logits: Calls the model and reads its logits, if calling the model itself is not enough.
    """

    def __init__(self, model: nn.Module, logits: Callable[..., Tensor] | None = None) -> None:
        self._layers = [layer for layer in model.modules() if not isinstance(layer, torch.jit.ScriptModule)]
        self._logits = model if logits is None else logits

    def __call__(self, images: Tensor, *arguments: Any) -> Activations:
        last: dict[tuple[int, ...], Tensor] = {}

        def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim in (3, 4) and len(output) == len(images):
                last[tuple(output.shape[2:] if output.ndim == 4 else output.shape[1:2])] = output

        hooks = [layer.register_forward_hook(keep) for layer in self._layers]
        try:
            return Activations(self._logits(images, *arguments), list(last.values()))
        finally:
            for hook in hooks:
                hook.remove()


def feature_distance(found: Activations, clean: Activations) -> Tensor:
    """For each image, the squared error relative to the clean features' power, averaged over resolutions."""
    total = found.logits.new_zeros(len(found.logits))
    for ours, theirs in zip(found.features, clean.features, strict=True):
        axes = tuple(range(1, ours.ndim))
        # The gradient of `mean` would leave the channels-last layout, and slow every layer before it.
        squares = (each * each for each in (ours - theirs, theirs))
        error, power = (each.sum(axes, dtype=torch.float32) / each.shape[1:].numel() for each in squares)
        total = total + (error / power.clamp_min(1e-8) / len(found.features)).to(total.device)
    return total


def label_distance(logits: Tensor, clean: Tensor) -> Tensor:
    """The Kullback–Leibler divergence from the clean prediction, both softened as in distillation."""
    ours, theirs = (functional.log_softmax(each / 2, 1) for each in (logits, clean))
    return 2 * (theirs.exp() * (theirs - ours)).sum(1)


@dataclass(frozen=True)
class StepOutputs:
    """What one step computed on one data set. The optional parts cover the rows that a classifier sees.

    Attributes:
        estimate: The denoiser's, with pixels in [-1, 1].
        target: The clean images, or a teacher's estimates of them.
        c_out: The factor by which the preconditioning scales the network's output, for each image.
        clean: The classifier's activations on the clean images.
        denoised: Its activations on the estimates. The warm-up has none.
        recognised: The class logits that the denoiser's lowest level gives.
        missed: The attack less the remover's estimate of it, in budgets, for every row.
    """

    estimate: Tensor
    target: Tensor
    c_out: Tensor
    clean: Activations | None = None
    denoised: Activations | None = None
    recognised: Tensor | None = None
    missed: Tensor | None = None


@dataclass(frozen=True)
class LossTerm(ABC):
    weight: float

    @abstractmethod
    def __call__(self, outputs: StepOutputs) -> Tensor | None:
        """One value an image, or None if this step did not compute what the term needs."""


class SquaredError(LossTerm):
    """Weighted by 1 / c_out², which gives the network a target of one size at every level, in each convention."""

    def __call__(self, outputs: StepOutputs) -> Tensor:
        return (
            ((outputs.estimate - outputs.target) / per_image(outputs.c_out, outputs.target))
            .square()
            .mean((1, 2, 3))
        )


class FeatureLoss(LossTerm):
    """The classifier's layers must respond to the estimate as they do to the clean image."""

    def __call__(self, outputs: StepOutputs) -> Tensor | None:
        if outputs.denoised is None or outputs.clean is None:
            return None
        return feature_distance(outputs.denoised, outputs.clean)


class LabelLoss(LossTerm):
    """The classifier must give the estimate the probabilities that it gives the clean image."""

    def __call__(self, outputs: StepOutputs) -> Tensor | None:
        if outputs.denoised is None or outputs.clean is None:
            return None
        return label_distance(outputs.denoised.logits, outputs.clean.logits)


class RecognitionLoss(LossTerm):
    """The denoiser's lowest level must give those probabilities itself."""

    def __call__(self, outputs: StepOutputs) -> Tensor | None:
        if outputs.recognised is None or outputs.clean is None:
            return None
        return label_distance(outputs.recognised, outputs.clean.logits)


class RemovalLoss(LossTerm):
    """The remover must find the attack, and nothing in an honest image."""

    def __call__(self, outputs: StepOutputs) -> Tensor | None:
        return None if outputs.missed is None else outputs.missed.square().mean((1, 2, 3))


def loss_terms(settings: DenoiserSettings) -> list[LossTerm]:
    terms = [
        SquaredError(1.0),
        FeatureLoss(settings.feature_weight),
        LabelLoss(settings.label_weight),
        RecognitionLoss(settings.class_weight),
        RemovalLoss(settings.remover_weight),
    ]
    return [term for term in terms if term.weight]


def total_loss(terms: Sequence[LossTerm], outputs: StepOutputs) -> Tensor:
    """Summed over the images."""
    weighted = (term.weight * values.sum() for term in terms if (values := term(outputs)) is not None)
    return sum(weighted, outputs.estimate.new_zeros(()))
