"""From a picture file to upright grey or RGB pixels, and back to a PNG."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from unperturb.errors import UnperturbError, summary
from unperturb.files import atomic_write

MAX_PIXELS = 200_000_000
MAX_SIDE = 100_000
SOFTWARE = "unperturb"

# Pillow knows more, but some of those start other programs (EPS) or are not pictures (HDF5).
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM", "TGA", "QOI")
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in (*_FORMATS, "MPO")}
# Photos that Pillow cannot decode. They are reported, where other files are passed over as strays.
UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".psd"}


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class Picture:
    """`pixels` is (height, width, 1 or 3), of 8 bits or, if grey, of 16. The rest is carried to the output."""

    pixels: NDArray[np.unsignedinteger]
    alpha: Image.Image | None = None
    icc_profile: bytes | None = None


def read_shape(path: Path) -> Shape:
    """The stored shape, before any EXIF rotation, from the header alone."""
    with _opened(path) as image:
        return Shape(1 if _is_grey(image) else 3, image.height, image.width)


def read_picture(path: Path) -> Picture:
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        profile = image.info.get("icc_profile")
        if image.mode == "F" or image.mode.startswith("I"):
            return Picture(_deep_grey(image)[..., None], icc_profile=profile)
        if image.mode in ("CMYK", "LAB"):
            return Picture(np.array(_to_srgb(image, profile)))
        mode, alpha = "L" if _is_grey(image) else "RGB", None
        if image.has_transparency_data:
            image = image.convert(mode + "A")
            alpha = image.getchannel("A")
        return Picture(np.atleast_3d(np.array(image.convert(mode))), alpha, profile)


def write_picture(picture: Picture, path: Path) -> None:
    """Write a PNG that `is_our_output` recognises."""
    image = Image.fromarray(picture.pixels[..., 0] if picture.pixels.shape[2] == 1 else picture.pixels)
    if picture.alpha is not None:
        image.putalpha(picture.alpha)
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", SOFTWARE)
    try:
        with atomic_write(path) as file:
            image.save(file, "PNG", pnginfo=text, icc_profile=picture.icc_profile)
    except OSError as error:
        raise UnperturbError(f"cannot write {path}: {summary(error)}") from error


def is_our_output(path: Path) -> bool:
    try:
        with _opened(path) as image:
            return image.info.get("Software") == SOFTWARE
    except UnperturbError:
        return False


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """The picture, not yet decoded. Whatever goes wrong inside the block becomes an `UnperturbError`."""
    too_large = f"it is over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side"
    # Pillow warns above this global and refuses above twice it.
    usual_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2
    try:
        if path.exists() and not path.is_file():
            raise UnperturbError("it is not a regular file")
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if max(image.size) > MAX_SIDE:
                raise UnperturbError(too_large)
            # An MPO is a phone's JPEG with previews or depth maps behind it.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise UnperturbError("it has several frames or pages; save each as a picture of its own")
            yield image
    except Image.DecompressionBombError:
        raise UnperturbError(too_large) from None
    except UnidentifiedImageError:
        if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
            raise UnperturbError(f"{path.suffix} files cannot be read; convert it to PNG first") from None
        raise UnperturbError("it is damaged, or is not a picture in a format that can be read") from None
    except Exception as error:  # decoders raise every kind of error on a damaged file
        raise UnperturbError(summary(error)) from error
    finally:
        Image.MAX_IMAGE_PIXELS = usual_limit


def _is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L"


def _deep_grey(image: Image.Image) -> NDArray[np.uint16]:
    """Pillow's own conversion would clip these to 255."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise UnperturbError(
            f"its values span [{values.min():g}, {values.max():g}], so white is unknown; "
            "save it with 8 or 16 bits, or as floats in [0, 1]"
        )
    return (np.rint(values * 65535) if image.mode == "F" else values).astype(np.uint16)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode == "LAB" or not profile:
        return image.convert("RGB")
    transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
    return transform.apply(image)
