"""Any defence, as the models that attacks and the judge call."""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from unperturb.attacks.catalogue import Attack, View
from unperturb.diffusion.solvers import Exponential, LamSolver
from unperturb.diffusion.tiling import Tiled
from unperturb.errors import UnperturbError
from unperturb.evaluation.foreign import call, is_random, with_independent_rows
from unperturb.keys import Key
from unperturb.networks.classifier import Classifier
from unperturb.purification.clipure import CLIPure
from unperturb.purification.defended import Defended
from unperturb.purification.noises import Noise, WhiteNoise
from unperturb.purification.purifier import Purifier, Round
from unperturb.tensors import at_least_float32, refuse_batch_statistics


@dataclass(frozen=True)
class Defence:
    """A classifier behind an optional purifier, which is any module from images to images.

    Attributes:
        purifier: None for a bare classifier, or for a defence that cannot be taken apart.
        classifier: Images to logits.
        random: Whether it was seen to use noise.
        straight_through: Whether the purifier's gradient is taken to be the identity (BPDA).
    """

    purifier: nn.Module | None
    classifier: nn.Module
    random: bool = True
    straight_through: bool = False

    def __call__(self, images: Tensor, key: Key) -> Tensor:
        return self.classify(self.purify(images, key), key)

    def purify(self, images: Tensor, key: Key) -> Tensor:
        if self.purifier is None:
            return images
        if not self.straight_through:
            return call(self.purifier, images, key)
        with torch.no_grad():
            purified = call(self.purifier, images.detach(), key)
        if purified.shape != images.shape:
            raise UnperturbError("BPDA needs a defence that keeps the image's shape")
        return purified + (images - images.detach())

    def classify(self, images: Tensor, key: Key) -> Tensor:
        logits = call(self.classifier, images, key.fold("classifier"))
        if logits.ndim != 2 or len(logits) != len(images) or logits.shape[1] < 2:
            raise UnperturbError(f"expected a row of logits an image, and got the shape {tuple(logits.shape)}")
        if not logits.isfinite().all():
            raise UnperturbError("the logits hold NaN or infinity")
        return at_least_float32(logits)

    @property
    def _wraps_classifier(self) -> bool:
        return self.purifier is None and isinstance(self.classifier, CLIPure)

    def seen_by(self, attack: Attack) -> "Defence":
        if attack.view == "bpda" and self._wraps_classifier:
            return replace(self, classifier=cast(CLIPure, self.classifier).straight_through())
        if attack.view == "bpda":
            return replace(self, straight_through=True)
        return self.shortened(attack) if attack.view == "surrogate" else self

    def view_of(self, attack: Attack) -> View:
        """What the attack really sees: with nothing to skip or shorten, the whole defence."""
        if attack.view == "bpda" and self.purifier is None and not self._wraps_classifier:
            return "exact"
        return "exact" if attack.view == "surrogate" and self.seen_by(attack) is self else attack.view

    def shortened(self, attack: Attack) -> "Defence":
        """The same noise and guides, in a few calls a round (Lee and Kim 2023)."""
        if type(self.purifier) is not Purifier:
            return self
        rounds = [
            _shortened(round_, count)
            for round_ in self.purifier.rounds
            if (count := _surrogate_steps(round_, attack))
        ]
        short = Purifier(self.purifier.denoiser, rounds)
        differs = short.calls < self.purifier.calls or any(isinstance(r.noise, _ConstantNoise) for r in rounds)
        return replace(self, purifier=short) if differs else self

    def calls(self, shape: tuple[int, ...]) -> int:
        """Network calls for one image: the denoiser's, a tile at a time, or else one for the whole model."""
        if not isinstance(self.purifier, Purifier):
            return 1
        denoiser = self.purifier.denoiser
        return self.purifier.calls * (denoiser.tile_count(*shape) if isinstance(denoiser, Tiled) else 1)

    def draws(self, wanted: int) -> int:
        """Only our own classifiers are known to have no noise; a probe can miss noise that is rare."""
        return 1 if self.purifier is None and isinstance(self.classifier, Classifier) else wanted


@torch.no_grad()
def make_defence(module: nn.Module | None, classifier: nn.Module | None, images: Tensor) -> Defence:
    """Tries `module` on `images`. If it returns images it goes before `classifier`; if logits, it stands alone."""
    if isinstance(module, Defended) and type(module).forward is Defended.forward:
        return make_defence(module.purifier, module.classifier, images)
    for part in (module, classifier):
        refuse_batch_statistics(part)
    if module is not None and not isinstance(module, Purifier) and call(module, images, Key(0)).ndim == 2:
        module, classifier = None, module
    if classifier is None:
        raise UnperturbError("the model must return logits: wrap a purifier in Defended(purifier, classifier)")
    seen = images[:1]
    random = module is not None and is_random(module, seen)
    if module is not None and not isinstance(module, Purifier):
        module, seen = with_independent_rows(module, seen), call(module, seen, Key(0))
    defence = Defence(module, with_independent_rows(classifier, seen), random or is_random(classifier, seen))
    defence.classify(seen, Key(0))  # to refuse now what gives no logits
    return defence


@dataclass(frozen=True)
class _ConstantNoise:
    """The gradient through a noise that adapts to the image, as MANI's does, varies so much that it misleads."""

    noise: Noise

    def __call__(self, image: Tensor, key: Key) -> Tensor:
        return self.noise(image.detach(), key)


def _surrogate_steps(round_: Round, attack: Attack) -> int:
    own = round_.surrogate_steps
    return own if attack.own_surrogate and own is not None else attack.surrogate_steps


def _shortened(round_: Round, steps: int) -> Round:
    """Levels spread evenly in sigma, since a list's own often crowd near zero, where little happens."""
    count = min(steps, len(round_.sigmas) - 1)
    sigmas = [round_.sigmas[0] * (1 - index / count) for index in range(count + 1)]
    # The one built-in solver that is stable at any stride.
    solver = Exponential(round_.solver.lam) if isinstance(round_.solver, LamSolver) else round_.solver
    noise = round_.noise if type(round_.noise) is WhiteNoise else _ConstantNoise(round_.noise)
    return replace(round_, sigmas=sigmas, solver=solver, noise=noise)
