"""A function that returns only each image's label, as a service does. It has no scores and no gradient."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unperturb.errors import UnperturbError
from unperturb.models.classifier import class_names
from unperturb.tasks.activations import unlike
from unperturb.tasks.base import LossName, Names, Task, class_name
from unperturb.tasks.classify import Classify
from unperturb.tasks.outputs import tensors_in

_LARGEST = 2**24  # outputs travel as float32, which holds whole numbers up to here
_BYTES, _DIGITS = 96, 12
_HALVINGS, _REPEATS = 12, 5  # noise goes unseen with a chance of at most 4 ** -_REPEATS


class Labels(Task):
    """The answer is a class index, or one of the `names` that the function states in its attribute `labels`.

    Outputs are one column of indices. Those of another model, on which attacks are made, are logits.
    """

    name = "labels"
    takes_labels = True
    has_dense_outputs = False

    def __init__(self, names: Names = None) -> None:
        self._names = list(names or ())

    @staticmethod
    def recognises(returned: Any, count: int) -> bool:
        """A float may be a logit, so it counts as a label only if the task is named."""
        if any(part.is_floating_point() for part in tensors_in(returned)):
            return False
        return (found := _items(returned, count)) is not None and not isinstance(found[0], float)

    @staticmethod
    def for_output(model: Any, returned: Any, count: int) -> "Labels":
        names, found = class_names(model), _items(returned, count)
        return TextLabels() if found and isinstance(found[0], str) and not names else Labels(names)

    def read(self, returned: Any, count: int) -> Tensor:
        if (found := _items(returned, count)) is not None:
            return torch.tensor([[float(self._index(label))] for label in found])
        if isinstance(returned, Tensor) and returned.is_floating_point() and returned.ndim == 2:
            return Classify().read(returned, count).argmax(1, keepdim=True).float()
        raise _not_labels(returned, count)

    def _index(self, label: float | str) -> float:
        if isinstance(label, str):
            if label not in self._names:
                raise UnperturbError(f"the model answered {label!r}, which is not in its attribute `labels`")
            return self._names.index(label)
        if not (abs(label) <= _LARGEST and label == int(label)):
            raise UnperturbError(f"a label must be a string or a whole number up to {_LARGEST:,}, not {label}")
        return label

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].long() if outputs.shape[1] == 1 else outputs.argmax(1)

    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        return answers == reference

    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        if outputs.shape[1] == 1:
            return self._is_wrong(outputs, reference)
        is_shared = (reference >= 0) & (reference < outputs.shape[1])
        return Classify().loss(name, outputs, torch.where(is_shared, reference, outputs.argmax(1)))

    def _is_wrong(self, outputs: Tensor, reference: Tensor) -> Tensor:
        return 1 - 2 * self.agrees(self.answers(outputs), reference).to(outputs)

    def text(self, answer: Tensor, names: Names = None) -> str:
        return class_name(int(answer), names if answer >= 0 else None)

    def label_count(self, outputs: Tensor) -> int | None:
        return len(self._names) or None

    def majority_agrees(self, answers: Tensor, reference: Tensor) -> float:
        labels, votes = answers.unique(dim=0, return_counts=True)
        return float(self.agrees(labels[votes == votes.max()], reference[None]).cpu().double().mean())

    def logits(self, outputs: Tensor) -> Tensor:
        raise UnperturbError("this needs the model's logits, and it returns only labels: remove any argmax")

    def collapse(self, bare: Tensor, purified: Tensor) -> Tensor:
        return self.logits(bare)

    @torch.no_grad()
    def may_be_random(self, model: Callable[[Tensor], Tensor], image: Tensor) -> bool:
        """Noise seldom changes a clean image's label, so this asks again on both sides of a boundary."""
        own = model(image)
        far = next((each for each in unlike(image) if not torch.equal(model(each), own)), None)
        if far is None:
            return True
        sides = {True: image, False: far}  # by whether the answer is the image's own
        for _ in range(_HALVINGS):
            middle = (sides[True] + sides[False]) / 2
            sides[torch.equal(model(middle), own)] = middle
        return any(torch.equal(model(x), own) != is_own for _ in range(_REPEATS) for is_own, x in sides.items())


class TextLabels(Labels):
    """Strings from no known list. Each is kept as a row of bytes, which means the same in every process and run."""

    takes_labels = False

    def read(self, returned: Any, count: int) -> Tensor:
        if (found := _items(returned, count)) is None:
            raise _not_labels(returned, count)
        return torch.tensor([[*_fixed_width(str(label))] for label in found], dtype=torch.float32)

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.long()

    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        return (answers == reference).all(1)

    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        return self._is_wrong(outputs, reference)

    def text(self, answer: Tensor, names: Names = None) -> str:
        return "_".join(bytes(answer.tolist()).rstrip(b"\0").decode(errors="ignore").split())


def _fixed_width(label: str) -> bytes:
    """A long one ends in its hash, so that two which start alike stay apart."""
    whole = label.encode(errors="backslashreplace")
    if len(whole) > _BYTES:
        return whole[: _BYTES - _DIGITS] + hashlib.sha256(whole).hexdigest()[:_DIGITS].encode()
    return whole.ljust(_BYTES, b"\0")


def _items(returned: Any, count: int) -> list[float | str] | None:
    """One number or string an image, from a tensor, an array or a list. None if it holds anything else."""

    def plain(value: Any) -> Any:
        value = value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value
        return plain(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value

    if isinstance(returned, Tensor | np.ndarray) and np.prod(returned.shape) != count:
        return None
    found = [returned] if count == 1 else plain(returned)
    if not isinstance(found, list | tuple) or not found or len(found) != count:
        return None
    found = [*map(plain, found)]
    return found if all(isinstance(label, int | float | str) for label in found) else None


def _not_labels(returned: Any, count: int) -> UnperturbError:
    size = f" of {len(returned)}" if isinstance(returned, list | tuple) else ""
    size = f" of the shape {tuple(returned.shape)}" if hasattr(returned, "shape") else size
    return UnperturbError(
        f"the model must return a whole number or a string for each image, and for a batch of {count} "
        f"it returned {type(returned).__name__}{size}"
    )
