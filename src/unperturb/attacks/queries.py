"""Attacks that see only labels: RayS (Chen and Gu 2020) and HopSkipJump (Chen et al. 2020).

Each image's search is a generator, which yields a query and is sent whether the answer was wrong.
One loop gathers the next query of every open search into a batch, and counts them.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from unperturb._util.checked import checked
from unperturb.attacks.target import Count, Metrics, Passes, Target, Targeted
from unperturb.attacks.threat import Threat, unit_rms
from unperturb.errors import UnperturbError
from unperturb.keys import Key, key_for_rows

Result = TypeVar("Result")
Asking = Generator[Tensor, bool, Result]

_STARTS, _NOISE_FIRST = 100, 12  # pictures tried for a first wrong answer, and the noise that comes before images
_CHECK_EVERY, _SURE = 40, 12  # on a random model: queries between readings, and wrong answers in a row that win
_FINEST = 0.01  # of the radius: a closer search for the boundary costs more flips than it gains
_SAMPLES = 20  # in HopSkipJump's first estimate. The paper's 100 are for many times our budget
_PROBE, _NOISY_PROBE = (
    0.1,
    0.5,
)  # of the radius. The paper's are far below a grey level, which a service rounds away
_GRIDS = ((8, 8), (32, 1), (1, 32), (16, 2))  # of the blocks that are voted on: squares, and stripes


@dataclass
class _Ray:
    """One image's best direction, and the least radius at which the answer along it was wrong.

    A direction has a root mean square of one, so radii are the change of a typical pixel in either norm.

    Attributes:
        floor: The radius below which there is nothing to gain.
    """

    image: Tensor
    direction: Tensor
    floor: float
    radius: float = math.inf

    def at(self, radius: float, direction: Tensor | None = None) -> Tensor:
        return self.image.add(self.direction if direction is None else direction, alpha=radius).clamp_(0, 1)

    def move(self, direction: Tensor, radius: float) -> Asking[bool]:
        """Goes there if the answer is wrong."""
        if not (yield self.at(radius := max(radius, self.floor), direction)):
            return False
        self.direction, self.radius = direction, radius
        return True

    def shorten(self, step: float, finest: float) -> Asking[None]:
        """Finds the boundary. It is usually near, so steps in log radius double until they pass it, then bisect."""
        is_inside = True
        while step >= finest and self.radius > self.floor:
            is_inside &= yield from self.move(self.direction, self.radius * math.exp(-step))
            step *= 2 if is_inside else 0.5


@checked
class LabelAttack(ABC):
    steps: Count = 1000
    repeats: Count = 1
    name: ClassVar[str]
    norm: ClassVar[str]

    @abstractmethod
    def _improve(self, ray: _Ray, key: Key, random: bool) -> Asking[None]:
        """Turns and shortens a ray that ends in a wrong answer. It asks for as long as it is answered."""

    def passes(self, random: bool) -> Passes:
        return Passes(self.steps, 0)

    @torch.no_grad()
    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        if threat.norm != self.norm:
            other = HopSkipJump if threat.norm == HopSkipJump.norm else RayS
            raise UnperturbError(f"{self.name} is for the norm {self.norm}: in {threat.norm}, use {other.name}")
        if isinstance(target.task, Targeted):
            raise UnperturbError(f"{self.name} takes no target")
        count, budget = len(images), threat.per_pixel(images[0].numel())
        # On a random model, the deeper a point lies behind the boundary, the more of its draws are wrong.
        floor = budget / 2 if target.random else budget
        rays = [_Ray(image[None], torch.zeros_like(image[None]), floor) for image in images]
        right, asked = [1.0] * count, [0] * count
        searches = {}
        for row in target.open_rows().tolist():
            own = key_for_rows(key, torch.tensor([row]), count)
            search = self._search(rays[row], _starts(images, row, own), threat, own, target.random)
            searches[row] = (_with_readings if target.random else _until_won)(search, rays[row], budget)
        queries = {row: next(search) for row, search in searches.items()}
        for step in range(self.steps):
            if not queries:
                break
            for row, share in _ask(target, {row: x for row, (x, _) in queries.items()}, key.fold(step)).items():
                asked[row] += 1
                right[row] = share if queries.pop(row)[1] else right[row]
                try:
                    queries[row] = searches[row].send(share < 0.5)
                except StopIteration as end:
                    right[row] = share if end.value else right[row]
            # In place of a loss: how near the boundary has come, from -1 with none in sight to 0 at the budget.
            nearness = [min(budget / max(ray.radius, 1e-12) - 1, 0) for ray in rays]
            target.trace.append(Metrics(torch.tensor(nearness), torch.tensor(right)))
        target.notes["queries"] = target.notes.get("queries", 0) + torch.tensor(asked)
        x = torch.cat([ray.at(budget) for ray in rays])
        if target.stopping and not target.random:  # so that a restart leaves out what is won
            rows = target.open_rows()
            last = Metrics(*(values.to(x)[rows] for values in target.trace[-1]))
            target.stopping.note(x, rows, last, last.right < 0.5)
        return x

    def _search(self, ray: _Ray, starts: Iterator[Tensor], threat: Threat, key: Key, random: bool) -> Asking[None]:
        for start in itertools.islice(starts, _STARTS):
            offset = start - ray.image
            ray.direction = threat.direction(offset + 1e-12)  # with no zeros, which have no sign to flip
            if (yield from ray.move(ray.direction, _rms(offset))):
                yield from ray.shorten(1, _FINEST)
                if random and self.repeats > 1:
                    yield from _vote(ray, threat, key, self.repeats)
                yield from self._improve(ray, key, random)


def _vote(ray: _Ray, threat: Threat, key: Key, repeats: int) -> Asking[None]:
    """For a random model, on which one lucky answer misleads either paper's search for good.

    Each query disturbs the direction block by block, and its answer is a vote for or against the disturbance.
    So a doubtful block is asked about again and again, and one whose votes agree hardly changes any more.
    """
    votes = torch.zeros_like(ray.image)
    for number, grid in enumerate(itertools.cycle(_GRIDS)):
        blocks = key.fold("vote").fold(number).normal(votes.new_empty(*votes.shape[:2], *grid))
        change = functional.interpolate(blocks, votes.shape[2:])
        vote = 1 if (yield ray.at(ray.radius, threat.direction(votes + repeats * change))) else -1
        ray.direction = threat.direction(votes.add_(change, alpha=vote))
        # A staircase keeps half of the answers wrong, which is where they say most.
        ray.radius = min(max(ray.radius * math.exp(-vote * (0.03 + 0.5 / (number + 3))), ray.floor), 1)


def _starts(images: Tensor, row: int, key: Key) -> Iterator[Tensor]:
    """Pictures that may get another answer. Some models give one class to all noise, so other images come too."""
    image = images[row : row + 1]
    noise = ((key.fold("start").fold(number).normal(image) > 0).to(image) for number in itertools.count())
    others = images.roll(-row, 0)[1 : _STARTS // 2, None]
    return itertools.chain([image + 1, image - 1], itertools.islice(noise, _NOISE_FIRST), others, noise)


def _ask(target: Target, queries: dict[int, Tensor], key: Key) -> dict[int, float]:
    """By row, whether the answer is right, or the share of it that is."""
    rows, x = torch.tensor([*queries], device=target.reference.device), torch.cat([*queries.values()])
    shares: list[float] = []
    for part, own in target.draws(key, rows, 1):
        answers = target.task.answers(target.model(x[part], own))
        shares += target.task.agrees(answers, target.reference[rows[part]]).float().tolist()
    return dict(zip(queries, shares, strict=True))


# When a search ends, and which of its answers the report's curve shows. These yield a query and whether it is such
# a reading. They return whether their last answer is one too.

Session = Generator[tuple[Tensor, bool], bool, bool]


def _until_won(search: Asking[None], ray: _Ray, budget: float) -> Session:
    """Without noise, one wrong answer within the budget is proof."""
    if (yield ray.image, True) or not budget:
        ray.radius = 0
        return True
    try:
        x = next(search)
        while ray.radius > budget:
            x = search.send((yield x, False))
    except StopIteration:
        return False
    return True


def _with_readings(search: Asking[None], ray: _Ray, budget: float) -> Session:
    """The search selects for lucky draws, so the curve takes only draws on which nothing was selected."""
    x = None
    try:
        while True:
            attempt, streak = ray.at(budget), 0
            while streak < _SURE and (yield attempt, streak == 0):
                streak += 1
            if streak == _SURE or not budget:
                yield attempt, True
                return True
            x = next(search) if x is None else x
            for _ in range(_CHECK_EVERY):
                x = search.send((yield x, False))
    except StopIteration:
        return False


def _rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())


@checked
class RayS(LabelAttack):
    """Flips the signs of ever smaller blocks of the perturbation, and keeps what brings the boundary nearer.

    Args:
        steps: The most queries for one image.
        repeats: Above 1, a random model is asked about each part of the perturbation until so many votes agree.
            10 did best for RayS against noise of 2/255. It changes nothing on a model without noise.
    """

    name: ClassVar[str] = "rays"
    norm: ClassVar[str] = "linf"

    def _improve(self, ray: _Ray, key: Key, random: bool) -> Asking[None]:
        size = ray.image.numel()
        for turn, stage in enumerate(itertools.cycle(range((size - 1).bit_length() + 1))):
            length = math.ceil(size / 2**stage)
            order = key.fold("order").fold(turn).normal(torch.empty(1, math.ceil(size / length)))[0].argsort()
            for block in order.tolist():
                flipped = ray.direction.clone(memory_format=torch.contiguous_format)
                flipped.view(-1)[block * length : (block + 1) * length].neg_()
                if (yield from ray.move(flipped, ray.radius)):
                    yield from ray.shorten(2 * _FINEST, _FINEST)


@checked
class HopSkipJump(LabelAttack):
    """Estimates the boundary's normal from the answers around a point on it, steps along that, and bisects back.

    Args:
        steps: The most queries for one image.
        repeats: Above 1, a random model is asked about each part of the perturbation until so many votes agree.
            10 did best for RayS against noise of 2/255. It changes nothing on a model without noise.
    """

    name: ClassVar[str] = "hop-skip-jump"
    norm: ClassVar[str] = "l2"

    def _improve(self, ray: _Ray, key: Key, random: bool) -> Asking[None]:
        probe = _NOISY_PROBE if random else _PROBE
        finest = probe / math.sqrt(ray.image.numel())  # about as far as a probe moves across the boundary
        yield from ray.shorten(_FINEST, finest)
        for turn in itertools.count(1):
            x, samples = ray.at(ray.radius), round(_SAMPLES * math.sqrt(turn))
            total, signed, balance = torch.zeros_like(x), torch.zeros_like(x), 0.0
            for sample in range(samples):
                near = x.add(key.fold(turn).fold(sample).normal(x), alpha=probe * ray.radius).clamp_(0, 1)
                sign = 1 if (yield near) else -1
                total, signed, balance = total + (near - x), signed + sign * (near - x), balance + sign
            normal = unit_rms(signed - balance / samples * total if abs(balance) < samples else signed)
            for halving in range(8):
                offset = (x + ray.radius / math.sqrt(turn) / 2**halving * normal).clamp(0, 1) - ray.image
                if (yield from ray.move(unit_rms(offset), _rms(offset))):
                    break
            else:
                ray.radius *= 1.1 if random else 1
            yield from ray.shorten(0.1, finest)
