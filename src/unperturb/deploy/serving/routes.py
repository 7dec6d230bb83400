"""The HTTP routes, and their OpenAPI description."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, File, HTTPException, Request, Response, Security, UploadFile
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import APIKeyHeader
from pydantic import BaseModel, Field
from torch import Tensor

from unperturb.config.deploy import ServeConfig
from unperturb.deploy.serving.gate import KEY_HEADER, Gate
from unperturb.deploy.serving.pictures import decode, encode, to_image
from unperturb.deploy.serving.pipeline import Outcome, Pipeline, Query, Verdict

Submit = Callable[[Query], Awaitable[Outcome]]


class Upload(BaseModel, extra="forbid"):
    image: UploadFile = Field(description="A JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF, JPEG 2000, PNM, TGA or QOI.")


class Refusal(BaseModel):
    detail: str


def make_app(
    pipeline: Pipeline, config: ServeConfig, api_key: str | None, submit: Submit, lifespan: Any
) -> FastAPI:
    app = FastAPI(
        title="unperturb",
        version=version("unperturb"),
        description="Purifies an uploaded image with noise that the server draws afresh each time.",
        redoc_url=None,
        lifespan=lifespan,
        exception_handlers={RequestValidationError: _wrong_form},
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(Gate, config=config, api_key=api_key)
    # This only describes the key. The gate checks it.
    security = [] if api_key is None else [Security(APIKeyHeader(name=KEY_HEADER, auto_error=False))]
    app.include_router(_image_routes(pipeline, config, submit), dependencies=security)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the models are loaded, however full the queue is."""
        return {"status": "ok"}

    return app


def _image_routes(pipeline: Pipeline, config: ServeConfig, submit: Submit) -> APIRouter:
    router = APIRouter()
    # One thread, so that only one photo is ever held at full size on its way to being shrunk.
    decoder = ThreadPoolExecutor(1, "decoder")
    purify_pixels = min(config.max_pixels, config.max_purified_pixels)
    classify_pixels = config.max_pixels if pipeline.resize else purify_pixels

    def as_classified(data: bytes) -> Tensor:
        image = to_image(decode(data, classify_pixels))
        return pipeline.resize(image[None])[0] if pipeline.resize else image

    async def answer(query: Query, request: Request) -> Outcome:
        # With the body read, the only message still to come is that the client has gone.
        leaving = asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: setattr(query, "abandoned", True))
        try:
            outcome = await submit(query)
        finally:
            leaving.cancel()
        if outcome is None:
            raise HTTPException(500, "the model failed on this image; the server's log says why")
        return outcome

    png = {"description": "The purified picture.", "content": {"image/png": {}}}

    @router.post("/purify", response_class=Response, responses={200: png} | _refusals(config, purify_pixels))
    async def purify(upload: Annotated[Upload, File()], request: Request) -> Response:
        """Purify a picture at its own size, and return it as a PNG."""
        data = await upload.image.read()
        picture = await asyncio.wrap_future(decoder.submit(decode, data, purify_pixels))
        image = await asyncio.wrap_future(decoder.submit(to_image, picture))
        purified = await answer(Query(image, classify=False), request)
        assert isinstance(purified, Tensor)
        return Response(await run_in_threadpool(encode, purified, picture), media_type="image/png")

    async def classify(upload: Annotated[Upload, File()], request: Request) -> Verdict:
        """Bring a picture to the size that the classifier sees, purify it, and classify it."""
        image = await asyncio.wrap_future(decoder.submit(as_classified, await upload.image.read()))
        verdict = await answer(Query(image, classify=True), request)
        assert isinstance(verdict, Verdict)
        return verdict

    if pipeline.classifier is not None:
        router.post("/classify", responses=_refusals(config, classify_pixels))(classify)
    return router


def _refusals(config: ServeConfig, pixels: int) -> dict[int | str, dict[str, Any]]:
    reasons = {
        400: "The picture or the form cannot be read.",
        401: "The server has an API key, and it was not sent.",
        408: f"The upload took over {config.upload_seconds:g} seconds.",
        413: f"The request is over {config.max_bytes:,} bytes, or the picture is over {pixels:,} pixels.",
        415: "The request is not multipart/form-data.",
        422: "The file `image` is missing, or there is another field or a query.",
        500: "The model failed on this picture.",
        503: f"{config.queue:,} requests are under way. Try again later.",
    }
    return {status: {"description": reason, "model": Refusal} for status, reason in reasons.items()}


async def _wrong_form(_request: Request, _error: Exception) -> Response:
    """FastAPI's own answer has another shape than the rest, and quotes the upload."""
    return JSONResponse({"detail": "send one field, `image`, which is a file and not a URL"}, 422)
