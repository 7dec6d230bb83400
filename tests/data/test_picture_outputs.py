"""The format and size of what `purify` writes."""

import re
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import tifffile
from data.public import Model, command, copy_pictures, read_picture
from PIL import Image

from unperturb import UnperturbError, load_purifier
from unperturb.integrations import PurifyTransform

pytestmark = [pytest.mark.usefixtures("scratch_folder"), pytest.mark.filterwarnings("error::UserWarning")]

PHOTO = skimage.data.chelsea()
RGB = PHOTO[::10, ::10]
IN, OUT = Path("in"), Path("out")


SEEN = []


def watcher():
    model = Model(None, 2)
    model.register_forward_pre_hook(lambda _, inputs: SEEN.append(inputs[0]))
    return model


def save(name, pixels=RGB, **options):
    IN.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(IN / name, **options)


def purify(format, *flags):
    """What it prints, even if some pictures fail."""
    try:
        return copy_pictures(IN, "--out", OUT, "--format", format, *flags)
    except UnperturbError as error:
        return str(error)


def names(printed):
    return {Path(source).name: Path(target).name for source, target in re.findall(r"(.+)\t(.+)", printed)}


def failures(printed):
    return {Path(source).name: reason for source, reason in re.findall(r"Failed: (.+?): (.+)", printed)}


def test_names():
    for name in ("a.JPEG", "a.png", "b.webp", "b.bmp", "c.jpg", "c.tif"):
        save(name)
    save("d.jpg", format="PNG")
    assert " ".join(names(purify("keep")).values()) == "a.JPEG a.png b.png b.webp c.jpg c.png d.png"
    assert (
        " ".join(names(purify("jpeg")).values())
        == "a.JPEG.jpg a.png.jpg b.bmp.jpg b.webp.jpg c.jpg c.tif.jpg d.jpg"
    )
    assert "--format" in purify("gif")
    assert "--size" in purify("png", "--size", 0)


def test_a_folders_own_pictures_come_first_and_no_link_or_result_is_read_again():
    (IN / "a").mkdir(parents=True)
    save("a/c.png")
    save("b.png")
    (IN / "a/loop").symlink_to(IN.resolve())
    for _ in range(2):
        assert list(names(copy_pictures(IN, "--out", IN / "out"))) == ["b.png", "c.png"]


def test_raw_files_are_named_as_skipped():
    for stem, suffix in [("a", "CR2"), ("b", "orf"), ("c", "rw2")]:
        save(f"{stem}.jpg")
        save(f"{stem}.{suffix}", format="TIFF")
    printed = purify("png")
    assert list(failures(printed)) == ["a.CR2", "b.orf", "c.rw2"]
    assert all("skipped, because raw camera files" in reason for reason in failures(printed).values())
    assert names(printed) == {"a.jpg": "a.jpg.png", "b.jpg": "b.png", "c.jpg": "c.png"}


@pytest.mark.parametrize(("format", "name"), [("jpeg", "a.jpg"), ("webp", "a.webp"), ("keep", "a.jpg")])
def test_only_our_own_files_are_replaced(format, name):
    save("a.jpg", icc_profile=b"profile")
    assert names(purify(format)) == {"a.jpg": name}
    assert Image.open(OUT / name).info["icc_profile"] == b"profile"
    assert "Replacing 1 file" in purify(format)
    with pytest.raises(UnperturbError, match="is an input"):
        copy_pictures(OUT / name, "--out", OUT, "--format", format, "--overwrite")
    Image.fromarray(RGB).save(OUT / name)
    assert "did not write it" in purify(format)


@pytest.mark.parametrize("options", [{"quality": 40}, {"quality": 75}, {"quality": 98, "subsampling": 0}])
def test_a_jpeg_keeps_about_its_size(options):
    save("a.jpg", PHOTO, **options)
    purify("jpeg")
    assert (OUT / "a.jpg").stat().st_size == pytest.approx((IN / "a.jpg").stat().st_size, rel=0.1)


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_the_answer_after_purifying_is_for_the_compressed_pixels(format):
    save("a.png")
    purify(format, "--classifier", f"{__name__}:watcher")
    written = np.asarray(Image.open(next(OUT.iterdir())))
    assert np.array_equal((255 * SEEN[-1][0]).round().permute(1, 2, 0), written)


def test_a_lossless_webp_stays_lossless():
    save("a.webp", pixels := np.dstack([RGB, RGB[..., 0] * (RGB[..., 0] > 150)]), lossless=True, exact=True)
    purify("keep")
    assert np.array_equal(Image.open(OUT / "a.webp"), pixels)


def test_what_a_format_cannot_hold_is_refused():
    save("clear.png", np.dstack([RGB, RGB[..., 0]]))
    save("opaque.png", np.dstack([RGB, np.full_like(RGB[..., 0], 255)]))
    save("deep.png", RGB[..., 0].astype(np.uint16) * 257)
    save("long.png", np.zeros((1, 16_384), np.uint8))
    assert failures(purify("jpeg")).keys() == {"clear.png", "deep.png"}
    assert failures(purify("webp")).keys() == {"deep.png", "long.png"}
    assert np.array_equal(read_picture(OUT / "clear.webp").alpha, RGB[..., 0])


def test_size_is_the_most_that_the_shorter_side_may_be():
    exif = Image.Exif()
    exif[0x0112] = 6
    save("a.png", PHOTO[:40, :60])
    save("b.png", PHOTO[:40, :60], exif=exif)
    save("c.png", PHOTO[:8, :60])
    purify("png", "--size", 10)
    assert [Image.open(OUT / f"{name}.png").size for name in "abc"] == [(15, 10), (10, 15), (60, 8)]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_shrinking_is_antialiased_and_hidden_colours_stay_hidden(dtype):
    white = np.iinfo(dtype).max
    stripes = np.tile(np.array([0, white], dtype), (30, 15))
    save("plain.png", stripes)
    tifffile.imwrite(
        IN / "veiled.tif", np.dstack([stripes] * 2), photometric="minisblack", extrasamples=["unassalpha"]
    )
    plain, veiled = (read_picture(IN / name, "--size", 10) for name in ("plain.png", "veiled.tif"))
    assert plain.pixels.dtype == dtype
    np.testing.assert_allclose(plain.pixels[:, 2:-2] / white, 0.5, atol=0.03)
    assert np.array_equal(veiled.alpha, plain.pixels[..., 0])
    assert (veiled.pixels == white).all()


@pytest.mark.parametrize("name", ["a.jpg", "turned.jpg", "a.png", "deep.png"])
def test_a_photo_that_is_reduced_as_it_is_decoded_is_what_pillow_makes_of_the_whole(name):
    photo, exif = Image.fromarray(PHOTO).resize((2611, 2099), Image.Resampling.BICUBIC), Image.Exif()
    exif[0x0112] = 6 if name == "turned.jpg" else 1
    is_deep = name == "deep.png"
    save(name, np.asarray(photo)[..., 0].astype(np.uint16) * 257 if is_deep else np.asarray(photo), exif=exif)
    expected = np.asarray(photo.resize((124, 100), Image.Resampling.BICUBIC))[..., : 1 if is_deep else 3]
    found = read_picture(IN / name, "--size", 100).pixels / (257 if is_deep else 1)
    assert np.abs(found - np.rot90(expected, -(name == "turned.jpg"))).mean() < 1.2


def test_a_nearly_solid_alpha_is_not_taken_for_a_dark_picture():
    """This denoiser leaves the noise in, so it shows how much there was."""
    alpha = np.random.default_rng(0).integers(232, 236, (32, 32), np.uint8)
    save("veil.png", np.dstack([0 * alpha, alpha]))
    method = "one-shot,sigma=0.1,by_exposure=true"
    command("purify", IN, "--out", OUT, "--method", method, "--denoiser", "small_models:gaussian")
    transformed = PurifyTransform(load_purifier(method, "small_models:gaussian"))(Image.open(IN / "veil.png"))
    assert [np.asarray(each)[..., 1].std() > 5 for each in (Image.open(OUT / "veil.png"), transformed)] == [
        True
    ] * 2


def test_noise_in_the_alpha_is_purified_and_what_is_clear_stays_clear():
    alpha = np.zeros((32, 32), np.uint8)
    alpha[16:] = np.random.default_rng(0).integers(166, 175, (16, 32))
    save("ink.png", np.dstack([0 * alpha, alpha]))
    command("purify", IN, "--out", OUT, "--method", "bit-depth,bits=2")
    assert np.array_equal(np.asarray(Image.open(OUT / "ink.png"))[..., 1], 170 * (alpha > 0))
    transformed = PurifyTransform(load_purifier("bit-depth,bits=2"))(Image.open(IN / "ink.png"))
    assert np.array_equal(np.asarray(transformed)[..., 1], 170 * (alpha > 0))
