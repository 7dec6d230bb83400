"""The contract between a kind of model and the attacks and the judge."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from unperturb.errors import UnperturbError

LossName = Literal["log-odds", "ce", "margin", "dlr"]
Names = Sequence[str] | None


class Task(ABC):
    """Turns a model's outputs into answers, and says how far they are from a reference.

    Outputs, answers and references are tensors with one row an image.

    Attributes:
        name: Its name in the registry.
        has_classes: Whether each answer is one class index, which `logits` then scores.
        takes_labels: Whether a data set's labels can be the reference.
        has_logits: Whether its outputs are logits, which can be added and subtracted and then be `written` back.
        has_dense_outputs: Whether each place in its outputs means the same for every image, unlike a list of boxes.
    """

    name: ClassVar[str]
    has_classes: ClassVar[bool] = False
    takes_labels: ClassVar[bool] = False
    has_logits: ClassVar[bool] = False
    has_dense_outputs: ClassVar[bool] = True

    @classmethod
    def for_model(cls, model: Any) -> Self:
        """The task, with whatever it needs to know of the model that gives the outputs."""
        return cls()

    def with_model(self, model: Any) -> Self:
        """A task that runs a part of the model takes it from this copy. With None it is light enough to send."""
        return self

    @abstractmethod
    def read(self, returned: Any, count: int) -> Tensor:
        """The outputs for `count` images, from whatever the model returned."""

    @abstractmethod
    def answers(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        """For each image, whether its answer counts as right, or the share of it that does."""

    @abstractmethod
    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        """What an attack raises. The loss "margin" is positive exactly where the answer is wholly wrong."""

    @abstractmethod
    def text(self, answer: Tensor, names: Names = None) -> str:
        """One answer or reference, with no spaces unless `names` has some."""

    def collapse(self, bare: Tensor, purified: Tensor) -> Tensor:
        """For each image, from 0 up, how much of the answer in the `bare` outputs is gone in the `purified`."""
        raise NotImplementedError

    def written(self, returned: Any, outputs: Tensor) -> Any:
        """What the model returned, with `outputs` in place of what `read` finds there."""
        raise NotImplementedError

    def reference(self, outputs: Tensor) -> Tensor:
        """The reference that the outputs on the clean images give, where there are no labels."""
        return self.answers(outputs)

    def kept(self, outputs: Tensor) -> Tensor:
        """As much of a clean batch's outputs as `fitted` and `reference` need."""
        return outputs

    def joined(self, answers: Sequence[Tensor]) -> Tensor:
        """The answers for batches whose images may differ in size."""
        return torch.cat(list(answers))

    def summary(self, answers: Tensor, reference: Tensor) -> Tensor:
        """What a report keeps of each answer, for `text`. Its shape does not depend on the image's."""
        return answers

    def fitted(self, outputs: Sequence[Tensor]) -> Self:
        """The task for a run whose batches of clean images gave these outputs."""
        return self

    def majority_agrees(self, answers: Tensor, reference: Tensor) -> float:
        """The chance that a vote among one image's draws is right, with ties broken at random."""
        share = float(self.agrees(answers, reference.expand(len(answers), *reference.shape)).cpu().double().mean())
        return 0.5 if share == 0.5 else float(share > 0.5)

    def logits(self, outputs: Tensor) -> Tensor:
        raise UnperturbError(f"this needs one class an image, which the task {self.name} does not have")

    def label_count(self, outputs: Tensor) -> int | None:
        """How many classes or labels the model scores, where its outputs show that."""
        return outputs.shape[1]

    def is_empty(self, reference: Tensor) -> Tensor:
        """For each image, whether the model found nothing in it that an attack could take away."""
        return reference.new_zeros(len(reference), dtype=torch.bool)

    def _refuse(self, loss: LossName) -> UnperturbError:
        return UnperturbError(f"the loss {loss} does not apply to the task {self.name}: use log-odds or margin")


def class_name(index: int, names: Names) -> str:
    """The first of a class's names, or all of them if another class starts alike. Its index if it has none."""
    if not names or index >= len(names):
        return str(index)
    first = str(names[index]).split(",")[0]
    return first if sum(str(name).split(",")[0] == first for name in names) == 1 else str(names[index])
