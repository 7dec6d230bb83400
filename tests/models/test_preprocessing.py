"""What a network is given, against what its own library would give it."""

import copy
import pickle
import shutil
from pathlib import Path

import pytest
import skimage.data
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torchvision.transforms.functional import to_tensor

from unperturb import UnperturbError, load_classifier

pytestmark = [pytest.mark.usefixtures("scratch_folder"), pytest.mark.filterwarnings("ignore")]
# Wide, tall, square and small. Between them, the margins of a crop are even, and odd in both ways of rounding.
PHOTOS = [
    Image.fromarray(skimage.data.chelsea()).resize(size) for size in [(71, 48), (50, 101), (45, 45), (23, 19)]
]
SQUARE, EDGE = {"height": 32, "width": 32}, {"shortest_edge": 32}
BACKBONE = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}
IMAGENET = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def assert_same_input(model, network, theirs):
    """Up to the library's rounding to 8 bits. A shift of one pixel, or another filter, changes more."""
    seen = []
    network.register_forward_pre_hook(
        lambda _, given, named: seen.extend(given or [named["pixel_values"]]), with_kwargs=True
    )
    level = (theirs(Image.new("RGB", (32, 32), "white")) - theirs(Image.new("RGB", (32, 32)))).max() / 255
    for photo in PHOTOS:
        model(image := to_tensor(photo)[None].requires_grad_())
        ours, expected = seen.pop(), theirs(photo)
        assert ours.shape == expected.shape
        assert (ours - expected).abs().mean() < 0.4 * level, photo.size
        assert torch.autograd.grad(ours.sum(), image)[0].any()


def resnet(**settings):
    network = transformers.ResNetForImageClassification(transformers.ResNetConfig(**BACKBONE, **settings)).eval()
    network.save_pretrained("model")
    return network


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Bit", {}),
        ("Bit", {"do_resize": False}),
        ("Bit", {"do_center_crop": False}),
        ("Bit", {"do_resize": False, "do_center_crop": False}),
        ("Bit", {"size": {"shortest_edge": 24}}),
        ("Bit", {"size": {"shortest_edge": 40}, "crop_size": {"height": 24, "width": 36}}),
        ("Bit", {"size": {"height": 40, "width": 26}}),
        ("Bit", {"size": EDGE | {"longest_edge": 45}, "do_center_crop": False}),
        ("Bit", {"size": {"max_height": 32, "max_width": 40}, "do_center_crop": False}),
        (
            "Bit",
            {
                "size": {"max_height": 32, "max_width": 32},
                "do_center_crop": False,
                "do_pad": True,
                "pad_size": SQUARE,
            },
        ),
        ("Bit", {"do_rescale": False}),
        ("Bit", {"do_normalize": False}),
        ("Bit", {"do_rescale": False, "do_normalize": False}),
        ("Bit", {"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1}),
        *(("Bit", {"resample": resample}) for resample in range(3)),
        ("ViT", {"size": {"height": 24, "width": 40}, "do_center_crop": False}),
        ("ConvNext", {"crop_pct": 0.8, "do_center_crop": False}),
        ("PoolFormer", {"crop_pct": 0.8}),
        ("MobileViT", {"do_flip_channel_order": True}),
        ("MobileViT", {"do_flip_channel_order": False}),
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "include_top": True}),
        ("DPT", {"size": SQUARE, "keep_aspect_ratio": True, "ensure_multiple_of": 8, "do_center_crop": False}),
    ],
    ids=str,
)
def test_a_transformers_processor(family, settings):
    processor = getattr(transformers, f"{family}ImageProcessor")(**{"size": EDGE, "crop_size": SQUARE} | settings)
    resnet()
    processor.save_pretrained("model")
    model = pickle.loads(pickle.dumps(load_classifier("model")))
    assert_same_input(
        model, model.network.network.model, lambda x: processor(x, return_tensors="pt").pixel_values.float()
    )


def test_a_model_that_sees_whole_images_is_attacked_on_them():
    resnet()
    transformers.BitImageProcessor(size=EDGE, do_center_crop=False).save_pretrained("model")
    assert load_classifier("model").resize(torch.rand(1, 3, 48, 96)).shape[2:] == (32, 64)
    assert load_classifier("model").resize(torch.rand(1, 3, 1, 50_000)).shape[2:].numel() < 40_000
    assert load_classifier("model,size=24").resize(torch.rand(1, 3, 48, 96)).shape[2:] == (24, 24)


def test_a_grey_model_is_given_one_channel():
    network, images = resnet(num_channels=1), torch.rand(2, 1, 32, 32)
    transformers.ViTImageProcessor(size=SQUARE, image_mean=[0.5], image_std=[0.5]).save_pretrained("model")
    torch.testing.assert_close(load_classifier("model")(images), network(2 * images - 1).logits)


def test_what_cannot_be_reproduced_is_refused_by_name_unless_a_size_is_given():
    resnet()
    transformers.DPTImageProcessor(size={"height": 20, "width": 20}, do_pad=True, size_divisor=32).save_pretrained(
        "model"
    )
    assert load_classifier("model,size=32").resize(torch.rand(1, 3, 9, 20)).shape[2:] == (32, 32)
    with pytest.raises(UnperturbError, match=r"do_pad.*size=224"):
        load_classifier("model")


def test_a_folder_without_a_processor_is_told_what_it_expects():
    network, images = resnet(), torch.rand(2, 3, 20, 30)
    with pytest.raises(UnperturbError, match=r"no preprocessor_config\.json.*mean="):
        load_classifier("model,size=32")
    torch.testing.assert_close(load_classifier("model,mean=imagenet")(images), network(IMAGENET(images)).logits)
    sized = load_classifier("model,size=20,mean=0.5,std=0.5")
    torch.testing.assert_close(sized(images), network(2 * images[..., 5:25] - 1).logits)
    resnet(image_size=24)
    assert load_classifier("model,mean=0").resize(images).shape[2:] == (24, 24)


def save_timm(**settings):
    network = timm.create_model("test_resnet", num_classes=3)
    network.pretrained_cfg = network.pretrained_cfg | {"input_size": (3, 32, 32), "crop_pct": 0.875} | settings
    timm.models.save_for_hf(network, "model", safe_serialization=True)
    return network


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"crop_mode": mode, "input_size": size, "crop_pct": share}
            for mode in ("center", "squash", "border")
            for size, share in [((3, 32, 32), 0.875), ((3, 24, 48), 0.9), ((3, 40, 24), 1.0), ((3, 32, 32), 1.15)]
        ),
        *({"interpolation": name} for name in ("nearest", "bilinear", "box", "hamming", "lanczos")),
        {"mean": (0.3,), "std": (0.2,)},
    ],
    ids=str,
)
def test_a_timm_transform(settings):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(save_timm(**settings)))
    model = load_classifier("model")
    assert_same_input(model, model.network.network, lambda photo: transform(photo)[None])


def test_an_unknown_filter_is_refused():
    save_timm(interpolation="random")
    with pytest.raises(UnperturbError, match=r"interpolation must be .*'random'"):
        load_classifier("model")


def test_a_transformers_segmentation_model_keeps_its_output():
    sizes = {"num_encoder_blocks": 1, "depths": [1], "hidden_sizes": [8], "decoder_hidden_size": 8, "num_labels": 3}
    network = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(**sizes)).eval()
    network.save_pretrained("model")
    transformers.SegformerImageProcessor(size=SQUARE).save_pretrained("model")
    model, images = load_classifier("model"), torch.rand(2, 3, 32, 32)
    found, expected = model(images), network(IMAGENET(images))
    assert (model.task, len(model.labels), type(found)) == ("segment", 3, type(expected))
    torch.testing.assert_close(found.logits, expected.logits)


def test_a_torchvision_segmentation_model_sees_the_whole_image(monkeypatch):
    name, weights = (
        "lraspp_mobilenet_v3_large",
        torchvision.models.segmentation.LRASPP_MobileNet_V3_Large_Weights.DEFAULT,
    )
    network = torchvision.models.get_model(name, weights_backbone=None).eval()
    torch.save(network.state_dict(), "weights.pt")
    monkeypatch.setenv("TORCH_HOME", ".")
    Path("hub/checkpoints").mkdir(parents=True)
    shutil.copy("weights.pt", Path("hub/checkpoints", Path(weights.url).name))
    image = to_tensor(PHOTOS[0])[None]
    given = weights.transforms()(image)
    for spec in (f"torchvision/{name}", f"weights.pt,arch={name}"):
        model = copy.deepcopy(load_classifier(spec))
        assert (model.task, model.labels[8]) == ("segment", "cat")
        torch.testing.assert_close(model.network_input(image), given)
        torch.testing.assert_close(model(image), network(given))


@pytest.mark.parametrize("family", ["Detr", "ConditionalDetr", "DeformableDetr"])
@pytest.mark.parametrize(
    "settings",
    [{"size": EDGE | {"longest_edge": 45}}, {"size": {"max_height": 32, "max_width": 32}, "pad_size": SQUARE}],
    ids=["plain", "padded"],
)
def test_a_detr_finds_its_processors_likeliest_box(family, settings):
    sizes = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "num_feature_levels": 1,
        "encoder_ffn_dim": 16,
        "decoder_ffn_dim": 16,
    }
    backbone = transformers.ResNetConfig(**BACKBONE, out_features=["stage2"])
    config = getattr(transformers, f"{family}Config")(
        backbone_config=backbone, num_queries=4, num_labels=30, **sizes
    )
    network = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    network.save_pretrained("model")
    processor.save_pretrained("model")
    photo = PHOTOS[0].resize((32, 20) if "pad_size" in settings else (45, 30))  # which neither resamples
    (expected,) = processor.post_process_object_detection(
        network(**processor(photo, return_tensors="pt")), threshold=0
    )
    model = load_classifier("model")
    (found,), best = model(to_tensor(photo)[None]), expected["scores"].argmax()
    ours = found[found[:, 5].argmax()]
    assert (model.task, ours[4]) == ("detect", expected["labels"][best])
    theirs = expected["boxes"][best], expected["scores"][best]
    torch.testing.assert_close((ours[:4], ours[5].sigmoid()), theirs, atol=1e-3, rtol=0)
