"""What a denoiser with a remover learns. An image goes through both, and then through a classifier.

The remover learns from its squared error alone. When the classifier's gradient reached it too, it changed clean
images five times as much, and did worse against attacks on other classifiers.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import nn

from unperturb._util.tensors import dtype_name, sent_to
from unperturb.attacks.threat import whole_levels
from unperturb.data.source import Source
from unperturb.models.architectures.unet import WithRemover
from unperturb.purify.denoisers import per_image
from unperturb.training.bank import AttackBank, mixed_attack
from unperturb.training.denoising import DenoiserObjective, to_image
from unperturb.training.guidance import GuidingClassifier
from unperturb.training.inputs import TrainingInputs
from unperturb.training.losses import StepOutputs
from unperturb.training.networks import MixedPrecision
from unperturb.training.processes import ProcessGroup

_SCORED_PIXELS = 1 << 18
_SCORED_NOISE = 2
# An honest image's error is small beside an attack's, and counting it once leaves sensor noise looking like one.
_HONEST_WEIGHT = 2


class PurifierObjective(DenoiserObjective):
    """The attacked rows come from a bank. The others are honest, and the remover must find nothing in them."""

    def __init__(
        self,
        inputs: TrainingInputs,
        sources: Sequence[Source],
        shapes: Sequence[Sequence[torch.Size]],
        group: ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(inputs, sources, shapes, group, dtype)
        self._remover = MixedPrecision(cast(WithRemover, self.network).remover, dtype)
        self._banks = [self._bank(number) for number in range(len(self.sets))]

    def _bank(self, number: int) -> AttackBank:
        each, settings = self.sets[number], self._settings
        victims, trial = list(each.classifiers), each.held_out[:2].to(self._group.device)
        for name in each.settings.victims:
            precision = dtype_name(self._dtype)
            victims.append(GuidingClassifier(self._inputs, name, precision, trial, resize=True))
            self.frozen_models.setdefault(name, victims[-1].identity)
        return AttackBank(
            each.sampler,
            [victim.logits for victim in victims],
            each.settings.threat,
            size=each.size,
            batch=each.settings.batch,
            attacked=max(1, round(settings.attacked * settings.focus * each.settings.batch)),
            reuse=settings.reuse,
            most_steps=settings.attack_steps,
            seed=(settings.seed, number),
            device=self._group.device,
        )

    def _sigma_factor(self, number: int, row: int) -> float:
        honest, attacked = self._settings.sigma_factors or (1, 1)
        return attacked if row < self._banks[number].attacked else honest

    def _forward(self, number: int, step: int, spent: float) -> StepOutputs:
        settings, each, bank = self._settings, self.sets[number], self._banks[number]
        rows, slack = self._group.rows(each.settings.batch), bank.slack
        random = np.random.default_rng([settings.seed, number, 8, step])
        top, left = random.integers(max(1, slack), size=2).tolist()
        images, inputs = bank.draw(step, rows, (top, left))
        # An attack holds for the classifier only as it was made, so the networks alone see the mirror image.
        axes = [3] if each.settings.flip and random.random() < 0.5 else []

        x, sigma = 2 * inputs - 1, self._levels(number, step, rows)
        correction = self._remover(x.flip(axes)).flip(axes)
        noise = self._inputs.key(rows, number, step).normal(x)
        noisy = torch.addcmul(x - correction.detach(), per_image(sigma, x), noise)
        estimate = self._denoiser(noisy.flip(axes), sigma).flip(axes)
        missed = [2 * (inputs - images) - correction]
        for part in range(1, settings.remover_batches):
            offset = random.integers(max(1, slack), size=2).tolist()
            more = bank.draw(step, rows, offset, part)
            honest, given = (crops.flip(3) if each.settings.flip and part % 2 else crops for crops in more)
            missed.append(2 * (given - honest) - self._remover(2 * given - 1))
        budget = 2 * each.settings.threat.per_pixel(each.held_out[0].numel())
        c_out = self.config.preconditioned(self.network).scalings(sigma).c_out
        scales = [(1 if row < bank.attacked else math.sqrt(_HONEST_WEIGHT)) / budget for row in rows]
        scaled = torch.stack(missed) * sent_to(x, scales)[:, None, None, None]
        outputs = StepOutputs(estimate, 2 * images - 1, c_out, missed=scaled.flatten(0, 1))

        focused = sum(row < settings.focus * each.settings.batch for row in rows)
        if not focused or spent < settings.warm_up:
            return outputs
        turns = len(each.classifiers) + len(each.settings.victims)
        guide = step % turns if step % turns < len(each.classifiers) else step // turns % len(each.classifiers)
        classifier, key = each.classifiers[guide], self._inputs.key(rows[:focused], number, step, "classifier")
        # The classifier's grid then moves against the networks', so a pattern on theirs cannot please it.
        side = each.size - slack
        window = np.s_[:focused, :, top : top + side, left : left + side]
        with torch.no_grad():
            clean = classifier.activations(images[window], key)
        return replace(outputs, clean=clean, denoised=classifier.activations(to_image(estimate[window]), key))

    def score(self, network: nn.Module) -> dict[str, float]:
        each, device = self.sets[0], self._group.device
        images = each.held_out[: max(1, _SCORED_PIXELS // each.sampler.size**2)].to(device)
        random, key = np.random.default_rng(0), self._inputs.key(None, "held out")
        attacks = [
            mixed_attack(each.classifiers[0].logits, part, each.settings.threat, 10, random, key) - part
            for part in images.chunk(8)
        ]
        attack, remover = 2 * torch.cat(attacks), MixedPrecision(cast(WithRemover, network).remover, self._dtype)
        with torch.no_grad():
            left = attack - remover(2 * images - 1 + attack)
            noisy = whole_levels(images + _SCORED_NOISE / 255 * key.normal(images))
            on_clean, on_noisy = (127.5 * remover(2 * x - 1).square().mean().sqrt() for x in (images, noisy))
        return super().score(network) | {
            "Attacks' energy removed, %": 100 * float(1 - left.square().sum() / attack.square().sum()),
            "Remover's estimate on clean images, grey levels": float(on_clean),
            f"The same, with noise of {_SCORED_NOISE} levels": float(on_noisy),
        }
