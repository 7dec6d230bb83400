"""From an upload's bytes to a tensor, and from a tensor to a PNG's."""

import io
from dataclasses import replace

import numpy as np
import torch
from fastapi import HTTPException
from torch import Tensor

from unperturb._util.errors import UnperturbError
from unperturb.data.pictures.codec import (
    MAX_PIXELS,
    MAX_SIDE,
    Picture,
    TooLargeError,
    encode_png,
    read_picture,
    read_shape,
)


def decode(data: bytes, most_pixels: int) -> Picture:
    most_pixels = min(most_pixels, MAX_PIXELS)
    too_large = HTTPException(413, f"the image is over {most_pixels:,} pixels, or {MAX_SIDE:,} on a side")
    try:
        shape = read_shape(data)
        if shape.height * shape.width > most_pixels:
            raise too_large
        return read_picture(data)
    except TooLargeError:
        raise too_large from None
    except UnperturbError as error:
        raise HTTPException(400, f"cannot read the image: {error}") from None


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
