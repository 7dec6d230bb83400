"""Runs the purifier and the classifier on whatever requests have gathered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from unperturb.errors import UnperturbError, summary
from unperturb.networks.classifier import Classifier, class_names
from unperturb.purification.defended import tally
from unperturb.tensors import device_of

# Large photos go through one at a time, so that a batch needs no more memory than one of them.
_BATCH_PIXELS = 2_000_000


@dataclass(eq=False)
class Job:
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
class Models:
    """No key is ever passed, so each draw's noise comes from the operating system and is kept nowhere.

    Args:
        report: Tells the operator why an image failed. A client is not told: the text could hold anything.
    """

    purifier: nn.Module
    classifier: nn.Module | None
    report: Callable[[str], None]

    @property
    def resize(self) -> Callable[[Tensor], Tensor] | None:
        """To the size that the classifier sees, where that is known."""
        return self.classifier.resize if isinstance(self.classifier, Classifier) else None

    def run(self, jobs: Sequence[Job], draws: int) -> list[Outcome]:
        """An outcome for each job, in order. It is None for one that failed or was abandoned."""
        groups: dict[tuple[bool, torch.Size], list[Job]] = {}
        for job in jobs:
            groups.setdefault((job.classify, job.image.shape), []).append(job)
        outcomes: dict[Job, Outcome] = {}
        for (_, shape), group in groups.items():
            size = max(1, _BATCH_PIXELS // shape[1:].numel())
            for start in range(0, len(group), size):
                if batch := [job for job in group[start : start + size] if not job.abandoned]:
                    outcomes.update(zip(batch, self._together_or_alone(batch, draws), strict=True))
        return [outcomes.get(job) for job in jobs]

    @torch.no_grad()
    def _together_or_alone(self, batch: list[Job], draws: int) -> Sequence[Outcome]:
        try:
            images = torch.stack([job.image for job in batch])
            return self._vote(images, draws) if batch[0].classify else self.purifier(images).unbind()
        except Exception as error:  # too little memory, or whatever a user's own model raises
            if len(batch) == 1:
                self.report(f"Failed on an image of shape {tuple(batch[0].image.shape)}: {summary(error)}")
                return [None]
        # Outside the handler, whose traceback holds the failed batch's tensors.
        return [self._together_or_alone([job], draws)[0] for job in batch]

    def _vote(self, images: Tensor, draws: int) -> list[Verdict]:
        assert self.classifier is not None
        images, drawn = images.to(device_of(self.classifier)), []
        for _ in range(draws):
            logits = self.classifier(self.purifier(images))
            if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(images):
                raise UnperturbError("the classifier must return a tensor of logits, one row an image")
            drawn.append(logits.cpu())
        winners, counts, means = tally(torch.stack(drawn))
        if means.isnan().any():
            raise UnperturbError("the classifier gave NaN or infinity")
        names = class_names(self.classifier) or range(means.shape[1])
        return [
            Verdict(
                index=index,
                label=str(names[index]).split(",")[0],
                confidence=round(float(means[row, index]), 2),
                votes=int(counts[row, index]),
                draws=draws,
            )
            for row, index in enumerate(winners.tolist())
        ]
