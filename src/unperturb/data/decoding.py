"""From a picture file to upright grey or RGB pixels, shrunk if need be.
Pillow does the work, with tifffile for deep TIFFs and pillow-heif for phones. The code here covers the cases in
which they would give a wrong picture without saying so. It changes none of their settings, and is safe in threads.
So a Python program must raise `PIL.Image.MAX_IMAGE_PIXELS` for the largest photos, as the command line does.

A picture may be JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF, JPEG 2000, PNM, TGA or QOI, of up to 200 megapixels. HEIC
needs the extra `heic`, whose wheels hold libraries under the LGPL and the GPL, and its HDR is not tone-mapped.
Animations, several pages and camera raw files are refused.

Deep grey keeps 16 bits. Deep colour becomes 8 bits, since the low bits would not survive a purifier's noise.
Palettes, CMYK and Lab become RGB. A colour profile is carried to a purified picture, and EXIF data is not.

A model sees a transparent picture as it looks on white. `purify` purifies the alpha too, since an attack may lie
wholly in it. `screen` also scores the stored colours, which a program that drops the alpha would see, and takes the
higher score. It does the same with clean pictures, so include transparent ones if your honest traffic has them.
"""

import io
import math
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageCms, JpegImagePlugin
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT

from unperturb.data.specs import MAX_PIXELS
from unperturb.errors import UnperturbError, foreign_code, require_extra, summary, warn

MAX_SIDE = 100_000
# Arithmetic leaves floats this far outside [0, 1]. It is a quarter of a grey level.
ROUNDING = 1e-3
# What the files that we write name as their software.
SOFTWARE = "unperturb"

# Pillow knows more, but some of those start other programs (EPS) or are not pictures (HDF5).
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM", "TGA", "QOI")
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
SUFFIXES |= {".mpo", ".heic", ".heif", ".hif"}
_RAW_SUFFIXES = {
    *(".3fr", ".ari", ".arq", ".arw", ".bay", ".cr2", ".cr3", ".crw", ".dcr", ".dcs", ".dng", ".erf", ".fff"),
    *(".gpr", ".iiq", ".k25", ".kdc", ".mdc", ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".ori", ".pef"),
    *(".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
}
UNSUPPORTED_SUFFIXES = {*_RAW_SUFFIXES, ".jxl", ".psd"}

# How a picture starts, for one whose name does not say. TGA has no such mark.
_MAGIC = re.compile(
    rb"(?s)\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF.{4}WEBP|II[*+]\0|MM\0[*+]|BM.{13}\0{3}|qoif|P[1-6f]\s+[#\d]"
    rb"|.{4}ftyp(he[iv].|m[is]f1|avi[fs])|\0\0\0\x0c(jP  |JXL )|\xff\x4f\xff\x51|\xff\x0a|8BPS"
)
# A smaller picture is always decoded whole. A larger one is left this many times as wide as it is wanted, if
# memory allows, since the filter that follows then hides how it was reduced.
_LEAST_REDUCED, _MOST_KEPT, _REDUCING_GAP, _LEAST_SIDE = 2**22, 2**24, 3, 512
# A deep TIFF is decoded whole, and a file of a few megabytes can unpack to five gigabytes.
_MOST_DEEP_BYTES = 3 * MAX_PIXELS

_TOO_LARGE = f"it is over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side"
_SEVERAL = "it has several frames or pages; save each as a picture of its own"
_SAVE_PLAINLY = "save it with 8 or 16 bits, or as floats in [0, 1]"


class TooLargeError(UnperturbError):
    """A picture is past the limits, and may be whole."""


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    def shrunk(self, size: int | None) -> "Shape":
        """The same proportions, with a shorter side of at most `size`."""
        shorter = min(self.height, self.width)
        if size is None or shorter <= size:
            return self
        return Shape(self.channels, round(self.height * size / shorter), round(self.width * size / shorter))


@dataclass(frozen=True)
class Picture:
    """`pixels` is (height, width, 1 or 3), of 8 bits or, if grey, of 16. The rest is carried to the output.

    Attributes:
        alpha: (height, width), of 8 bits or, beside 16-bit grey, of 8 or 16.
        quality: For the format that the picture came in, Pillow's options that compress it as it was.
    """

    pixels: NDArray[np.unsignedinteger]
    alpha: NDArray[np.unsignedinteger] | None = None
    icc_profile: bytes | None = None
    quality: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @property
    def is_transparent(self) -> bool:
        return self.alpha is not None and self.alpha.min() < np.iinfo(self.alpha.dtype).max

    def on_white(self) -> NDArray[Any]:
        """The pixels as a page shows them. A drawing may lie wholly in its alpha, with black all over."""
        if self.alpha is None or not self.is_transparent:
            return self.pixels
        white, shown = np.iinfo(self.pixels.dtype).max, np.empty_like(self.pixels)
        for top in range(0, len(shown), 256):  # so that a photo is never held in floats
            rows = slice(top, top + 256)
            cover = self.alpha[rows, :, None] / np.float32(np.iinfo(self.alpha.dtype).max)
            shown[rows] = np.rint(white - (white - self.pixels[rows]) * cover)
        if shown.min() == white and self.alpha.min() < self.alpha.max():
            raise UnperturbError("it is white on a transparent background; save it on the background that it needs")
        return shown


class Header(NamedTuple):
    """A file that is open and not yet decoded. `shape` may be that before any rotation.

    `decode` is given a factor by which it may reduce the picture, where that saves memory.
    """

    format: str | None
    shape: Shape
    decode: Callable[[int], Picture]
    info: Mapping[Any, Any] = {}


def starts_as_picture(path: Path) -> bool:
    """Raises `OSError` if the file cannot be read."""
    with path.open("rb") as file:
        return _MAGIC.match(file.read(64)) is not None


def read_picture(path: Path | bytes, size: int | None = None) -> Picture:
    """Decode a file, or a file's bytes. A photo that is bound for a shorter side of `size` is reduced too."""
    with open_picture(path) as header:
        factor = reduction(header.shape, size)
        picture = header.decode(factor)
        if (left := factor * max(picture.pixels.shape[:2]) // max(header.shape[1:])) > 1:
            alpha = None if picture.alpha is None else _block_means(picture.alpha, left)
            picture = replace(picture, pixels=_block_means(picture.pixels, left), alpha=alpha)
    # Scanners often put 12 bits in a file of 16 without saying so, and a dark picture looks just the same.
    if picture.pixels.dtype == np.uint16 and 0 < picture.pixels.max() < 4096:
        warn(
            "a 16-bit picture has no value above 4,095, so it is nearly black. If it holds 12 bits or fewer, "
            "scale it first so that white is 65,535"
        )
    return picture


def read_shape(path: Path | bytes) -> Shape:
    with open_picture(path) as header:
        return header.shape


@contextmanager
def open_picture(path: Path | bytes) -> Iterator[Header]:
    """A failure of the system inside the block becomes an `UnperturbError` too."""
    suffix = path.suffix.lower() if isinstance(path, Path) else ""
    try:
        if isinstance(path, Path) and path.exists() and not path.is_file():
            raise UnperturbError("it is not a regular file")
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles one that is rotated.
        with path.open("rb") if isinstance(path, Path) else io.BytesIO(path) as file:
            start = file.read(64)
            # Most raw files would pass for a TIFF of their small preview.
            if suffix in UNSUPPORTED_SUFFIXES and not start.startswith((b"\xff\xd8\xff", b"\x89PNG")):
                kind = "raw camera" if suffix in _RAW_SUFFIXES else suffix
                raise UnperturbError(
                    f"it is skipped, because {kind} files cannot be read; convert it to PNG or JPEG first"
                )
            yield _tiff_header(file) if start.startswith((b"II", b"MM")) else _pillow_header(file, start)
    except (OSError, MemoryError) as error:
        raise UnperturbError(summary(error)) from error


def check_size(height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
        raise TooLargeError(_TOO_LARGE)
    if min(height, width) < 1:
        raise UnperturbError("it is damaged: it has no pixels")


# Reading with Pillow.


class _Jpeg(JpegImagePlugin.JpegImageFile):
    """Reads the first picture, and so passes over the previews and depth maps that phones put behind it."""

    def getexif(self) -> Image.Exif:
        return Image.Exif()  # Pillow looks here for the resolution, and warns if the EXIF is faulty


def _open(file: BinaryIO, start: bytes) -> ImageFile | None:
    """`Image.open`, which leaves Pillow's limit on pixels to the readers that apply it themselves."""
    readers: list[Callable[..., Any]] = []
    if re.match(rb"(?s).{4}ftyp(he[iv].|m[is]f1)(?!.*avi[fs])", start):  # AVIF has the same container
        require_extra("heic", "pillow_heif", feature="reading a HEIC photo")
        from pillow_heif import HeifImageFile

        readers.append(HeifImageFile)
    for name in filter(Image.OPEN.__contains__, _FORMATS):
        reader, accepts = Image.OPEN[name]
        if accepts is None or accepts(start) is True:  # an answer in words says that Pillow lacks the format
            readers.append(_Jpeg if name == "JPEG" else reader)
    for reader in readers:
        file.seek(0)
        with foreign_code(), suppress(SyntaxError):  # how a reader declines a file
            try:
                return reader(file, "")
            except Image.DecompressionBombError:
                if (Image.MAX_IMAGE_PIXELS or 0) >= MAX_PIXELS:
                    raise TooLargeError(_TOO_LARGE) from None
                raise TooLargeError("it is over Pillow's limit: raise PIL.Image.MAX_IMAGE_PIXELS") from None
            except ValueError as error:
                cause = "its metadata unpacks to over 1 MB" if start.startswith(b"\x89PNG") else "unusual"
                raise UnperturbError(f"it is damaged, or {cause}: {summary(error)}") from error
    return None


def _pillow_header(file: BinaryIO, start: bytes) -> Header:
    if (image := _open(file, start)) is None:
        raise UnperturbError("it is damaged, or is not a picture in a format that can be read")
    check_size(image.height, image.width)
    with foreign_code():
        if image.format != "HEIF" and getattr(image, "is_animated", False):  # of HEIF, the primary one is read
            raise UnperturbError(_SEVERAL)
    stored_mode = image.tile[0].args if image.format == "PNG" and image.tile else image.mode

    def decode(factor: int) -> Picture:
        if isinstance(image, _Jpeg):
            scale = min(8, 1 << factor.bit_length() - 1)  # libjpeg itself decodes at a half, a quarter or an eighth
            picture = _from_pillow(_whole_jpeg(image, file, scale), factor // scale)
            picture = replace(picture, quality={"JPEG": _jpeg_quality(image)})
        elif stored_mode == "LA;16B":  # Pillow would make 8-bit colour of it, so take its four bytes as they are
            image.tile = [tile._replace(args="RGBA") for tile in image.tile]
            values = np.asarray(_loaded(image)).view(">u2").astype(np.uint16)
            picture = Picture(values[..., :1].copy(), values[..., 1], _profile_in(image.info.get("icc_profile")))
        elif stored_mode == "RGB;16B" and "transparency" in image.info:  # Pillow would hide the wrong pixels
            raise UnperturbError("it has 16 bits and a transparent colour; save it with an alpha channel instead")
        else:
            picture = _from_pillow(image, factor)
        if image.format == "WEBP":
            picture = replace(picture, quality={"WEBP": {"lossless": _is_lossless_webp(file)}})
        if image.format != "HEIF":  # which libheif has turned already
            return _upright(picture, _orientation(image))
        # These are the codes of ITU-T H.273 for wide colour (BT.2020, P3) and for high dynamic range (PQ, HLG).
        codes = image.info.get("nclx_profile", {})
        if codes.get("color_primaries") in (9, 11, 12) or codes.get("transfer_characteristics") in (16, 18):
            warn("a HEIF photo has wide or HDR colours but no colour profile to copy, so it will look paler")
        return picture

    channels = 1 if stored_mode == "LA;16B" else _channels(image)
    return Header(image.format, Shape(channels, image.height, image.width), decode, image.info)


def _whole_jpeg(image: ImageFile, file: BinaryIO, scale: int) -> ImageFile:
    """Without an end marker, Pillow refuses some whole files, and takes an unfinished download's zeros for pixels.

    So such a file is decoded with three different endings. Only if it is whole do they change nothing.
    A progressive one is always refused, as libjpeg waits for its next scan.
    """

    def drafted(jpeg: ImageFile) -> ImageFile:
        if scale > 1:
            jpeg.draft(None, (jpeg.width // scale, jpeg.height // scale))
        return jpeg

    pixels_start = file.tell()  # a preview before this has an end marker of its own
    file.seek(0)
    data = file.read()
    if data.rfind(b"\xff\xd9", pixels_start) >= 0:
        return drafted(image)
    data = data.rstrip(b"\0") if data.endswith(bytes(16)) else data
    data += b"\0" * data.endswith(b"\xff")  # or else the ending would make a marker of it
    with suppress(UnperturbError), foreign_code():
        first, *others = (drafted(_Jpeg(io.BytesIO(data + end * 16))) for end in (b"\0", b"\xaa", b"\xfe"))
        if all(first.tobytes() == other.tobytes() for other in others):
            return first
    raise UnperturbError("it is truncated: the end of the picture is missing")


def _jpeg_quality(image: _Jpeg) -> dict[str, Any]:
    tables = [[min(max(step, 1), 255) for step in table] for _, table in sorted(image.quantization.items())]
    if image.mode == "CMYK" or not 1 <= len(tables) <= 3:
        return {}
    return {"quality": -1, "qtables": tables, "subsampling": JpegImagePlugin.get_sampling(image)}


def _is_lossless_webp(file: BinaryIO) -> bool:
    """Pillow does not say."""
    file.seek(12)
    while len(chunk := file.read(8)) == 8 and not chunk.startswith((b"VP8 ", b"VP8L")):
        length = int.from_bytes(chunk[4:], "little")
        file.seek(length + length % 2, 1)
    return chunk.startswith(b"VP8L")


def _loaded(image: Image.Image) -> Image.Image:
    with foreign_code():
        image.load()
    return image


def _channels(image: Image.Image) -> int:
    return 1 if Image.getmodebase(image.mode) == "L" else 3


def _from_pillow(image: Image.Image, factor: int) -> Picture:
    profile = _profile_in(_loaded(image).info.get("icc_profile"))
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion would clip these to 255
        values, key = np.asarray(image), image.info.get("transparency")
        alpha = np.uint8(255) * (values != key) if isinstance(key, int) else None
        return Picture(_scaled(values, 1 if image.mode == "F" else 65535, np.uint16)[..., None], alpha, profile)
    if image.mode in ("CMYK", "LAB"):
        return Picture(np.array(to_srgb(_reduced(image, factor), profile)))
    mode, alpha = "L" if _channels(image) == 1 else "RGB", None
    with foreign_code():  # a damaged palette shows only here
        if image.has_transparency_data:
            image = _reduced(image if image.mode == mode + "A" else image.convert(mode + "A"), factor)
            alpha = np.array(image.getchannel("A"))
        else:
            image = _reduced(image if image.mode == mode else image.convert(mode), factor)
        if image.mode != mode:  # or else it would be copied
            image = image.convert(mode)
    return Picture(np.atleast_3d(np.array(image)), alpha, profile)


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode == "CMYK" and profile:
        with suppress(ImageCms.PyCMSError):  # a damaged profile, or one left over from an RGB original
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB").apply(image)
    return image.convert("RGB")


def _profile_in(stored: object) -> bytes | None:
    """A damaged file may hold numbers or text in the profile's place."""
    return stored if isinstance(stored, bytes) else None


def _scaled(values: NDArray[Any], white: int, dtype: type[np.unsignedinteger[Any]]) -> NDArray[Any]:
    """Values from 0 to `white`, spread over the whole range of `dtype`."""
    low, high, top = float(values.min()), float(values.max()), np.iinfo(dtype).max
    if not -ROUNDING <= low <= high <= white + ROUNDING:
        kind = "floating-point values" if values.dtype.kind == "f" else "values"
        raise UnperturbError(f"its {kind} span [{low:g}, {high:g}], so white is unknown; {_SAVE_PLAINLY}")
    if white == top:
        return values.astype(dtype, order="C")
    scaled = np.empty(values.shape, dtype)
    for start in range(0, len(values), 256):  # so that a photo is not copied in floats
        rows = slice(start, start + 256)
        scaled[rows] = np.rint(values[rows].astype(np.float32) * np.float32(top / white)).clip(0, top)
    return scaled


def _orientation(image: Image.Image) -> object:
    """From EXIF or XMP. `ImageOps.exif_transpose` also rewrites the EXIF, which fails on that of many cameras."""
    metadata = Image.Image()
    metadata.info = dict(image.info)
    with suppress(SyntaxError, TypeError, ValueError, struct.error):  # unreadable EXIF counts as upright
        if "exif" in metadata.info:  # if it was cut short, Pillow would give up before it reached the orientation
            metadata.info["exif"] += bytes(1 << 16)
        return metadata.getexif().get(Tag.Orientation)
    return None


def _upright(picture: Picture, orientation: object) -> Picture:
    if orientation not in range(2, 9):
        return picture

    def turned(values: NDArray[Any]) -> NDArray[Any]:
        values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
        down, across = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
        return values[::down, ::across].copy()

    alpha = None if picture.alpha is None else turned(picture.alpha)
    return replace(picture, pixels=turned(picture.pixels), alpha=alpha)


# Reading TIFFs. Pillow decodes the everyday kinds, and tifffile those of scanners and scientific cameras.

_GREYS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
_DEFLATE = (COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE)


def _tiff_header(file: BinaryIO) -> Header:
    file.seek(0)
    with foreign_code():  # in a damaged file, a tag can be of any type
        # The flags stop it from reading every page of a microscope's file as it opens it.
        pages = tifffile.TiffFile(file, name="picture", is_lsm=False, is_ndpi=False, is_scanimage=False).pages
        page: Any = pages.first
        is_thumbnail = [bool(other.aspage().is_reduced) for other in islice(pages, 100)]
        if page.imagedepth != 1 or (len(is_thumbnail) > 1 and (is_thumbnail[0] or not all(is_thumbnail[1:]))):
            raise UnperturbError(_SEVERAL)
        shape = Shape(1 if page.photometric in _GREYS else 3, int(page.imagelength), int(page.imagewidth))
        check_size(shape.height, shape.width)
        check_size(int(page.tilelength) or 1, int(page.tilewidth) or 1)
        tile = int(page.tilelength) * int(page.tilewidth)
        bits, samples, kind = int(np.max(page.bitspersample)), int(page.samplesperpixel), int(page.sampleformat)
        stated_white = int(np.max(page.tags.valueof(Tag.MaxSampleValue, 0)))
        orientation = int(page.tags.valueof(Tag.Orientation, 1))
        # Without the large package imagecodecs, tifffile decodes little else.
        is_plain = page.compression in (COMPRESSION.NONE, *_DEFLATE) and page.predictor in (1, 2)
    is_float, is_rgb = kind == SAMPLEFORMAT.IEEEFP, page.photometric == PHOTOMETRIC.RGB
    numbers = {1: "integers", 2: "signed integers", 3: "floats"}.get(kind, "complex or untyped numbers")
    it_is = f"it is a TIFF of {bits}-bit {numbers}"
    if not is_float and (kind != SAMPLEFORMAT.UINT or bits > 16):
        raise UnperturbError(f"{it_is}, for which white is unknown; {_SAVE_PLAINLY}")
    is_deep_colour = bits == 16 and shape.channels == 3 and page.planarconfig != PLANARCONFIG.SEPARATE
    needs_scaling = is_plain and is_rgb and 0 < stated_white < 65535
    is_everyday = not is_float and (bits <= 8 or (is_deep_colour and not needs_scaling))
    picture_of = partial(_deep_picture, page, bits, stated_white)
    if not is_everyday:
        if not (is_rgb or shape.channels == 1) or samples - shape.channels not in (0, 1):
            raise UnperturbError(f"{it_is} whose {samples} channels are not grey or RGB; save it as RGB")
        if max(shape.height * shape.width, tile) * samples * bits // 8 > _MOST_DEEP_BYTES:
            raise UnperturbError(
                f"{it_is} that unpacks to over {_MOST_DEEP_BYTES // 10**6} MB; save it with 8 bits"
            )
        if is_plain and bits in (16, 32, 64):
            return Header("TIFF", shape, lambda _: _upright(picture_of(_tiff_values(page)), orientation))

    file.seek(0)
    image = _open(file, file.read(4))
    # Pillow takes the floats of a compressed big-endian file in the wrong byte order.
    is_deep_grey = samples == 1 and not (is_float and page.parent.byteorder == ">")
    if image is None or not (is_everyday or (is_deep_grey and image.mode[0] in "IF")):
        raise UnperturbError(
            f"{it_is}, stored in a way that cannot be read; "
            "save it without compression, with 8 or 16 bits or as 32-bit floats"
        )
    if sorted(image.size) != sorted(shape[1:]):
        raise UnperturbError("it is a damaged TIFF: it states two sizes")

    def decode(factor: int) -> Picture:
        """Pillow turns a TIFF upright itself, and applies its global limit only if it has to find the memory."""
        image.im = Image.new(image.mode, (shape.width, shape.height)).im
        return _from_pillow(image, factor) if is_everyday else picture_of(np.asarray(_loaded(image))[..., None])

    return Header("TIFF", Shape(_channels(image), image.height, image.width), decode)


def _tiff_values(page: Any) -> NDArray[Any]:
    """As (height, width, samples). tifffile fills a missing strip with zeros, and unpacks without a limit."""
    file, height, width, samples = page.parent.filehandle, page.imagelength, page.imagewidth, page.samplesperpixel
    with foreign_code():
        strips = list(zip(page.dataoffsets, page.databytecounts, strict=True))
        if not strips or not all(at > 0 and 0 < length <= file.size - at for at, length in strips):
            raise UnperturbError("it is cut short or damaged")
        room = (2 * height + page.tilelength) * (width + page.tilewidth) * samples * page.dtype.itemsize
        for at, length in strips if page.compression in _DEFLATE else ():
            file.seek(at)
            if (room := room - len(zlib.decompressobj().decompress(file.read(length), room + 1))) < 0:
                raise UnperturbError("it is a damaged TIFF: it holds more pixels than it states")
        values = page.asarray(squeeze=False, maxworkers=1)
        return np.moveaxis(values[:, 0], 0, 2).reshape(height, width, samples)


def _deep_picture(page: Any, bits: int, stated_white: int, values: NDArray[Any]) -> Picture:
    channels, dtype = (1, np.uint16) if page.photometric in _GREYS else (3, np.uint8)

    def levels(stored: NDArray[Any]) -> NDArray[Any]:
        if stored.dtype.kind == "f":
            return _scaled(stored, 1, dtype)
        # Some programs put the brightest value in this tag, so it counts only if it names a depth, as 4,095 does.
        is_depth = stated_white in (2**depth - 1 for depth in range(8, bits)) and stored.max() <= stated_white
        return _scaled(stored, stated_white if is_depth else 2**bits - 1, dtype)

    pixels, alpha = levels(values[..., :channels]), None
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels = ~pixels
    if values.shape[2] > channels and page.extrasamples != (EXTRASAMPLE.UNSPECIFIED,):
        alpha = levels(values[..., -1])
        if page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):  # colours that are multiplied by alpha
            pixels = _scaled(np.divide(pixels, np.maximum(alpha, 1)[..., None], dtype="f4").clip(0, 1), 1, dtype)
    return Picture(pixels, alpha, _profile_in(page.tags.valueof(Tag.InterColorProfile)))


# Shrinking.


def check_shrunk_size(size: int | None) -> None:
    if size is not None and size < 1:
        raise UnperturbError(f"--size must be at least 1, not {size}")


def reduction(shape: Shape, size: int | None) -> int:
    """The whole factor by which a picture that is bound for a shorter side of `size` may be reduced first."""
    pixels, shorter = shape.height * shape.width, min(shape[1:])
    if size is None or pixels <= _LEAST_REDUCED:
        return 1
    needed = min(math.ceil(math.sqrt(pixels / _MOST_KEPT)), shorter // size)
    return max(1, needed, shorter // max(_LEAST_SIDE, _REDUCING_GAP * size))


def _reduced(image: Image.Image, factor: int) -> Image.Image:
    """Band by band, since Pillow would copy an image with alpha, and blacken what that hides."""
    if factor == 1:
        return image
    return Image.merge(image.mode, [image.getchannel(band).reduce(factor) for band in image.getbands()])


def _block_means(values: NDArray[Any], side: int) -> NDArray[Any]:
    rows, columns = values.shape[0] // side, values.shape[1] // side
    blocks = values[: rows * side, : columns * side].reshape(rows, side, columns, side, *values.shape[2:])
    return np.rint(blocks.mean((1, 3))).astype(values.dtype)


def read_shrunk(path: Path, size: int | None) -> Picture:
    """Antialiased, to a shorter side of at most `size`. A picture that is small enough is left as it is."""
    picture = read_picture(path, size)
    height, width, channels = picture.pixels.shape
    if size is None:
        return picture
    shape = read_shape(path).shrunk(size)  # the file's own proportions, which reducing may have rounded
    if (shape.height > shape.width) != (height > width):  # it was turned upright
        shape = Shape(channels, shape.width, shape.height)
    if shape[1:] == (height, width):
        return picture

    def resized(plane: NDArray[Any]) -> NDArray[Any]:
        image = Image.fromarray(plane.astype(np.float32, copy=False))
        return np.array(image.resize((shape.width, shape.height), Image.Resampling.BICUBIC))

    def rounded(values: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
        return np.rint(values).clip(0, np.iinfo(like.dtype).max).astype(like.dtype)

    planes = [resized(picture.pixels[..., channel]) for channel in range(channels)]
    if (alpha := picture.alpha) is not None:
        cover = resized(alpha)
        # Weighting by opacity keeps hidden colours from bleeding into the visible edge.
        for channel, plane in enumerate(planes):
            weighted = resized(np.multiply(picture.pixels[..., channel], alpha, dtype=np.float32))
            np.divide(weighted, cover, out=plane, where=cover > 0.5)
        alpha = rounded(cover, alpha)
    return replace(picture, pixels=rounded(np.dstack(planes), picture.pixels), alpha=alpha)
