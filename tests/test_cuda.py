import pytest
import torch
from models import smooth_images

from unperturb import Key, load_purifier
from unperturb.purification.recipes import RECIPES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-4), ("auto", 0.05), ("float16", 0.05)])
@pytest.mark.parametrize("method", RECIPES)
def test_cuda_gives_the_cpus_images_and_gradients(unet_folder, method, precision, tolerance):
    def outcome(device, precision):
        source = images.clone().requires_grad_()
        purified = load_purifier(method, unet_folder, device=device, precision=precision)(source, key=Key(0))
        return purified, torch.autograd.grad(purified.square().sum(), source)[0]

    images = smooth_images(2, 3, 11, 20)
    for found, expected in zip(outcome("cuda", precision), outcome("cpu", "float64"), strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()
