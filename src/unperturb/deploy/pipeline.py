"""What stands behind `serve`'s routes: the defence, and the one thread that runs it on batches of requests."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from unperturb._util.tensors import device_of
from unperturb.defences.base import Decision, Defence, count_votes
from unperturb.defences.building import build_defence
from unperturb.defences.settings_files import Screened
from unperturb.deploy.models import (
    as_logits,
    before_calls,
    channels_taken,
    check_has_classes,
    checked_outputs,
    find_task,
    for_alpha,
    label_names,
    load_model,
    load_preprocessor,
    preprocess,
    read_outputs,
    together_or_alone,
    wanted_side,
    with_channels,
)
from unperturb.deploy.options import ServeConfig
from unperturb.errors import UnperturbError, foreign_code
from unperturb.evaluation.sample import Resize, usual_batch
from unperturb.models.classifier import Classifier
from unperturb.purify.preprocessor import Preprocessor
from unperturb.runtime.devices import choose_device
from unperturb.tasks.base import Task
from unperturb.tasks.classify import Classify

SMALL_PIXELS = 384 * 384  # work on a larger picture gives way to work on smaller ones
# Photos go through one at a time, so that a batch needs no more memory than one of them.
_BATCH_PIXELS = 2_000_000
# After a pause, a photo runs for this share of the pause's length. It so keeps a third of a busy server's time.
_PHOTOS_TURN = 0.5
_HIGHEST = 1e6  # for a score that is not finite, which a gate flags and JSON cannot hold


@dataclass(frozen=True, eq=False)
class Query:
    """One request's image, channels first. `bare` is the same as the model would get it with no gate's resizing."""

    image: Tensor
    classify: bool
    is_large: bool = False
    bare: Tensor | None = None
    is_alpha: bool = False

    @property
    def kind(self) -> object:
        """Queries of one kind can share a batch."""
        return self.classify, self.is_alpha, self.image.shape, None if self.bare is None else self.bare.shape


class Label(BaseModel):
    label: str = Field(description="The class's name, or its index if the classifier has no names.")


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


class Compared(NamedTuple):
    """`defended` is None if the defence failed while it was only observed."""

    bare: Verdict
    defended: Verdict | None


Outcome = Tensor | Verdict | Compared | None
_Batch = dict[Query, Future[Outcome]]


@dataclass(frozen=True)
class Pipeline:
    """Nothing seeds a draw, so its noise is fresh and is kept nowhere.

    Args:
        preprocessor: What /purify runs, if there is such a route.
        defence: What /classify runs, likewise.
        report: Tells the operator why an image failed. A client is not told: the text could hold anything.
        screened: How `screen` prepared the images that set a gate's thresholds.
        channels: Those that the classifier must be given, if it does not convert images itself.
        compares: Whether /classify gives the bare model's verdict too.
        observes: Whether that is the one that counts.
    """

    preprocessor: Preprocessor | None
    defence: Defence | None
    report: Callable[[str], None]
    task: Task = field(default_factory=Classify)
    screened: Screened | None = None
    channels: int | None = None
    compares: bool = False
    observes: bool = False

    @classmethod
    def load(cls, config: ServeConfig, report: Callable[[str], None]) -> Self:
        method = config.chosen
        if (classifier := load_model(config, config.classes)) is None:
            return cls(load_preprocessor(config), None, report)
        task = find_task(classifier, method.settings.get("task") if method.wraps_model else None)
        check_has_classes(task, "/classify", "Leave out --classifier to serve /purify alone")
        defence = build_defence(method, classifier, config.precision, config.device)
        if method.wraps_model and isinstance(classifier, Classifier):  # a guard or a gate may not fit the model
            expects = classifier.preprocessing
            with torch.no_grad():
                defence(torch.full((1, len(expects.mean), *expects.size), 0.5, device=device_of(defence)))
        channels, compares = channels_taken(classifier), config.observe or config.log is not None
        return cls(defence.preprocessor, defence, report, task, method.screened, channels, compares, config.observe)

    @property
    def classifier(self) -> Any:
        return None if self.defence is None else self.defence.classifier

    @property
    def resizes(self) -> bool:
        """Whether /classify knows a size for its images: a gate's, or else the classifier's."""
        size = self.screened.size if self.screened else "auto"
        return size.isdecimal() or (size == "auto" and isinstance(self.classifier, Classifier))

    @property
    def side(self) -> int | None:
        """The shorter side that /classify needs of a picture, if not all of it."""
        return wanted_side(self.screened.size if self.screened else "auto", self.classifier)

    def query(self, image: Tensor, *, classify: bool) -> Query:
        """With the image at the size at which its route defends it."""
        is_large = image[0].numel() > SMALL_PIXELS and not (classify and self.resizes)
        image, bare = with_channels(image, self.channels) if classify else image, None
        if classify and self.screened:
            if self.compares and isinstance(self.classifier, Classifier):
                bare = self.classifier.resize(image[None])[0]
            image = Resize(self.screened.size, self.classifier, self.screened.colour)(image)
        elif classify and self.resizes:
            image = self.classifier.resize(image[None])[0]
        return Query(image, classify, is_large, bare)

    def pausing(self, pause: Callable[[], None]) -> AbstractContextManager[None]:
        """Calls `pause` where the method can safely be run again from inside: before each call of a network."""
        if (method := self.preprocessor) is None:
            return nullcontext()
        parts = [method.network] if method.runs_users_code else _down_to_networks(method)
        return before_calls(parts, lambda _part, _inputs: pause())

    def run(self, batch: Sequence[Query], draws: int) -> list[Outcome]:
        """An outcome for each of the queries, which share a route and a shape. It is None for one that failed."""

        def failed(query: Query, reason: str) -> None:
            self.report(f"Failed on an image of shape {tuple(query.image.shape)}: {reason}")

        outcomes: dict[Query, Outcome] = dict.fromkeys(batch)
        for queries, answers in together_or_alone([*batch], partial(self._answers, draws=draws), failed):
            outcomes.update(zip(queries, answers, strict=True))
        return [*outcomes.values()]

    @torch.no_grad()
    def _answers(self, batch: list[Query], draws: int) -> Sequence[Outcome]:
        images = torch.stack([query.image for query in batch])
        if batch[0].classify and self.compares:
            return self._compared(batch, images, draws)
        if batch[0].classify:
            return self._verdicts(images, draws)
        assert self.preprocessor is not None
        return [*preprocess(for_alpha(self.preprocessor) if batch[0].is_alpha else self.preprocessor, images)]

    def _compared(self, batch: list[Query], images: Tensor, draws: int) -> list[Compared]:
        def failed(_row: int, reason: str) -> None:
            self.report(f"The defence failed on an image of shape {tuple(images.shape[1:])}: {reason}")

        def verdicts(rows: list[int]) -> list[Verdict]:
            return self._verdicts(images[rows], draws)

        every = [*range(len(batch))]
        defended: dict[int, Verdict | None] = dict.fromkeys(every)
        for rows, found in (
            together_or_alone(every, verdicts, failed) if self.observes else [(every, verdicts(every))]
        ):
            defended.update(zip(rows, found, strict=True))
        # Even what a gate lets through is asked again, since the gate's answer was under faint noise.
        given = torch.stack([query.image if query.bare is None else query.bare for query in batch])
        logits = self.task.logits(read_outputs(self.classifier, given, self.task)).cpu()
        return [*map(Compared, self._counted([logits], [{}] * len(batch)), defended.values())]

    def _verdicts(self, images: Tensor, draws: int) -> list[Verdict]:
        assert self.defence is not None
        images, drawn = images.to(device_of(self.defence)), []
        for draw in range(draws):
            with foreign_code():
                decision = self.defence.decide(images)
            outputs = as_logits(self.classifier, images, self.task, decision.outputs)
            drawn.append(self.task.logits(checked_outputs(outputs, len(images), self.task)).cpu())
            if draw == 0:  # a gate's rate of false alarms is that of one draw
                alarms = _alarms(decision, len(images))
        return self._counted(drawn, alarms)

    def _counted(self, drawn: list[Tensor], alarms: list[dict[str, Any]]) -> list[Verdict]:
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
                draws=len(drawn),
                **alarms[row],
            )
            for row, index in enumerate(winners.tolist())
        ]


def _alarms(decision: Decision, count: int) -> list[dict[str, Any]]:
    """Each image's flag and score, if there is a gate. Rounding up keeps a flagged score above 1."""
    if decision.flagged is None or decision.score is None:
        return [{}] * count
    pairs = zip(decision.flagged.tolist(), decision.score.nan_to_num(_HIGHEST, _HIGHEST).tolist(), strict=True)
    return [{"flagged": flagged, "score": math.ceil(100 * score) / 100} for flagged, score in pairs]


def _down_to_networks(module: nn.Module) -> Iterator[nn.Module]:
    """A network, which states its precision, is never interrupted: it may be quantising, or under autocast."""
    yield module
    if not hasattr(module, "precision"):
        for child in module.children():
            yield from _down_to_networks(child)


class _Abandoned(BaseException):
    """Stops the work on a photo whose client has gone. The handlers for a model's errors must let it pass."""


class Batcher:
    """Batches the queries that wait, and lets small ones pass a photo. `on_batch` is told each batch's size."""

    def __init__(self, pipeline: Pipeline, config: ServeConfig, on_batch: Callable[[int], None]) -> None:
        self._pipeline, self._config, self._on_batch = pipeline, config, on_batch
        self._device = choose_device(config.device)
        self._waiting: _Batch = {}  # oldest first
        self._changed = threading.Condition()
        self._closed = False

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, query: Query) -> Future[Outcome]:
        """For any thread. Cancelling the future withdraws the query."""
        future: Future[Outcome] = Future()
        with self._changed:
            self._waiting[query] = future
            self._changed.notify()
        future.add_done_callback(lambda _: self._withdraw(query))
        return future

    def _withdraw(self, query: Query) -> None:
        with self._changed:
            self._waiting.pop(query, None)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run(self) -> None:
        """Works on the calling thread until `close`."""
        while not self._closed:
            with self._changed:
                # It wakes now and then, for a signal that the system gave to another thread.
                self._changed.wait_for(lambda: self._waiting or self._closed, timeout=0.5)
            self._answer_next(small_only=False)

    def _answer_next(self, *, small_only: bool) -> bool:
        """Whether there was a batch to answer."""
        if not (batch := self._take(small_only)):
            return False
        self._on_batch(len(batch))
        outcomes: list[Outcome] = [None] * len(batch)
        try:
            outcomes = self._run(batch)
        except _Abandoned:
            pass
        except Exception:
            logging.getLogger(__name__).exception("A request met a bug in unperturb:")
        for future, outcome in zip(batch.values(), outcomes, strict=True):
            if future.set_running_or_notify_cancel():
                future.set_result(outcome)
        return True

    def _take(self, small_only: bool) -> _Batch:
        """The oldest query, and those that can share its batch."""
        with self._changed:
            queries = [query for query in self._waiting if not (small_only and query.is_large)]
            if not queries:
                return {}
            first = queries[0]
            alike = [each for each in queries if each.kind == first.kind]
            wanted = self._config.batch_size or usual_batch(first.image.shape, self._device, gradients=False)
            most = min(wanted, max(1, _BATCH_PIXELS // first.image[0].numel()))
            return {query: self._waiting.pop(query) for query in alike[:most]}

    def _run(self, batch: _Batch) -> list[Outcome]:
        """A photo takes the library's own path, and small batches are answered from inside it."""
        next_pause = 0.0

        def pause() -> None:
            nonlocal next_pause
            if (started := time.monotonic()) < next_pause:
                return
            if all(future.cancelled() for future in batch.values()):
                raise _Abandoned
            next_pause = float("inf")  # the small batch passes the same points
            answered = self._answer_next(small_only=True)
            ended = time.monotonic()
            next_pause = ended + _PHOTOS_TURN * (ended - started) if answered else 0.0

        with self._pipeline.pausing(pause) if next(iter(batch)).is_large else nullcontext():
            return self._pipeline.run([*batch], self._config.draws)
