"""Makes calls in this process, or on Dask workers that each hold the models on one device.

The main process reads the data and writes the folder. A scheduler's workers need only the same `unperturb`, one
thread each, and the models under the same specs. Each takes the first GPU that it can see.
"""

import itertools
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any, TypeVar

import torch

from unperturb.errors import UnperturbError, summary, warn

Held = TypeVar("Held")
_loaded: dict[str, Any] = {}  # in a worker: the current run's models


class Workers(ExitStack):
    """`count` processes on this machine, or those of the Dask scheduler at `address`, or with neither none.

    They start on first use, and stop at the end of the `with` block.
    """

    def __init__(self, count: int | None = None, address: str | None = None) -> None:
        super().__init__()
        self._count, self._address = count, address
        self._loaders: dict[int, tuple[str, Callable[[int | None], Any]]] = {}

    def run(
        self,
        calls: Iterator[tuple[str, Callable[[Held], Any]]],
        models: Held,
        loader: Callable[[], Callable[[int | None], Held]],
    ) -> Iterator[tuple[str, Any]]:
        """Each call's name and result, as they finish. `loader` makes what loads the `models` on a worker."""
        if self._count is None and self._address is None:
            yield from ((name, call(models)) for name, call in calls)
            return
        from distributed import KilledWorker
        from distributed.client import FutureCancelledError

        if id(models) not in self._loaders:
            self._loaders[id(models)] = secrets.token_hex(8), loader()
        try:
            yield from self._share(calls, *self._loaders[id(models)])
        except KilledWorker as error:
            raise UnperturbError("workers keep dying, perhaps of too little memory") from error
        except (FutureCancelledError, OSError) as error:
            raise UnperturbError(f"lost the scheduler: {summary(error)}. The same command resumes") from error

    def _share(self, calls: Iterator[tuple[str, Any]], run: str, load: Any) -> Iterator[tuple[str, Any]]:
        from distributed import wait

        client = self._client
        names: dict[Any, str] = {}
        while True:
            # Calls carry their images, so only a few wait at a time.
            room = 2 * max(1, len(client.nthreads())) - len(names)
            for name, call in itertools.islice(calls, max(0, room)):
                names[client.submit(_work, call, load, run, self._count, key=f"{run}-{name}")] = name
            if not names:
                return
            try:
                done = wait(list(names), timeout=5, return_when="FIRST_COMPLETED").done
            except TimeoutError:  # look again for workers that have joined
                continue
            for future in done:
                yield names.pop(future), future.result()

    @cached_property
    def _client(self) -> Any:
        import dask
        from distributed import Client, LocalCluster

        self.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}))
        cluster = self._address or self.enter_context(
            LocalCluster(
                n_workers=self._count,
                threads_per_worker=1,
                memory_limit=0,  # its guess would stop workers that have room
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                silence_logs=50,
            )
        )
        try:
            client = self.enter_context(Client(cluster))
        except (OSError, ValueError) as error:
            raise UnperturbError(f"cannot reach the scheduler {self._address}: {summary(error)}") from error
        if not client.nthreads():
            warn(f"the scheduler {self._address} has no workers yet: waiting for one")
        return client


def _work(call: Callable[[Any], Any], load: Callable[[int | None], Any], run: str, local_count: int | None) -> Any:
    from dask.system import CPU_COUNT
    from distributed import get_worker

    if get_worker().state.nthreads > 1:  # calls would share the device
        raise UnperturbError("a worker must run one task at a time: start each with --nthreads 1")
    if run not in _loaded:
        _loaded.clear()
        if local_count:
            torch.set_num_threads(max(1, CPU_COUNT // local_count))
        _loaded[run] = load(int(get_worker().name) if local_count else None)
    return call(_loaded[run])
