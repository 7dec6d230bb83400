"""From a picture file to upright grey or RGB pixels, and back to a PNG."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, ImageSequence, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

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


class TooLargeError(UnperturbError):
    """A picture is past the limits, and may be whole."""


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


def read_shape(path: Path | bytes) -> Shape:
    """The stored shape, before any EXIF rotation, from the header alone."""
    with _opened(path) as image:
        return Shape(1 if _is_grey(image) else 3, image.height, image.width)


def read_picture(path: Path | bytes) -> Picture:
    """Decode a file, or a file's bytes."""
    with _opened(path) as image:
        image.load()
        with suppress(Exception):  # cameras write faulty EXIF, which viewers pass over
            ImageOps.exif_transpose(image, in_place=True)
        profile = image.info.get("icc_profile")
        if image.mode == "F" or image.mode.startswith("I"):
            return Picture(_deep_grey(image)[..., None], icc_profile=profile)
        if image.mode in ("CMYK", "LAB"):
            return Picture(np.array(to_srgb(image, profile)))
        mode, alpha = "L" if _is_grey(image) else "RGB", None
        if image.has_transparency_data:
            image = image.convert(mode + "A")
            alpha = image.getchannel("A")
        return Picture(np.atleast_3d(np.array(image.convert(mode))), alpha, profile)


def write_picture(picture: Picture, path: Path) -> None:
    try:
        with atomic_write(path) as file:
            encode_png(picture, file)
    except OSError as error:
        raise UnperturbError(f"cannot write {path}: {summary(error)}") from error


def encode_png(picture: Picture, file: BinaryIO, compress_level: int = 6) -> None:
    """A PNG that `is_our_output` recognises."""
    image = Image.fromarray(picture.pixels[..., 0] if picture.pixels.shape[2] == 1 else picture.pixels)
    if picture.alpha is not None:
        image.putalpha(picture.alpha)
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", SOFTWARE)
    # Pillow refuses to open a PNG with a larger profile.
    profile = picture.icc_profile if len(picture.icc_profile or b"") <= PngImagePlugin.MAX_TEXT_CHUNK else None
    image.save(file, "PNG", pnginfo=text, icc_profile=profile, compress_level=compress_level)


def is_our_output(path: Path) -> bool:
    try:
        with _opened(path) as image:
            return image.info.get("Software") == SOFTWARE
    except UnperturbError:
        return False


@contextmanager
def _opened(path: Path | bytes) -> Iterator[Image.Image]:
    """The picture, not yet decoded. Whatever goes wrong inside the block becomes an `UnperturbError`."""
    # Pillow warns above this global and refuses above twice it.
    usual_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2
    suffix = path.suffix if isinstance(path, Path) else ""
    unsupported = f"{suffix} files cannot be read; convert it to PNG first"
    try:
        if isinstance(path, Path) and path.exists() and not path.is_file():
            raise UnperturbError("it is not a regular file")
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that is rotated.
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") if isinstance(path, Path) else io.BytesIO(path) as file,
            Image.open(file, formats=_FORMATS) as image,
        ):
            if max(image.size) > MAX_SIDE:
                raise Image.DecompressionBombError
            if isinstance(image, TiffImageFile):
                if suffix.lower() in UNSUPPORTED_SUFFIXES:  # a raw file, of which Pillow sees the preview
                    raise UnperturbError(unsupported)
                if image.tag_v2.get(Tag.PlanarConfiguration) == 2 and _bits(image) > 8 and not _is_grey(image):
                    raise UnperturbError("16-bit TIFF in separate planes cannot be read; save it interleaved")
            if _has_several_pictures(image):
                raise UnperturbError("it has several frames or pages; save each as a picture of its own")
            yield image
    except Image.DecompressionBombError:
        raise TooLargeError(f"it is over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side") from None
    except UnidentifiedImageError:
        if suffix.lower() in UNSUPPORTED_SUFFIXES:
            raise UnperturbError(unsupported) from None
        raise UnperturbError("it is damaged, or is not a picture in a format that can be read") from None
    except Exception as error:  # decoders raise every kind of error on a damaged file
        raise UnperturbError(summary(error)) from error
    finally:
        Image.MAX_IMAGE_PIXELS = usual_limit


def _has_several_pictures(image: Image.Image) -> bool:
    # An MPO is a phone's JPEG with previews or depth maps behind it.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if not isinstance(image, TiffImageFile):
        return True
    thumbnails = [image.tag_v2.get(Tag.NewSubfileType, 0) & 1 for _ in ImageSequence.Iterator(image)]
    image.seek(0)
    return thumbnails[0] or not all(thumbnails[1:])


def _bits(image: TiffImageFile) -> int:
    return max(image.tag_v2.get(Tag.BitsPerSample, (1,)))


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
    levels = (np.rint(values * 65535) if image.mode == "F" else values).astype(np.uint16)
    # Pillow inverts such files only up to 8 bits.
    white_is_zero = isinstance(image, TiffImageFile) and image.tag_v2.get(Tag.PhotometricInterpretation) == 0
    return ~levels if white_is_zero else levels


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode == "CMYK" and profile:
        with suppress(ImageCms.PyCMSError):  # a damaged profile, or one left over from an RGB original
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB").apply(image)
    return image.convert("RGB")
