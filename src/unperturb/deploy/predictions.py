"""What a model says of an image, in words."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unperturb._util.tensors import at_least_float32, device_of
from unperturb.errors import UnperturbError, explained, foreign_code
from unperturb.models.architectures.classifier import Classifier, class_names
from unperturb.runtime.precision import input_dtype
from unperturb.tasks.base import Names, Task
from unperturb.tasks.classify import Classify
from unperturb.tasks.outputs import choose_task

_TRIAL_SHAPES = ((3, 32, 32), (3, 224, 224), (1, 28, 28))


class Prediction(NamedTuple):
    """`confidence` is the class's probability, where the answer is one class."""

    label: str
    confidence: float | None = None

    def __str__(self) -> str:
        return self.label if self.confidence is None else f"{self.label} ({self.confidence:.0%})"


@torch.no_grad()
def find_task(model: nn.Module, name: str | None = None, shapes: Sequence[Sequence[int]] = ()) -> Task:
    """The task of that name, or else the one that the model states, or that its output on a trial image suggests.

    A user's model may take only one shape, so the usual ones are tried and then `shapes`. If it takes none of
    them it counts as a classifier, since it may still take the real images.
    """
    returned: Any = torch.zeros(1, 2)
    for shape in (*_TRIAL_SHAPES, *shapes):
        with suppress(UnperturbError):
            returned = _call(model, torch.full((1, *shape), 0.5))
            break
    with explained("read the classifier's output"):
        return choose_task(name, model, returned)


def check_has_classes(task: Task, user: str, advice: str) -> None:
    """An embedding's classes are the other images of a run, so they do not count here."""
    if not (task.has_classes and task.takes_labels):
        raise UnperturbError(
            f"{user} needs a model that gives one class an image, and this one's task is {task.name}. {advice}"
        )


def check_has_answers(task: Task) -> None:
    if task.has_classes and not task.takes_labels:
        raise UnperturbError(
            f"a model of the task {task.name} gives no label for a single picture. "
            "Leave out --classifier, or measure the model with evaluate"
        )


def read_outputs(model: nn.Module, images: Tensor, task: Task) -> Tensor:
    """The model's outputs as the task reads them, in float32 or better. Gradients pass through."""
    return checked_outputs(_call(model, images), len(images), task)


def checked_outputs(returned: Any, count: int, task: Task) -> Tensor:
    """What a model returned for `count` images, as `read_outputs` gives it."""
    outputs = at_least_float32(task.read(returned, count))
    if outputs.isnan().any() or outputs.isposinf().any():
        raise UnperturbError("the classifier gave NaN or infinity")
    return outputs


def label_names(model: nn.Module, task: Task) -> Names:
    """A model with one logit may name only the class for which that logit is positive."""
    names = class_names(model)
    return [f"not {names[0]}", names[0]] if task.has_classes and names and len(names) == 1 else names


@torch.no_grad()
def predict(model: nn.Module, images: Tensor, task: Task | None = None) -> list[Prediction]:
    """Each image's answer, by the model's `labels` or else by index. Without a task, the model is a classifier."""
    task = task or Classify()
    outputs, names = read_outputs(model, images, task), label_names(model, task)
    labels = [task.text(answer, names) for answer in task.answers(outputs)]
    if not task.has_classes:
        return [*map(Prediction, labels)]
    return [*map(Prediction, labels, task.logits(outputs).softmax(1).amax(1).tolist())]


def _call(model: nn.Module, images: Tensor) -> Any:
    """Ours shrinks a photo before moving it. Any other gets a copy, since some models change their input."""
    if not isinstance(model, Classifier):
        images = images.to(device_of(model), input_dtype(model), copy=True)
    with foreign_code():
        return model(images)
