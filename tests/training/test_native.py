"""recipes/native, against torch's own convolution."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_outputs_and_gradients_are_torchs():
    native = runpy.run_path(str(Path(__file__).parents[2] / "recipes/native/run.py"))
    for inputs, outputs, shape in [(12, 32, (13, 10)), (48, 12, (7, 9)), (32, 80, (32, 32))]:
        layer, x = nn.Conv2d(inputs, outputs, 3, padding=1), torch.randn(5, inputs, *shape, requires_grad=True)
        seed, results = torch.randn(5, outputs, *shape), []
        for y in (layer(x), native["convolve"](layer, x, layer.weight, layer.bias)):
            results.append((y, *torch.autograd.grad(y, (x, *layer.parameters()), seed)))
        for expected, found in zip(*results, strict=True):
            assert (found - expected).norm() < 1e-4 * expected.norm()
        assert not torch.equal(results[0][0], results[1][0])  # or torch's own ran twice
