"""APGD, Square and AutoAttack from pyautoattack, made fit for a random model.

Its attacks decide on one draw, stop at the first wrong answer, and return unbroken images unperturbed. So APGD
and Square are run below that layer, on our loss averaged over draws.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import torch
from pyautoattack import AutoAttack as Driver
from pyautoattack import autopgd_base, fab_base, square
from pyautoattack.autopgd_base import APGDAttack
from pyautoattack.square import SquareAttack
from torch import Tensor
from torch.nn import functional

from unperturb._util.checked import checked
from unperturb.attacks.target import Count, Metrics, Passes, Target
from unperturb.attacks.threat import Threat, unit_rms
from unperturb.errors import UnperturbError
from unperturb.keys import Key, batch_seed
from unperturb.tasks.base import LossName

# Gives pyautoattack a generator of its own. It would otherwise reseed and draw from its host's, in any thread.


_generator: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


class _Torch:
    """Stands for torch inside pyautoattack. Outside `private_noise` it is torch, for the host's own attacks."""

    def __getattr__(self, name: str) -> Any:
        if (generator := _generator.get()) is None:
            return getattr(torch, name)
        if name in ("rand", "randn"):  # it draws on the CPU, and moves the result
            return lambda *shape: getattr(torch, name)(*shape, generator=generator)
        if name == "random":
            return generator  # for `torch.random.manual_seed`
        if name == "cuda":
            return SimpleNamespace(random=SimpleNamespace(manual_seed=lambda _seed: None))
        return getattr(torch, name)


autopgd_base.torch = fab_base.torch = square.torch = _Torch()


@contextmanager
def private_noise(key: Key) -> Iterator[None]:
    token = _generator.set(torch.Generator().manual_seed(batch_seed(key)))
    try:
        yield
    finally:
        _generator.reset(token)


_NORMS = {"linf": "Linf", "l2": "L2"}
_TARGETS = 9  # classes that the standard version's targeted attacks try
_QUERIES_A_STEP = 50  # its Square has 5,000 queries where its other attacks have 100 steps
_SMALLEST_L2_SQUARE = 5
_STEPS_A_DRAW = 10


@checked
class APGD:
    """Auto-PGD (Croce and Hein 2020) on the mean loss. Noise misleads it, so under 8 draws prefer PGD.

    Args:
        steps: Gradient steps.
        eot: Draws averaged in each.
        loss: What is raised.
    """

    steps: Count = 50
    eot: Count = 8
    loss: LossName = "log-odds"

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        steps, last = itertools.count(), images

        def mean_loss(x: Tensor) -> Tensor:
            """One column that has the mean loss as its value and the mean gradient as its gradient."""
            nonlocal last
            last = x.detach().clone()
            gradient = target.gradient(last, key.fold(next(steps)), self.loss, self.eot)
            return (target.trace[-1].loss + ((x - x.detach()) * gradient).flatten(1).sum(1))[:, None]

        apgd = APGDAttack(mean_loss, n_iter=self.steps, norm=_NORMS[threat.norm], eps=threat.eps, loss="dlr")
        apgd.dlr_loss = lambda column, _labels: column[:, 0]
        apgd.init_hyperparam(images)
        start = threat.random_point(images, key.fold("start"))
        with private_noise(key):
            highest = apgd.attack_single_run(images, images.new_zeros(len(images)).long(), x_init=start)[0].detach()
        # The highest of many noisy losses may be an early point's luck.
        return target.more_harmful(highest, last, key.fold("choice"), self.eot)

    def passes(self, random: bool) -> Passes:
        draws = self.eot if random else 1
        return Passes(2 * draws, (self.steps + 1) * draws)


@checked
class Square:
    """Square (Andriushchenko et al. 2020): a random search on scores.

    Args:
        steps: Queries.
        eot: Draws averaged in each.
        paired: Whether a proposal and the point that it would replace are scored on the same draws. A remote
            attacker cannot do that, and on fresh draws the search soon meets a lucky score that it never beats.
    """

    steps: Count = 5000
    eot: Count = 1
    paired: bool = True

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        _check_square_fits(images, threat)
        steps, paired = itertools.count(), self.paired and target.random
        point, kept = (
            images.clone(),
            Metrics(images.new_full((len(images),), -torch.inf), images.new_ones(len(images))),
        )
        accepted = images.new_zeros(len(images))

        def margin_and_loss(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            """The search takes `x` where the second value falls, and drops an image once the first is negative."""
            nonlocal kept
            step = next(steps)
            draws = key.fold(step // _STEPS_A_DRAW if paired else step)
            if paired and step and step % _STEPS_A_DRAW == 0:
                kept = target.read(point, draws, "margin", self.eot)
                target.trace += [Metrics(kept.loss.clone(), kept.right.clone())] * _STEPS_A_DRAW
            reading = target.read(x, draws, "margin", self.eot, rows)
            better = reading.loss > kept.loss[rows]
            for old, new in zip((point, *kept), (x, *reading), strict=True):
                old[rows[better]] = new[better].to(old)
            accepted[rows] += better
            if not paired or step == 0:  # between changes of the draws, a paired loss rises by fitting them
                target.trace += [Metrics(kept.loss.clone(), kept.right.clone())] * (_STEPS_A_DRAW if paired else 1)
            going_on = torch.ones_like(reading.right) if target.random else 2 * reading.right.sign() - 1
            return going_on.to(x), -accepted[rows]

        square = _AnySizeSquare(None, _NORMS[threat.norm], self.steps, threat.eps, resc_schedule=self.steps < 5000)
        square.margin_and_loss = margin_and_loss
        square.init_hyperparam(images)
        with private_noise(key):
            return square.attack_single_run(images, torch.arange(len(images), device=images.device))[1]

    def passes(self, random: bool) -> Passes:
        rescored = self.steps // _STEPS_A_DRAW if self.paired and random else 0
        return Passes((self.steps + 1 + rescored) * (self.eot if random else 1), 0)


@checked
class StandardAutoAttack:
    """The stock standard version: APGD-CE, targeted APGD and FAB, and Square, each deciding on one draw.

    Args:
        steps: The steps of each gradient attack. Square gets 50 queries for each.
    """

    steps: Count = 100

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        _check_square_fits(images, threat)
        calls = itertools.count()

        def model(x: Tensor) -> Tensor:
            # It drops images as it goes, so their ids are unknown. The last term is for a model that detaches.
            fresh = Key(key.seed, path=(*key.path, *(key.ids or ()), next(calls)), generator=key.generator)
            return target.task.logits(target.model(x, fresh)) + 0 * x.flatten(1)[:, :1]

        with torch.no_grad():
            classes = model(images[:1]).shape[1]
        driver = Driver(model, device=images.device, eps=threat.eps, norm=_NORMS[threat.norm], seed=batch_seed(key))
        driver.square.__class__ = _AnySizeSquare
        driver.logger = driver.apgd.logger = driver.apgd_targeted.logger = _Silent()
        driver.apgd_targeted.n_target_classes = driver.fab.n_target_classes = min(_TARGETS, classes - 1)
        if classes < 4:  # which the targeted DLR loss needs
            driver.attacks_to_run.remove("apgd-t")
        for name in ("apgd", "apgd_targeted"):
            _set_steps(getattr(driver, name), self.steps)
        driver.fab.n_iter, driver.square.n_queries = self.steps, _QUERIES_A_STEP * self.steps
        tracer = sys.gettrace()  # one of its checks clears this, which would end a debugger or a coverage run
        try:
            with private_noise(key):
                return driver.run_standard_evaluation(images, target.reference, batch_size=target.batch)[0]
        finally:
            sys.settrace(tracer)

    def passes(self, random: bool) -> Passes:
        return Passes((_QUERIES_A_STEP + _TARGETS) * self.steps + 100, (1 + 2 * _TARGETS) * (self.steps + 1))


@checked
class AutoAttack:
    """The standard version on a model without noise. On a random one, the better of APGD-CE and APGD-DLR.

    Args:
        steps: The steps of each attack.
        eot: Draws averaged in each step.
    """

    steps: Count = 100
    eot: Count = 20

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        if not target.random:
            return StandardAutoAttack(self.steps)(target, images, threat, key)
        first = APGD(self.steps, self.eot, "ce")(target, images, threat, key.fold("ce"))
        with torch.no_grad():
            if target.task.logits(target.model(images[:1], key.with_ids(None))).shape[1] < 3:
                return first
        trace = list(target.trace)
        second = APGD(self.steps, self.eot, "dlr")(target, images, threat, key.fold("dlr"))
        target.trace = trace  # the two losses do not belong on one curve
        return target.more_harmful(first, second, key.fold("choice"), self.eot)

    def passes(self, random: bool) -> Passes:
        if not random:
            return StandardAutoAttack(self.steps).passes(random)
        return Passes(6 * self.eot + 1, 2 * (self.steps + 1) * self.eot)


def _set_steps(apgd: Any, steps: int) -> None:
    """Its schedule of checkpoints is fixed on construction, so take that of an instance with these steps."""
    fresh = APGDAttack(None, n_iter=steps, eps=apgd.eps)
    for name in ("n_iter", "n_iter_2", "n_iter_min", "size_decr"):
        setattr(apgd, name, getattr(fresh, name))


def _check_square_fits(images: Tensor, threat: Threat) -> None:
    if threat.norm == "l2" and min(images.shape[2:]) < _SMALLEST_L2_SQUARE:
        raise UnperturbError(f"Square in l2 needs images of {_SMALLEST_L2_SQUARE} pixels a side or more")


class _AnySizeSquare(SquareAttack):  # type: ignore[misc]
    """In ℓ2 the library starts from tiles of a fifth of the height, and fails where those pass the image's edge.

    Such images are searched on a taller canvas. The part of the budget that falls outside is given back.
    """

    margin_and_loss: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

    def attack_single_run(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        height, width = x.shape[2:]
        tile, start = divmod(height, 5)
        if self.norm != "L2" or all(start // 2 <= side % tile for side in (height, width)):
            return super().attack_single_run(x, y)
        score, threat = self.margin_and_loss, Threat("l2", self.eps)
        canvas = functional.pad(x, (0, 0, 0, -height % 5), value=0.5)

        def cropped(proposal: Tensor, rows: Tensor) -> Tensor:
            change = unit_rms(proposal[:, :, :height] - x[rows])
            return threat.project(x[rows] + threat.per_pixel(x[0].numel()) * change, x[rows])

        self.margin_and_loss = lambda proposal, rows: score(cropped(proposal, rows), y[rows])
        try:
            rows = torch.arange(len(x), device=x.device)
            queries, best = super().attack_single_run(canvas, rows)
        finally:
            self.margin_and_loss = score
        return queries, cropped(best, rows)


class _Silent:
    """Stands in for its logger: the report makes the same checks, over all batches."""

    def __getattr__(self, _level: str) -> Callable[[str], None]:
        return lambda _message: None
