"""recipes/native, against torch's own convolutions."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")


@pytest.fixture(scope="module")
def native():
    return runpy.run_path(str(Path(__file__).parents[2] / "recipes/native/run.py"))


@pytest.mark.parametrize(
    ("make", "shape", "torchs_own"),
    [
        (lambda: nn.Conv2d(12, 32, 3, padding=1), (13, 10), False),
        (lambda: nn.Conv2d(48, 12, 3, padding=1), (7, 9), False),
        (lambda: nn.Conv2d(32, 80, 3, padding=1), (32, 32), False),
        (lambda: nn.Conv2d(32, 16, 3, padding=1).requires_grad_(False), (3, 2), False),
        (lambda: nn.Conv2d(6, 10, 2, stride=2), (8, 6), False),
        (lambda: nn.Conv2d(6, 10, 1, bias=False), (5, 7), False),
        (lambda: nn.ConvTranspose2d(6, 10, 2, stride=2), (4, 3), False),
        (lambda: nn.Conv2d(6, 10, 2, stride=2), (7, 6), True),
        (lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8), (8, 8), True),
        (lambda: nn.ConvTranspose2d(6, 10, 3, stride=2), (4, 3), True),
    ],
)
def test_outputs_and_gradients_are_torchs(native, monkeypatch, make, shape, torchs_own):
    def results():
        y = layer(x)
        seed = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
        return y, *torch.autograd.grad(y, [x, *(each for each in layer.parameters() if each.requires_grad)], seed)

    layer = make()
    x = torch.randn(5, layer.in_channels, *shape, requires_grad=True)
    expected = results()
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", native["convolve"])
    monkeypatch.setattr(nn.ConvTranspose2d, "forward", native["convolve_transposed"])
    with torch.profiler.profile() as profile:
        found = results()
    for theirs, ours in zip(expected, found, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert any(event.name == "aten::convolution" for event in profile.events()) == torchs_own


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="it needs oneDNN")
@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize(
    "multiply",
    [
        lambda a, b, c: a @ b,
        lambda a, b, c: a.T.contiguous().T @ b.T.contiguous().T,
        lambda a, b, c: a[:, ::2] @ b[::2],
        lambda a, b, c: torch.addmm(c[0], a, b),
        lambda a, b, c: torch.addmm(c, a, b, beta=-2, alpha=3),
    ],
)
def test_replaced_products_and_their_gradients_are_torchs(native, multiply, rows):
    def results():
        y = multiply(*given)
        return y, *torch.autograd.grad(y.square().sum(), given, materialize_grads=True)

    given = [torch.randn(shape, requires_grad=True) for shape in [(rows, 130), (130, 170), (rows, 170)]]
    expected, kernels = results(), native["replaced_products"]()
    try:
        with torch.profiler.profile() as profile:
            found = results()
    finally:
        kernels._destroy()
    for theirs, ours in zip(expected, found, strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()
    assert any(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == (rows == 300)
