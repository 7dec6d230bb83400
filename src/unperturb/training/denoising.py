"""What a denoiser learns: to undo noise and, if asked, to keep what classifiers see, also under attack."""

import dataclasses
import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from unperturb.attacks.losses import log_odds
from unperturb.attacks.threat import Threat
from unperturb.data.source import Source
from unperturb.diffusion.denoisers import per_image
from unperturb.errors import UnperturbError, explained
from unperturb.keys import Key
from unperturb.loading.classifiers import load_classifier
from unperturb.loading.denoisers import load_denoiser
from unperturb.loading.trained import DenoiserConfig
from unperturb.networks.classifier import Classifier
from unperturb.networks.unet import UNet
from unperturb.training.features import Observer, View, feature_distance, label_distance
from unperturb.training.levels import level_near, training_level
from unperturb.training.networks import MixedPrecision, ascend, initial_network
from unperturb.training.pool import Pool, with_channels
from unperturb.training.recognition import Recogniser, recognised
from unperturb.training.settings import Data, DenoiserSettings
from unperturb.training.team import Team

SCORED_SIGMAS = (0.1, 0.2, 0.34, 0.5)
_LARGEST_CROP = 64
_MOST_SCORED = 256
_ATTACK_RISE = 0.25


class _Part(NamedTuple):
    data: Data
    pool: Pool
    observers: list[Observer]
    held_out: Tensor


class _Batch(NamedTuple):
    images: Tensor
    inputs: Tensor  # the same, some of them attacked
    sigma: Tensor
    noise: Tensor

    def rows(self, chosen: slice) -> "_Batch":
        return _Batch(*(each[chosen] for each in self))

    def noisy(self, images: Tensor) -> Tensor:
        return torch.addcmul(2 * images - 1, per_image(self.sigma, images), self.noise)


class Denoising:
    """In each data set's part of a batch, the first rows are noised near `sigma` and seen by a classifier,
    and the first of those are attacked. The other rows keep the denoiser good at every level.
    """

    def __init__(
        self,
        settings: DenoiserSettings,
        sources: Sequence[Source],
        shapes: Sequence[Sequence[torch.Size]],
        team: Team,
        dtype: torch.dtype,
    ) -> None:
        self._settings, self._team, self._dtype = settings, team, dtype
        self._precision = str(dtype).removeprefix("torch.")
        self.config = DenoiserConfig(
            channels=3 if any(shape[0] == 3 for each in shapes for shape in each) else 1,
            **settings.model_dump(include={"widths", "blocks", "preconditioning", "sigma", "copies"}),
        )
        self.network = cast(UNet, initial_network(self.config, settings.init, settings.seed, team.device))
        self._denoiser = self.denoiser(self.network)
        self._teacher = settings.teacher and load_denoiser(
            settings.teacher, precision=self._precision, device=team.device
        )
        self._parts = [self._part(*each) for each in zip(settings.data, sources, shapes, strict=True)]
        self.pools = [part.pool for part in self._parts]
        self.scored = len(self._parts[0].held_out)

    def denoiser(self, network: nn.Module) -> nn.Module:
        return self.config.preconditioned(MixedPrecision(network, self._dtype))

    def _part(self, data: Data, source: Source, shapes: Sequence[torch.Size]) -> _Part:
        size = data.size or min(_LARGEST_CROP, statistics.median_low(min(shape[1:]) for shape in shapes))
        pool = Pool(
            source,
            size=size,
            values=self.config.channels * statistics.mean(shape[1:].numel() for shape in shapes),
            prepare=partial(with_channels, channels=self.config.channels),
            batch=data.batch,
            seed=self._settings.seed,
            flip=data.flip,
        )
        held_out = pool.read_held_out(_MOST_SCORED)[0]
        # Tried now, since a model that does not fit the crops might otherwise fail hours later.
        probe = held_out[:2].to(self._team.device)
        if self._teacher:
            with torch.no_grad(), explained(f"run the teacher on {size}-pixel crops"):
                if (shape := self._teacher(probe, torch.full((len(probe),), 0.2).double()).shape) != probe.shape:
                    raise UnperturbError(f"it turns the shape {tuple(probe.shape)} into {tuple(shape)}")
        observers = []
        for spec in data.classifiers:
            classifier = load_classifier(spec, precision=self._precision, device=self._team.device)
            if not data.resize and isinstance(classifier, Classifier):
                classifier.preprocessing = dataclasses.replace(classifier.preprocessing, size=(size, size))
            with torch.no_grad(), explained(f"run {spec} on {size}-pixel crops"):
                if (logits := classifier(probe)).ndim != 2:
                    raise UnperturbError("it must return one row of logits for each image")
            if self._settings.class_weight and (classes := logits.shape[1]) > self.config.widths[-1]:
                raise UnperturbError(
                    f"--class-weight needs the last of --widths to hold {spec}'s {classes} classes"
                )
            observers.append(Observer(classifier))
        return _Part(data, pool, observers, held_out)

    def loss(self, step: int, spent: float) -> Tensor:
        """Each data set counts by its share of the batch's pixels."""
        losses = torch.stack([self._part_loss(number, step, spent) for number in range(len(self._parts))])
        pixels = losses.new_tensor([part.data.batch * part.held_out[0].numel() for part in self._parts])
        return losses @ pixels / pixels.sum()

    def _part_loss(self, number: int, step: int, spent: float) -> Tensor:
        settings, (data, pool, observers, _) = self._settings, self._parts[number]
        rows = self._team.rows(data.batch)
        images = pool.draw(step, rows)[0].to(self._team.device)
        key = Key(settings.seed, rows, (number, step))
        batch = _Batch(images, images, self._levels(number, step, rows), key.normal(images))
        warm = spent >= settings.warm_up
        focused = sum(row < settings.focus * data.batch for row in rows)
        if not (focused and observers and (warm or settings.class_weight)):
            return self._squared_error(batch)[0] / data.batch

        observer = observers[step % len(observers)]
        with torch.no_grad():
            clean = observer(images[:focused])
        classes = clean.logits.shape[1]
        count = sum(row < settings.attacked * settings.focus * data.batch for row in rows)
        if settings.attack and count:
            # The recognition needs attacks of its own, or it would lose what it learnt in the warm-up.
            victim = None if settings.class_weight and (not warm or step % 3 == 0) else observer.classifier
            start = Key(settings.seed, rows[:count], (number, step, "attack"))
            attacked = self._attack(batch.rows(slice(count)), victim, clean.logits[:count], data.threat, start)
            attacked = torch.lerp(images[:count], attacked, self._attack_strength(spent))
            batch = batch._replace(inputs=torch.cat([attacked, images[count:]]))

        if warm:
            with recognised(self.network, classes) as found:
                total, estimate = self._squared_error(batch)
            view, recognition = observer(_to_image(estimate[:focused])), found[0][:focused]
            total = total + settings.feature_weight * feature_distance(view, clean).sum()
            total = total + settings.label_weight * label_distance(view, clean).sum()
        else:
            recognition = self._recognise(batch.rows(slice(focused)), classes)
            total = self._squared_error(batch.rows(slice(focused, None)))[0]
        if settings.class_weight:
            total = total + settings.class_weight * label_distance(View(recognition, []), clean).sum()
        return total / data.batch

    def _squared_error(self, batch: _Batch) -> tuple[Tensor, Tensor]:
        """Its sum over the images, and the estimates."""
        estimate, target = self._denoiser(batch.noisy(batch.inputs), batch.sigma), 2 * batch.images - 1
        if self._teacher and len(target):
            with torch.no_grad():
                target = self._teacher(batch.noisy(batch.images), batch.sigma)
        # Each convention's weight is 1 / c_out², which gives the network a target of one size at every level.
        c_out = self.config.preconditioned(self.network).scalings(batch.sigma).c_out
        return ((estimate - target) / per_image(c_out, target)).square().mean((1, 2, 3)).sum(), estimate

    def _recognise(self, batch: _Batch, classes: int) -> Tensor:
        _, _, c_in, time = self.config.preconditioned(self.network).scalings(batch.sigma)
        x = batch.noisy(batch.inputs)
        return MixedPrecision(Recogniser(self.network, classes), self._dtype)(per_image(c_in, x) * x, time.to(x))

    def _attack(self, batch: _Batch, victim: nn.Module | None, clean: Tensor, threat: Threat, key: Key) -> Tensor:
        """Away from the `clean` logits' classes. Without a `victim`, the denoiser's own recognition is attacked."""

        def logits(x: Tensor) -> Tensor:
            if victim is None:
                return self._recognise(batch._replace(inputs=x), clean.shape[1])
            exact = self._settings.attack == "exact"
            return victim(_to_image(self._denoiser(batch.noisy(x), batch.sigma)) if exact else x)

        labels = clean.argmax(1)
        return ascend(lambda x: log_odds(logits(x), labels), batch.images, threat, self._settings.attack_steps, key)

    def _attack_strength(self, spent: float) -> float:
        """With an exact attack at full strength from the start, the easiest way out is to blank the image."""
        start = 0 if self._settings.class_weight else self._settings.warm_up
        return min(1, (spent - start) / (1 - start) / _ATTACK_RISE) if self._settings.attack == "exact" else 1

    def _levels(self, number: int, step: int, rows: Sequence[int]) -> Tensor:
        settings, batch = self._settings, self._parts[number].data.batch
        chances = np.random.default_rng([settings.seed, 4, number, step]).random(batch)
        levels = [
            level_near(settings.sigma, chances[row])
            if settings.sigma and row < settings.focus * batch
            else training_level(settings.preconditioning, chances[row], settings.sigma_max)
            for row in rows
        ]
        return torch.tensor(levels, dtype=torch.float64)

    @torch.no_grad()
    def examples(self, network: nn.Module, sigma: float, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """Held-out images of the first data set in [0, 1]: clean, noisy and denoised."""
        clean = self._parts[0].held_out[:most].to(self._team.device)
        noisy = 2 * clean - 1 + sigma * Key(0).fold("held out").normal(clean)
        denoised = torch.cat([self.denoiser(network)(x, sigma) for x in noisy.split(self._parts[0].data.batch)])
        return clean, _to_image(noisy), _to_image(denoised)

    def score(self, network: nn.Module) -> dict[str, float]:
        scores = {}
        for sigma in SCORED_SIGMAS:
            clean, _, denoised = self.examples(network, sigma, _MOST_SCORED)
            error = (denoised - clean).square().mean().clamp_min(1e-10)
            scores[f"PSNR at sigma {sigma}, dB"] = -10 * float(error.log10())
        return scores


def _to_image(x: Tensor) -> Tensor:
    return ((x + 1) / 2).clamp(0, 1)
