"""From a request's form to the bytes of its one file."""

import sys

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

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
