"""Refuses a request before its body is read, and times those that ask for the models."""

import asyncio
import secrets
import time

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unperturb.deploy.options import ServeConfig
from unperturb.deploy.serving.metrics import Metrics

KEY_HEADER = "X-API-Key"
_TIMED = ("/purify", "/classify")  # a label for every path that a client makes up would fill the memory


def check_key(headers: Headers, api_key: str | None) -> None:
    if api_key is not None and not secrets.compare_digest(headers.get(KEY_HEADER, "").encode(), api_key.encode()):
        raise HTTPException(401, f"send the API key as {KEY_HEADER}", {"WWW-Authenticate": "APIKey"})


class Admission:
    """Guards every POST. A request holds a place in the queue from its first byte until it is answered."""

    def __init__(self, app: ASGIApp, config: ServeConfig, api_key: str | None, metrics: Metrics) -> None:
        self.app, self.config, self.api_key, self.metrics = app, config, api_key, metrics
        self.under_way = 0
        metrics.under_way.set_function(lambda: self.under_way)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self.app(scope, receive, send)
        send = self._timed(scope["path"], send)
        try:
            self._check(Headers(scope=scope), scope["query_string"])
        except HTTPException as refusal:
            answer = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await answer(scope, receive, send)
        self.under_way += 1
        try:
            await self.app(scope, self._limited(receive), send)
        finally:
            self.under_way -= 1

    def _timed(self, path: str, send: Send) -> Send:
        started = time.monotonic()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.seconds.labels(path, message["status"]).observe(time.monotonic() - started)
            await send(message)

        return timed if path in _TIMED else send

    def _check(self, headers: Headers, query: bytes) -> None:
        check_key(headers, self.api_key)
        if int(headers.get("Content-Length", 0)) > self.config.max_bytes:
            raise self._too_long()
        if not headers.get("Content-Type", "").lower().startswith("multipart/form-data"):
            raise HTTPException(415, "send multipart/form-data, with the picture as the file `image`")
        if query:  # so that nobody believes in a `?seed=` that was passed over
            raise HTTPException(422, "there are no query parameters: the server chooses the noise and the draws")
        if self.under_way >= self.config.queue:
            raise HTTPException(503, f"the queue is full, at {self.config.queue:,}", {"Retry-After": "1"})

    def _too_long(self) -> HTTPException:
        return HTTPException(413, f"the request is over {self.config.max_bytes:,} bytes")

    def _limited(self, receive: Receive) -> Receive:
        """A chunked body states no length, and a stalled one would keep its place for ever."""
        seconds, length = self.config.upload_seconds, 0
        deadline: float | None = asyncio.get_running_loop().time() + seconds

        async def limited() -> Message:
            nonlocal length, deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"the upload took over {seconds:g} s", {"Connection": "close"}) from None
            length += len(message.get("body", b""))
            if length > self.config.max_bytes:
                raise self._too_long()
            if not message.get("more_body"):
                deadline = None
            return message

        return limited
