"""`serve`'s socket, routes, refusals and metrics. The models run on the main thread, and HTTP on another.

Each POST takes `multipart/form-data` with exactly one field, the file `image`. A refusal has the body
`{"detail": "the reason"}`. The server writes no upload to disk, and never fetches a URL for a client.

- `X-API-Key` carries the key, if `UNPERTURB_API_KEY` is set. Both POST routes and `/metrics` need it.
- `X-Request-ID` comes with each answer to an upload, and names its line in the log.
- `Retry-After` comes with the status 503 when the queue is full.
"""

import asyncio
import hashlib
import io
import ipaddress
import json
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response, Security
from fastapi.concurrency import run_in_threadpool
from fastapi.security import APIKeyHeader
from numpy.typing import NDArray
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from pydantic import BaseModel
from starlette.datastructures import Headers, MutableHeaders, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.responses import HTMLResponse, JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from torch import Tensor

from unperturb._util.files import expand_home
from unperturb.data.decoding import (
    MAX_SIDE,
    Picture,
    TooLargeError,
    read_picture,
    read_shape,
)
from unperturb.data.encoding import encode_png
from unperturb.data.specs import MAX_PIXELS
from unperturb.deploy.models import alpha_to_purify, store_levels, to_images, with_purified_alpha
from unperturb.deploy.options import KEY_VARIABLE, ServeConfig
from unperturb.deploy.pipeline import SMALL_PIXELS, Batcher, Compared, Label, Pipeline, Query, Verdict
from unperturb.errors import UnperturbError, explained, summary

Decoded = TypeVar("Decoded")
_KEY_HEADER, _ID_HEADER, _FIELD = "X-API-Key", "X-Request-ID", "image"
_ENTRY = "unperturb.entry"  # where a request's scope holds its line of the log
_LOGGED = (
    *("request_id", "route", "status", "seconds", "filename", "sha256"),
    *("score", "flagged", "bare_answer", "defended_answer"),
)
_LONGEST_NAME = 255
_UNREAD_MILLISECONDS = 60_000
_CLIENT_GONE = 499  # nginx's status for it, which only the metrics ever show
_TIMED = ("/purify", "/classify")  # a label for every path that a client makes up would fill the memory
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_PICTURES = (1, 2, 4, 8, 16, 32, 64)
_FORMATS = "A JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF, JPEG 2000, PNM, TGA or QOI."
_SCHEMA = {
    "type": "object",
    "properties": {_FIELD: {"type": "string", "format": "binary", "description": _FORMATS}},
    "required": [_FIELD],
    "additionalProperties": False,
}
_OPENAPI_FORM = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _SCHEMA}}}}


@contextmanager
def reserved(host: str, port: int, *, loopback_only: bool = False) -> Iterator[socket.socket]:
    """Bound but not yet listening: a busy port is found before the models load, and no client waits on them."""
    with _listening(host, port):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4, if it has both
        if loopback_only and not _is_loopback(address[0]):
            raise UnperturbError(
                f"anyone who can reach it could use it. Set {KEY_VARIABLE}, or pass --no-api-key if that is meant"
            )
        listener = socket.socket(family, kind, protocol)
    with listener:
        with _listening(host, port):
            if os.name == "posix":  # allows a quick restart; on Windows it would share a busy port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        with suppress(AttributeError, OSError):  # on Linux, a reply that nobody reads then gives up its memory
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
        yield listener


def listen(listener: socket.socket) -> str:
    """Start to accept connections, and return the URL."""
    host, port = listener.getsockname()[:2]
    with _listening(host, port):
        listener.listen()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _is_loopback(address: Any) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _listening(host: str, port: int) -> AbstractContextManager[None]:
    return explained(f"listen on {host!r}, port {port}", UnicodeError)


class Server:
    def __init__(self, pipeline: Pipeline, config: ServeConfig, api_key: str | None) -> None:
        self._pipeline, self._config, self._api_key, self._metrics = pipeline, config, api_key, _Metrics()
        self._log = None if config.log is None else RequestLog(config.log, pipeline.report)
        self.batcher = Batcher(pipeline, config, self._metrics.batch_size.observe)
        self._metrics.waiting.set_function(lambda: self.batcher.waiting)
        # Small pictures never wait for a photo to be decoded, and only one photo is held at full size at a time.
        # They resize on one thread. With more threads than cores, OpenMP lets the model's sleep after each layer.
        self._small, self._large = (
            ThreadPoolExecutor(1, name, torch.set_num_threads, (1,)) for name in ("small pictures", "photos")
        )
        # Named, or uvicorn would take whichever parser and event loop happen to be installed.
        plain: dict[str, Any] = {"http": "h11", "loop": "asyncio", "ws": "none"}
        plain["timeout_graceful_shutdown"] = config.stop_seconds
        self._http = uvicorn.Server(uvicorn.Config(self._app(), log_level="error", server_header=False, **plain))

    def serve(self, listener: socket.socket) -> None:
        """Returns after `stop`, once every request under way is answered or has had its time."""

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
                self._pipeline.report("Finishing the requests under way. Ctrl-C stops at once.")

        usual = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)

    def _app(self) -> FastAPI:
        """The docstrings of the routes are their text in the OpenAPI description."""
        app = FastAPI(
            title="unperturb",
            version=version("unperturb"),
            description="Purifies an uploaded image with noise that the server draws afresh each time.",
            docs_url=None,
            redoc_url=None,
            generate_unique_id_function=lambda route: route.name,
        )
        app.add_middleware(
            _Admission, config=self._config, api_key=self._api_key, metrics=self._metrics, log=self._log
        )
        # This only describes the key, which `_check_key` checks.
        security = [] if self._api_key is None else [Security(APIKeyHeader(name=_KEY_HEADER, auto_error=False))]
        upload: dict[str, Any] = {"dependencies": security, "openapi_extra": _OPENAPI_FORM}
        if self._pipeline.preprocessor is not None:
            png = {"description": "The purified picture.", "content": {"image/png": {}}}
            responses = {200: png} | _refusals(self._config, self._most_pixels(classify=False))
            app.post("/purify", response_class=Response, responses=responses, **upload)(self.purify)
        if self._pipeline.defence is not None:
            responses = _refusals(self._config, self._most_pixels(classify=True))
            # FastAPI sends only the fields of this model.
            told: dict[str, Any] = {"response_model": Verdict if self._config.reply == "full" else Label}
            app.post("/classify", response_model_exclude_none=True, responses=responses, **upload | told)(
                self.classify
            )
        app.get("/health")(self.health)
        app.get("/metrics", response_class=Response, dependencies=security)(self.metrics)
        app.get("/docs", include_in_schema=False)(lambda: _docs_page(app))
        return app

    async def purify(self, request: Request) -> Response:
        """Purify a picture at its own size, and return it as a PNG."""
        return Response(await self._while_waited_for(request, self._purified), media_type="image/png")

    async def classify(self, request: Request) -> Verdict:
        """Bring a picture to the size that the classifier sees, and classify it."""
        outcome = await self._while_waited_for(request, self._classified)
        bare, defended = outcome if isinstance(outcome, Compared) else (None, outcome)
        if defended is not None and defended.flagged is not None:
            self._metrics.screened.inc()
            self._metrics.flagged.inc(defended.flagged)
        if bare is not None and defended is not None:
            self._metrics.changed.inc(bare.index != defended.index)
        request.scope[_ENTRY].update(
            score=defended and defended.score,
            flagged=defended and defended.flagged,
            bare_answer=bare and bare.label,
            defended_answer=defended and defended.label,
        )
        return cast(Verdict, bare if self._pipeline.observes else defended)

    async def health(self) -> dict[str, str]:
        """Answers once the models are loaded, however full the queue is."""
        return {"status": "ok"}

    async def metrics(self, request: Request) -> Response:
        """Latency, the queue's length and the flagged pictures, for Prometheus."""
        _check_key(request.headers, self._api_key)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _most_pixels(self, *, classify: bool) -> int:
        most = min(MAX_PIXELS, self._config.max_pixels)
        return most if classify and self._pipeline.resizes else min(most, self._config.max_purified_pixels)

    async def _while_waited_for(self, request: Request, answer: Callable[[bytes], Awaitable[Any]]) -> Any:
        """The answer to the upload. Whatever work has not begun when its client leaves is dropped."""
        data, name = await _read_upload(request)
        if self._log is not None:
            digest = await run_in_threadpool(hashlib.sha256, data) if len(data) > 1 << 18 else hashlib.sha256(data)
            request.scope[_ENTRY].update(filename=name[:_LONGEST_NAME], sha256=digest.hexdigest())
        # With the body read, the only message still to come is that the client has gone.
        leaving: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        work = asyncio.ensure_future(answer(data))
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise HTTPException(_CLIENT_GONE, "the client has gone")
            return work.result()
        finally:
            leaving.cancel()
            work.cancel()

    async def _classified(self, data: bytes) -> Any:
        def query() -> Query:
            pixels = read_picture(data, self._pipeline.side).on_white()
            return self._pipeline.query(to_images([pixels])[0], classify=True)

        return await self._outcome(await self._decoded(data, query, classify=True))

    async def _purified(self, data: bytes) -> bytes:
        """With the original's depth, alpha and colour profile, as `unperturb purify` writes."""

        def layers() -> tuple[Picture, list[tuple[NDArray[Any], Query]]]:
            picture = read_picture(data)
            given = [each for each in (picture.pixels, alpha_to_purify(picture)) if each is not None]
            colours, *alpha = (self._pipeline.query(to_images([each])[0], classify=False) for each in given)
            return picture, [*zip(given, [colours, *(replace(each, is_alpha=True) for each in alpha)], strict=True)]

        def png(images: list[Tensor]) -> bytes:
            levels = [np.empty_like(given, order="C") for given, _ in queries]
            for image, pixels in zip(images, levels, strict=True):
                store_levels(image, pixels)
            result, file = replace(picture, pixels=levels[0]), io.BytesIO()
            result = with_purified_alpha(result, levels[1]) if levels[1:] else result
            encode_png(result, file, compress_level=1)  # the cores are the model's
            return file.getvalue()

        picture, queries = await self._decoded(data, layers, classify=False)
        return await run_in_threadpool(png, [await self._outcome(query) for _, query in queries])

    async def _decoded(self, data: bytes, decode: Callable[[], Decoded], *, classify: bool) -> Decoded:
        def if_small() -> Decoded | None:
            _, height, width = read_shape(data)
            if height * width > most:
                raise TooLargeError
            return decode() if height * width <= SMALL_PIXELS else None

        with _refusing(most := self._most_pixels(classify=classify)):
            decoded = await asyncio.wrap_future(self._small.submit(if_small))
            return await asyncio.wrap_future(self._large.submit(decode)) if decoded is None else decoded

    async def _outcome(self, query: Query) -> Any:
        if (outcome := await asyncio.wrap_future(self.batcher.submit(query))) is None:
            raise HTTPException(500, "the model failed on this image; the server's log says why")
        return outcome


class RequestLog:
    """A JSON line for each upload. The file is opened for each, so it can be rotated by renaming it.

    - `time`, `route`, `status` and `seconds` say when the request was answered, in UTC, and how.
    - `request_id` is the answer's `X-Request-ID`.
    - `filename` is the start of the name that the client gave, and `sha256` is the file's hash.
    - `score` and `flagged` are a gate's findings.
    - `bare_answer` and `defended_answer` are the two labels.
    - `observe` says whether the client was given the bare answer.

    A field that does not apply is null. A new log can be read only by its owner, and holds no picture.
    """

    def __init__(self, path: Path, report: Callable[[str], None]) -> None:
        self._path, self._report, self._is_failing = expand_home(path), report, False
        with explained(f"write the log {path}"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._append(b"")

    def write(self, entry: dict[str, Any]) -> None:
        """JSON in ASCII, so that a client's text can neither end a line nor reach a terminal."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        try:
            # After a failure, the last line may be cut short.
            self._append(b"\n" * self._is_failing + json.dumps({"time": now} | entry).encode() + b"\n")
            self._is_failing = False
        except OSError as error:  # a full disk is no reason to refuse customers
            if not self._is_failing:
                self._report(f"Warning: lines of the log {self._path} are being lost: {summary(error)}")
            self._is_failing = True

    def _append(self, line: bytes) -> None:
        with open(self._path, "ab", opener=partial(os.open, mode=0o600)) as file:
            file.write(line)


class _Metrics:
    def __init__(self) -> None:
        self.registry = ours = CollectorRegistry()
        ProcessCollector(registry=ours)
        self.seconds = Histogram(
            "unperturb_request_seconds",
            "The time from a request's headers to its answer.",
            ("route", "status"),
            buckets=_SECONDS,
            registry=ours,
        )
        self.under_way = Gauge(
            "unperturb_requests_under_way", "The requests that count against --queue.", registry=ours
        )
        self.waiting = Gauge("unperturb_queue_length", "The pictures that wait for the models.", registry=ours)
        self.batch_size = Histogram(
            "unperturb_batch_size", "The pictures in each batch.", buckets=_PICTURES, registry=ours
        )
        self.screened = Counter("unperturb_screened_images", "The pictures that a gate has scored.", registry=ours)
        self.flagged = Counter("unperturb_flagged_images", "The pictures that a gate has flagged.", registry=ours)
        self.changed = Counter(
            "unperturb_changed_answers", "The defended answers that were not the bare model's.", registry=ours
        )


def _check_key(headers: Headers, api_key: str | None) -> None:
    if api_key is not None and not secrets.compare_digest(headers.get(_KEY_HEADER, "").encode(), api_key.encode()):
        raise HTTPException(401, f"send the API key as {_KEY_HEADER}", {"WWW-Authenticate": "APIKey"})


class _Admission:
    """Refuses a POST before its body is read, or gives it a place in the queue until it is answered."""

    def __init__(
        self, app: ASGIApp, config: ServeConfig, api_key: str | None, metrics: _Metrics, log: RequestLog | None
    ) -> None:
        self.app, self.config, self.api_key, self.metrics, self.log = app, config, api_key, metrics, log
        self.under_way = 0
        metrics.under_way.set_function(lambda: self.under_way)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self.app(scope, receive, send)
        scope[_ENTRY] = entry = dict.fromkeys(_LOGGED)
        send = self._recorded(scope["path"], entry, send)
        try:
            self._check(Headers(scope=scope), scope["query_string"])
        except HTTPException as refusal:
            answer = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await answer(scope, receive, send)
        self.under_way += 1
        try:
            await self.app(scope, self._limited(receive), send)
        except asyncio.CancelledError:  # by uvicorn, when the time for stopping is up
            if entry["status"] is None:
                await JSONResponse({"detail": "the server is stopping"}, 503)(scope, receive, send)
        except Exception:  # Starlette's own answer to a bug would have no id, and be neither counted nor logged
            if entry["status"] is None:
                await JSONResponse({"detail": "the server failed; its log says why"}, 500)(scope, receive, send)
            raise
        finally:
            self.under_way -= 1

    def _recorded(self, path: str, entry: dict[str, Any], send: Send) -> Send:
        """An answer is counted and logged before it is sent, so whoever has its id can find its line."""
        started = time.monotonic()

        async def recorded(message: Message) -> None:
            if message["type"] == "http.response.start":
                status, seconds, request_id = message["status"], time.monotonic() - started, secrets.token_hex(16)
                self.metrics.seconds.labels(path, status).observe(seconds)
                MutableHeaders(scope=message)[_ID_HEADER] = request_id
                entry.update(request_id=request_id, route=path, status=status, seconds=round(seconds, 4))
                if self.log is not None:
                    self.log.write(entry | {"observe": self.config.observe})
            await send(message)

        return recorded if path in _TIMED else send

    def _check(self, headers: Headers, query: bytes) -> None:
        _check_key(headers, self.api_key)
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


class _InMemory(MultiPartParser):
    spool_max_size = sys.maxsize  # beyond which Starlette writes an upload to disk


async def _read_upload(request: Request) -> tuple[bytes, str]:
    """The file and its name. FastAPI would keep the last of two, where a proxy may have checked the first."""
    try:
        form = await _InMemory(request.headers, request.stream()).parse()
    except (MultiPartException, ValueError):  # older Starlettes let the parser's ValueError through
        raise HTTPException(400, "cannot read the form") from None
    except ClientDisconnect:
        raise HTTPException(_CLIENT_GONE, "the upload broke off") from None
    try:
        if len(form.multi_items()) != 1 or not isinstance(file := form.get(_FIELD), UploadFile):
            raise HTTPException(422, f"send exactly one field, `{_FIELD}`, which is a file and not a URL")
        return await file.read(), file.filename or ""
    finally:
        await form.close()


@contextmanager
def _refusing(most_pixels: int) -> Iterator[None]:
    try:
        yield
    except TooLargeError:
        raise HTTPException(413, f"the image is over {most_pixels:,} pixels, or {MAX_SIDE:,} on a side") from None
    except (UnperturbError, MemoryError) as error:
        raise HTTPException(400, f"cannot read the image: {summary(error)}") from None


def _docs_page(app: FastAPI) -> Response:
    """Plain text in HTML. FastAPI's own page runs a script from another site, where the key would be typed."""
    lines = ["<!doctype html><meta charset=utf-8><title>unperturb</title>", f"<h1>unperturb</h1>{app.description}"]
    for path, methods in app.openapi()["paths"].items():
        for method, route in methods.items():
            lines.append(f"<h2>{method.upper()} {path}</h2><p>{escape(route['description'])}")
            lines += [f"<p>Send multipart/form-data with the file <code>{_FIELD}</code>."] * (method == "post")
            lines += [f"<p>Send the API key as <code>{_KEY_HEADER}</code>."] * ("security" in route)
            statuses = (f"<li>{code}: {escape(each['description'])}" for code, each in route["responses"].items())
            lines += ["<ul>", *statuses, "</ul>"]
    return HTMLResponse("\n".join([*lines, '<p><a href="openapi.json">openapi.json</a> has the schemas.']))


class Refusal(BaseModel):
    detail: str


def _refusals(config: ServeConfig, pixels: int) -> dict[int | str, dict[str, Any]]:
    reasons = {
        400: "The picture or the form cannot be read.",
        401: "The server has an API key, and it was not sent.",
        408: f"The upload took over {config.upload_seconds:g} seconds.",
        413: f"The request is over {config.max_bytes:,} bytes, or the picture is over {pixels:,} pixels.",
        415: "The request is not multipart/form-data.",
        422: "The file `image` is missing or is sent twice, or there is another field or a query.",
        500: "The model failed on this picture.",
        503: f"{config.queue:,} requests are under way. Try again later.",
    }
    return {status: {"description": reason, "model": Refusal} for status, reason in reasons.items()}
