"""The format and size of what `purify` writes."""

from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

from unperturb import UnperturbError, load_purifier
from unperturb.data.pictures.codec import as_written, is_our_output, read_picture
from unperturb.data.pictures.picture import Picture, shrink
from unperturb.data.pictures.plan import Failure, make_plan
from unperturb.deploy.folder import FolderJob

pytestmark = [pytest.mark.usefixtures("scratch_folder"), pytest.mark.filterwarnings("error::UserWarning")]

PHOTO = skimage.data.chelsea()
RGB = PHOTO[::10, ::10]
IN, OUT = Path("in"), Path("out")


def save(name, pixels=RGB, **options):
    IN.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(IN / name, **options)


def names(**options):
    return {picture.source.name: picture.name for picture in make_plan([IN], OUT, **options).pictures}


def purify(format, size=None):
    """With so little noise that the pixels stay as they are. Returns why each failed picture failed."""
    job = FolderJob(load_purifier("one-shot", lambda x, sigma: x, sigma=1e-4), None, OUT, 0, size)
    outcomes = job.run(make_plan([IN], OUT, format=format, size=size).pictures)
    return {outcome.source.name: outcome.reason for outcome in outcomes if isinstance(outcome, Failure)}


def test_names():
    for name in ("a.JPEG", "a.png", "b.webp", "b.bmp", "c.jpg", "c.tif"):
        save(name)
    save("d.jpg", format="PNG")
    assert " ".join(names(format="keep").values()) == "a.JPEG a.png b.png b.webp c.jpg c.png d.png"
    assert (
        " ".join(names(format="jpeg").values()) == "a.JPEG.jpg a.png.jpg b.bmp.jpg b.webp.jpg c.jpg c.tif.jpg d.jpg"
    )
    for options in ({"format": "gif"}, {"size": 0}):
        with pytest.raises(UnperturbError, match="must be"):
            names(**options)


def test_raw_files_are_named_as_skipped():
    for stem, suffix in [("a", "CR2"), ("b", "orf"), ("c", "rw2")]:
        save(f"{stem}.jpg")
        save(f"{stem}.{suffix}", format="TIFF")
    failures = make_plan([IN], OUT).failures
    assert [failure.source.name for failure in failures] == ["a.CR2", "b.orf", "c.rw2"]
    assert all("skipped, because raw camera files" in failure.reason for failure in failures)
    assert names() == {"a.jpg": "a.jpg.png", "b.jpg": "b.png", "c.jpg": "c.png"}


@pytest.mark.parametrize(("format", "name"), [("jpeg", "a.jpg"), ("webp", "a.webp"), ("keep", "a.jpg")])
def test_only_our_own_files_are_replaced(format, name):
    save("a.jpg", icc_profile=b"profile")
    assert not purify(format)
    assert is_our_output(OUT / name)
    assert read_picture(OUT / name).icc_profile == b"profile"
    assert make_plan([IN], OUT, format=format).replaced == 1
    with pytest.raises(UnperturbError, match="is an input"):
        make_plan([OUT / name], OUT, format=format, overwrite=True)
    Image.fromarray(RGB).save(OUT / name)
    with pytest.raises(UnperturbError, match="did not write it"):
        names(format=format)


@pytest.mark.parametrize("options", [{"quality": 40}, {"quality": 75}, {"quality": 98, "subsampling": 0}])
def test_a_jpeg_keeps_about_its_size(options):
    save("a.jpg", PHOTO, **options)
    purify("jpeg")
    assert (OUT / "a.jpg").stat().st_size == pytest.approx((IN / "a.jpg").stat().st_size, rel=0.1)
    assert np.array_equal(as_written(read_picture(IN / "a.jpg"), "JPEG").pixels, read_picture(OUT / "a.jpg").pixels)


def test_a_lossless_webp_stays_lossless():
    save("a.webp", pixels := np.dstack([RGB, RGB[..., 0] * (RGB[..., 0] > 150)]), lossless=True, exact=True)
    purify("keep")
    assert np.array_equal(Image.open(OUT / "a.webp"), pixels)


def test_what_a_format_cannot_hold_is_refused():
    save("clear.png", np.dstack([RGB, RGB[..., 0]]))
    save("opaque.png", np.dstack([RGB, np.full_like(RGB[..., 0], 255)]))
    save("deep.png", RGB[..., 0].astype(np.uint16) * 257)
    save("long.png", np.zeros((1, 16_384), np.uint8))
    assert purify("jpeg").keys() == {"clear.png", "deep.png"}
    assert purify("webp").keys() == {"deep.png", "long.png"}
    assert np.array_equal(read_picture(OUT / "clear.webp").alpha, RGB[..., 0])


def test_size_is_the_most_that_the_shorter_side_may_be():
    exif = Image.Exif()
    exif[0x0112] = 6
    save("a.png", PHOTO[:40, :60])
    save("b.png", PHOTO[:40, :60], exif=exif)
    save("c.png", PHOTO[:8, :60])
    assert [picture.shape for picture in make_plan([IN], OUT, size=10).pictures] == [
        (3, 10, 15),
        (3, 10, 15),
        (3, 8, 60),
    ]
    assert not purify("png", 10)
    assert [Image.open(OUT / f"{name}.png").size for name in "abc"] == [(15, 10), (10, 15), (60, 8)]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_shrinking_is_antialiased_and_hidden_colours_stay_hidden(dtype):
    white = np.iinfo(dtype).max
    stripes = np.tile(np.array([0, white], dtype), (30, 15))
    plain = shrink(Picture(stripes[..., None]), 10)
    assert plain.pixels.dtype == dtype
    np.testing.assert_allclose(plain.pixels[:, 2:-2] / white, 0.5, atol=0.03)
    veiled = shrink(Picture(stripes[..., None], Image.fromarray(stripes)), 10)
    assert np.array_equal(veiled.alpha, plain.pixels[..., 0])
    assert (veiled.pixels == white).all()
