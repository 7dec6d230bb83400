import io
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.torch
import skimage.data
import timm
import torch
import torchvision
import transformers
from PIL import Image
from small_models import SHARED, needs_shared
from torchvision.transforms.functional import to_tensor

from unperturb import UnperturbError, load_classifier
from unperturb.deploy.models import predict
from unperturb.models.architectures.classifiers import CifarResNet, WideResNet
from unperturb.models.classifier import Classifier, Preprocessing, class_names
from unperturb.models.paper_classifiers import recognise
from unperturb.models.trained import ClassifierConfig, save_trained

PHOTO = Image.fromarray(skimage.data.chelsea())


def assert_same_model(classifier, network, expected_input):
    """Our preprocessing gives the library's, up to its 8-bit rounding, and our weights are the library's."""
    seen = []
    classifier.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    image = to_tensor(PHOTO)[None].requires_grad_()
    logits = classifier(image)
    assert (seen[0].cpu() - expected_input).abs().mean() < 0.01
    torch.testing.assert_close(logits, network(seen[0].cpu()))
    assert torch.autograd.grad(logits[0, 0], image)[0].any()


def test_timm_folder(tmp_path):
    network = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models._hub.save_for_hf(network, tmp_path, {"label_names": ["a", "b", "c"]}, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    classifier = load_classifier(tmp_path)
    assert_same_model(classifier, network, transform(PHOTO)[None])
    assert classifier.labels == ["a", "b", "c"]


def test_torchvision_name(tmp_path, monkeypatch):
    network, weights = torchvision.models.resnet18().eval(), torchvision.models.ResNet18_Weights.DEFAULT
    cache = tmp_path / "hub" / "checkpoints"
    cache.mkdir(parents=True)
    torch.save(network.state_dict(), cache / os.path.basename(weights.url))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    classifier = load_classifier("torchvision/resnet18.imagenet1k_v1")
    assert_same_model(classifier, network, weights.transforms()(PHOTO)[None])
    assert classifier.labels[1] == "goldfish"


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("ViTImageProcessor", {}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}}),
        ("BitImageProcessor", {"size": {"shortest_edge": 256}}),
        ("DeiTImageProcessor", {}),
        ("LevitImageProcessor", {}),
        (
            "PerceiverImageProcessor",
            {"size": {"height": 210, "width": 210}, "crop_size": {"height": 300, "width": 300}},
        ),
        ("PoolFormerImageProcessor", {"size": {"height": 224, "width": 224}}),
        ("MobileViTImageProcessor", {"size": {"shortest_edge": 288}}),
    ],
    ids=str,
)
def test_transformers_folder(tmp_path, processor, settings):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label={0: "a", 1: "b"})
    network = transformers.ResNetForImageClassification(config).eval()
    processor = getattr(transformers, processor)(**settings)
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    classifier = load_classifier(tmp_path)
    assert_same_model(classifier, lambda x: network(x).logits, processor(PHOTO, return_tensors="pt").pixel_values)
    assert classifier.labels == ["a", "b"]


def test_a_transformers_classifier_that_lacks_its_head_is_refused(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("ResNetModel", "ResNetForImageClassification"))
    with pytest.raises(UnperturbError, match="weights lack"):
        load_classifier(tmp_path)


@pytest.mark.parametrize("layout", ["safetensors", "checkpoint"])
def test_cifar_resnet_files_are_recognised_by_content(tmp_path, layout):
    network, path, images = CifarResNet(2).eval(), tmp_path / "model.dat", torch.rand(2, 3, 32, 32)
    if layout == "safetensors":
        safetensors.torch.save_file(network.state_dict(), path)
    else:
        torch.save({"state_dict": {f"module.{k}": v for k, v in network.state_dict().items()}, "best": 1}, path)
    normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(load_classifier(path)(images), network(normalise(images)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {k: v for k, v in weights.items() if "num_batches_tracked" not in k},
        lambda weights: {"state_dict": {f"module.model.{k}": v for k, v in weights.items()}},
        lambda weights: weights | {"sub_block1.layer.0.conv1.weight": torch.ones(1)},
    ],
    ids=["bare", "wrapped", "with an unused group"],
)
def test_a_wide_resnet_file_takes_images_as_they_are(tmp_path, wrap):
    network, images = WideResNet(16, 2, classes=7).eval(), torch.rand(2, 3, 32, 32)
    torch.save(wrap(network.state_dict()), tmp_path / "model.dat")
    classifier = load_classifier(tmp_path / "model.dat")
    torch.testing.assert_close(classifier(images), network(images))
    assert classifier.labels is None


def test_wrn_70_16_gets_diffpures_normalisation():
    with torch.device("meta"):
        weights = WideResNet(70, 16, classes=10).state_dict()
    loaded = recognise(weights, Path("weights.pt"))
    assert (loaded.preprocessing.std, loaded.labels[0]) == ((0.2471, 0.2435, 0.2616), "airplane")


def test_the_weights_of_our_own_wide_resnet_are_not_taken_for_robustbenchs(tmp_path):
    config = ClassifierConfig(channels=3, architecture="wrn-10-1", size=32, classes=10, labels=None)
    save_trained(tmp_path, config, config.network())
    with pytest.raises(UnperturbError, match="give its folder"):
        load_classifier(tmp_path / "model.safetensors")


def test_a_cifar_resnet50_is_torchvisions_with_a_small_stem(tmp_path):
    network = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 2, 1, 1], num_classes=10)
    network.conv1, network.maxpool = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False), torch.nn.Identity()
    images = torch.rand(2, 3, 32, 32)
    network(images)  # which moves the running statistics from their defaults
    weights = {
        "module." + name.replace("downsample", "shortcut").replace("fc.", "linear."): value
        for name, value in network.eval().state_dict().items()
    }
    torch.save(weights, tmp_path / "weights.pt")
    normalise = torchvision.transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616))
    torch.testing.assert_close(load_classifier(tmp_path / "weights.pt")(images), network(normalise(images)))


@needs_shared
def test_resnet56_has_its_known_accuracy():
    rows = pyarrow.parquet.read_table(SHARED / "cifar10/test-00000-of-00001.parquet").slice(0, 512).to_pylist()
    images = torch.stack([to_tensor(Image.open(io.BytesIO(row["img"]["bytes"]))) for row in rows])
    guesses = load_classifier(SHARED / "classifiers/resnet56.safetensors")(images).argmax(1)
    assert (guesses == torch.tensor([row["label"] for row in rows])).float().mean() == pytest.approx(
        0.941, abs=0.003
    )


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_file_is_not_run(tmp_path):
    torch.save({"conv1.weight": Trap(tmp_path / "ran")}, tmp_path / "model.pt")
    with pytest.raises(UnperturbError, match="never run"):
        load_classifier(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a whole"),
        (safetensors.torch.save({"w": torch.ones(99)})[:200], "not a whole"),
        (safetensors.torch.save({"w": torch.ones(1)}), "expected the weights of a CIFAR ResNet"),
    ],
    ids=["empty", "truncated", "other"],
)
def test_other_files_are_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(UnperturbError, match=f"model: .*{message}"):
        load_classifier(tmp_path / "model")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("torchvision.models:resnet18", "random weights; use torchvision/resnet18"),
        ("torchvision/resnet19", "no image classifier"),
        ("torchvision/resnet18.v9", "IMAGENET1K_V1"),
        ("resnet50", "owner/name"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(UnperturbError, match=message):
        load_classifier(spec)


def test_a_factorys_labels_are_used():
    dark, light = predict(load_classifier("small_models:brightness"), torch.tensor([0.0, 1]).reshape(2, 1, 1, 1))
    assert (str(dark), light.label) == ("dark (100%)", "[bold]light")


def unnormalised(channels):
    preprocessing = Preprocessing(size=(8, 8), resize=10, mean=[0] * channels, std=[1] * channels)
    return Classifier(torch.nn.Identity(), preprocessing, None)


def test_an_image_of_the_right_size_is_not_resampled():
    images = torch.rand(1, 3, 8, 8)
    assert torch.equal(unnormalised(3)(images), images)


@pytest.mark.parametrize("size", [(1, 1), (1, 50_000), (300, 7)])
def test_any_shape_and_either_colouring(size):
    torch.testing.assert_close(unnormalised(3)(torch.full((1, 1, *size), 0.4)), torch.full((1, 3, 8, 8), 0.4))
    red = torch.tensor([1.0, 0, 0]).reshape(1, 3, 1, 1).expand(1, 3, *size)
    torch.testing.assert_close(unnormalised(1)(red), torch.full((1, 1, 8, 8), 0.299))


@pytest.mark.parametrize("labels", [("a", "b"), np.array(["a", "b"]), {1: "b", 0: "a"}, {"0": "a", "1": "b"}])
def test_a_users_labels_may_be_kept_in_any_usual_way(labels):
    classifier = torch.nn.Flatten()
    classifier.labels = labels
    assert class_names(classifier) == ["a", "b"]
    assert [each.label for each in predict(classifier, torch.eye(2).reshape(2, 1, 1, 2))] == ["a", "b"]


def test_labels_that_map_names_to_indices_are_refused():
    classifier = torch.nn.Flatten()
    classifier.labels = {"a": 0, "b": 1}
    with pytest.raises(UnperturbError, match="labels must be"):
        class_names(classifier)
