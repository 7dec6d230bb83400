"""An attack on a guard alone. What it leaves right is right whatever the model behind the guard says."""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unperturb._util.checked import checked
from unperturb.attacks.pgd import PGD
from unperturb.attacks.target import Count, Passes, Target, batched_draws
from unperturb.attacks.threat import Threat
from unperturb.keys import Key, key_for_rows
from unperturb.tasks.classify import Classify
from unperturb.tasks.losses import LossName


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
