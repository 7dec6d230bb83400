"""What a denoiser learns: to undo noise and, if asked, to keep what classifiers see, also under attack."""

import dataclasses
import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unperturb.attacks.losses import log_odds
from unperturb.data.source import Source
from unperturb.diffusion.denoisers import per_image
from unperturb.errors import UnperturbError
from unperturb.keys import Key
from unperturb.loading.classifiers import load_classifier
from unperturb.loading.denoisers import load_denoiser
from unperturb.loading.specs import explained
from unperturb.loading.trained import DenoiserConfig
from unperturb.networks.classifier import Classifier
from unperturb.training.features import Observer, feature_distance, label_distance
from unperturb.training.levels import level_near, training_level
from unperturb.training.networks import MixedPrecision, ascend, initial_network
from unperturb.training.pool import Pool, with_channels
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
        self.network = initial_network(self.config, settings.init, settings.seed, team.device)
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
                if classifier(probe).ndim != 2:
                    raise UnperturbError("it must return one row of logits for each image")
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
        sigma, noise = self._levels(number, step, rows), key.normal(images)
        guided = observers and spent >= settings.warm_up
        focused = sum(row < settings.focus * data.batch for row in rows) if guided else 0

        inputs = images
        if focused:
            observer = observers[step % len(observers)]
            with torch.no_grad():
                clean = observer(images[:focused])
            count = sum(row < settings.attacked * settings.focus * data.batch for row in rows)
            if settings.attack and count:

                def attack_loss(x: Tensor) -> Tensor:
                    if settings.attack == "exact":
                        x = _to_image(self._denoiser(_noisy(x, sigma[:count], noise[:count]), sigma[:count]))
                    return log_odds(observer.classifier(x), clean.logits[:count].argmax(1))

                start = Key(settings.seed, rows[:count], (number, step, "attack"))
                attacked = ascend(attack_loss, images[:count], data.threat, settings.attack_steps, start)
                if settings.attack == "exact":
                    # At full strength from the start, the easiest way out is to blank what the classifier sees.
                    strength = min(1, (spent - settings.warm_up) / (1 - settings.warm_up) / _ATTACK_RISE)
                    attacked = torch.lerp(images[:count], attacked, strength)
                inputs = torch.cat([attacked, images[count:]])

        estimate, target = self._denoiser(_noisy(inputs, sigma, noise), sigma), 2 * images - 1
        if self._teacher:
            with torch.no_grad():
                target = self._teacher(_noisy(images, sigma, noise), sigma)
        # Each convention's weight is 1 / c_out², which gives the network a target of one size at every level.
        c_out = self.config.preconditioned(self.network).scalings(sigma).c_out
        total = ((estimate - target) / per_image(c_out, images)).square().mean((1, 2, 3)).sum()
        if focused:
            view = observer(_to_image(estimate[:focused]))
            total = total + settings.feature_weight * feature_distance(view, clean).sum()
            total = total + settings.label_weight * label_distance(view, clean).sum()
        return total / data.batch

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


def _noisy(images: Tensor, sigma: Tensor, noise: Tensor) -> Tensor:
    return torch.addcmul(2 * images - 1, per_image(sigma, images), noise)


def _to_image(x: Tensor) -> Tensor:
    return ((x + 1) / 2).clamp(0, 1)
