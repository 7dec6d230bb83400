"""The text that a vision-language model writes about an image."""

import inspect
import json
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb.errors import UnperturbError
from unperturb.models.vision_language import VisionLanguageModel
from unperturb.tasks.base import LossName, Names, Task
from unperturb.tasks.classify import log_odds, margin


class Generate(Task):
    """The answer is the greedy text, as tokens. It is right only if all of them are, and its end too.

    Outputs are the features of a `VisionLanguageModel`, whose language half runs here. Greedy decoding follows a
    reference exactly if each of its tokens is the likeliest after those before it, which one pass shows.
    """

    name = "generate"

    def __init__(self, model: VisionLanguageModel | None = None) -> None:
        self._model = model

    @classmethod
    def for_model(cls, model: Any) -> Self:
        inner = inspect.unwrap(model)
        parts = inner.modules() if isinstance(inner, nn.Module) else ()
        if (found := next((part for part in parts if isinstance(part, VisionLanguageModel)), None)) is None:
            raise UnperturbError("the task generate needs a vision-language model from transformers")
        return cls(found)

    def with_model(self, model: Any) -> Self:
        return type(self)() if model is None else self.for_model(model)

    @property
    def model(self) -> VisionLanguageModel:
        assert self._model is not None
        return self._model

    def read(self, returned: Any, count: int) -> Tensor:
        if not isinstance(returned, Tensor) or returned.ndim != 3 or len(returned) != count:
            raise UnperturbError("for the task generate, a model must return what load_classifier's model does")
        return returned

    def answers(self, outputs: Tensor) -> Tensor:
        return self.model.greedy(outputs)

    def agrees(self, answers: Tensor, reference: Tensor) -> Tensor:
        return (answers == reference).all(1)

    def loss(self, name: LossName, outputs: Tensor, reference: Tensor) -> Tensor:
        return self.loss_and_right(name, outputs, reference)[0]

    def loss_and_right(self, name: LossName, outputs: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of the whole reference, and whether decoding would give it, without decoding."""
        if name == "dlr":
            raise self._refuse(name)
        stop, *other_stops = self.model.stops
        is_stop = reference == stop
        counts = is_stop.cumsum(1) <= is_stop.long()  # up to the first stop, and with it
        length = int(counts.sum(1).max())
        tokens, counts = reference[:, :length], counts[:, :length]
        logits = self.model.logits(outputs, tokens).flatten(0, 1)
        if other_stops:  # any of them ends the answer
            best = logits[:, self.model.stops].amax(1, keepdim=True)
            logits = logits.index_fill(1, tokens.new_tensor(other_stops), -torch.inf)
            logits = logits.index_copy(1, tokens.new_tensor([stop]), best)
        margins, odds = (
            of_token(logits, tokens.flatten()).view_as(tokens).masked_fill(~counts, -torch.inf)
            for of_token in (margin, log_odds)
        )
        surprise = functional.softplus(odds)
        losses = {
            "margin": margins.amax(1),
            "ce": surprise.sum(1),
            # (1 − p) / p as a sum over the token at which the text departs, which stays exact as p nears 1.
            "log-odds": (odds + surprise.cumsum(1) - surprise).logsumexp(1),
        }
        return losses[name], ((logits.argmax(1).view_as(tokens) == tokens) | ~counts).all(1)

    def collapse(self, bare: Tensor, purified: Tensor) -> Tensor:
        """One less the cosine between the two, averaged over their tokens."""
        apart = functional.normalize(bare[..., :-1], dim=2) - functional.normalize(purified[..., :-1], dim=2)
        return apart.square().sum((1, 2)) / (2 * (bare[..., -1] > 0).sum(1))

    def text(self, answer: Tensor, names: Names = None) -> str:
        """Quoted as in JSON, so that it keeps to one line, stands apart from the next, and is no formula."""
        return json.dumps(self.model.decoded(answer), ensure_ascii=False)

    def label_count(self, outputs: Tensor) -> None:
        return None
