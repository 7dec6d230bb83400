"""LitServe's batching and request handling, in one process.

`LitServer.run` starts child processes. SIGTERM leaves them running, Ctrl-C ends the model before its requests are
answered, and a model that dies while loading is waited for without end. Here the same worker loop runs on the main
thread and HTTP on another, so there is nothing to orphan, and no socket but the one given.
"""

import asyncio
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from queue import Queue
from typing import Any

import uvicorn
from fastapi import FastAPI
from litserve import LitAPI, LitServer, configure_logging
from litserve.loops import BatchedLoop, inference_worker
from litserve.server import RegularRequestHandler, response_queue_to_buffer
from litserve.transport.process_transport import MPQueueTransport

from unperturb._util.errors import UnperturbError
from unperturb.config.deploy import ServeConfig
from unperturb.deploy.serving.pipeline import Outcome, Pipeline, Query
from unperturb.deploy.serving.routes import make_app

_END = (None, None, None, None)  # on which LitServe's loop returns


class _Loop(BatchedLoop):  # type: ignore[misc]
    """Sleeps until there is a request, where LitServe would poll, and then takes all that are waiting."""

    def get_batch_requests(self, lit_api: Any, request_queue: Queue[Any], transport: Any) -> Any:
        with request_queue.not_empty:
            # It wakes now and then, for a signal that the system gave to another thread.
            request_queue.not_empty.wait_for(lambda: request_queue.queue, timeout=0.5)
        return super().get_batch_requests(lit_api, request_queue, transport)


class _Api(LitAPI):  # type: ignore[misc]
    def __init__(self, pipeline: Pipeline, config: ServeConfig) -> None:
        super().__init__(max_batch_size=config.batch_size, batch_timeout=0, loop=_Loop())
        self.pipeline, self.draws = pipeline, config.draws

    def predict(self, queries: list[Query]) -> list[Outcome]:
        return self.pipeline.run(queries, self.draws)


class Server(LitServer):  # type: ignore[misc]
    def __init__(self, pipeline: Pipeline, config: ServeConfig, api_key: str | None) -> None:
        configure_logging("error", stream=sys.stderr)
        # The models are on their device already. The queue is bounded by length, so no wait in it times out.
        super().__init__(_Api(pipeline, config), accelerator="cpu", timeout=False)
        self._report = pipeline.report
        self._requests: Queue[Any] = Queue()
        self.litapi_request_queues[self.lit_api.api_path] = self._requests
        self._transport = MPQueueTransport(None, [Queue()])
        self.app.response_queue_id = 0
        handler = RegularRequestHandler(self.lit_api, self)
        # Not LitServe's own app, which has routes that we do not offer, and would gzip each PNG.
        app = make_app(
            pipeline, config, api_key, lambda query: handler.handle_request(query, Query), self._answering
        )
        self._http = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none", server_header=False))

    def serve(self, listener: socket.socket) -> None:
        """Returns after `stop`, once every request under way is answered."""

        def speak_http() -> None:
            try:
                self._http.run([listener])
            finally:
                self._requests.put(_END)

        thread = threading.Thread(target=speak_http, name="http", daemon=True)
        thread.start()
        inference_worker(self.lit_api, "cpu", 0, self._requests, self._transport, {}, self._callback_runner, False)
        thread.join()
        if not self._http.should_exit:
            raise UnperturbError("the HTTP server stopped by itself")

    def stop(self) -> None:
        self._http.should_exit = True

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        def stop(*_: object) -> None:
            if not self._http.should_exit:
                self.stop()
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                self._report("Finishing the requests under way. Ctrl-C stops at once.")

        usual = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)

    @asynccontextmanager
    async def _answering(self, _app: FastAPI) -> AsyncIterator[None]:
        """Hands the model's outcomes to their requests. LitServe's lifespan would also want an MCP server."""
        task = asyncio.create_task(
            response_queue_to_buffer(self._transport, self.response_buffer, 0, self.litapi_connector)
        )
        yield
        self._transport.close()
        await task
