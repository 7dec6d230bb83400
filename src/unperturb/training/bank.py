"""A bank of attacked images. Each attack takes several steps, and then serves many training steps."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unperturb.attacks.mi_di import MomentumDiverse
from unperturb.attacks.threat import Threat, unit_rms
from unperturb.keys import Key
from unperturb.tasks.losses import log_odds, margin
from unperturb.training.crops import CropSampler
from unperturb.training.variations import varied, zoomed

Logits = Callable[[Tensor, Key], Tensor]
# A classifier's strides make an attack depend on where it lies, so crops keep their place on a grid this fine.
GRID = 8
_LOTS_KEPT = 64
_VARIED = 0.15
_FULL_STRENGTH = 0.6


class _Lot(NamedTuple):
    """Images that were attacked together."""

    images: Tensor
    attacks: Tensor


class AttackBank:
    """Every `reuse` steps it attacks a new lot of images, and drops the oldest. A lot depends on its number alone.

    Args:
        sampler: Gives the squares that are attacked.
        victims: The classifiers, which take turns.
        size: The side of a training crop.
        rows: How many crops a step draws.
        most_steps: The steps of the longest attack.
    """

    def __init__(
        self,
        sampler: CropSampler,
        victims: Sequence[Logits],
        threat: Threat,
        *,
        size: int,
        rows: int,
        reuse: int,
        most_steps: int,
        seed: Sequence[int],
        device: torch.device,
    ) -> None:
        self._sampler, self._victims, self._threat, self._device = sampler, victims, threat, device
        self._size, self._reuse, self._most_steps, self._seed = size, reuse, most_steps, seed
        self._side = max(size, sampler.size * 3 // 4 // GRID * GRID)  # which leaves room to shrink a photo
        self._count = math.ceil(rows * size**2 / self._side**2)
        self._lots: dict[int, _Lot] = {}

    @property
    def slack(self) -> int:
        """By how much a crop may lie off the grid. Whole images have no room for that."""
        return GRID if self._side >= self._size + GRID and self._size >= 4 * GRID else 0

    def draw(self, step: int, rows: Sequence[int], offset: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        """Each row's crop, clean and attacked. It starts `offset` pixels before the grid, less than `slack`."""
        turns = len(self._victims)
        newest = step // self._reuse + turns - 1
        kept = range(max(0, newest + 1 - max(_LOTS_KEPT, turns)), newest + 1)
        self._lots = {number: self._lots.get(number) or self._attacked(number) for number in kept}
        lots = [lot for number, lot in self._lots.items() if number % turns == step % turns]
        return [self._crop(lots, offset, np.random.default_rng([*self._seed, 5, step, row])) for row in rows]

    def _crop(self, lots: list[_Lot], offset: Sequence[int], random: np.random.Generator) -> tuple[Tensor, Tensor]:
        lot, index = lots[random.integers(len(lots))], random.integers(self._count)
        places = (self._side - self._size - self.slack) // GRID + 1
        top, left = (GRID * random.integers(places) + -at % GRID for at in offset)
        image, attack = (each[index, :, top : top + self._size, left : left + self._size].float() for each in lot)
        strength = 1 if random.random() < _FULL_STRENGTH else random.uniform(0.1, 1.4)
        return image, (image + strength * attack).clamp(0, 1)

    def _attacked(self, number: int) -> _Lot:
        random = np.random.default_rng([*self._seed, 6, number])
        # The step at which it is first needed, so that the sampler already holds its images.
        step = max(0, number - len(self._victims) + 1) * self._reuse
        squares = self._sampler.draw(step, range(self._count))[0].split(1)
        images = torch.stack([varied(zoomed(each, self._side, random)[0], _VARIED, random) for each in squares])
        images, victim = images.to(self._device), self._victims[number % len(self._victims)]
        key = Key(int(random.integers(1 << 62)))
        attacked = mixed_attack(victim, images, self._threat, self._most_steps, random, key)
        return _Lot(images.half(), (attacked - images).half())


def mixed_attack(
    victim: Logits, images: Tensor, threat: Threat, most_steps: int, random: np.random.Generator, key: Key
) -> Tensor:
    """One of many iterated attacks: they differ in length, start, momentum, step sizes, loss and resizing."""
    steps = int(random.integers(math.ceil(most_steps / 4), most_steps + 1))
    smooth = random.random() < 0.5  # as MI-DI is, which a purifier finds the hardest
    momentum = 1.0 if smooth else random.choice([0, 0.5, 0.75])
    diversity = MomentumDiverse(chance=0.7 if smooth and random.random() < 0.8 else 0)
    falling = not smooth and random.random() < 0.6
    x = threat.random_point(images, key) if not smooth and random.random() < 0.75 else images.clone()
    with torch.no_grad():
        clean = victim(images, key)
    count, classes = clean.shape
    answers = clean.argmax(1)
    targets = (answers + torch.from_numpy(random.integers(1, classes, count)).to(answers)) % classes
    kinds = torch.from_numpy(random.choice(3, count, p=[0.6, 0.15, 0.25])).to(answers)
    budget, velocity = threat.per_pixel(images[0].numel()), torch.zeros_like(images)
    for step in range(steps):
        logits = victim(diversity.diversified(x.requires_grad_(), key.fold(step)), key)
        losses = torch.stack([log_odds(logits, answers), margin(logits, answers), -log_odds(logits, targets)], 1)
        (gradient,) = torch.autograd.grad(losses.gather(1, kinds[:, None]).sum(), x)
        velocity = momentum * velocity + unit_rms(gradient)
        share = (1 + math.cos(math.pi * step / steps)) / 2 if falling else max(0.25, min(1, 2 / steps))
        x = threat.project(x.detach() + share * budget * threat.direction(velocity), images)
    return x
