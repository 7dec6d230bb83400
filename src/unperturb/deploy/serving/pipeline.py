"""Runs the defence on a batch of requests."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Self

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from unperturb._util.tensors import device_of
from unperturb.defences.base import Decision, Defence, count_votes
from unperturb.defences.loading import build_defence, build_preprocessor
from unperturb.defences.settings_files import Screened
from unperturb.deploy.options import ServeConfig
from unperturb.deploy.predictions import check_has_classes, checked_outputs, find_task, label_names
from unperturb.deploy.preprocessing import preprocess
from unperturb.errors import UnperturbError, foreign_code, is_out_of_memory, summary
from unperturb.evaluation.runner.sample import Resize
from unperturb.models.architectures.classifier import Classifier
from unperturb.models.formats.classifiers import load_classifier
from unperturb.purify.preprocessor import Preprocessor
from unperturb.tasks.base import Task
from unperturb.tasks.classify import Classify

# Work on a larger picture gives way to work on smaller ones.
SMALL_PIXELS = 384 * 384
_HIGHEST = 1e6  # for a score that is not finite, which a gate flags and JSON cannot hold


@dataclass(frozen=True, eq=False)
class Query:
    """One request's image, channels first."""

    image: Tensor
    classify: bool
    is_large: bool = False


class Verdict(BaseModel):
    index: int = Field(description="The class that won most draws. A tie goes to the higher confidence.")
    label: str = Field(description="Its name, or its index if the classifier has no names.")
    confidence: float = Field(description="Its probability, as a mean over the draws, to two decimals.")
    votes: int = Field(description="The draws that it won.")
    draws: int = Field(description="How many times the image went through the defence.")
    flagged: bool | None = Field(None, description="Only with a gate: whether the first draw looked attacked.")
    score: float | None = Field(
        None, description="Only with a gate: that draw's score, rounded up to two decimals. Above 1 is flagged."
    )


Outcome = Tensor | Verdict | None


@dataclass(frozen=True)
class Pipeline:
    """What stands behind the routes. Nothing seeds a draw, so its noise is fresh and is kept nowhere.

    Args:
        preprocessor: What /purify runs, if there is such a route.
        defence: What /classify runs, likewise.
        report: Tells the operator why an image failed. A client is not told: the text could hold anything.
        screened: How `screen` prepared the images that set a gate's thresholds.
    """

    preprocessor: Preprocessor | None
    defence: Defence | None
    report: Callable[[str], None]
    task: Task = field(default_factory=Classify)
    screened: Screened | None = None

    @classmethod
    def load(cls, config: ServeConfig, report: Callable[[str], None]) -> Self:
        method = config.resolve(config.method)
        if config.classifier is None:
            return cls(build_preprocessor(method, config.precision, config.device), None, report)
        classifier = load_classifier(config.classifier, device=config.device, trust_code=config.trust_code)
        task = find_task(classifier, method.settings.get("task") if method.wraps_model else None)
        check_has_classes(task, "/classify", "Leave out --classifier to serve /purify alone")
        defence = build_defence(method, classifier, config.precision, config.device)
        if method.wraps_model and isinstance(classifier, Classifier):  # a guard or a gate may not fit the model
            expects = classifier.preprocessing
            with torch.no_grad():
                defence(torch.full((1, len(expects.mean), *expects.size), 0.5, device=device_of(defence)))
        return cls(defence.preprocessor, defence, report, task, method.screened)

    @property
    def classifier(self) -> nn.Module | None:
        model = None if self.defence is None else self.defence.classifier
        assert model is None or isinstance(model, nn.Module)
        return model

    @property
    def resizes(self) -> bool:
        """Whether /classify knows a size for its images: a gate's, or else the classifier's."""
        size = self.screened.size if self.screened else "auto"
        return size.isdecimal() or (size == "auto" and isinstance(self.classifier, Classifier))

    def prepared(self, image: Tensor) -> Tensor:
        """One image as /classify defends it."""
        model = self.classifier
        if self.screened and model is not None:
            return Resize(self.screened.size, model, self.screened.colour)(image)
        return model.resize(image[None])[0] if isinstance(model, Classifier) else image

    @contextmanager
    def pausing(self, pause: Callable[[], None]) -> Iterator[None]:
        """Calls `pause` where the method can safely be run again from inside: before each call of a network."""
        with ExitStack() as hooks:
            if (method := self.preprocessor) is not None:
                for part in [method.network] if method.runs_users_code else _down_to_networks(method):
                    if isinstance(part, nn.Module) and not isinstance(part, torch.jit.ScriptModule):  # has no hooks
                        hooks.enter_context(part.register_forward_pre_hook(lambda *_: pause()))
            yield

    @torch.no_grad()
    def run(self, batch: Sequence[Query], draws: int) -> list[Outcome]:
        """An outcome for each of the queries, which share a route and a shape. It is None for one that failed."""
        try:
            images = torch.stack([query.image for query in batch])
            if batch[0].classify:
                return [*self._vote(images, draws)]
            assert self.preprocessor is not None
            return [*preprocess(self.preprocessor, images)]
        except Exception as error:
            if not (isinstance(error, UnperturbError) or is_out_of_memory(error)):
                raise
            if len(batch) == 1:
                self.report(f"Failed on an image of shape {tuple(batch[0].image.shape)}: {summary(error)}")
                return [None]
        # Outside the handler, whose traceback holds the failed batch's tensors.
        return [self.run([query], draws)[0] for query in batch]

    def _vote(self, images: Tensor, draws: int) -> list[Verdict]:
        assert self.defence is not None
        assert self.classifier is not None
        images, drawn, alarms = images.to(device_of(self.defence)), [], []
        for draw in range(draws):
            with foreign_code():
                decision = self.defence.decide(images)
            drawn.append(self.task.logits(checked_outputs(decision.outputs, len(images), self.task)).cpu())
            if draw == 0:  # a gate's rate of false alarms is that of one draw
                alarms = _alarms(decision, len(images))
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
                flagged=alarms[row][0],
                score=alarms[row][1],
            )
            for row, index in enumerate(winners.tolist())
        ]


def _down_to_networks(module: nn.Module) -> Iterator[nn.Module]:
    """A network, which states its precision, is never interrupted: it may be quantising, or under autocast."""
    yield module
    if not hasattr(module, "precision"):
        for child in module.children():
            yield from _down_to_networks(child)


def _alarms(decision: Decision, count: int) -> list[tuple[bool | None, float | None]]:
    """Each image's flag and score. Rounding up keeps a flagged score above 1."""
    if decision.flagged is None or decision.score is None:
        return [(None, None)] * count
    scores = [math.ceil(100 * score) / 100 for score in decision.score.nan_to_num(_HIGHEST, _HIGHEST).tolist()]
    return [*zip(decision.flagged.tolist(), scores, strict=True)]
