"""From the values and colour spaces that files hold to grey or RGB levels."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from unperturb.data.pictures.picture import Picture
from unperturb.errors import UnperturbError, foreign_code, warn

# Arithmetic leaves floats this far outside [0, 1]. It is a quarter of a grey level.
_ROUNDING = 1e-3


def channels_of(image: Image.Image) -> int:
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def from_pillow(image: Image.Image) -> Picture:
    """The image must already be decoded."""
    profile = profile_in(image.info.get("icc_profile"))
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion would clip these to 255
        values = np.asarray(image)
        key = image.info.get("transparency")
        alpha = Image.fromarray(np.uint8(255) * (values != key)) if isinstance(key, int) else None
        return Picture(scaled(values, 1 if image.mode == "F" else 65535, np.uint16)[..., None], alpha, profile)
    if image.mode in ("CMYK", "LAB"):
        return Picture(np.array(to_srgb(image, profile)))
    mode, alpha = "L" if channels_of(image) == 1 else "RGB", None
    with foreign_code():  # a damaged palette shows only here
        if image.has_transparency_data:
            image = image.convert(mode + "A")
            alpha = image.getchannel("A")
        if image.mode != mode:  # or else it would be copied
            image = image.convert(mode)
    return Picture(np.atleast_3d(np.array(image)), alpha, profile)


def profile_in(stored: object) -> bytes | None:
    """A damaged file may hold numbers or text in the profile's place."""
    return stored if isinstance(stored, bytes) else None


def scaled(values: NDArray[Any], white: int, dtype: type[np.unsignedinteger[Any]]) -> NDArray[Any]:
    """Values from 0 to `white`, spread over the whole range of `dtype`."""
    low, high, top = float(values.min()), float(values.max()), np.iinfo(dtype).max
    if not -_ROUNDING <= low <= high <= white + _ROUNDING:
        kind = "floating-point values" if values.dtype.kind == "f" else "values"
        raise UnperturbError(
            f"its {kind} span [{low:g}, {high:g}], so white is unknown; "
            "save it with 8 or 16 bits, or as floats in [0, 1]"
        )
    if white == top:
        return values.astype(dtype, order="C")
    return np.rint(values.astype(np.float32) * np.float32(top / white)).clip(0, top).astype(dtype, order="C")


def warn_if_dark(picture: Picture) -> None:
    """Scanners often put 12 bits in a file of 16 without saying so, and a dark picture looks just the same."""
    if picture.pixels.dtype == np.uint16 and 0 < picture.pixels.max() < 4096:
        warn(
            "a 16-bit picture has no value above 4,095, so it is nearly black. If it holds 12 bits or fewer, "
            "scale it first so that white is 65,535"
        )


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode == "CMYK" and profile:
        with suppress(ImageCms.PyCMSError):  # a damaged profile, or one left over from an RGB original
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB").apply(image)
    return image.convert("RGB")
