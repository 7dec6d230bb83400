"""`channels=bgr`, and the order of the numbers in `mean` and `std`."""

import pytest
import torch
from model_kinds import CLASSIFIERS
from torch import nn

from unperturb import UnperturbError, evaluate, load_classifier

pytestmark = [pytest.mark.usefixtures("scratch_folder"), pytest.mark.filterwarnings("ignore")]
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def identity(**free):
    torch.onnx.export(
        nn.Flatten(), (torch.rand(2, 3, 4, 4),), "model.onnx", dynamo=False, input_names=["x"], **free
    )
    return "model.onnx"


@pytest.mark.parametrize("kind", ["cifar10-wrn", "timm-resnet", "transformers", "clip-vit", "cifar-resnet"])
def test_every_kind_of_model_can_be_given_blue_first(kind, tmp_path):
    spec, images = f"{CLASSIFIERS[kind](tmp_path)},mean=0.5,std=0.25", torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(
        load_classifier(f"{spec},channels=bgr")(images), load_classifier(spec)(images.flip(1))
    )


@pytest.mark.parametrize("write", [identity, lambda: identity(dynamic_axes={"x": {2: "h", 3: "w"}})])
def test_a_list_starts_with_blue_and_a_name_follows_the_colours(write):
    spec, images = write(), torch.rand(2, 3, 4, 4)
    caffe = (255 * images.flip(1) - torch.tensor([102, 127.5, 153])[:, None, None]).flatten(1)
    torch.testing.assert_close(
        load_classifier(f"{spec},channels=BGR,mean=[0.4,0.5,0.6],std=1/255")(images), caffe, atol=1e-4, rtol=0
    )
    tried = load_classifier(spec).renormalised([0.4, 0.5, 0.6], [1 / 255] * 3, bgr=True)
    torch.testing.assert_close(tried(images), caffe, atol=1e-4, rtol=0)
    named = ((images - IMAGENET[0]) / IMAGENET[1]).flip(1).flatten(1)
    torch.testing.assert_close(load_classifier(f"{spec},mean=imagenet,channels=bgr")(images), named)


class Means(nn.Flatten):
    labels = ("a", "b", "c")

    def forward(self, x):
        return x.mean((2, 3))


def test_a_factory_takes_the_options_and_keeps_its_labels():
    images, grey = torch.rand(2, 3, 4, 4), torch.rand(2, 1, 4, 4)
    model = load_classifier("test_channels:Means,channels=bgr,mean=[0.1,0.2,0.3],std=1/255")
    expected = 255 * (images.flip(1).mean((2, 3)) - torch.tensor([0.1, 0.2, 0.3]))
    torch.testing.assert_close(model(images), expected, atol=1e-4, rtol=0)
    assert model.labels == Means.labels
    torch.testing.assert_close(load_classifier("test_channels:Means,mean=0.5")(grey), grey.mean((2, 3)) - 0.5)
    report = evaluate(
        (images, expected.argmax(1)), "test_channels:Means,channels=bgr,mean=[0.1,0.2,0.3]", ["none"], ["none"]
    )
    assert report["results"][0]["accuracy"] == 1


@pytest.mark.parametrize(
    ("spec", "message"), [("cifar10-wrn,channels=3", "rgb or bgr"), ("mnist-lenet,channels=bgr", "grey images")]
)
def test_an_order_that_cannot_be_is_refused(spec, message):
    with pytest.raises(UnperturbError, match=message):
        load_classifier(spec)
