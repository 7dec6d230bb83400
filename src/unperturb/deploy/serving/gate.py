"""Refuses a request before its body is read.

LitServe checks its key only after FastAPI has read the upload, and puts no bound on its queue.
"""

import asyncio
import secrets

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unperturb.config.deploy import ServeConfig

KEY_HEADER = "X-API-Key"


class Gate:
    """Guards every POST. A request holds a place in the queue from its first byte until it is answered."""

    def __init__(self, app: ASGIApp, config: ServeConfig, api_key: str | None) -> None:
        self.app, self.config, self.api_key = app, config, api_key
        self.under_way = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self.app(scope, receive, send)
        elif refusal := self._refusal(Headers(scope=scope), scope["query_string"]):
            await JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)(
                scope, receive, send
            )
        else:
            self.under_way += 1
            try:
                await self.app(scope, self._limited(receive), send)
            finally:
                self.under_way -= 1

    def _refusal(self, headers: Headers, query: bytes) -> HTTPException | None:
        given = headers.get(KEY_HEADER, "").encode()
        if self.api_key is not None and not secrets.compare_digest(given, self.api_key.encode()):
            return HTTPException(401, f"send the API key as {KEY_HEADER}", {"WWW-Authenticate": "APIKey"})
        if float(headers.get("Content-Length", 0)) > self.config.max_bytes:  # int raises on very long numerals
            return self._too_long()
        if not headers.get("Content-Type", "").lower().startswith("multipart/form-data"):
            return HTTPException(415, "send multipart/form-data, with the picture as the file `image`")
        if query:  # so that nobody believes in a `?seed=` that was passed over
            return HTTPException(422, "there are no query parameters: the server chooses the noise and the draws")
        if self.under_way >= self.config.queue:
            return HTTPException(503, f"the queue is full, at {self.config.queue:,}", {"Retry-After": "1"})
        return None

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
