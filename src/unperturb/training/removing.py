"""What a denoiser with a remover learns, and the bank of attacked and honest images that it learns from.

An image goes through the noise, the denoiser and a classifier. The remover learns to estimate its attack, and to
tell by that estimate's size whether there is one. It gets no gradient from the classifier: with one, it changed
clean images five times as much, and did worse against attacks on other classifiers.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.v2.functional import gaussian_blur

from unperturb._util.tensors import sent_to, through_jpeg
from unperturb.attacks.ascent import MomentumDiverse, ProjectedUpdate, ascend, gradient_of
from unperturb.attacks.threat import Threat, unit_rms, whole_levels
from unperturb.keys import Key
from unperturb.models.architectures.unet import WithRemover
from unperturb.purify.denoisers import ALARM, correction_size, per_image
from unperturb.tasks.classify import log_odds, margin
from unperturb.training.crops import CropSampler
from unperturb.training.denoising import SCORED_SIGMAS, DenoiserObjective, to_image
from unperturb.training.networks import MixedPrecision

Logits = Callable[[Tensor, Key], Tensor]

# A classifier's strides make an attack depend on where it lies, so crops keep their place on a grid this fine.
GRID = 8
_BATCHES_KEPT = 64
_VARIED, _HONEST_VARIED = 0.15, 0.75
_FULL_STRENGTH, _STRENGTHS = 0.6, (0.1, 1.4)
_PLAIN, _IMAGE, _ATTACK, _HONEST = range(4)
_INFORMED, _BLOCKS = 0.25, 0.2  # the shares of the attacks that go through the denoiser too, and that are blocks
_RECOMPRESSED, _RESIZED = 0.4, 0.15  # the shares of the attacks that arrive so
# Sensor noise in grey levels: the least, the commonest and the most. The commonest is most like an attack.
_NOISE = (0.5, 2, 6)
_SMALLEST_ZOOM = 0.55
_SCORED_PIXELS = 1 << 18
_SCORED_NOISE = 2
# An honest image's error is small beside an attack's, and counting it once leaves sensor noise looking like one.
_HONEST_WEIGHT = 2
_DETECTION_WEIGHT, _DETECTION_SLOPE = 0.3, 3


def varied(image: Tensor, chance: float, random: np.random.Generator) -> Tensor:
    """With this chance, one image gets what a remover must leave alone: noise, sharpening or compression."""
    if random.random() >= chance:
        return image
    change = (_noisy, _noisy, _noisy, _sharpened, _compressed, _compressed, _resized)[random.integers(7)]
    return whole_levels(change(image, random))


def _noisy(image: Tensor, random: np.random.Generator) -> Tensor:
    """A camera's noise may be in brightness alone, and its demosaicing blurs it."""
    planes = len(image) if random.random() < 0.85 else 1
    noise = torch.from_numpy(random.standard_normal((planes, *image.shape[1:]), dtype=np.float32))
    if random.random() < 0.25:
        noise = 1.5 * gaussian_blur(noise, [3, 3], [random.uniform(0.4, 0.7)])
    return image + random.triangular(*_NOISE) / 255 * noise


def _sharpened(image: Tensor, random: np.random.Generator) -> Tensor:
    return image + random.uniform(0.3, 1.5) * (image - gaussian_blur(image, [5, 5], [random.uniform(0.6, 1.5)]))


def _compressed(image: Tensor, random: np.random.Generator) -> Tensor:
    return through_jpeg(image[None], int(random.integers(50, 96)))[0]


def _resized(image: Tensor, random: np.random.Generator) -> Tensor:
    """To another size and back."""
    share, x = random.uniform(0.65, 1.35), image[None]
    for size in ([max(1, round(share * side)) for side in image.shape[1:]], image.shape[1:]):
        x = functional.interpolate(x, size, mode="bicubic", antialias=True)
    return x[0].clamp(0, 1)


def delivered(versions: Tensor, random: np.random.Generator) -> Tensor:
    """An image's versions, all sent in the same way: as they are, as JPEGs or resized."""
    chance, seed = random.random(), random.integers(1 << 62)
    if chance >= _RECOMPRESSED + _RESIZED:
        return versions
    change = _compressed if chance < _RECOMPRESSED else _resized
    return torch.stack([change(each, np.random.default_rng(seed)) for each in versions])


def zoomed(images: Tensor, side: int, random: np.random.Generator) -> Tensor:
    """A random square of the images, at their own scale or shrunk to `side`, as photos are before a model."""
    full = images.shape[2]
    if full == side:
        return images
    window = (
        side if random.random() < 0.25 else int(random.integers(side, min(full, int(side / _SMALLEST_ZOOM)) + 1))
    )
    top, left = random.integers(full - window + 1, size=2)
    images = images[:, :, top : top + window, left : left + window]
    mode = "bicubic" if random.random() < 0.7 else "bilinear"
    return functional.interpolate(images, side, mode=mode, antialias=True).clamp(0, 1)


def mixed_attack(
    victim: Logits, images: Tensor, threat: Threat, most_steps: int, random: np.random.Generator, key: Key
) -> Tensor:
    """One of many iterated attacks: they differ in length, start, momentum, step sizes, loss and resizing."""
    steps = int(random.integers(math.ceil(most_steps / 4), most_steps + 1))
    smooth = random.random() < 0.5  # as MI-DI is, which a purifier finds the hardest
    momentum = 1.0 if smooth else random.choice([0, 0.5, 0.75])
    diversity = MomentumDiverse(chance=0.7 if smooth and random.random() < 0.8 else 0)
    falling = not smooth and random.random() < 0.6
    x = threat.random_point(images, key) if not smooth and random.random() < 0.75 else images
    with torch.no_grad():
        clean = victim(images, key)
    count, classes = clean.shape
    answers = clean.argmax(1)
    targets = (answers + sent_to(answers, torch.from_numpy(random.integers(1, classes, count)))) % classes
    kinds = sent_to(answers, torch.from_numpy(random.choice(3, count, p=[0.6, 0.15, 0.25])))

    def loss(x: Tensor, draw: Key) -> Tensor:
        logits = victim(diversity.diversified(x, draw), draw)
        losses = torch.stack([log_odds(logits, answers), margin(logits, answers), -log_odds(logits, targets)], 1)
        return losses.gather(1, kinds[:, None])

    size = threat.per_pixel(images[0].numel()) * (1 if falling else max(0.25, min(1, 2 / steps)))
    update = ProjectedUpdate(threat, images, size, steps if falling else None, momentum, unit_rms)
    return ascend(x, gradient_of(loss), update, steps, key)


def block_attack(images: Tensor, threat: Threat, random: np.random.Generator) -> Tensor:
    """Random blocks or stripes, as a search by queries leaves. No gradient attack looks like that."""

    def pattern(shape: Sequence[int]) -> Tensor:
        area = random.uniform(1, 5.5)  # of a block, in powers of two pixels
        tall = area * np.clip(random.uniform(-0.3, 1.3), 0, 1)
        grid = [math.ceil(side / 2**power) for side, power in zip(shape[1:], (tall, area - tall), strict=True)]
        coarse = torch.from_numpy(random.standard_normal((1, shape[0], *grid), dtype=np.float32))
        return functional.interpolate(coarse, tuple(shape[1:]))

    direction = threat.direction(torch.cat([pattern(each.shape) for each in images]).to(images))
    return threat.project(images + threat.per_pixel(images[0].numel()) * direction, images)


def _behind(purified: Callable[[Tensor, Key], Tensor], victim: Logits) -> Logits:
    return lambda x, key: victim(purified(x, key.fold("purified")), key)


class Crops(NamedTuple):
    """As they were taken, as they would arrive without an attack, and as they do arrive."""

    plain: Tensor
    honest: Tensor
    given: Tensor


class AttackBank:
    """Every `reuse` steps it attacks a new batch, and drops the oldest. A batch depends on its number alone.

    Args:
        sampler: Gives the squares that are attacked.
        victims: The classifiers, which take turns.
        purified: `(images, key) -> images`, through which some of the attacks are made.
        size: The side of a training crop.
        batch: How many crops a step draws.
        attacked: How many of those, the first, are attacked. The others are honest, and most of them are varied.
        most_steps: The steps of the longest attack.
    """

    def __init__(
        self,
        sampler: CropSampler,
        victims: Sequence[Logits],
        purified: Callable[[Tensor, Key], Tensor],
        threat: Threat,
        *,
        size: int,
        batch: int,
        attacked: int,
        reuse: int,
        most_steps: int,
        seed: Sequence[int],
        device: torch.device,
    ) -> None:
        self._sampler, self._victims, self._threat, self._device = sampler, victims, threat, device
        self._purified = purified
        self._size, self._reuse, self._most_steps, self._seed = size, reuse, most_steps, seed
        self._side = max(size, sampler.size * 3 // 4 // GRID * GRID)  # which leaves room to shrink a photo
        self._batch, self.attacked = batch, attacked
        self._count = math.ceil(attacked * size**2 / self._side**2)
        self._batches: dict[int, Tensor] = {}
        self._pools: dict[int, tuple[list[int], Tensor]] = {}  # each victim's batches: their numbers and images

    @property
    def slack(self) -> int:
        """By how much a crop may lie off the grid. Whole images have no room for that."""
        return GRID if self._side >= self._size + GRID and self._size >= 4 * GRID else 0

    def draw(self, step: int, rows: Sequence[int], offset: Sequence[int], part: int = 0) -> Crops:
        """These rows' crops. Each `part` of a step has other crops.

        A crop starts `offset` pixels before the grid, which is less than `slack`.
        """
        pool, random = self._pool(step), np.random.default_rng([*self._seed, 5, step, part])
        places = (self._side - self._size - self.slack) // GRID + 1
        top, left = (GRID * random.integers(places, size=self._batch) + -at % GRID for at in offset)
        index, is_attacked = random.integers(len(pool), size=self._batch), np.arange(self._batch) < self.attacked
        weakened = random.random(self._batch) >= _FULL_STRENGTH
        strength = is_attacked * np.where(weakened, random.uniform(*_STRENGTHS, self._batch), 1)
        chosen = np.stack([index, np.where(is_attacked, _IMAGE, _HONEST), top, left])[:, rows]
        images, kinds, tops, lefts = sent_to(pool, torch.from_numpy(chosen), torch.int64)
        crops = pool.unfold(3, self._size, 1).unfold(4, self._size, 1)
        plain, attack = (crops[:, kind][images, :, tops, lefts].float() for kind in (_PLAIN, _ATTACK))
        honest = crops[images, kinds, :, tops, lefts].float()
        given = honest + per_image(torch.from_numpy(strength[rows]), honest) * attack
        return Crops(*map(whole_levels, (plain, honest, given)))

    def _pool(self, step: int) -> Tensor:
        """The kept batches of the victim whose turn it is."""
        turns = len(self._victims)
        newest = step // self._reuse + turns - 1
        kept = range(max(0, newest + 1 - max(_BATCHES_KEPT, turns)), newest + 1)
        self._batches = {
            number: self._batches[number] if number in self._batches else self._attacked_batch(number)
            for number in kept
        }
        turn = step % turns
        numbers = [number for number in kept if number % turns == turn]
        if turn not in self._pools or self._pools[turn][0] != numbers:
            self._pools[turn] = numbers, torch.cat([self._batches[number] for number in numbers])
        return self._pools[turn][1]

    def _attacked_batch(self, number: int) -> Tensor:
        """For each image: itself, as an attacker sends it, what the attack adds to that, and an honest version."""
        random = np.random.default_rng([*self._seed, 6, number])
        # The step at which it is first needed, so that the sampler already holds its images.
        step = max(0, number - len(self._victims) + 1) * self._reuse
        squares = self._sampler.draw(step, range(self._count))[0].split(1)
        plain = [zoomed(each, self._side, random)[0] for each in squares]
        images, honest = (
            torch.stack([varied(each, chance, random) for each in plain]).to(self._device)
            for chance in (_VARIED, _HONEST_VARIED)
        )
        victim, key = self._victims[number % len(self._victims)], Key(int(random.integers(1 << 62)))
        if (chance := random.random()) < _INFORMED:
            victim = _behind(self._purified, victim)
        if chance < 1 - _BLOCKS:
            attacked = mixed_attack(victim, images, self._threat, self._most_steps, random, key)
        else:
            attacked = block_attack(images, self._threat, random)
        sent = torch.stack([delivered(pair, random) for pair in torch.stack([images, attacked], 1)])
        return torch.stack([torch.stack(plain).to(sent), sent[:, 0], sent[:, 1] - sent[:, 0], honest], 1).half()


def _remover_error(estimate: Tensor, attack: Tensor, is_attacked: Tensor, budget: float) -> Tensor:
    """For each image. The squared error alone would have the remover ignore an attack that a JPEG has blurred."""
    squared = ((estimate - attack) / budget).square().mean((1, 2, 3))
    logits = _DETECTION_SLOPE * (correction_size(estimate / 2) / ALARM + 0.01).log()
    detection = functional.binary_cross_entropy_with_logits(logits, is_attacked, reduction="none")
    return (squared + _DETECTION_WEIGHT * detection) * (is_attacked + _HONEST_WEIGHT * (1 - is_attacked))


class RemoverObjective(DenoiserObjective):
    """The attacked rows come from a bank. The others are honest, and the remover must find nothing in them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._remover = MixedPrecision(cast(WithRemover, self.network).remover, self.dtype)
        # As it began, so that a batch of attacks still depends on its number alone.
        first = copy.deepcopy(cast(WithRemover, self.network).denoising).requires_grad_(False)
        self._first_denoiser = self.model_config.preconditioned(MixedPrecision(first, self.dtype))
        self._banks = [self._bank(number) for number in range(len(self.sets))]

    def _first_purified(self, images: Tensor, key: Key) -> Tensor:
        sigma = self.config.sigma or SCORED_SIGMAS[1]
        return to_image(self._first_denoiser(2 * images - 1 + sigma * key.normal(images), sigma))

    def _bank(self, number: int) -> AttackBank:
        each, config = self.sets[number], self.sets[number].config
        victims = [
            *each.classifiers,
            *(self._classifier(name, each.held_out, resize=True) for name in config.victim),
        ]
        return AttackBank(
            each.sampler,
            [victim.logits for victim in victims],
            self._first_purified,
            each.threat,
            size=each.size,
            batch=config.batch,
            attacked=max(1, round(config.attacked * config.focus * config.batch)),
            reuse=config.reuse,
            most_steps=config.attack_steps,
            seed=(config.seed, number),
            device=self.group.device,
        )

    def _sigma_factor(self, number: int, row: int) -> float:
        honest, attacked = self.config.sigma_factors or (1, 1)
        return attacked if row < self._banks[number].attacked else honest

    def _set_loss(self, number: int, step: int, spent: float) -> Tensor:
        each, config, bank = self.sets[number], self.sets[number].config, self._banks[number]
        rows, slack = self.group.rows(config.batch), bank.slack
        random = np.random.default_rng([config.seed, number, 8, step])
        top, left = random.integers(max(1, slack), size=2).tolist()
        images, honest, inputs = bank.draw(step, rows, (top, left))
        # An attack holds for the classifier only as it was made, so the networks alone see the mirror image.
        axes = [3] if config.flip and random.random() < 0.5 else []

        x, sigma = 2 * inputs - 1, self._levels(number, step, rows)
        correction = self._remover(x.flip(axes)).flip(axes)
        noise = self.inputs.key(rows, number, step).normal(x)
        noisy = torch.addcmul(x - correction.detach() if config.remover_gain else x, per_image(sigma, x), noise)
        estimate = self._denoiser(noisy.flip(axes), sigma).flip(axes)
        loss = self._squared_error(estimate, 2 * images - 1, sigma)

        is_attacked = sent_to(x, [row < bank.attacked for row in rows])
        budget = 2 * each.threat.per_pixel(each.held_out[0].numel())
        errors = [_remover_error(correction, 2 * (inputs - honest), is_attacked, budget)]
        for part in range(1, config.remover_batches):
            more = bank.draw(step, rows, random.integers(max(1, slack), size=2).tolist(), part)
            _, honest, given = (crops.flip(3) if config.flip and part % 2 else crops for crops in more)
            errors.append(_remover_error(self._remover(2 * given - 1), 2 * (given - honest), is_attacked, budget))
        removal = config.remover_weight * torch.cat(errors).sum()

        focused = sum(row < config.focus * config.batch for row in rows)
        if not focused or spent < config.warm_up:
            return loss + removal
        turns = len(config.all_classifiers)
        guide = step % turns if step % turns < len(each.classifiers) else step // turns % len(each.classifiers)
        classifier, key = each.classifiers[guide], self.inputs.key(rows[:focused], number, step, "classifier")
        # The classifier's grid then moves against the networks', so a pattern on theirs cannot please it.
        side = each.size - slack
        window = np.s_[:focused, :, top : top + side, left : left + side]
        with torch.no_grad():
            clean = classifier.activations(images[window], key)
        return self._with_guidance(loss, classifier.activations(to_image(estimate[window]), key), clean) + removal

    def score(self, network: nn.Module) -> dict[str, float]:
        each, device = self.sets[0], self.group.device
        images = each.held_out[: max(1, _SCORED_PIXELS // each.sampler.size**2)].to(device)
        random, key = np.random.default_rng(0), self.inputs.key(None, "held out")
        attacks = [
            mixed_attack(each.classifiers[0].logits, part, each.threat, 10, random, key) - part
            for part in images.chunk(8)
        ]
        attack, remover = 2 * torch.cat(attacks), MixedPrecision(cast(WithRemover, network).remover, self.dtype)
        with torch.no_grad():
            left = attack - remover(2 * images - 1 + attack)
            noisy = whole_levels(images + _SCORED_NOISE / 255 * key.normal(images))
            on_clean, on_noisy = (127.5 * remover(2 * x - 1).square().mean().sqrt() for x in (images, noisy))
        return super().score(network) | {
            "Attacks' energy removed, %": 100 * float(1 - left.square().sum() / attack.square().sum()),
            "Remover's estimate on clean images, grey levels": float(on_clean),
            f"The same, with noise of {_SCORED_NOISE} levels": float(on_noisy),
        }
