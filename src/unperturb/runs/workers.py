"""Runs tasks in this process, or on Dask workers that each hold the models on one device."""

import itertools
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from unperturb.errors import UnperturbError, summary
from unperturb.extras import require_extra
from unperturb.notices import warn

Models = TypeVar("Models")
_MOST_WORKERS = 256
_loaded: dict[str, Any] = {}  # in a worker: the current run's models


class Task(NamedTuple, Generic[Models]):
    name: str
    work: Callable[[Models], Any]


@dataclass(frozen=True)
class Workers:
    """`count` processes on this machine, or those of the Dask scheduler at `address`, or with neither none."""

    count: int | None = None
    address: str | None = None

    def __post_init__(self) -> None:
        if self.count is not None and self.address is not None:
            raise UnperturbError("give --workers or --scheduler, not both")
        if self.count is not None and not 1 <= self.count <= _MOST_WORKERS:
            raise UnperturbError(f"workers must be from 1 to {_MOST_WORKERS}, not {self.count}")
        if self.are_used:
            require_extra("dask", "dask", "distributed", feature="running on workers")

    @property
    def are_used(self) -> bool:
        return self.count is not None or self.address is not None

    def run(
        self, tasks: Iterator[Task[Models]], models: Models, load: Callable[[int | None], Models]
    ) -> Iterator[tuple[str, Any]]:
        """Each task's name and result, as they finish. `load` is given a local worker's number."""
        if not self.are_used:
            yield from ((task.name, task.work(models)) for task in tasks)
            return
        from distributed import KilledWorker, wait

        run = secrets.token_hex(8)
        names: dict[Any, str] = {}
        with self._client() as client:
            while True:
                # Tasks carry their images, so only a few wait at a time.
                room = 2 * max(1, len(client.nthreads())) - len(names)
                for task in itertools.islice(tasks, max(0, room)):
                    future = client.submit(_work, task.work, load, run, self.count, key=f"{run}-{task.name}")
                    names[future] = task.name
                if not names:
                    return
                try:
                    done = wait(list(names), timeout=5, return_when="FIRST_COMPLETED").done
                except TimeoutError:  # look again for workers that have joined
                    continue
                for future in done:
                    try:
                        yield names.pop(future), future.result()
                    except KilledWorker as error:
                        raise UnperturbError("workers keep dying, perhaps of too little memory") from error

    @contextmanager
    def _client(self) -> Iterator[Any]:
        import dask
        from distributed import Client, LocalCluster
        from distributed.client import FutureCancelledError

        with ExitStack() as stack:
            stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}))
            cluster = self.address or stack.enter_context(
                LocalCluster(
                    n_workers=self.count,
                    threads_per_worker=1,
                    memory_limit=0,  # its guess would stop workers that have room
                    host="127.0.0.1",
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                    silence_logs=50,
                )
            )
            try:
                client = stack.enter_context(Client(cluster))
            except (OSError, ValueError) as error:
                raise UnperturbError(f"cannot reach the scheduler {self.address}: {summary(error)}") from error
            if not client.nthreads():
                warn(f"the scheduler {self.address} has no workers yet: waiting for one")
            try:
                yield client
            except (FutureCancelledError, OSError) as error:
                raise UnperturbError(f"lost the scheduler: {summary(error)}. The same command resumes") from error


def _work(work: Callable[[Any], Any], load: Callable[[int | None], Any], run: str, local_count: int | None) -> Any:
    from dask.system import CPU_COUNT
    from distributed import get_worker

    if get_worker().state.nthreads > 1:  # tasks would share torch's generator, and the device
        raise UnperturbError("a worker must run one task at a time: start each with --nthreads 1")
    if run not in _loaded:
        _loaded.clear()
        if local_count:
            torch.set_num_threads(max(1, CPU_COUNT // local_count))
        _loaded[run] = load(int(get_worker().name) if local_count else None)
    return work(_loaded[run])
