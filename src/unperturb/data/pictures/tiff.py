"""TIFF files. Pillow decodes the everyday kinds, and tifffile those of scanners and scientific cameras."""

import zlib
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT

from unperturb.data.pictures import pillow
from unperturb.data.pictures.levels import from_pillow, profile_in, scaled
from unperturb.data.pictures.orientation import upright
from unperturb.data.pictures.picture import Header, Picture, Shape, check_size
from unperturb.errors import UnperturbError, foreign_code

MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_GREYS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
_DEFLATE = (COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE)
_MOST_THUMBNAILS = 100
_ADVICE = "save it with 8 or 16 bits, or as floats in [0, 1]"


@dataclass(frozen=True)
class _Layout:
    """The first page's tags, as plain numbers: in a damaged file they can be of any type."""

    height: int
    width: int
    samples: int
    bits: int
    number_kind: int
    photometric: int
    in_planes: bool
    compression: int
    predictor: int
    orientation: int
    stated_white: int
    extra: tuple[int, ...]
    tile: tuple[int, int]

    @property
    def is_float(self) -> bool:
        return self.number_kind == SAMPLEFORMAT.IEEEFP

    @property
    def channels(self) -> int:
        return 1 if self.photometric in _GREYS else 3

    def __str__(self) -> str:
        kinds = {1: "integers", 2: "signed integers", 3: "floats"}
        return f"a TIFF of {self.bits}-bit {kinds.get(self.number_kind, 'complex or untyped numbers')}"


def open_tiff(file: BinaryIO) -> Header:
    page, layout = _first_page(file)
    check_size(layout.height, layout.width)
    check_size(*layout.tile)
    if not layout.is_float and (layout.number_kind != SAMPLEFORMAT.UINT or layout.bits > 16):
        raise UnperturbError(f"it is {layout}, for which white is unknown; {_ADVICE}")
    # Without the large package imagecodecs, tifffile decodes little else.
    is_plain = layout.compression in (COMPRESSION.NONE, *_DEFLATE) and layout.predictor in (1, 2)
    is_deep_colour = layout.bits == 16 and layout.channels == 3 and not layout.in_planes
    needs_scaling = is_plain and layout.photometric == PHOTOMETRIC.RGB and 0 < layout.stated_white < 65535
    if not layout.is_float and (layout.bits <= 8 or (is_deep_colour and not needs_scaling)):
        image = _open_with_pillow(file, layout)
        return pillow.header_of(image, lambda: from_pillow(_load(image, layout)))

    shape = Shape(layout.channels, layout.height, layout.width)
    profile = profile_in(page.tags.valueof(Tag.InterColorProfile))
    if layout.photometric not in (*_GREYS, PHOTOMETRIC.RGB) or layout.samples - layout.channels not in (0, 1):
        raise UnperturbError(f"it is {layout} whose {layout.samples} channels are not grey or RGB; save it as RGB")
    if is_plain and layout.bits in (16, 32, 64):
        return Header(
            "TIFF",
            shape,
            lambda: upright(_picture(_values(file, page, layout), layout, profile), layout.orientation),
        )
    # Pillow takes the floats of a compressed big-endian file in the wrong byte order.
    if layout.samples > 1 or (layout.is_float and page.parent.byteorder == ">"):
        raise _unreadable(layout)
    image = _open_with_pillow(file, layout)
    if image.mode != "F" and not image.mode.startswith("I"):
        raise _unreadable(layout)
    return Header("TIFF", shape, lambda: _picture(np.asarray(_load(image, layout))[..., None], layout, profile))


def _first_page(file: BinaryIO) -> tuple[Any, _Layout]:
    file.seek(0)
    try:
        with foreign_code():
            # The flags stop it from reading every page of a microscope's file as it opens it.
            stored = tifffile.TiffFile(file, name="picture", is_lsm=False, is_ndpi=False, is_scanimage=False)
            page: Any = stored.pages.first
            reduced = [bool(other.aspage().is_reduced) for other in islice(stored.pages, _MOST_THUMBNAILS)]
            is_volume = page.imagedepth != 1
            layout = _Layout(
                height=int(page.imagelength),
                width=int(page.imagewidth),
                samples=int(page.samplesperpixel),
                bits=int(np.max(page.bitspersample)),
                number_kind=int(page.sampleformat),
                photometric=int(page.photometric),
                in_planes=page.planarconfig == PLANARCONFIG.SEPARATE,
                compression=int(page.compression),
                predictor=int(page.predictor),
                orientation=int(page.tags.valueof(Tag.Orientation, 1)),
                stated_white=int(np.max(page.tags.valueof(Tag.MaxSampleValue, 0))),
                extra=tuple(map(int, page.extrasamples)),
                tile=(int(page.tilelength) or 1, int(page.tilewidth) or 1),
            )
    except UnperturbError as error:
        raise UnperturbError(f"it is a damaged TIFF: {error}") from error
    if is_volume or (len(reduced) > 1 and (reduced[0] or not all(reduced[1:]))):
        raise pillow.several_pictures()
    return page, layout


def _unreadable(layout: _Layout) -> UnperturbError:
    return UnperturbError(
        f"it is {layout}, stored in a way that cannot be read; "
        "save it without compression, with 8 or 16 bits or as 32-bit floats"
    )


def _open_with_pillow(file: BinaryIO, layout: _Layout) -> ImageFile:
    try:
        image = pillow.open_as(TiffImageFile, file)
    except pillow.UnknownFormatError:
        raise _unreadable(layout) from None
    if sorted(image.size) != sorted((layout.height, layout.width)):
        raise UnperturbError("it is a damaged TIFF: it states two sizes")
    return image


def _load(image: ImageFile, layout: _Layout) -> ImageFile:
    """Pillow turns a TIFF upright as it decodes it."""
    # It applies its global limit on pixels only if it has to find the memory itself.
    image.im = Image.new(image.mode, (layout.width, layout.height)).im
    return pillow.load(image)


def _values(file: BinaryIO, page: Any, layout: _Layout) -> NDArray[Any]:
    """As (height, width, samples)."""
    with foreign_code():
        parts = [(int(at), int(length)) for at, length in zip(page.dataoffsets, page.databytecounts, strict=True)]
    end = file.seek(0, 2)
    if not parts or not all(at > 0 and 0 < length <= end - at for at, length in parts):
        raise UnperturbError("it is cut short or damaged")
    if layout.compression in _DEFLATE:
        _check_unpacked_size(file, parts, layout)
    with foreign_code():
        values = page.asarray(squeeze=False, maxworkers=1)
        return np.moveaxis(values[:, 0], 0, 2).reshape(layout.height, layout.width, layout.samples)


def _check_unpacked_size(file: BinaryIO, parts: list[tuple[int, int]], layout: _Layout) -> None:
    """tifffile unpacks without a limit, so a small upload could otherwise fill the memory."""
    pixels = (2 * layout.height + layout.tile[0]) * (layout.width + layout.tile[1])
    room = pixels * layout.samples * layout.bits // 8
    for at, length in parts:
        file.seek(at)
        with foreign_code():
            room -= len(zlib.decompressobj().decompress(file.read(length), room + 1))
        if room < 0:
            raise UnperturbError("it is a damaged TIFF: it holds more pixels than it states")


def _picture(values: NDArray[Any], layout: _Layout, profile: bytes | None) -> Picture:
    dtype = np.uint16 if layout.channels == 1 else np.uint8
    colours = values[..., : layout.channels]
    full = white = 1 if layout.is_float else 2**layout.bits - 1
    # Some programs put the brightest value in this tag, so it counts only if it names a depth, as 4,095 does.
    if layout.stated_white in (2**bits - 1 for bits in range(8, layout.bits)) and not layout.is_float:
        white = layout.stated_white if colours.max() <= layout.stated_white else full
    picture = Picture(scaled(colours, white, dtype), icc_profile=profile)
    if layout.photometric == PHOTOMETRIC.MINISWHITE:
        picture = replace(picture, pixels=~picture.pixels)
    if values.shape[2] == layout.channels or layout.extra == (EXTRASAMPLE.UNSPECIFIED,):
        return picture
    opacity = scaled(values[..., -1], white if values[..., -1].max() <= white else full, dtype)
    if layout.extra == (EXTRASAMPLE.ASSOCALPHA,):  # colours that are multiplied by alpha
        share = np.divide(picture.pixels, np.maximum(opacity, 1)[..., None], dtype=np.float32)
        picture = replace(picture, pixels=scaled(share.clip(0, 1), 1, dtype))
    return replace(picture, alpha=Image.fromarray(opacity))
