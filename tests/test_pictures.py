import struct
import zlib

import numpy as np
import pytest
import skimage.data
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from unperturb import UnperturbError
from unperturb.files import atomic_write
from unperturb.pictures.codec import read_picture, read_shape, write_picture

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


def png(width, height, depth=8, colour=2, rows=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def reread(path, image, **options):
    image.save(path, **options)
    picture = read_picture(path)
    assert read_shape(path).channels == picture.pixels.shape[2]
    return picture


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
    write_picture(reread(tmp_path / f"a{suffix}", Image.fromarray(DEEP)), tmp_path / "b.png")
    assert np.array_equal(Image.open(tmp_path / "b.png"), DEEP)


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
    write_picture(reread(tmp_path / "a.png", Image.fromarray(pixels)), tmp_path / "b.png")
    assert np.array_equal(Image.open(tmp_path / "b.png"), pixels)


def test_a_palettes_transparent_entry_becomes_alpha(tmp_path):
    image = Image.fromarray(RGB).quantize(8)
    picture = reread(tmp_path / "a.png", image, transparency=3)
    assert np.array_equal(picture.pixels, image.convert("RGB"))
    assert np.array_equal(picture.alpha, 255 * (np.array(image) != 3))


def test_the_colour_profile_is_kept(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    write_picture(reread(tmp_path / "a.jpg", Image.fromarray(RGB), icc_profile=profile), tmp_path / "b.png")
    assert Image.open(tmp_path / "b.png").info["icc_profile"] == profile


def test_a_phones_jpeg_with_a_second_frame(tmp_path):
    options = {"format": "MPO", "save_all": True, "append_images": [Image.new("RGB", (4, 4))]}
    assert reread(tmp_path / "a.jpg", Image.fromarray(RGB), **options).pixels.shape == RGB.shape


def test_ambiguous_pictures_are_refused(tmp_path):
    with pytest.raises(UnperturbError, match="several frames"):
        reread(tmp_path / "a.gif", Image.fromarray(GREY), save_all=True, append_images=[Image.fromarray(~GREY)])
    with pytest.raises(UnperturbError, match="white is unknown"):
        reread(tmp_path / "a.tif", Image.fromarray(GREY.astype(np.float32)))


def test_the_pixel_limit_is_read_from_the_header(tmp_path):
    """These files hold no pixels, so decoding them would fail in another way."""
    path = tmp_path / "a.png"
    path.write_bytes(png(16320, 12240))
    assert read_shape(path) == (3, 12240, 16320)
    for size in [(20000, 10001), (100_001, 1)]:
        path.write_bytes(png(*size))
        with pytest.raises(UnperturbError, match="limit of 200,000,000 pixels"):
            read_picture(path)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif", ".gif"])
@given(st.floats(0, 0.9))
def test_a_truncated_file_is_an_error(tmp_path_factory, suffix, share):
    path = tmp_path_factory.getbasetemp() / f"cut{suffix}"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UnperturbError):
        read_picture(path)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def interrupted():
        with atomic_write(tmp_path / "a") as file:
            file.write(b"new")
            raise KeyboardInterrupt

    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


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
    with pytest.raises(UnperturbError, match="separate planes"):
        read_picture(tmp_path / "a.tif")


def test_faulty_metadata_does_not_cost_the_picture(tmp_path):
    image = Image.fromarray(RGB)
    assert np.array_equal(reread(tmp_path / "a.png", image, exif=b"Exif\0\0garbage!").pixels, RGB)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, b"damaged"):
        assert np.array_equal(reread(tmp_path / "a.tif", image.convert("CMYK"), icc_profile=profile).pixels, RGB)
    write_picture(reread(tmp_path / "a.tif", image, icc_profile=bytes(2_000_000)), tmp_path / "b.png")
    assert np.array_equal(read_picture((tmp_path / "b.png").read_bytes()).pixels, RGB)
