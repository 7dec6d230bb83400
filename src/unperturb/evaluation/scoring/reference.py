"""The answers that count as right: the data's labels, or the model's own on the clean images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unperturb.data.source import NO_LABEL
from unperturb.evaluation.scoring.judge import Arrays
from unperturb.tasks.base import Names, Task


def with_clean_answers(task: Task, labels: Tensor, outputs: Sequence[Tensor]) -> tuple[Task, Tensor]:
    """The task as the clean batches' `outputs` fit it, and `labels` with the clean answer where there is none."""
    task, labelled = task.fitted(outputs), labels != NO_LABEL
    answers = torch.cat([task.reference(each) for each in outputs])
    return task, torch.where(labelled, labels, answers) if labelled.any() else answers


@dataclass(frozen=True)
class Reference:
    """The right answer for each image of a sample.

    Attributes:
        task: What the answers mean.
        values: One row an image.
        labelled: How many of them are labels. The others are clean answers.
        names: The names of the classes, if the model has any.
        classes: How many answers there are to choose from, if each is one class.
    """

    task: Task
    values: Tensor
    labelled: int
    names: Names = None
    classes: int | None = None

    @property
    def kind(self) -> str:
        return "labels" if self.labelled == len(self.values) else "clean-answers"

    def judged(self, predictions: NDArray[Any], positions: Sequence[int]) -> Arrays:
        """Whether each draw of these images is right, and the chance that a vote among each one's draws is."""
        answers, wanted = torch.from_numpy(predictions), self.values[list(positions)]
        right = self.task.agrees(answers.flatten(0, 1), wanted.repeat_interleave(answers.shape[1], 0))
        votes = [self.task.majority_agrees(*pair) for pair in zip(answers, wanted, strict=True)]
        return {"right": right.reshape(answers.shape[:2]).numpy(), "vote": np.array(votes)}

    def text(self, answer: Tensor | NDArray[Any], *, named: bool = False) -> str:
        if self.classes and int(answer) >= self.classes:  # a guard's floor, where the model would decide
            return "undecided"
        return self.task.text(torch.as_tensor(answer), self.names if named else None)
