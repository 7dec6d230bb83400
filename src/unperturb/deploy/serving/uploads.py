"""From a request's form to a tensor, and from a tensor to a PNG's bytes."""

import asyncio
import io
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from torch import Tensor

from unperturb.data.pictures.codec import (
    MAX_PIXELS,
    MAX_SIDE,
    Picture,
    TooLargeError,
    encode_png,
    read_picture,
    read_shape,
)
from unperturb.errors import UnperturbError

# From a request's form to the bytes of its one file.


CLIENT_GONE = 499  # nginx's status for it, which only the metrics ever show
_FIELD = "image"
_FORMATS = "A JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF, JPEG 2000, PNM, TGA or QOI."
_SCHEMA = {
    "type": "object",
    "properties": {_FIELD: {"type": "string", "format": "binary", "description": _FORMATS}},
    "required": [_FIELD],
    "additionalProperties": False,
}
OPENAPI_FORM = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _SCHEMA}}}}


class _InMemory(MultiPartParser):
    spool_max_size = sys.maxsize  # beyond which Starlette writes an upload to disk


async def read_upload(request: Request) -> bytes:
    """FastAPI's own reading would keep the last of two files, where a proxy may have checked the first."""
    try:
        form = await _InMemory(request.headers, request.stream()).parse()
    except (MultiPartException, ValueError):  # older Starlettes let the parser's ValueError through
        raise HTTPException(400, "cannot read the form") from None
    except ClientDisconnect:
        raise HTTPException(CLIENT_GONE, "the upload broke off") from None
    try:
        if len(form.multi_items()) != 1 or not isinstance(file := form.get(_FIELD), UploadFile):
            raise HTTPException(422, f"send exactly one field, `{_FIELD}`, which is a file and not a URL")
        return await file.read()
    finally:
        await form.close()


# From an upload's bytes to a tensor, and from a tensor to a PNG's.


Made = TypeVar("Made")


class Decoder:
    """Two threads: small pictures never wait for a photo, and only one photo is held at full size at a time."""

    def __init__(self, small_pixels: int) -> None:
        self._small_pixels = small_pixels
        self._small, self._large = ThreadPoolExecutor(1, "small pictures"), ThreadPoolExecutor(1, "photos")

    async def decode(self, data: bytes, most_pixels: int, make: Callable[[Picture], Made]) -> Made:
        """What `make` gives for the picture, on the thread that decoded it."""
        most_pixels = min(most_pixels, MAX_PIXELS)
        with _refusing(most_pixels):
            shape = await asyncio.wrap_future(self._small.submit(read_shape, data))
        if (pixels := shape.height * shape.width) > most_pixels:
            raise _too_large(most_pixels)

        def read() -> Made:
            with _refusing(most_pixels):
                picture = read_picture(data)
            return make(picture)

        return await asyncio.wrap_future((self._large if pixels > self._small_pixels else self._small).submit(read))


@contextmanager
def _refusing(most_pixels: int) -> Iterator[None]:
    try:
        yield
    except TooLargeError:
        raise _too_large(most_pixels) from None
    except UnperturbError as error:
        raise HTTPException(400, f"cannot read the image: {error}") from None


def _too_large(most_pixels: int) -> HTTPException:
    return HTTPException(413, f"the image is over {most_pixels:,} pixels, or {MAX_SIDE:,} on a side")


def to_image(picture: Picture) -> Tensor:
    """Channels first, in [0, 1]. NumPy does it, as torch would start threads that compete with the model's."""
    image = picture.pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    image /= np.iinfo(picture.pixels.dtype).max
    return torch.from_numpy(image)


def encode(image: Tensor, original: Picture) -> bytes:
    """A PNG with the original's depth, alpha and colour profile, as `unperturb purify` writes."""
    dtype = original.pixels.dtype
    levels = np.rint(image.numpy() * np.iinfo(dtype).max).transpose(1, 2, 0).astype(dtype, order="C")
    file = io.BytesIO()
    encode_png(replace(original, pixels=levels), file, compress_level=1)  # the cores are the model's
    return file.getvalue()
