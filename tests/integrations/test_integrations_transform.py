"""The torchvision transform."""

import numpy as np
import pytest
import torch
from model_kinds import OwnDenoiser
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import v2

from unperturb import UnperturbError, load_purifier
from unperturb.integrations import PurifyTransform

PIXELS = np.random.default_rng(0).integers(256, size=(5, 7, 4), dtype=np.uint8)
TENSOR = torch.from_numpy(PIXELS[..., :3]).movedim(2, 0)


@pytest.fixture(scope="module")
def negative():
    """A mirrored pair of copies cancels the noise, which leaves exactly the image's negative."""
    return PurifyTransform(load_purifier("one-shot", lambda x, _: -x, copies=2))


@pytest.mark.parametrize(
    ("mode", "result"),
    [("RGB", "RGB"), ("L", "L"), ("RGBA", "RGBA"), ("LA", "LA"), ("P", "RGBA"), ("1", "L"), ("CMYK", "RGB")],
)
def test_a_picture_stays_a_picture_and_its_alpha_is_purified_too(negative, mode, result):
    picture = Image.fromarray(PIXELS).convert(mode)
    picture.info["icc_profile"] = b"profile"
    purified, expected = negative(picture), np.atleast_3d(np.array(picture.convert(result)))
    expected = 255 - expected
    assert (purified.mode, purified.info.get("icc_profile")) == (result, None if mode == "CMYK" else b"profile")
    np.testing.assert_array_equal(np.atleast_3d(purified), expected)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 65535), (np.float32, 1)])
def test_deep_grey_is_not_clipped(negative, dtype, white):
    levels = (PIXELS[..., 0] / 300 * white).astype(dtype)
    purified = np.array(negative(Image.fromarray(levels)))
    assert purified.dtype == dtype
    np.testing.assert_allclose(purified, white - levels, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("leading", [(), (2,), (2, 3), (0,)])
def test_a_tensor_keeps_its_shape_and_dtype(negative, dtype, leading):
    image, expected = (
        v2.functional.to_dtype(each, dtype, scale=True).expand(*leading, -1, -1, -1) for each in (TENSOR, ~TENSOR)
    )
    torch.testing.assert_close(negative(image), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", ["jpeg", "bit-depth", "toys:rounding"])
def test_methods_without_diffusion(method):
    purifier = load_purifier(method)
    expected = (255 * purifier(TENSOR[None] / 255)[0]).round().byte()
    assert torch.equal(PurifyTransform(purifier)(TENSOR), expected)


def test_a_users_module_may_overshoot_and_change_its_input():
    transform, image = PurifyTransform(load_purifier(lambda images: images.add_(2))), TENSOR / 255
    assert (transform(TENSOR) == 255).all()
    assert torch.equal(transform(image), TENSOR / 255 + 2)
    assert torch.equal(image, TENSOR / 255)


def test_only_a_samples_image_changes(negative):
    boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(5, 7))
    target = {"mask": tv_tensors.Mask(TENSOR), "boxes": boxes, "labels": torch.tensor([3]), "name": "cat"}
    for kind in (tv_tensors.Image, tv_tensors.Video):
        image, same = negative(kind(TENSOR[None]), target)
        assert type(image) is kind
        assert torch.equal(image[0], ~TENSOR)
        assert all(same[name] is value for name, value in target.items())


def test_it_composes_on_either_side_of_to_tensor(negative):
    picture = Image.fromarray(PIXELS[..., :3])
    for steps in ([negative, transforms.ToTensor()], [transforms.ToTensor(), negative]):
        torch.testing.assert_close(transforms.Compose(steps)(picture), ~TENSOR / 255)


def test_there_is_a_graph_only_if_the_image_asks_for_one(negative):
    assert not PurifyTransform(load_purifier("one-shot", OwnDenoiser()))(TENSOR / 255).requires_grad
    image = torch.full((3, 4, 4), 0.3, requires_grad=True)
    negative(image).sum().backward()
    torch.testing.assert_close(image.grad, -torch.ones(3, 4, 4))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (PIXELS, "not ndarray"),
        (TENSOR.long(), "not torch.int64"),
        (TENSOR[0], "must have shape"),
        (TENSOR / 64 - 2, "before normalisation"),
        (Image.new("I", (4, 4)), "mode I must be converted"),
    ],
)
def test_mistakes_are_named(negative, image, message):
    with pytest.raises(UnperturbError, match=message):
        negative(image)


@pytest.mark.parametrize("start", ["fork", "forkserver"])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.usefixtures("fork_server")
def test_workers_and_epochs_never_share_noise(tmp_path, start):
    """Even when each epoch starts from the same seed.

    A fork server's workers get the transform pickled, as spawned ones do, and share one import of torch.
    """
    (tmp_path / "grey").mkdir()
    for number in range(4):
        Image.new("RGB", (16, 16), (100, 120, 140)).save(tmp_path / "grey" / f"{number}.png")
    transform = v2.Compose([PurifyTransform(load_purifier(device="cpu")), v2.PILToTensor()])
    folder = datasets.ImageFolder(tmp_path, transform)
    images = [folder[0][0][None]]  # so that the workers start from a purifier that has run
    loader = DataLoader(
        folder,
        num_workers=2,
        multiprocessing_context=start,
        persistent_workers=start != "fork",
        timeout=120,
    )
    for _ in range(2):
        torch.manual_seed(0)
        images += [batch for batch, _ in loader]
    stacked = torch.cat(images)
    assert len(stacked.unique(dim=0)) == 9
    assert (stacked.float().mean((2, 3)) - torch.tensor([100, 120, 140])).abs().max() < 10


def test_big_endian_grey_keeps_its_levels(negative):
    levels = PIXELS[..., 0].astype(np.uint16) * 200
    picture = Image.frombytes("I;16B", (7, 5), levels.astype(">u2").tobytes())
    np.testing.assert_array_equal(negative(picture), 65535 - levels)


def test_a_label_may_come_before_the_image(negative):
    purified = negative({"label": torch.tensor(3), "image": TENSOR})
    assert purified["label"] == 3
    assert torch.equal(purified["image"], 255 - TENSOR)


def test_no_crop_is_silently_left_unpurified(negative):
    for sample in (v2.FiveCrop(3)(TENSOR), (Image.fromarray(PIXELS), TENSOR)):
        with pytest.raises(UnperturbError, match="another image or a mask"):
            negative(sample)
    crops = v2.FiveCrop(3)(v2.ToImage()(TENSOR))
    assert all(torch.equal(after, 255 - before) for before, after in zip(crops, negative(crops), strict=True))
