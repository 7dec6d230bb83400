"""A denoiser's loss is a weighted sum of terms. To add one, write its class and list it in `loss_terms`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from unperturb.diffusion.denoisers import per_image
from unperturb.training.features import Activations, feature_distance, label_distance
from unperturb.training.settings import DenoiserSettings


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
