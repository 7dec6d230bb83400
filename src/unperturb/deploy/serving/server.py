"""One process, with the models on its main thread and HTTP on another, and no socket but the one given."""

import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from unperturb.deploy.options import ServeConfig
from unperturb.deploy.serving.batching import Batcher
from unperturb.deploy.serving.metrics import Metrics
from unperturb.deploy.serving.pipeline import Pipeline
from unperturb.deploy.serving.routes import make_app
from unperturb.errors import UnperturbError


class Server:
    def __init__(self, pipeline: Pipeline, config: ServeConfig, api_key: str | None) -> None:
        metrics = Metrics()
        self.batcher, self._report = Batcher(pipeline, config, metrics), pipeline.report
        app = make_app(pipeline, config, api_key, self.batcher.submit, metrics)
        # Named, or uvicorn would take whichever parser and event loop happen to be installed.
        plain = uvicorn.Config(app, http="h11", loop="asyncio", ws="none", log_level="error", server_header=False)
        self._http = uvicorn.Server(plain)

    def serve(self, listener: socket.socket) -> None:
        """Returns after `stop`, once every request under way is answered."""

        def speak_http() -> None:
            try:
                self._http.run([listener])
            finally:
                self.batcher.close()

        thread = threading.Thread(target=speak_http, name="http", daemon=True)
        thread.start()
        self.batcher.run()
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
