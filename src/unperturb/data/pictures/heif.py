"""HEIC and HEIF photos, as phones take them."""

from typing import BinaryIO

from PIL import Image

from unperturb.data.pictures.levels import from_pillow
from unperturb.data.pictures.picture import Header, Picture, Shape, check_size
from unperturb.errors import UnperturbError, foreign_code, is_out_of_memory, require_extra, warn

_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1"}
# The codes of ITU-T H.273 for wide colour (BT.2020, P3) and for high dynamic range (PQ, HLG).
_WIDE_PRIMARIES, _HDR_CURVES = (9, 11, 12), (16, 18)


def is_heif(start: bytes) -> bool:
    """AVIF has the same container, and is Pillow's."""
    brands = {start[at : at + 4] for at in range(8, min(len(start), int.from_bytes(start[:4])), 4)}
    return start[4:8] == b"ftyp" and start[8:12] in _BRANDS and brands.isdisjoint({b"avif", b"avis"})


def open_heif(file: BinaryIO) -> Header:
    """The primary picture. libheif turns it upright, and its EXIF only repeats that turn."""
    require_extra("heic", "pillow_heif", feature="reading a HEIC photo")
    import pillow_heif

    try:
        with foreign_code():
            pictures = pillow_heif.open_heif(file, convert_hdr_to_8bit=True)
            primary = pictures[pictures.primary_index]
    except UnperturbError as error:
        if is_out_of_memory(error):
            raise
        raise UnperturbError(f"it is a damaged or unusual HEIF file: {error}") from error
    width, height = primary.size
    check_size(height, width)

    def decode() -> Picture:
        with foreign_code():
            primary.load()
            image = Image.frombytes(primary.mode, primary.size, primary.data, "raw", primary.mode, primary.stride)
        if image.mode in ("RGBa", "La"):  # colours that are multiplied by alpha
            image = image.convert(image.mode.upper())
        image.info["icc_profile"] = primary.info.get("icc_profile")
        codes = primary.info.get("nclx_profile", {})
        if codes.get("color_primaries") in _WIDE_PRIMARIES or codes.get("transfer_characteristics") in _HDR_CURVES:
            warn("a HEIF photo has wide or HDR colours but no colour profile to copy, so it will look paler")
        return from_pillow(image)

    return Header("HEIF", Shape(3 if primary.mode.startswith("RGB") else 1, height, width), decode)
