"""What a denoiser learns: to undo noise and, if asked, to keep what classifiers see, also under attack."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import NormalDist
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from unperturb._util.tensors import dtype_name, sent_to
from unperturb.attacks.threat import Threat
from unperturb.data.source import Source
from unperturb.errors import UnperturbError
from unperturb.keys import FIRST_GENERATOR, Key
from unperturb.models.architectures.by_name import Preconditioning
from unperturb.models.architectures.unet import UNet
from unperturb.models.formats.trained import DenoiserConfig
from unperturb.purify.denoisers import per_image
from unperturb.purify.schedules import VP
from unperturb.tasks.losses import log_odds
from unperturb.training.crops import CropSampler, with_channels
from unperturb.training.guidance import GuidingClassifier, check_teacher, load_teacher
from unperturb.training.identity import ModelIdentity
from unperturb.training.inputs import TrainingInputs
from unperturb.training.losses import StepOutputs, loss_terms, total_loss
from unperturb.training.networks import MixedPrecision, image_channels, initial_network, training_attack
from unperturb.training.processes import ProcessGroup
from unperturb.training.settings import REMOVER_CONFIG, DataSettings, DenoiserSettings

# The noise levels that each convention trains at (Karras et al. 2022, Table 1).


_EDM_LOG_SIGMA = NormalDist(-1.2, 1.2)
_FOCUS_SPREAD = 0.4


def training_level(preconditioning: Preconditioning, chance: float, sigma_max: float | None) -> float:
    """The level at the quantile `chance`, of the convention's law cut off at `sigma_max`."""
    top = sigma_max or math.inf
    if preconditioning == "edm":
        return math.exp(_EDM_LOG_SIGMA.inv_cdf(max(1e-9, chance * _EDM_LOG_SIGMA.cdf(math.log(top)))))
    if preconditioning == "ve":
        return 0.02 * (min(top, 100) / 0.02) ** chance
    return VP().sigma(1e-5 + chance * (VP().time(min(top, VP().sigma(1))) - 1e-5))


def level_near(sigma: float, chance: float) -> float:
    """Log-uniform, from about two thirds of `sigma` to one and a half times it."""
    return sigma * math.exp(_FOCUS_SPREAD * (2 * chance - 1))


# Class logits read off a denoiser's lowest level, so that it can be taught the classes directly.
#
# A frozen classifier's gradient is so noisy that a denoiser takes very long to learn them from it alone.


_GAIN = 4  # lets the logits grow without drowning what else the level holds


def _logits(lowest: Tensor, classes: int) -> Tensor:
    """The first channels serve, so the network needs no head that its file would have to carry."""
    return _GAIN * lowest[:, :classes].float().mean((2, 3))


class Recogniser(nn.Module):
    """`(x, time) -> logits`, at the cost of the U-Net's way down."""

    def __init__(self, network: UNet, classes: int) -> None:
        super().__init__()
        self.network, self._classes = network, classes

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return _logits(self.network.encode(x, time)[0][-1], self._classes)


@contextmanager
def recognised(network: UNet, classes: int) -> Iterator[list[Tensor]]:
    """Collects the logits of each whole pass that is made meanwhile."""
    found: list[Tensor] = []
    *_, last = network.encoders[-1].children()
    with last.register_forward_hook(lambda _, __, lowest: found.append(_logits(lowest, classes))):
        yield found


SCORED_SIGMAS = (0.1, 0.2, 0.34, 0.5)
_LARGEST_CROP = 64
_MOST_SCORED = 256
_ATTACK_RISE = 0.25


class TrainingSet(NamedTuple):
    """One data set, ready to draw from. `shapes` are those of a few of its images, and `size` is a crop's side."""

    settings: DataSettings
    source: Source
    shapes: Sequence[torch.Size]
    size: int
    sampler: CropSampler
    classifiers: list[GuidingClassifier]
    held_out: Tensor
    held_out_indices: list[int]


class _Batch(NamedTuple):
    images: Tensor
    inputs: Tensor  # the same, some of them attacked
    sigma: Tensor
    noise: Tensor

    def rows(self, chosen: slice) -> "_Batch":
        return _Batch(*(each[chosen] for each in self))

    def noisy(self, images: Tensor) -> Tensor:
        return torch.addcmul(2 * images - 1, per_image(self.sigma, images), self.noise)


class DenoiserObjective:
    """In each data set's part of a batch, the first rows are noised near `sigma` and seen by a classifier,
    and the first of those are attacked. The other rows keep the denoiser good at every level.
    """

    unlabelled = 0  # it needs no labels, so it leaves no image out

    def __init__(
        self,
        inputs: TrainingInputs,
        sources: Sequence[Source],
        shapes: Sequence[Sequence[torch.Size]],
        group: ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        settings = inputs.settings
        assert isinstance(settings, DenoiserSettings)
        self._inputs, self._settings, self._group, self._dtype = inputs, settings, group, dtype
        self.config = DenoiserConfig(
            channels=image_channels(inputs, (shape for each in shapes for shape in each)),
            **settings.model_dump(
                include={"architecture", "widths", "blocks", "preconditioning", "sigma", "copies", *REMOVER_CONFIG}
            ),
        )
        self.network = initial_network(self.config, inputs.start, settings.seed, group.device)
        if settings.class_weight and not isinstance(self.network, UNet):
            raise UnperturbError(f"--class-weight is for the architecture unet, not {settings.architecture}")
        self._denoiser = self.denoiser(self.network)
        self._terms = loss_terms(settings)
        self._teacher: nn.Module | None = None
        self.frozen_models: dict[str, ModelIdentity] = {}
        self.sets = [self._training_set(*each) for each in zip(settings.data, sources, shapes, strict=True)]
        self.samplers = [each.sampler for each in self.sets]
        self.scored = len(self.sets[0].held_out)

    def denoiser(self, network: nn.Module) -> nn.Module:
        return self.config.preconditioned(MixedPrecision(network, self._dtype))

    def _training_set(self, data: DataSettings, source: Source, shapes: Sequence[torch.Size]) -> TrainingSet:
        size = data.size or min(_LARGEST_CROP, statistics.median_low(min(shape[1:]) for shape in shapes))
        if data.attack_size and data.attack_size < size:
            raise UnperturbError(f"--attack-size must be at least the side of a crop, which is {size}")
        sampler = CropSampler(
            source,
            size=data.attack_size or size,
            values=self.config.channels * statistics.mean(shape[1:].numel() for shape in shapes),
            transform=partial(with_channels, channels=self.config.channels),
            batch=data.batch,
            seed=self._settings.seed,
            flip=data.flip,
        )
        held_out, indices = sampler.read_held_out(_MOST_SCORED)
        trial, precision = held_out[:2].to(self._group.device), dtype_name(self._dtype)
        if self._teacher is not None:
            check_teacher(self._teacher, trial)
        elif teacher := self._settings.teacher:
            self._teacher, self.frozen_models[teacher] = load_teacher(self._inputs, teacher, precision, trial)
        classifiers = []
        for name in data.classifiers:
            classifier = GuidingClassifier(self._inputs, name, precision, trial, resize=data.resize)
            if self._settings.class_weight and classifier.classes > self.config.widths[-1]:
                raise UnperturbError(
                    f"--class-weight needs the last of --widths to hold {name}'s {classifier.classes} classes"
                )
            self.frozen_models.setdefault(name, classifier.identity)
            classifiers.append(classifier)
        return TrainingSet(data, source, shapes, size, sampler, classifiers, held_out, indices)

    def loss(self, step: int, spent: float) -> Tensor:
        """Each data set counts by its share of the batch's pixels."""
        losses = [
            total_loss(self._terms, self._forward(number, step, spent)) / each.settings.batch
            for number, each in enumerate(self.sets)
        ]
        pixels = sent_to(losses[0], [each.settings.batch * each.size**2 for each in self.sets])
        return torch.stack(losses) @ pixels / pixels.sum()

    def _forward(self, number: int, step: int, spent: float) -> StepOutputs:
        settings, data, classifiers = self._settings, self.sets[number].settings, self.sets[number].classifiers
        rows = self._group.rows(data.batch)
        images = self.sets[number].sampler.draw(step, rows, self._group.device)[0]
        key = self._inputs.key(rows, number, step)
        batch = _Batch(images, images, self._levels(number, step, rows), key.normal(images))
        warm = spent >= settings.warm_up
        focused = sum(row < settings.focus * data.batch for row in rows)
        if not (focused and classifiers and (warm or settings.class_weight)):
            return self._denoise(batch)

        classifier = classifiers[step % len(classifiers)]
        its_key = self._inputs.key(rows[:focused], number, step, "classifier")
        with torch.no_grad():
            clean = classifier.activations(images[:focused], its_key)
        count = sum(row < settings.attacked * settings.focus * data.batch for row in rows)
        if settings.attack and count:
            # The recognition needs attacks of its own, or it would lose what it learnt in the warm-up.
            victim = None if settings.class_weight and (not warm or step % 3 == 0) else classifier
            start = self._inputs.key(rows[:count], number, step, "attack")
            attacked = self._attack(batch.rows(slice(count)), victim, clean.logits[:count], data.threat, start)
            attacked = torch.lerp(images[:count], attacked, self._attack_strength(spent))
            batch = batch._replace(inputs=torch.cat([attacked, images[count:]]))

        if not warm:
            recognition = self._recognise(batch.rows(slice(focused)), classifier.classes)
            return replace(self._denoise(batch.rows(slice(focused, None))), clean=clean, recognised=recognition)
        unet = cast(UNet, self.network)
        with ExitStack() as stack:
            found = stack.enter_context(recognised(unet, classifier.classes)) if settings.class_weight else []
            outputs = self._denoise(batch)
        denoised = classifier.activations(to_image(outputs.estimate[:focused]), its_key)
        return replace(outputs, clean=clean, denoised=denoised, recognised=found[0][:focused] if found else None)

    def _denoise(self, batch: _Batch) -> StepOutputs:
        estimate, target = self._denoiser(batch.noisy(batch.inputs), batch.sigma), 2 * batch.images - 1
        if self._teacher is not None and len(target):
            with torch.no_grad():
                target = self._teacher(batch.noisy(batch.images), batch.sigma)
        return StepOutputs(estimate, target, self.config.preconditioned(self.network).scalings(batch.sigma).c_out)

    def _recognise(self, batch: _Batch, classes: int) -> Tensor:
        _, _, c_in, time = self.config.preconditioned(self.network).scalings(batch.sigma)
        x = batch.noisy(batch.inputs)
        recogniser = Recogniser(cast(UNet, self.network), classes)
        return MixedPrecision(recogniser, self._dtype)(per_image(c_in, x) * x, sent_to(x, time))

    def _attack(
        self, batch: _Batch, victim: GuidingClassifier | None, clean: Tensor, threat: Threat, key: Key
    ) -> Tensor:
        """Away from the `clean` logits' classes. Without a `victim`, the denoiser's own recognition is attacked."""

        def logits(x: Tensor) -> Tensor:
            if victim is None:
                return self._recognise(batch._replace(inputs=x), clean.shape[1])
            exact = self._settings.attack == "exact"
            seen = to_image(self._denoiser(batch.noisy(x), batch.sigma)) if exact else x
            return victim.logits(seen, key.fold("classifier"))

        labels = clean.argmax(1)
        return training_attack(
            lambda x: log_odds(logits(x), labels), batch.images, threat, self._settings.attack_steps, key
        )

    def _attack_strength(self, spent: float) -> float:
        """With an exact attack at full strength from the start, the easiest way out is to blank the image."""
        start = 0 if self._settings.class_weight else self._settings.warm_up
        return min(1, (spent - start) / (1 - start) / _ATTACK_RISE) if self._settings.attack == "exact" else 1

    def _sigma_factor(self, number: int, row: int) -> float:
        return 1

    def _levels(self, number: int, step: int, rows: Sequence[int]) -> Tensor:
        settings, batch = self._settings, self.sets[number].settings.batch
        chances = np.random.default_rng([settings.seed, 4, number, step]).random(batch)
        levels = [
            level_near(self._sigma_factor(number, row) * settings.sigma, chances[row])
            if settings.sigma and row < settings.focus * batch
            else training_level(settings.preconditioning, chances[row], settings.sigma_max)
            for row in rows
        ]
        return torch.tensor(levels, dtype=torch.float64)

    @torch.no_grad()
    def examples(self, network: nn.Module, sigma: float, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """Held-out images of the first data set in [0, 1]: clean, noisy and denoised."""
        clean = self.sets[0].held_out[:most].to(self._group.device)
        noisy = 2 * clean - 1 + sigma * Key(0, generator=FIRST_GENERATOR).fold("held out").normal(clean)
        denoised = torch.cat([self.denoiser(network)(x, sigma) for x in noisy.split(self.sets[0].settings.batch)])
        return clean, to_image(noisy), to_image(denoised)

    def score(self, network: nn.Module) -> dict[str, float]:
        scores = {}
        for sigma in SCORED_SIGMAS:
            clean, _, denoised = self.examples(network, sigma, _MOST_SCORED)
            error = (denoised - clean).square().mean().clamp_min(1e-10)
            scores[f"PSNR at sigma {sigma}, dB"] = -10 * float(error.log10())
        return scores


def to_image(x: Tensor) -> Tensor:
    return ((x + 1) / 2).clamp(0, 1)
