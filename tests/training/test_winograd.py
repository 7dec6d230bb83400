"""Winograd's convolution, against torch's."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from unperturb.training import winograd


def value_and_gradients(convolve, x, weight):
    y = convolve(x, weight)
    upstream = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0))
    return y, *torch.autograd.grad(y, [each for each in (x, weight) if each.requires_grad], upstream)


def reference(x, weight):
    return functional.conv2d(x, weight, padding=1)


@pytest.mark.parametrize("size", [(8, 8), (1, 1), (5, 14), (7, 4)])
@pytest.mark.parametrize("pass_values", [1 << 18, 1], ids=["one pass", "an image a pass"])
@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)], ids=["both", "input", "weight"])
def test_values_and_gradients_are_those_of_conv2d(size, pass_values, needs, monkeypatch):
    monkeypatch.setattr(winograd, "_PASS_VALUES", pass_values)
    x = torch.randn(3, 5, *size, dtype=torch.float64, requires_grad=needs[0])
    weight = torch.randn(6, 5, 3, 3, dtype=torch.float64, requires_grad=needs[1])
    found, expected = (value_and_gradients(each, x, weight) for each in (winograd.convolve, reference))
    assert_close(found, expected, atol=1e-10, rtol=0)


def test_float32_rounding_stays_small():
    x = torch.randn(2, 64, 16, 16).to(memory_format=torch.channels_last).requires_grad_()
    weight = torch.randn(64, 64, 3, 3, requires_grad=True)
    exact = value_and_gradients(lambda x, weight: reference(x.double(), weight.double()).float(), x, weight)
    for found, expected in zip(value_and_gradients(winograd.convolve, x, weight), exact, strict=True):
        assert (found - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.parametrize(
    ("changes", "side", "replaced"),
    [
        ({}, 16, True),
        ({}, 4, False),
        ({"out_channels": 8}, 16, False),
        ({"bias": True}, 16, False),
        ({"stride": 2}, 16, False),
        ({"padding": 0}, 16, False),
        ({"dilation": 2}, 16, False),
        ({"groups": 2}, 16, False),
        ({"kernel_size": 1}, 16, False),
    ],
)
def test_the_mode_replaces_only_the_layers_that_it_suits(changes, side, replaced, monkeypatch):
    calls, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *both: calls.append(both) or convolve(*both))
    layer = nn.Conv2d(64, **{"out_channels": 64, "kernel_size": 3, "padding": 1, "bias": False} | changes)
    x = torch.randn(2, 64, side, side)
    with winograd.Winograd():
        found = layer(x)
    assert_close(found, layer(x), atol=1e-4, rtol=0)
    assert len(calls) == replaced


def test_its_output_may_be_changed_in_place():
    x, weight = torch.randn(1, 4, 6, 6, requires_grad=True), torch.randn(4, 4, 3, 3)
    ours, theirs = winograd.convolve(x, weight).relu_(), torch.conv2d(x, weight, padding=1).relu()
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)), atol=1e-4, rtol=0)
