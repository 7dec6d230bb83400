"""Turns any attack that raises a task's loss into one that aims for a chosen class."""

from typing import Any, Literal

import torch
from torch import Tensor

from unperturb._util.errors import UnperturbError
from unperturb.keys import Key
from unperturb.tasks.base import Names, Task
from unperturb.tasks.losses import LossName

Aim = Literal["random"] | int


def target_classes(aim: Aim, reference: Tensor, classes: int, key: Key) -> Tensor:
    """The class `aim` for every image or, for "random", any but its right one with equal chance."""
    if aim != "random":
        if aim >= classes:
            raise UnperturbError(f"target is {aim}, and the model's classes run from 0 to {classes - 1}")
        return torch.full_like(reference, aim)
    uniform = torch.special.ndtr(key.normal(torch.empty(len(reference), 1))[:, 0])
    offsets = 1 + (uniform * (classes - 1)).long().clamp_max(classes - 2)
    return (reference + offsets.to(reference)) % classes


class Targeted(Task):
    """A task whose reference is the class to reach. An answer counts as right for as long as it is another."""

    name = "targeted"

    def __init__(self, task: Task) -> None:
        self._task = task

    def read(self, returned: Any, count: int) -> Tensor:
        return self._task.read(returned, count)

    def answers(self, outputs: Tensor) -> Tensor:
        return self._task.answers(outputs)

    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        return ~self._task.agrees(answers, reference)

    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        return -self._task.loss(name, outputs, reference)

    def text(self, answer: Tensor, names: Names = None) -> str:
        return self._task.text(answer, names)
