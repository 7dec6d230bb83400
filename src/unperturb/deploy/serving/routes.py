"""The HTTP routes, and their OpenAPI description."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response, Security
from fastapi.concurrency import run_in_threadpool
from fastapi.security import APIKeyHeader
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from torch import Tensor

from unperturb.data.pictures.codec import Picture
from unperturb.deploy.options import ServeConfig
from unperturb.deploy.serving.admission import KEY_HEADER, Admission, check_key
from unperturb.deploy.serving.metrics import Metrics
from unperturb.deploy.serving.pipeline import SMALL_PIXELS, Outcome, Pipeline, Query, Verdict
from unperturb.deploy.serving.uploads import CLIENT_GONE, OPENAPI_FORM, Decoder, encode, read_upload, to_image

Submit = Callable[[Query], Future[Outcome]]


class Refusal(BaseModel):
    detail: str


def make_app(
    pipeline: Pipeline, config: ServeConfig, api_key: str | None, submit: Submit, metrics: Metrics
) -> FastAPI:
    app = FastAPI(
        title="unperturb",
        version=version("unperturb"),
        description="Purifies an uploaded image with noise that the server draws afresh each time.",
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(Admission, config=config, api_key=api_key, metrics=metrics)
    # This only describes the key, which `check_key` checks.
    security = [] if api_key is None else [Security(APIKeyHeader(name=KEY_HEADER, auto_error=False))]
    app.include_router(_image_routes(pipeline, config, submit, metrics), dependencies=security)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the models are loaded, however full the queue is."""
        return {"status": "ok"}

    @app.get("/metrics", name="metrics", response_class=Response, dependencies=security)
    async def scrape(request: Request) -> Response:
        """Latency, the queue's length and the flagged pictures, for Prometheus."""
        check_key(request.headers, api_key)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _image_routes(pipeline: Pipeline, config: ServeConfig, submit: Submit, metrics: Metrics) -> APIRouter:
    router, decoder = APIRouter(), Decoder(SMALL_PIXELS)
    purify_pixels = min(config.max_pixels, config.max_purified_pixels)
    classify_pixels = config.max_pixels if pipeline.resizes else purify_pixels

    def to_purify(picture: Picture) -> tuple[Picture, Query]:
        image = to_image(picture)
        return picture, Query(image, classify=False, is_large=image[0].numel() > SMALL_PIXELS)

    def to_classify(picture: Picture) -> Query:
        image = pipeline.prepared(to_image(picture))
        return Query(image, classify=True, is_large=not pipeline.resizes and image[0].numel() > SMALL_PIXELS)

    async def purify(request: Request) -> Response:
        """Purify a picture at its own size, and return it as a PNG."""
        picture, query = await decoder.decode(await read_upload(request), purify_pixels, to_purify)
        purified = await _outcome(submit(query), request)
        assert isinstance(purified, Tensor)
        return Response(await run_in_threadpool(encode, purified, picture), media_type="image/png")

    async def classify(request: Request) -> Verdict:
        """Bring a picture to the size that the classifier sees, and classify it behind the defence."""
        query = await decoder.decode(await read_upload(request), classify_pixels, to_classify)
        verdict = await _outcome(submit(query), request)
        assert isinstance(verdict, Verdict)
        if verdict.flagged is not None:
            metrics.screened.inc()
            metrics.flagged.inc(verdict.flagged)
        return verdict

    if pipeline.preprocessor is not None:
        png = {"description": "The purified picture.", "content": {"image/png": {}}}
        responses = {200: png} | _refusals(config, purify_pixels)
        router.post("/purify", response_class=Response, responses=responses, openapi_extra=OPENAPI_FORM)(purify)
    if pipeline.defence is not None:
        responses = _refusals(config, classify_pixels)
        router.post("/classify", response_model_exclude_none=True, responses=responses, openapi_extra=OPENAPI_FORM)(
            classify
        )
    return router


async def _outcome(future: Future[Outcome], request: Request) -> Tensor | Verdict:
    # With the body read, the only message still to come is that the client has gone.
    leaving: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    answer = asyncio.wrap_future(future)
    try:
        await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise HTTPException(CLIENT_GONE, "the client has gone")
    finally:
        leaving.cancel()
        future.cancel()
    if (outcome := answer.result()) is None:
        raise HTTPException(500, "the model failed on this image; the server's log says why")
    return outcome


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
