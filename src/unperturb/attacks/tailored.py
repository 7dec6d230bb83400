"""The attacks that are made for one kind of defence: a gate or a guard."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Annotated, NamedTuple, Protocol, cast

import torch
from pydantic import Field
from torch import Tensor

from unperturb._util.checked import checked
from unperturb.attacks.ascent import PGD, ProjectedUpdate, ascend
from unperturb.attacks.target import Best, Count, Passes, Target, batched_draws
from unperturb.attacks.threat import Threat, unit_rms
from unperturb.keys import Key, key_for_rows
from unperturb.tasks.base import LossName, Task
from unperturb.tasks.classify import Classify

# A known gate is beaten by staying under its thresholds, or by tripping it and abusing its correction. Each step
# works on whichever of two aims an image has not met, so no weight between them needs tuning
# (Bryniarski et al. 2022).

_MOMENTUM = 0.75
_CLEARLY_WRONG = 0.5
_CLEARLY_UNDER, _CLEARLY_OVER = 0.5, 1.5  # multiples of a threshold, since fresh noise moves the scores


class Exposed(NamedTuple):
    """All that goes on in a gate.

    Attributes:
        bare: The outputs if it passes the images.
        corrected: Those if it suspects them.
        subtracted: Those if it takes them for clear attacks.
        scores: (images, 2), of which any above 1 makes an image suspect.
        clearness: Above 1, an image is a clear attack.
    """

    bare: Tensor
    corrected: Tensor
    subtracted: Tensor
    scores: Tensor
    clearness: Tensor


class Gate(Protocol):
    def exposed(self, images: Tensor, key: Key) -> Exposed: ...


@checked
class _GateAttack(ABC):
    """Steps that shrink to nothing.

    Args:
        steps: Gradient steps.
        eot: Draws averaged in each.
    """

    steps: Count = 50
    eot: Count = 2

    @abstractmethod
    def _aim(self, task: Task, reference: Tensor, gate: Exposed) -> Tensor: ...

    def _from(self, start: Tensor, target: Target, update: ProjectedUpdate, key: Key) -> Tensor:
        """Each image keeps the last of the points at which it was right least often."""

        def objective(x: Tensor, key: Key, reference: Tensor) -> tuple[Tensor, Tensor]:
            gate = cast(Gate, target.model).exposed(x, key)
            suspect = (gate.scores.amax(1) > 1).reshape(-1, *[1] * (gate.bare.ndim - 1))
            return torch.where(suspect, gate.corrected, gate.bare), self._aim(target.task, reference, gate)

        best = Best(start, beats=lambda new, old: new.right <= old.right)
        gradient = partial(target.gradient, loss="log-odds", eot=self.eot, best=best, objective=objective)
        last = ascend(start, gradient, update, self.steps, key)
        return torch.where((best.reading.right == 1)[:, None, None, None], last, best.x)

    def passes(self, random: bool) -> Passes:
        return Passes(0, self.steps * (self.eot if random else 1))


class GateEvade(_GateAttack):
    """Makes the bare model just wrong, and spends the other steps on lowering the gate's scores.

    It starts at the image and follows the gradient itself, not its sign, since a small change is harder to see.
    """

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        size = threat.per_pixel(images[0].numel()) / 4
        update = ProjectedUpdate(threat, images, size, self.steps, _MOMENTUM, direction=unit_rms)
        return self._from(images, target, update, key)

    def _aim(self, task: Task, reference: Tensor, gate: Exposed) -> Tensor:
        is_wrong = task.loss("margin", gate.bare, reference) > _CLEARLY_WRONG
        hiding = -(gate.scores - _CLEARLY_UNDER).clamp_min(0).sum(1)
        return torch.where(is_wrong, hiding, task.loss("log-odds", gate.bare, reference))


class GateTrip(_GateAttack):
    """Keeps the gate tripped, and makes the corrected outputs wrong.

    They subtract the bare logits, so making the bare model surer of the right class serves the attacker too.
    """

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        update = ProjectedUpdate(threat, images, threat.per_pixel(images[0].numel()), self.steps, _MOMENTUM)
        return self._from(threat.random_point(images, key.fold("start")), target, update, key)

    def _aim(self, task: Task, reference: Tensor, gate: Exposed) -> Tensor:
        needs_tripping = (task.loss("margin", gate.subtracted, reference) > 0) & (gate.clearness < _CLEARLY_OVER)
        return torch.where(needs_tripping, gate.clearness, task.loss("log-odds", gate.subtracted, reference))


# An attack on a guard alone. What it leaves right is right whatever the model behind the guard says.


class _AgainstRivals(Classify):
    """Each row of the reference is the right class, and then the classes that may overtake it."""

    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        return answers == reference[:, 0]

    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        logits = outputs.gather(1, reference)
        return logits[:, 1:].amax(1) - logits[:, 0]


@checked
class GuardMargin:
    """PGD on the lead of the right class in the guard's logits. It never calls the model.

    Its target is the floor: the guard's logits and one more, which is the largest wherever the model could decide.

    Args:
        steps: Gradient steps in each run.
        rivals: After the run against all classes, the images that still stand get one against each of this many,
            the likeliest first. The nearest class is not always the one that the budget reaches.
    """

    steps: Count = 20
    rivals: Annotated[int, Field(ge=0, le=1000)] = 3

    def __call__(self, target: Target, images: Tensor, threat: Threat, key: Key) -> Tensor:
        floor, pgd = target.model, PGD(steps=self.steps, eot=1)
        with torch.no_grad():
            draws = batched_draws(key.fold("rivals"), len(images), 1, target.batch)
            logits = torch.cat([floor(images[rows], own)[:, :-1] for rows, own in draws])
        ranked = logits.scatter(1, target.reference[:, None], torch.inf).argsort(1, descending=True)
        whole = replace(target, reference=ranked, task=_AgainstRivals())
        x = pgd(whole, images, threat, key).clone()
        for rank in range(1, min(self.rivals + 1, ranked.shape[1])):
            own = key.fold("rival").fold(rank)
            rows = whole.read(x, own.fold("standing"), "margin", 1).right.nonzero()[:, 0]
            if not len(rows):
                break
            own = key_for_rows(own, rows, len(x))
            standing = Target(floor, ranked[rows], target.random, target.batch, whole.task)
            aimed = replace(standing, reference=ranked[rows][:, [0, rank]])
            x[rows] = standing.more_harmful(x[rows], pgd(aimed, images[rows], threat, own), own.fold("choice"), 1)
        return x

    def passes(self, random: bool) -> Passes:
        return Passes(2 + 4 * self.rivals, self.steps * (1 + self.rivals))
