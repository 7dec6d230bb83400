"""The one thread that runs the models. It batches the requests that wait, and lets small ones pass a photo."""

import logging
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext

from unperturb.deploy.options import ServeConfig
from unperturb.deploy.serving.metrics import Metrics
from unperturb.deploy.serving.pipeline import Outcome, Pipeline, Query

# Photos go through one at a time, so that a batch needs no more memory than one of them.
_BATCH_PIXELS = 2_000_000
# After a pause, a photo runs for this share of the pause's length. It so keeps a third of a busy server's time.
_PHOTOS_TURN = 0.5

Batch = dict[Query, Future[Outcome]]


class _Abandoned(BaseException):
    """Stops the work on a photo whose client has gone. The handlers for a model's errors must let it pass."""


class Batcher:
    def __init__(self, pipeline: Pipeline, config: ServeConfig, metrics: Metrics) -> None:
        self._pipeline, self._config, self._metrics = pipeline, config, metrics
        self._waiting: Batch = {}  # oldest first
        self._changed = threading.Condition()
        self._closed = False
        metrics.waiting.set_function(lambda: self.waiting)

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
        self._metrics.batch_size.observe(len(batch))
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

    def _take(self, small_only: bool) -> Batch:
        """The oldest query, and those that can share its batch."""
        with self._changed:
            queries = [query for query in self._waiting if not (small_only and query.is_large)]
            if not queries:
                return {}
            first = queries[0]
            alike = [
                each for each in queries if (each.classify, each.image.shape) == (first.classify, first.image.shape)
            ]
            most = min(self._config.batch_size, max(1, _BATCH_PIXELS // first.image[0].numel()))
            return {query: self._waiting.pop(query) for query in alike[:most]}

    def _run(self, batch: Batch) -> list[Outcome]:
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
