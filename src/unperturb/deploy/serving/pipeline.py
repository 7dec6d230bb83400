"""Runs the purifier and the classifier on whatever requests have gathered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from unperturb._util.errors import UnperturbError, is_out_of_memory, summary
from unperturb._util.tensors import device_of
from unperturb.config.deploy import ServeConfig
from unperturb.defences.base import count_votes
from unperturb.defences.preprocessor import Preprocessor
from unperturb.deploy.loading import load_models
from unperturb.deploy.predictions import check_has_classes, find_task, label_names, read_outputs
from unperturb.deploy.preprocessing import preprocess
from unperturb.models.architectures.classifier import Classifier
from unperturb.tasks.base import Task
from unperturb.tasks.classify import Classify

# Large photos go through one at a time, so that a batch needs no more memory than one of them.
_BATCH_PIXELS = 2_000_000


@dataclass(eq=False)
class Query:
    """One request's image, channels first. It is `abandoned` once its client has gone."""

    image: Tensor
    classify: bool
    abandoned: bool = False


class Verdict(BaseModel):
    index: int = Field(description="The class that won most draws. A tie goes to the higher confidence.")
    label: str = Field(description="Its name, or its index if the classifier has no names.")
    confidence: float = Field(description="Its probability, as a mean over the draws, to two decimals.")
    votes: int = Field(description="The draws that it won.")
    draws: int = Field(description="How many times the image was purified and classified.")


Outcome = Tensor | Verdict | None


@dataclass(frozen=True)
class Pipeline:
    """The method and the classifier behind it. Nothing seeds a draw, so its noise is fresh and is kept nowhere.

    Args:
        report: Tells the operator why an image failed. A client is not told: the text could hold anything.
    """

    preprocessor: Preprocessor
    classifier: nn.Module | None
    report: Callable[[str], None]
    task: Task = field(default_factory=Classify)

    @classmethod
    def load(cls, config: ServeConfig, report: Callable[[str], None]) -> Self:
        preprocessor, classifier = load_models(config)
        task = Classify() if classifier is None else find_task(classifier)
        check_has_classes(task, "/classify", "Leave out --classifier to serve /purify alone")
        return cls(preprocessor, classifier, report, task)

    @property
    def resize(self) -> Callable[[Tensor], Tensor] | None:
        """To the size that the classifier sees, where that is known."""
        return self.classifier.resize if isinstance(self.classifier, Classifier) else None

    def run(self, queries: Sequence[Query], draws: int) -> list[Outcome]:
        """An outcome for each query, in order. It is None for one that failed or was abandoned."""
        groups: dict[tuple[bool, torch.Size], list[Query]] = {}
        for query in queries:
            groups.setdefault((query.classify, query.image.shape), []).append(query)
        outcomes: dict[Query, Outcome] = {}
        for (_, shape), group in groups.items():
            size = max(1, _BATCH_PIXELS // shape[1:].numel())
            for start in range(0, len(group), size):
                if batch := [query for query in group[start : start + size] if not query.abandoned]:
                    outcomes.update(zip(batch, self._together_or_alone(batch, draws), strict=True))
        return [outcomes.get(query) for query in queries]

    @torch.no_grad()
    def _together_or_alone(self, batch: list[Query], draws: int) -> Sequence[Outcome]:
        try:
            images = torch.stack([query.image for query in batch])
            return (
                self._vote(images, draws) if batch[0].classify else preprocess(self.preprocessor, images).unbind()
            )
        except Exception as error:
            if not (isinstance(error, UnperturbError) or is_out_of_memory(error)):
                raise  # the server logs the traceback, answers 500, and goes on
            if len(batch) == 1:
                self.report(f"Failed on an image of shape {tuple(batch[0].image.shape)}: {summary(error)}")
                return [None]
        # Outside the handler, whose traceback holds the failed batch's tensors.
        return [self._together_or_alone([query], draws)[0] for query in batch]

    def _vote(self, images: Tensor, draws: int) -> list[Verdict]:
        assert self.classifier is not None
        images, drawn = images.to(device_of(self.classifier)), []
        for _ in range(draws):
            outputs = read_outputs(self.classifier, preprocess(self.preprocessor, images), self.task)
            drawn.append(self.task.logits(outputs).cpu())
        winners, counts, means = count_votes(torch.stack(drawn))
        if means.isnan().any():
            raise UnperturbError("the classifier gave NaN or infinity")
        names = label_names(self.classifier, self.task)
        return [
            Verdict(
                index=index,
                label=self.task.text(winners[row], names),
                confidence=round(float(means[row, index]), 2),
                votes=int(counts[row, index]),
                draws=draws,
            )
            for row, index in enumerate(winners.tolist())
        ]
