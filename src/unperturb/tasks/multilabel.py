"""Any number of labels an image."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unperturb.tasks.base import LossName, Names, Task, class_name
from unperturb.tasks.outputs import LOGIT_KEYS, pick_rows, with_picked


class Multilabel(Task):
    """The answer is the set of labels with a positive logit. One label more or fewer makes it wrong."""

    name = "multilabel"
    has_logits = True

    def read(self, returned: Any, count: int) -> Tensor:
        return pick_rows(returned, LOGIT_KEYS, count)

    def written(self, returned: Any, outputs: Tensor) -> Any:
        return with_picked(returned, LOGIT_KEYS, outputs)

    def collapse(self, bare: Tensor, purified: Tensor) -> Tensor:
        """The largest move of a logit away from its bare answer."""
        return torch.where(bare > 0, bare - purified, purified - bare).amax(1).clamp_min(0)

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs > 0

    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        return (answers == reference).all(1)

    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        wrong = torch.where(reference.bool(), -outputs, outputs)
        if name == "dlr":
            raise self._refuse(name)
        if name == "ce":
            return functional.softplus(wrong).sum(1)
        return wrong.amax(1) if name == "margin" else wrong.logsumexp(1)

    def text(self, answer: Tensor, names: Names = None) -> str:
        return "+".join(class_name(index, names) for index in answer.nonzero()[:, 0].tolist()) or "nothing"
