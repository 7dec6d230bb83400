"""Checking a spec, files of weights, TorchScript and .pt2, and models for other tasks."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from model_kinds import CLASSIFIERS, DENOISERS
from torch import nn
from torch.nn import functional

from unperturb import UnperturbError, load_classifier, load_denoiser
from unperturb.models.architectures.classifiers import CifarResNet, SwishWideResNet
from unperturb.models.specs import check_spec
from unperturb.models.transformers import detections

pytestmark = [pytest.mark.usefixtures("scratch_folder"), pytest.mark.filterwarnings("ignore:.*torch.jit")]
IMAGENET = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}


def test_checking_a_spec_imports_no_torch():
    program = "import sys, unperturb.models.specs as specs; specs.check_spec('mnist-lenet', 'classifier')"
    subprocess.run([sys.executable, "-c", f"{program}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("spec", ["no.pt", "models/no.onnx", "no.pt,arch=resnet18", "a/b/c", Path("a/b")])
@pytest.mark.parametrize(("role", "load"), [("classifier", load_classifier), ("denoiser", load_denoiser)])
def test_checking_a_missing_file_says_what_loading_does(spec, role, load):
    with pytest.raises(UnperturbError, match="no such file or folder") as checked:
        check_spec(spec, role, False)
    with pytest.raises(UnperturbError) as loaded:
        load(spec)
    assert str(checked.value) == str(loaded.value)


@pytest.mark.parametrize("spec", ["mnist-lenet", "torchvision/resnet18", "open_clip/RN50,classes=cifar10", "a.b:c"])
def test_checking_passes_what_may_load(spec):
    check_spec(spec, "classifier", False)


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: prefixed("_orig_mod.", weights),
        lambda weights: {"model": prefixed("module._orig_mod.model.", weights), "epoch": torch.tensor(3)},
        lambda weights: {"model_state_dict": prefixed("backbone.net.", weights), "optimizer": {"state": {}}},
        lambda weights: {"net": {"state_dict": prefixed("1.", weights)}},
        lambda weights: {"student": {k.replace("layer1.", "layer1._orig_mod."): v for k, v in weights.items()}},
    ],
)
def test_weights_saved_under_wrappers(wrap):
    network, images = CifarResNet(1).eval(), torch.rand(2, 3, 32, 32)
    torch.save(wrap(network.state_dict()), "weights.pt")
    torch.testing.assert_close(load_classifier("weights.pt")(images), network(IMAGENET(images)))


def test_another_resnet_with_the_same_first_names_is_told_how_to_load():
    torch.save(CifarResNet(1).state_dict() | {"layer4.0.conv1.weight": torch.ones(1)}, "other.pt")
    with pytest.raises(UnperturbError, match=r"left over, such as layer4.*other\.pt,arch=resnet18"):
        load_classifier("other.pt")


def test_a_torchvision_state_dict():
    network, images = torchvision.models.squeezenet1_1(num_classes=7).eval(), torch.rand(1, 3, 32, 32)
    torch.save(prefixed("module.", network.state_dict()), "weights.pt")
    with pytest.raises(UnperturbError, match=r"weights\.pt,arch=resnet18"):
        load_classifier("weights.pt")
    assert load_classifier("weights.pt,arch=squeezenet1_1").preprocessing.size == (224, 224)
    classifier = load_classifier("weights.pt,arch=squeezenet1_1,size=32")
    torch.testing.assert_close(classifier(images), network(IMAGENET(images)))
    assert classifier.labels is None


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("test_resnet", {"num_classes": 3}),
        ("test_resnet", {"num_classes": 0}),
        ("test_resnet", {"num_classes": 3, "in_chans": 1}),
        ("test_vit", {"num_classes": 1000, "img_size": 32}),
    ],
)
def test_a_timm_state_dict(name, settings):
    network, images = timm.create_model(name, **settings).eval(), torch.rand(2, settings.get("in_chans", 3), 32, 32)
    torch.save(network.state_dict(), "weights.pt")
    classifier = load_classifier(f"weights.pt,arch={name},size=32,mean=0.25,std=2")
    torch.testing.assert_close(classifier(images), network((images - 0.25) / 2))
    assert classifier.task == (None if settings["num_classes"] else "embed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("arch=nonesuch", "arch must name"),
        ("arch=hf-hub:timm/test_resnet", "arch must name"),
        ("arch=test_vit", "expected the weights of timm's test_vit"),
        ("size=0", "size must be"),
        ("size=[1,2,3]", "size must be"),
        ("mean=[1,2]", "mean must be"),
        ("mean=NaN", "mean must be"),
        ("mean=mnist", "mean must be"),
        ("std=0", "std must be a positive"),
        ("sise=3", "no setting 'sise'.* arch, size, mean, std"),
    ],
)
def test_wrong_options(options, message):
    torch.save(CifarResNet(1).state_dict(), "weights.pt")
    with pytest.raises(UnperturbError, match=message):
        load_classifier(f"weights.pt,{options}")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("load", [load_classifier, load_denoiser])
def test_a_whole_pickled_module_is_named(load, zipped):
    torch.save(nn.Linear(1, 1), "model.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(UnperturbError, match=r"whole pickled module.*state_dict\(\)"):
        load("model.pt")


def test_a_swish_wide_resnet():
    network, images = SwishWideResNet(10, 2, 10), torch.rand(2, 3, 32, 32)
    network(images)  # which moves the running statistics from their defaults
    torch.save(weights := network.state_dict(), "weights.pt")

    def activated(x, name):
        parts = (weights[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        x = functional.batch_norm(x, *parts)
        return x * x.sigmoid()

    x = torchvision.transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616))(images)
    x = functional.conv2d(x, weights["init_conv.weight"], padding=1)
    for group, stride in enumerate((1, 2, 2)):
        block = f"layer.{group}.block.0"
        x = activated(x, f"{block}.batchnorm_0")
        # TensorFlow's "same" padding centres a strided kernel on the odd pixels.
        hidden = functional.conv2d(x, weights[f"{block}.conv_0.weight"], padding=1)
        hidden = activated(hidden[..., stride - 1 :: stride, stride - 1 :: stride], f"{block}.batchnorm_1")
        x = functional.conv2d(x, weights[f"{block}.shortcut.weight"], stride=stride)
        x = x + functional.conv2d(hidden, weights[f"{block}.conv_1.weight"], padding=1)
    expected = activated(x, "batchnorm").mean((2, 3)) @ weights["logits.weight"].T + weights["logits.bias"]
    torch.testing.assert_close(load_classifier("weights.pt")(images), expected)


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        logits = self.conv(x).mean((2, 3))
        return {"logits": logits, "best": logits.argmax(1)}


def save_program(kind, network):
    with open("model.dat", "wb") as file:
        if kind == "TorchScript":
            torch.jit.save(torch.jit.script(network), file)
        else:
            torch.export.save(torch.export.export(network, (torch.rand(2, 3, 8, 8),)), file)


@pytest.mark.parametrize("kind", ["TorchScript", ".pt2"])
def test_a_program_needs_trust(kind, monkeypatch):
    save_program(kind, TwoOutputs())
    for module in (torch, torch.jit, torch.export):
        monkeypatch.setattr(module, "load", lambda *_, **__: pytest.fail("the file was loaded"))
    for attempt in (load_classifier, lambda spec: check_spec(spec, "classifier", False)):
        with pytest.raises(UnperturbError, match=f"{kind} file.*--trust-code"):
            attempt("model.dat")
    with pytest.raises(UnperturbError, match="expected an EDM pickle"):
        load_denoiser("model.dat")


@pytest.mark.parametrize("kind", ["TorchScript", ".pt2"])
def test_a_trusted_program_keeps_its_outputs_and_gradients(kind):
    network, images = TwoOutputs().eval(), torch.rand(3, 3, 8, 8, requires_grad=True)
    save_program(kind, network)
    classifier, expected = load_classifier("model.dat", trust_code=True), network(images)
    for model in (classifier, copy.deepcopy(classifier), pickle.loads(pickle.dumps(classifier))):
        torch.testing.assert_close(found := model.eval()(images), expected)
    gradients = [torch.autograd.grad(each["logits"].sum(), images) for each in (found, expected)]
    torch.testing.assert_close(*gradients)
    normalised = load_classifier("model.dat,size=8,mean=imagenet", trust_code=True)
    torch.testing.assert_close(normalised(images), network(IMAGENET(images)))
    assert normalised(torch.rand(1, 1, 20, 30))["logits"].shape == (1, 4)


def saved(model):
    model.eval().save_pretrained("model")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("model")
    return model


@pytest.mark.parametrize("pooled", [True, False])
def test_a_transformers_backbone_embeds(pooled):
    network = saved(transformers.ViTModel(transformers.ViTConfig(**TINY_VIT), add_pooling_layer=pooled))
    model, images = load_classifier("model"), torch.rand(2, 3, 16, 16)
    output = network(2 * images - 1)
    torch.testing.assert_close(model(images), output.pooler_output if pooled else output.last_hidden_state[:, 0])
    assert (model.task, model.labels) == ("embed", None)
    with pytest.raises(UnperturbError, match="cannot run it on images of 24"):
        load_classifier("model,size=24")


@pytest.mark.parametrize(("problem", "task"), [("multi_label_classification", "multilabel"), (None, None)])
def test_a_multilabel_classifier_is_marked(problem, task):
    saved(transformers.ViTForImageClassification(transformers.ViTConfig(problem_type=problem, **TINY_VIT)))
    assert load_classifier("model").task == task


def test_a_detector_gives_its_processors_boxes_and_scores():
    config = transformers.YolosConfig(**TINY_VIT | {"image_size": [16, 24]}, num_detection_tokens=4, num_labels=3)
    network = transformers.YolosForObjectDetection(config).eval()
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 16, "longest_edge": 40})
    network.save_pretrained("model")
    processor.save_pretrained("model")
    model, images = load_classifier("model"), torch.rand(1, 3, 16, 24, requires_grad=True)
    (expected,) = processor.post_process_object_detection(network(IMAGENET(images)), threshold=0)
    (found,) = model(images)
    torch.testing.assert_close(found[:, :4], expected["boxes"])
    torch.testing.assert_close(found[:, 4], expected["labels"].float())
    torch.testing.assert_close(found[:, 5].sigmoid(), expected["scores"])
    assert torch.autograd.grad(found[:, 5].sum(), images)[0].any()
    assert (model.task, len(model.labels)) == ("detect", 3)
    assert model.network_input(torch.rand(1, 3, 20, 100)).shape[2:] == (8, 40)
    assert load_classifier("model,size=32").network_input(images).shape[2:] == (32, 32)


def test_a_detector_with_no_background_class_has_log_odds_already():
    found = detections(torch.tensor([[[-1.0, 2.0]]]), torch.tensor([[[0.5, 0.5, 0.5, 1.0]]]), classes=2)
    assert found.tolist() == [[[0.25, 0, 0.75, 1, 1, 2]]]


@pytest.mark.parametrize(
    ("kind", "file", "changes"),
    [
        ("timm-resnet", "config.json", {"architecture": "nonesuch"}),
        ("timm-resnet", "config.json", {"pretrained_cfg": {"input_size": [3]}}),
        ("timm-resnet", "config.json", {"pretrained_cfg": {"mean": "grey"}}),
        ("timm-resnet", "config.json", None),
        ("timm-resnet", "model.safetensors", None),
        ("transformers", "config.json", {"hidden_size": "wide"}),
        ("transformers", "preprocessor_config.json", {"image_std": [0, 0, 0]}),
        ("transformers", "model.safetensors", None),
        ("clip-vit", "open_clip_config.json", {"model_cfg": 3}),
        ("clip-vit", "open_clip_model.safetensors", None),
        ("diffusers-ddpm", "config.json", {"in_channels": None}),
        ("diffusers-ddpm", "config.json", {"sample_size": "big"}),
        ("diffusers-ddpm", "scheduler_config.json", {"beta_schedule": "nonesuch"}),
        ("diffusers-ddpm", "diffusion_pytorch_model.safetensors", None),
        ("diffusers-edm", "scheduler_config.json", {"sigma_data": "half"}),
    ],
    ids=str,
)
def test_a_damaged_folder_is_the_users_error(tmp_path, kind, file, changes):
    spec, path = (CLASSIFIERS | DENOISERS)[kind](tmp_path), tmp_path / file
    content = path.read_bytes()
    path.write_bytes(content[:20] if changes is None else json.dumps(json.loads(content) | changes).encode())
    with pytest.raises(UnperturbError, match="cannot load the"):
        (load_classifier if kind in CLASSIFIERS else load_denoiser)(spec)


@pytest.mark.parametrize("head", [torch.ones(()), torch.ones(0, 64), torch.ones(10, 64, dtype=torch.long)])
def test_a_damaged_tensor_is_the_users_error(head):
    torch.save(SwishWideResNet(10, 1, 10).state_dict() | {"logits.weight": head}, "weights.pt")
    with pytest.raises(UnperturbError, match=r"its logits\.weight"):
        load_classifier("weights.pt")


def test_a_bug_of_ours_keeps_its_traceback(monkeypatch):
    torch.save(CifarResNet(1).state_dict(), "weights.pt")
    monkeypatch.setattr(CifarResNet, "__init__", lambda *_: {}["typo"])
    with pytest.raises(KeyError):
        load_classifier("weights.pt")


def test_a_factory_that_is_given_a_size_gets_images_of_that_size():
    model = load_classifier("torch.nn:Flatten,size=4,mean=[0.5,0.5,0.5],std=[2,2,2]")
    photos = torch.full((2, 3, 30, 50), 0.9)
    assert model.resize(photos).shape == (2, 3, 4, 4)
    torch.testing.assert_close(model(photos), torch.full((2, 48), 0.2))
