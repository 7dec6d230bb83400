"""Everything that a GPU should do as the CPU does. `make test-gpu` runs it, and elsewhere it is skipped."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from small_models import RECIPES, cheap_settings, smooth_images
from torch.testing import assert_close
from toys import Linear, at_distances, save_data

import unperturb
from unperturb import Key, load_classifier, load_defence, load_purifier
from unperturb._util.tensors import antialiased, widest_float
from unperturb.attacks.registry import ATTACKS
from unperturb.cli.app import run
from unperturb.deploy.options import ServeConfig
from unperturb.deploy.pipeline import Pipeline, Query
from unperturb.models.classifier import Preprocessing
from unperturb.runtime.devices import choose_device

GPU = choose_device(None)
pytestmark = [
    pytest.mark.skipif(GPU.type == "cpu", reason="needs a GPU"),
    pytest.mark.usefixtures("scratch_folder"),
]
EXACT = str(widest_float(GPU)).removeprefix("torch.")
MODEL = "mnist-lenet"
TRANSFERRED = [name for name, entry in ATTACKS.items() if entry.view == "transfer" and not entry.on_other_model]


def assert_near(found, expected, tolerance):
    assert (found.cpu() - expected).norm() <= tolerance * expected.norm()


@pytest.fixture
def pictures(scratch_folder):
    for number, image in enumerate(smooth_images(24, 3, 32, 32)):
        (folder := Path("pictures", str(number % 2))).mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * image).byte().permute(1, 2, 0).numpy()).save(folder / f"{number}.png")
    return "./pictures"


def finish(command, capsys):
    assert run(command.split()) == 0
    assert f"Running on {GPU.type}" in capsys.readouterr().err


@pytest.mark.skipif(GPU.type != "cuda", reason="only cuDNN refuses it")
def test_a_recurrent_model_has_the_cpus_gradient():
    images, gradients = torch.rand(2, 3, 4, 4, requires_grad=True), []
    for device in ("cpu", GPU):
        logits = load_classifier("model_kinds:Rows", device=device)(images.to(device))
        gradients += torch.autograd.grad(logits.sum(), images)
    assert_near(gradients[1], gradients[0], 1e-2)


@pytest.mark.parametrize("interpolation", ["nearest", "lanczos"])
def test_resizing_and_padding_give_the_cpus_images(interpolation):
    colours = {"mean": [0] * 3, "std": [1] * 3, "fill": [0.1, 0.2, 0.3]}
    fitted = Preprocessing(size=(8, 8), resize=(8, 8), fit="inside", interpolation=interpolation, **colours)
    images = smooth_images(2, 3, 16, 32)
    assert_near(fitted.at_size(images.to(GPU)), fitted.at_size(images), 1e-3)


def test_the_noise_is_the_cpus():
    like = torch.empty(3, 3, 301, 301)
    assert_close(Key(0).normal(like.to(GPU)).cpu(), Key(0).normal(like), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [(EXACT, 1e-3), ("auto", 0.1), ("float16", 0.1)])
@pytest.mark.parametrize("method", RECIPES)
def test_each_method_gives_the_cpus_images_and_gradients(unet_folder, method, precision, tolerance):
    def outcome(device, precision):
        source = images.clone().requires_grad_()
        purifier = load_purifier(method, denoiser, device=device, precision=precision, **settings)
        purified = purifier(source, key=Key(0))
        return purified, torch.autograd.grad(purified.square().sum(), source)[0]

    images = smooth_images(2, 3, 11, 20)
    # ADP's step jumps where the curvature changes sign, and a random network's is within rounding of zero.
    denoiser = "diffusion" if method == "adp" else unet_folder
    settings = cheap_settings(method) or ({} if method == "one-shot" else {"steps": 2})
    (purified, gradient), (exact, exact_gradient) = outcome(None, precision), outcome("cpu", "float64")
    assert_near(purified, exact, tolerance)
    assert_near(gradient, exact_gradient, tolerance)


@pytest.mark.parametrize("side", [32, 150])
@pytest.mark.parametrize("method", ["auto", "jpeg", "bit-depth", "gated,max_collapse=5.0"])
def test_the_bundled_defences_give_the_cpus_logits_in_float32(method, side):
    """TF32 would be off by about 1e-3."""
    images = smooth_images(2, 3, side, side)
    found, expected = (
        load_defence(method, MODEL, device=device, precision="float32")(images.to(device), Key(0))
        for device in (GPU, "cpu")
    )
    assert found.device.type == GPU.type
    assert_near(found, expected, 1e-4)
    assert torch.backends.cudnn.allow_tf32


def test_a_photo_is_shrunk_a_hundredfold_with_its_gradient():
    def outcome(device):
        photo = images.to(device).requires_grad_()
        small = antialiased(photo, (28, 28), "bicubic")
        return small, torch.autograd.grad(small.square().sum(), photo)[0]

    images = smooth_images(1, 1, 2800, 2800)
    for found, expected in zip(outcome(GPU), outcome("cpu"), strict=True):
        assert_near(found, expected, 1e-4)
    assert load_classifier(MODEL)(images.to(GPU)).shape == (1, 10)


@pytest.mark.parametrize(("name", "norm"), [("pgd-transfer", "l2"), *((name, "linf") for name in TRANSFERRED)])
def test_each_transferred_attack_breaks_the_images_that_it_breaks_on_the_cpu(name, norm):
    def accuracies(device):
        data = at_distances([1e-6, 1e-6, 3, 3])
        report = unperturb.evaluate(data, "toys:linear", ["none"], [name], steps=5, norm=norm, device=device)
        return [row["accuracy"] for row in report["results"]]

    found = accuracies(None)
    assert found == accuracies("cpu")
    assert 0.5 <= found[1] < 1


@pytest.mark.parametrize("name", [name for name, entry in ATTACKS.items() if entry.view != "transfer"])
def test_each_adaptive_attack_is_evaluated(name):
    gate, guard = "gated,purifier=bit-depth,max_collapse=5.0", "guarded,guard=toys:linear"
    method = {"gate": gate, "guard": guard}.get(name.split("-")[0], "ddpm,steps=2")
    attack = {"spsa": "spsa,samples=2", "autoattack": "autoattack,eot=1"}.get(name, name)
    options = {"steps": 2, "draws": 2} | ({"denoiser": "small_models:gaussian"} if "ddpm" in method else {})
    report = unperturb.evaluate(at_distances([0.05, 3]), "toys:linear", [method], [attack], **options)
    assert name in {row["attack"] for row in report["results"]}


def test_certificates_are_the_cpus():
    def certified(device):
        defence = load_defence(
            "one-shot", Linear(), denoiser="default@1", device=device, precision="float32", sigma=0.25
        )
        return unperturb.certify(defence, images.to(device), draws=50, guess_draws=10, key=Key(0))

    images = at_distances([0.2, 3])[0]
    (classes, radii), expected = certified(GPU), certified("cpu")
    assert classes.tolist() == expected[0].tolist()
    assert radii.tolist() == pytest.approx(expected[1].tolist(), abs=0.02)


@pytest.mark.parametrize(
    "command",
    [
        f"certify --data ./pictures/0 --classifier {MODEL} --count 2 --draws 20 --out out",
        "tune --data data.npz --classifier toys:linear --steps 2 --attack pgd-transfer --eps 1/255 "
        "--try sigma=0.05,0.1 --max-drop 0.9 --out out",
        f"attack --data ./pictures/0 --classifier {MODEL} --count 2 --steps 2 --attack pgd-transfer --out out",
        f"screen ./pictures/1 --clean ./pictures/0 --false-alarms 0.3 --classifier {MODEL} --out out",
    ],
    ids=lambda command: command.split()[0],
)
@pytest.mark.usefixtures("pictures")
def test_a_command_runs_on_the_gpu_and_says_so(command, capsys):
    save_data(count=8)
    finish(command, capsys)
    assert list(Path("out").iterdir())


def test_purified_files_are_the_cpus(pictures, capsys):
    command = f"purify {pictures}/0 --seed 0 --precision float32 --classifier {MODEL} --out"
    finish(f"{command} gpu", capsys)
    assert run([*command.split(), "cpu", "--device", "cpu"]) == 0
    found, expected = (np.asarray(Image.open(f"{folder}/0.png"), int) for folder in ("gpu", "cpu"))
    assert np.abs(found - expected).max() <= 1


@pytest.mark.parametrize(
    "kind", ["denoiser --widths 16 --blocks 1", f"denoiser --classifier {MODEL}", "classifier", "guard"]
)
def test_training_follows_the_cpus_loss(kind, pictures, capsys):
    command = f"train {kind} --data {pictures} --images 16 --batch 8 --precision float32 --out"
    finish(f"{command} gpu", capsys)
    assert run([*command.split(), "cpu", "--device", "cpu"]) == 0
    found, expected = (json.loads(Path(folder, "training.json").read_text())["loss"] for folder in ("gpu", "cpu"))
    assert found == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("method", ["auto", "gated,max_collapse=5.0"])
def test_the_server_answers_as_the_cpus_does(method, monkeypatch):
    def answers(device):
        config = ServeConfig(method=method, classifier=MODEL, device=device, precision="float32")
        pipeline = Pipeline.load(config, print)
        return [pipeline.run([Query(image, classify) for image in images], 2) for classify in (False, True)]

    monkeypatch.setattr("secrets.randbits", lambda _bits: 5)
    images = smooth_images(2, 3, 28, 28)
    (pictures, verdicts), expected = answers(None), answers("cpu")
    assert_close(pictures, expected[0], atol=1e-3, rtol=0)  # on the CPU, where they are encoded
    assert [(each.index, each.flagged) for each in verdicts] == [(each.index, each.flagged) for each in expected[1]]
