"""Reading pictures, as users save them."""

import io
import struct
import subprocess
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import tifffile
from data.public import Model, copy_pictures, read_data, read_picture
from PIL import Image, ImageCms, ImageFile, PngImagePlugin

from unperturb import UnperturbError, evaluate

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RGB = np.ascontiguousarray(skimage.data.chelsea()[::10, ::10])
GREY = np.ascontiguousarray(RGB[..., 1])
DEEP = GREY.astype(np.uint16) * 256 + RGB[..., 0]
# What a file stores under each EXIF orientation, for the upright picture RGB.
STORED = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(RGB, -1),
}


def png(width, height, depth=8, colour=2, rows=b"", key=None):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    if key is not None:
        header += chunk(b"tRNS", np.array(key, ">u2").tobytes())
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def assert_refused(files, folder):
    for number, data in enumerate(files):
        (folder / f"{number}.png").write_bytes(data)
    with pytest.raises(UnperturbError, match=f"Purified 0 pictures .*; {len(files):,} failed"):
        copy_pictures(folder, "--out", folder / "out")


def reread(path, image, **options):
    image.save(path, **options)
    return read_picture(path)


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tiff", ".bmp", ".ppm", ".tga", ".jp2", ".qoi"])
def test_lossless_formats(tmp_path, suffix):
    assert np.array_equal(reread(tmp_path / f"a{suffix}", Image.fromarray(RGB), lossless=True).pixels, RGB)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", [".png", ".webp", ".tiff", ".jpg"])
def test_exif_rotation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100, "subsampling": 0} if suffix == ".jpg" else {"lossless": True}
    picture = reread(tmp_path / f"a{suffix}", Image.fromarray(STORED[orientation]), exif=exif, **options)
    np.testing.assert_allclose(picture.pixels.astype(int), RGB, atol=4 if suffix == ".jpg" else 0)


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", ".jpg"), ("CMYK", ".tif"), ("LAB", ".tif"), ("P", ".gif")])
def test_other_colour_spaces(tmp_path, mode, suffix):
    image = Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE)
    picture = reread(tmp_path / f"a{suffix}", image, **({"quality": 100} if suffix == ".jpg" else {}))
    assert np.abs(picture.pixels.astype(int) - RGB).mean() < 3


def test_one_bit(tmp_path):
    assert np.array_equal(reread(tmp_path / "a.png", Image.fromarray(GREY > 99)).pixels[..., 0], 255 * (GREY > 99))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_16_bit_grey_keeps_its_depth(tmp_path, suffix):
    assert np.array_equal(reread(tmp_path / f"a{suffix}", Image.fromarray(DEEP)).pixels[..., 0], DEEP)


def test_16_bit_colour_big_endian_and_float(tmp_path):
    deep = (RGB.astype(np.uint16) * 257).astype(">u2")
    (tmp_path / "a.png").write_bytes(
        png(*GREY.shape[::-1], 16, rows=b"".join(b"\0" + row.tobytes() for row in deep))
    )
    assert np.array_equal(read_picture(tmp_path / "a.png").pixels, RGB)
    for values, order in [(DEEP, ">"), ((DEEP / 65535).astype(np.float32), "<")]:
        tifffile.imwrite(tmp_path / "a.tif", values, byteorder=order)
        assert np.array_equal(read_picture(tmp_path / "a.tif").pixels[..., 0], DEEP)


@pytest.mark.parametrize("colours", [RGB, GREY])
def test_alpha_and_the_colours_under_it_are_kept(tmp_path, colours):
    pixels = np.dstack([colours, GREY * (GREY > 99)])
    picture = reread(tmp_path / "a.png", Image.fromarray(pixels))
    assert np.array_equal(np.dstack([picture.pixels, picture.alpha]), pixels)


def test_a_palettes_transparent_entry_becomes_alpha(tmp_path):
    image = Image.fromarray(RGB).quantize(8)
    picture = reread(tmp_path / "a.png", image, transparency=3)
    assert np.array_equal(picture.pixels, image.convert("RGB"))
    assert np.array_equal(picture.alpha, 255 * (np.array(image) != 3))


def test_the_colour_profile_is_kept(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert reread(tmp_path / "a.jpg", Image.fromarray(RGB), icc_profile=profile).icc_profile == profile


def test_a_phones_jpeg_with_a_second_frame(tmp_path):
    options = {"format": "MPO", "save_all": True, "append_images": [Image.new("RGB", (4, 4))]}
    assert reread(tmp_path / "a.jpg", Image.fromarray(RGB), **options).pixels.shape == RGB.shape


def test_ambiguous_pictures_are_refused(tmp_path):
    with pytest.raises(UnperturbError, match="several frames"):
        reread(tmp_path / "a.gif", Image.fromarray(GREY), save_all=True, append_images=[Image.fromarray(~GREY)])
    with pytest.raises(UnperturbError, match="white is unknown"):
        reread(tmp_path / "a.tif", Image.fromarray(GREY.astype(np.float32)))


def test_the_command_takes_a_phones_largest_jpeg_whatever_pillows_limit(tmp_path):
    Image.new("L", (16320, 12240), 128).save(tmp_path / "largest.jpg")
    data = bytearray(saved(RGB, "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 30000, 30000)
    (tmp_path / "vast.jpg").write_bytes(data)
    words = "-m unperturb purify largest.jpg vast.jpg --out out --method jpeg --size 64"
    done = subprocess.run([sys.executable, *words.split()], cwd=tmp_path, capture_output=True, text=True)
    (written,) = (tmp_path / "out").iterdir()
    assert (written.stem, np.unique(Image.open(written)).tolist()) == ("largest", [128])
    assert "limit of 200,000,000 pixels" in done.stderr


def test_the_pixel_limit_is_read_from_the_header(tmp_path):
    """These files hold no pixels, so decoding them would fail in another way. The first is a phone's largest."""
    path = tmp_path / "a.png"
    path.write_bytes(png(16320, 12240))
    with pytest.raises(UnperturbError, match="truncated"):
        read_picture(path)
    for size in [(20000, 10001), (100_001, 1)]:
        path.write_bytes(png(*size))
        with pytest.raises(UnperturbError, match="limit of 200,000,000 pixels"):
            read_picture(path)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif", ".gif"])
def test_a_truncated_file_is_an_error(tmp_path, suffix):
    Image.fromarray(RGB).save(path := tmp_path / f"whole{suffix}")
    assert read_picture(path).pixels.shape == RGB.shape
    data = path.read_bytes()
    path.unlink()
    assert_refused([data[: len(data) * percent // 100] for percent in range(0, 91, 2)], tmp_path)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def interrupted(image, file, *_, **__):
        file.write(b"new")
        raise KeyboardInterrupt

    Image.fromarray(RGB).save(tmp_path / "a.png")
    (out := tmp_path / "out").mkdir()
    (out / "a.png").write_bytes(b"old")
    monkeypatch.setattr(Image.Image, "save", interrupted)
    with pytest.raises(UnperturbError, match="Stopped"):
        copy_pictures(tmp_path / "a.png", "--out", out, "--overwrite")
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {"a.png": b"old"}


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK", "P"])
def test_a_rotated_uncompressed_tiff(tmp_path, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = Image.fromarray(RGB).convert(mode)
    turned = reread(tmp_path / "a.tif", upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert np.array_equal(turned.pixels, reread(tmp_path / "b.tif", upright).pixels)


def test_tiffs_from_scanners_and_cameras(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", ~DEEP, photometric="miniswhite")
    assert np.array_equal(read_picture(tmp_path / "a.tif").pixels[..., 0], DEEP)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(RGB)
        file.write(RGB[::4, ::4], subfiletype=1)
    assert np.array_equal(read_picture(tmp_path / "a.tif").pixels, RGB)
    with pytest.raises(UnperturbError, match="convert it to PNG"):
        read_picture((tmp_path / "a.tif").rename(tmp_path / "a.NEF"))
    planes = RGB.transpose(2, 0, 1).astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate")
    assert np.array_equal(read_picture(tmp_path / "a.tif").pixels, RGB)


def test_faulty_metadata_does_not_cost_the_picture(tmp_path):
    image = Image.fromarray(RGB)
    assert np.array_equal(reread(tmp_path / "a.png", image, exif=b"Exif\0\0garbage!").pixels, RGB)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, b"damaged"):
        assert np.array_equal(reread(tmp_path / "a.tif", image.convert("CMYK"), icc_profile=profile).pixels, RGB)
    with pytest.warns(UserWarning, match="profile of over 1 MB"):
        assert np.array_equal(reread(tmp_path / "a.tif", image, icc_profile=bytes(2_000_000)).pixels, RGB)


def saved(pixels, format, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def rows_of(values):
    return b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)


# The files in heif/ hold this picture. heif/make.py writes them.
HEIF = Path(__file__).parent / "heif"
_DOWN, _ACROSS = np.mgrid[:32, :48]
RAMPS = np.dstack([_ACROSS * 5, _DOWN * 8, 255 - _ACROSS * 5])


@pytest.mark.parametrize("name", ["turned", "ten-bit", "ten-bit-grey", "alpha"])
def test_heif(name, monkeypatch):
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)  # imageio registers it
    picture = read_picture(HEIF / f"{name}.heic")
    pixels, expected = (picture.pixels / 257, RAMPS[..., :1]) if "grey" in name else (picture.pixels, RAMPS)
    np.testing.assert_allclose(pixels, expected, atol=4)
    assert pixels.shape == expected.shape
    assert (picture.icc_profile is not None, picture.alpha is not None) == (name == "turned", name == "alpha")
    if name == "alpha":
        np.testing.assert_allclose(picture.alpha, RAMPS[..., 1], atol=4)
    assert "HEIF" not in Image.OPEN


def test_heif_with_colours_that_cannot_be_carried_over():
    with pytest.warns(UserWarning, match="HDR"):
        read_picture(HEIF / "hdr.heic")


def test_avif_is_not_taken_for_heif():
    data = saved(RGB, "AVIF", quality=100)
    assert read_picture(data[:8] + b"mif1" + data[12:]).pixels.shape == RGB.shape


def test_twelve_bit_tiffs():
    ramp = np.tile(np.linspace(0, 4095, 32).astype(np.uint16), (2, 1))
    packed = int("".join(f"{value:012b}" for value in ramp.flat), 2).to_bytes(96)
    tags = {256: 32, 257: 2, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 2, 279: 96}
    index = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    narrow = b"II*\0" + struct.pack("<I", 104) + packed + struct.pack("<H", len(tags)) + index + bytes(4)
    white = [(281, "H", 1, 4095)]
    for data in (narrow, tiff(ramp, extratags=white)):
        np.testing.assert_allclose(read_picture(data).pixels[..., 0], ramp / 4095 * 65535, atol=0.51)
    colour = tiff(np.rint(RGB / 255 * 4095).astype(np.uint16), photometric="rgb", extratags=white)
    assert np.array_equal(read_picture(colour).pixels, RGB)
    with pytest.warns(UserWarning, match="nearly black"):
        assert np.array_equal(read_picture(tiff(ramp)).pixels[..., 0], ramp)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "compression": "zlib"}, {"tile": (16, 16)}])
def test_float_tiffs(dtype, options):
    turned = {"extratags": [(274, "H", 1, 6)], **options}
    assert np.array_equal(
        read_picture(tiff((STORED[6] / 255).astype(dtype), photometric="rgb", **turned)).pixels, RGB
    )
    grey = read_picture(tiff((GREY / 255).astype(dtype), **options)).pixels[..., 0]
    np.testing.assert_allclose(grey / 257, GREY, atol=0.1)


def test_deep_grey_tiffs_with_lzw():
    for values in (DEEP, (DEEP / 65535).astype(np.float32)):
        assert np.array_equal(read_picture(saved(values, "TIFF", compression="tiff_lzw")).pixels[..., 0], DEEP)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (GREY.astype("i1"), {}, "8-bit signed integers"),
        (GREY.astype("i2"), {}, "16-bit signed integers"),
        (GREY.astype("i4"), {}, "32-bit signed integers"),
        (RGB.astype("u4"), {"photometric": "rgb"}, "32-bit integers"),
        (GREY.astype("c8"), {}, "complex"),
        (RGB.astype("f4"), {"photometric": "rgb"}, "floating-point values span"),
        (GREY * np.nan, {}, "floating-point values span"),
        (RGB / 255, {"photometric": "rgb", "compression": "lzma"}, "64-bit floats, stored in a way"),
        (np.stack([GREY, GREY]), {}, "several frames"),
    ],
)
def test_tiffs_that_are_refused_by_name(values, options, message):
    with pytest.raises(UnperturbError, match=message):
        read_picture(tiff(values, **options))


def test_a_tiff_may_not_unpack_to_more_than_it_states():
    data = tiff(iter([zlib.compress(bytes(10**6))]), shape=(4, 4), dtype="f4", compression="zlib")
    with pytest.raises(UnperturbError, match="more pixels than it states"):
        read_picture(data)


@pytest.mark.parametrize(
    "layout",
    [{"shape": (14_000, 14_000), "rowsperstrip": 14_000}, {"shape": (16, 16), "tile": (12_800, 12_800)}],
    ids=["picture", "tile"],
)
def test_a_deep_tiff_that_would_take_gigabytes_is_refused_from_its_header(layout):
    data = tiff(iter([zlib.compress(bytes(8))]), dtype="f8", compression="zlib", **layout)
    with pytest.raises(UnperturbError, match="unpacks to over 600 MB"):
        read_picture(data)


def test_a_png_with_large_metadata():
    def with_xmp(packed):
        text = PngImagePlugin.PngInfo()
        text.add_itxt("XML:com.adobe.xmp", " " * 3_000_000 + 'tiff:Orientation="6"', zip=packed)
        return saved(STORED[6], "PNG", pnginfo=text)

    assert np.array_equal(read_picture(with_xmp(packed=False)).pixels, RGB)
    for data in (with_xmp(packed=True), saved(RGB, "PNG", icc_profile=bytes(2_000_000))):
        with pytest.raises(UnperturbError, match="metadata unpacks to over 1 MB"):
            read_picture(data)


def test_transparency_at_16_bits():
    size, pair = GREY.shape[::-1], np.dstack([DEEP, ~DEEP])
    with_alpha = png(*size, 16, 4, rows_of(pair))
    for data, alpha in [
        (with_alpha, ~DEEP),
        (tiff(pair, photometric="minisblack", extrasamples=["unassalpha"]), ~DEEP),
        (png(*size, 16, 0, rows_of(DEEP), key=DEEP[0, 0]), 65535 * (DEEP[0, 0] != DEEP)),
    ]:
        picture = read_picture(data)
        assert np.array_equal(np.dstack([picture.pixels, picture.alpha]), np.dstack([DEEP, alpha]))
    colours = np.array([[[0x1234] * 3, [0x1235] * 3, [0x3434] * 3]])
    with pytest.raises(UnperturbError, match="16 bits and a transparent colour"):
        read_picture(png(3, 1, 16, 2, rows_of(colours), key=colours[0, 0]))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
@pytest.mark.parametrize("pixels", [RGB, GREY], ids=["rgb", "grey"])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(pixels, options, tmp_path):
    """The comment stands for a preview, whose end marker is not the picture's."""
    data = saved(pixels, "JPEG", quality=90, comment=b"\xff\xd9", **options)
    whole, bare = read_picture(data).pixels, [data[:-1], data[:-2], data[:-2] + bytes(100)]
    accepted, refused = ([], bare) if "progressive" in options else (bare, [])
    for file in (*accepted, data + b"trailer" + bytes(100)):
        assert np.array_equal(read_picture(file).pixels, whole)
    lengths = [*range(0, len(data) - 40, 7), *range(len(data) - 40, len(data) - 6)]
    assert_refused([*refused, *(data[:length] + end for length in lengths for end in (b"", bytes(5000)))], tmp_path)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("faulty_tag", [0x010F, 0x0131], ids=["before", "after"])
def test_faulty_exif_issues_no_warning_and_still_turns(format, faulty_tag, tmp_path):
    entries = sorted([struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0), struct.pack(">HHII", faulty_tag, 2, 500, 9000)])
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 3) + b"".join(entries)
    (tmp_path / "a.jpg").write_bytes(saved(STORED[6], format, exif=exif))
    assert read_data(tmp_path).images[0].shape[1:] == GREY.shape


def test_the_hosts_settings_are_not_changed(monkeypatch, tmp_path):
    files = [saved(RGB, format) for format in ("PNG", "JPEG", "TIFF", "BMP")]
    for number, data in enumerate([*files, saved(RGB, "TIFF", compression="tiff_lzw")]):
        (tmp_path / f"{number}.png").write_bytes(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**4)
    filters, seen, load = warnings.filters, set(), ImageFile.ImageFile.load

    def watched(image):
        seen.add((Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, warnings.filters is filters))
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", watched)
    assert evaluate(tmp_path, Model(None, 2), ["none"], [])["data"]["count"] == 5
    assert seen == {(10**4, False, True)}


def test_a_bug_of_ours_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(np, "atleast_3d", lambda *_: {}["bug"])
    with pytest.raises(KeyError):
        read_picture(saved(RGB, "PNG"))
