"""What a denoiser learns: to undo noise and, if asked, to keep what classifiers see, also under attack."""

import math
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.tensors import sent_to
from unperturb.attacks.threat import Threat
from unperturb.data.source import Source
from unperturb.errors import UnperturbError, warn
from unperturb.keys import FIRST_GENERATOR, Key
from unperturb.models.architectures.by_name import Preconditioning
from unperturb.models.architectures.unet import UNet
from unperturb.models.trained import DenoiserConfig
from unperturb.purify.denoisers import per_image
from unperturb.purify.noise import exposure
from unperturb.purify.schedules import VP
from unperturb.tasks.classify import log_odds
from unperturb.training.crops import CropSampler, usual_side, with_channels
from unperturb.training.inputs import Inputs
from unperturb.training.loop import Objective, ProcessGroup
from unperturb.training.networks import (
    Activations,
    FrozenClassifier,
    MixedPrecision,
    image_channels,
    initial_network,
    load_teacher,
    training_attack,
)
from unperturb.training.options import NETWORK, REMOVER, TrainDenoiserConfig

SCORED_SIGMAS = (0.1, 0.2, 0.34, 0.5)
_MOST_SCORED = 256
_EDM_LOG_SIGMA = statistics.NormalDist(-1.2, 1.2)
_FOCUS_SPREAD = 0.4
_ATTACK_RISE = 0.25
_BRIGHT = 0.8
_LOGIT_GAIN = 4  # lets the logits grow without drowning what else the lowest level holds


def training_level(preconditioning: Preconditioning, chance: float, sigma_max: float | None) -> float:
    """The level at the quantile `chance`, of the convention's law (Karras et al. 2022) cut off at `sigma_max`."""
    top = sigma_max or math.inf
    if preconditioning == "edm":
        return math.exp(_EDM_LOG_SIGMA.inv_cdf(max(1e-9, chance * _EDM_LOG_SIGMA.cdf(math.log(top)))))
    if preconditioning == "ve":
        return 0.02 * (min(top, 100) / 0.02) ** chance
    return VP().sigma(1e-5 + chance * (VP().time(min(top, VP().sigma(1))) - 1e-5))


def level_near(sigma: float, chance: float) -> float:
    """Log-uniform, from about two thirds of `sigma` to one and a half times it."""
    return sigma * math.exp(_FOCUS_SPREAD * (2 * chance - 1))


def has_bright_images(images: Tensor) -> bool:
    """Noise by exposure brightens each picture, which would harm a denoiser that has met only dim ones."""
    return bool(exposure(images.float()).quantile(0.75) >= _BRIGHT)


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


class Recogniser(nn.Module):
    """`(x, time) -> logits`, read off a U-Net's lowest level, so that --class-weight can teach it the classes.

    A frozen classifier's gradient is so noisy that a denoiser takes very long to learn them from it alone.
    """

    def __init__(self, network: nn.Module, classes: int) -> None:
        super().__init__()
        self.network, self._classes = cast(UNet, network), classes

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.logits(self.network.encode(x, time)[0][-1])

    def logits(self, lowest: Tensor) -> Tensor:
        """The first channels serve, so the network needs no head that its file would have to carry."""
        return _LOGIT_GAIN * lowest[:, : self._classes].float().mean((2, 3))


class TrainingSet(NamedTuple):
    """One data set, ready to draw from. `shapes` are those of a few of its images, and `size` is a crop's side."""

    config: TrainDenoiserConfig
    threat: Threat
    source: Source
    shapes: Sequence[torch.Size]
    size: int
    sampler: CropSampler
    classifiers: list[FrozenClassifier]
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


class DenoiserObjective(Objective[TrainDenoiserConfig]):
    """In each data set's part of a batch, the first rows are noised near `sigma` and seen by a classifier,
    and the first of those are attacked. The other rows keep the denoiser good at every level.
    """

    model_config: DenoiserConfig

    def __init__(
        self,
        inputs: Inputs[TrainDenoiserConfig],
        sources: Sequence[Source],
        shapes: Sequence[Sequence[torch.Size]],
        group: ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(inputs, group, dtype)
        config = self.config
        self.model_config = DenoiserConfig(
            channels=image_channels(inputs, (shape for each in shapes for shape in each)),
            **{name: getattr(config, name) for name in (*NETWORK, *REMOVER, "sigma", "copies")},
        )
        self.network = initial_network(self.model_config, inputs.start, config.seed, group.device)
        if config.class_weight and not isinstance(self.network, UNet):
            raise UnperturbError(f"--class-weight is for the architecture unet, not {config.architecture}")
        self._denoiser = self.model_config.preconditioned(MixedPrecision(self.network, dtype))
        self.sets = [self._training_set(*each) for each in zip(inputs.sets, sources, shapes, strict=True)]
        self.samplers, self.scored = [each.sampler for each in self.sets], len(self.sets[0].held_out)
        if config.sigma is not None and any(has_bright_images(each.held_out) for each in self.sets):
            self.model_config = self.model_config.model_copy(update={"by_exposure": True})
        self._teacher: nn.Module | None = None
        if name := config.teacher:
            trials = (each.held_out[:2].to(group.device) for each in self.sets)
            self._teacher, self.frozen_models[name] = load_teacher(inputs.model(name), dtype, trials)

    def _training_set(
        self, config: TrainDenoiserConfig, source: Source, shapes: Sequence[torch.Size]
    ) -> TrainingSet:
        size, channels = config.size or usual_side(shapes), self.model_config.channels
        if config.attack_size and config.attack_size < size:
            raise UnperturbError(f"--attack-size must be at least the side of a crop, which is {size}")
        sampler = CropSampler(
            source,
            size=config.attack_size or size,
            values=channels * statistics.mean(shape[1:].numel() for shape in shapes),
            transform=partial(with_channels, channels=channels),
            batch=config.batch,
            seed=config.seed,
            flip=config.flip,
        )
        held_out, indices = sampler.read_held_out(_MOST_SCORED)
        guides = [self._classifier(name, held_out, resize=config.resize) for name in config.classifier]
        threat = Threat.parse(config.norm, config.eps)
        return TrainingSet(config, threat, source, shapes, size, sampler, guides, held_out, indices)

    def _classifier(self, name: str, crops: Tensor, *, resize: bool) -> FrozenClassifier:
        classifier = FrozenClassifier(self.inputs, name, self.dtype, crops[:2].to(self.group.device), resize=resize)
        if not classifier.has_gradient:
            if self.config.attack:
                raise UnperturbError(f"{name} has no gradient, which training on attacks needs")
            warn(f"{name} has no gradient, so it can guide training only through --class-weight")
        if self.config.class_weight and classifier.classes > self.config.widths[-1]:
            raise UnperturbError(
                f"--class-weight needs the last of --widths to hold {name}'s {classifier.classes} classes"
            )
        self.frozen_models.setdefault(name, classifier.identity)
        return classifier

    def loss(self, step: int, spent: float) -> Tensor:
        """Each data set counts by its share of the batch's pixels."""
        losses = [self._set_loss(number, step, spent) / each.config.batch for number, each in enumerate(self.sets)]
        pixels = sent_to(losses[0], [each.config.batch * each.size**2 for each in self.sets])
        return torch.stack(losses) @ pixels / pixels.sum()

    def _set_loss(self, number: int, step: int, spent: float) -> Tensor:
        """Summed over this process's images of one data set."""
        each = self.sets[number]
        config, rows = each.config, self.group.rows(each.config.batch)
        images = each.sampler.draw(step, rows, self.group.device)[0]
        noise = self.inputs.key(rows, number, step).normal(images)
        batch = _Batch(images, images, self._levels(number, step, rows), noise)
        warm, focused = spent >= config.warm_up, sum(row < config.focus * config.batch for row in rows)
        if not (focused and each.classifiers and (warm or config.class_weight)):
            return self._denoise(batch)[1]

        classifier = each.classifiers[step % len(each.classifiers)]
        key = self.inputs.key(rows[:focused], number, step, "classifier")
        with torch.no_grad():
            clean = classifier.activations(images[:focused], key)
        count = sum(row < config.attacked * config.focus * config.batch for row in rows)
        if config.attack and count:
            # The recogniser needs attacks of its own, or it would lose what it learnt in the warm-up.
            victim = None if config.class_weight and (not warm or step % 3 == 0) else classifier
            start = self.inputs.key(rows[:count], number, step, "attack")
            attacked = self._attack(batch.rows(slice(count)), victim, clean.logits[:count], each.threat, start)
            attacked = torch.lerp(images[:count], attacked, self._attack_strength(spent))
            batch = batch._replace(inputs=torch.cat([attacked, images[count:]]))

        if not warm:
            logits = self._recognise(batch.rows(slice(focused)), classifier.classes)
            _, loss = self._denoise(batch.rows(slice(focused, None)))
            return loss + config.class_weight * label_distance(logits, clean.logits).sum()
        recogniser, found = Recogniser(self.network, classifier.classes), []
        with ExitStack() as hooks:
            if config.class_weight:  # the denoiser's own pass gives the logits too
                *_, lowest = recogniser.network.encoders[-1].children()
                hooks.enter_context(lowest.register_forward_hook(lambda *a: found.append(recogniser.logits(a[2]))))
            estimate, loss = self._denoise(batch)
        loss = self._with_guidance(loss, classifier.activations(to_image(estimate[:focused]), key), clean)
        if config.class_weight:
            loss = loss + config.class_weight * label_distance(found[0][:focused], clean.logits).sum()
        return loss

    def _denoise(self, batch: _Batch) -> tuple[Tensor, Tensor]:
        """The estimate, and its error from the clean images or from the teacher's estimate."""
        estimate, target = self._denoiser(batch.noisy(batch.inputs), batch.sigma), 2 * batch.images - 1
        if self._teacher is not None and len(target):
            with torch.no_grad():
                target = self._teacher(batch.noisy(batch.images), batch.sigma)
        return estimate, self._squared_error(estimate, target, batch.sigma)

    def _squared_error(self, estimate: Tensor, target: Tensor, sigma: Tensor) -> Tensor:
        """Weighted by 1 / c_out², which gives the network a target of one size at every level."""
        c_out = per_image(self._denoiser.scalings(sigma).c_out, target)
        return ((estimate - target) / c_out).square().mean((1, 2, 3)).sum()

    def _with_guidance(self, loss: Tensor, denoised: Activations, clean: Activations) -> Tensor:
        """Adds how differently the classifier sees the estimates and the clean images."""
        if self.config.feature_weight:
            loss = loss + self.config.feature_weight * feature_distance(denoised, clean).sum()
        if self.config.label_weight:
            loss = loss + self.config.label_weight * label_distance(denoised.logits, clean.logits).sum()
        return loss

    def _recognise(self, batch: _Batch, classes: int) -> Tensor:
        _, _, c_in, time = self._denoiser.scalings(batch.sigma)
        x = batch.noisy(batch.inputs)
        return MixedPrecision(Recogniser(self.network, classes), self.dtype)(
            per_image(c_in, x) * x, sent_to(x, time)
        )

    def _attack(
        self, batch: _Batch, victim: FrozenClassifier | None, clean: Tensor, threat: Threat, key: Key
    ) -> Tensor:
        """Away from the `clean` logits' classes. Without a `victim`, the recogniser is attacked."""

        def logits(x: Tensor) -> Tensor:
            if victim is None:
                return self._recognise(batch._replace(inputs=x), clean.shape[1])
            exact = self.config.attack == "exact"
            seen = to_image(self._denoiser(batch.noisy(x), batch.sigma)) if exact else x
            return victim.logits(seen, key.fold("classifier"))

        labels = clean.argmax(1)
        return training_attack(
            lambda x: log_odds(logits(x), labels), batch.images, threat, self.config.attack_steps, key
        )

    def _attack_strength(self, spent: float) -> float:
        """With an exact attack at full strength from the start, the easiest way out is to blank the image."""
        start = 0 if self.config.class_weight else self.config.warm_up
        return min(1, (spent - start) / (1 - start) / _ATTACK_RISE) if self.config.attack == "exact" else 1

    def _sigma_factor(self, number: int, row: int) -> float:
        return 1

    def _levels(self, number: int, step: int, rows: Sequence[int]) -> Tensor:
        config = self.sets[number].config
        chances = np.random.default_rng([config.seed, 4, number, step]).random(config.batch)
        levels = [
            level_near(self._sigma_factor(number, row) * config.sigma, chances[row])
            if config.sigma and row < config.focus * config.batch
            else training_level(config.preconditioning, chances[row], config.sigma_max)
            for row in rows
        ]
        return torch.tensor(levels, dtype=torch.float64)

    @torch.no_grad()
    def examples(self, network: nn.Module, sigma: float, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """Held-out images of the first data set in [0, 1]: clean, noisy and denoised."""
        clean = self.sets[0].held_out[:most].to(self.group.device)
        noisy = 2 * clean - 1 + sigma * Key(0, generator=FIRST_GENERATOR).fold("held out").normal(clean)
        denoiser = self.model_config.preconditioned(MixedPrecision(network, self.dtype))
        denoised = torch.cat([denoiser(x, sigma) for x in noisy.split(self.config.batch)])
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
