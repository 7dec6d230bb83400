import pytest
import torch
from small_models import RECIPES, cheap_settings, smooth_images
from toys import Linear, at_distances

from unperturb import Key, evaluate, load_purifier
from unperturb.attacks.registry import ATTACKS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-4), ("auto", 0.05), ("float16", 0.05)])
@pytest.mark.parametrize("method", RECIPES)
def test_cuda_gives_the_cpus_images_and_gradients(unet_folder, method, precision, tolerance):
    def outcome(device, precision):
        source = images.clone().requires_grad_()
        purified = load_purifier(method, unet_folder, device=device, precision=precision, **cheap_settings(method))(
            source, key=Key(0)
        )
        return purified, torch.autograd.grad(purified.square().sum(), source)[0]

    images = smooth_images(2, 3, 11, 20)
    for found, expected in zip(outcome("cuda", precision), outcome("cpu", "float64"), strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", ATTACKS)
def test_each_attack_is_evaluated_on_cuda(unet_folder, tmp_path, name):
    images, labels = at_distances([1e-6, 1e-6, 3, 3])
    options = {"denoiser": unet_folder, "device": "cuda", "steps": 20, "out": tmp_path}
    report = evaluate((images, labels), Linear(), ["ddpm"], [name], **options)
    assert [row["accuracy"] for row in report["results"][:2]] == [1, 0.5]
