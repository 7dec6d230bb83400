"""What can be known of GPUs without one: torch's answers are stood in for, and its switches are real."""

import gc
import warnings

import pytest
import torch
from torch import nn

from unperturb import UnperturbError
from unperturb.runtime import devices
from unperturb.runtime.devices import choose_device, describe_hardware
from unperturb.runtime.precision import call_without_tf32, tf32_off


@pytest.fixture
def machine(monkeypatch):
    def pretend(*, available=False, count=0, capability=(8, 0), built="13.0", nvidia=False, mps=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla")
        monkeypatch.setattr(torch.version, "cuda", built)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(devices, "_has_nvidia_gpu", lambda: nvidia)

    return pretend


@pytest.mark.parametrize(
    ("state", "chosen"),
    [
        ({}, "cpu"),
        ({"built": None}, "cpu"),
        ({"built": None, "mps": True}, "mps"),
        ({"available": True, "count": 1, "capability": (7, 5)}, "cuda"),
        ({"available": True, "count": 1, "capability": (13, 0)}, "cuda"),
    ],
)
def test_the_best_device_is_chosen_quietly(machine, state, chosen):
    machine(**state)
    with warnings.catch_warnings(action="error"):
        assert choose_device(None) == choose_device("auto") == torch.device(chosen)


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (
            {"available": True, "count": 1, "capability": (7, 0)},
            r"Tesla has compute capability 7\.0, .* needs 7\.5",
        ),
        ({"count": 1}, r"CUDA 13\.0 cannot start"),
        ({"built": None, "nvidia": True}, "built without CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_warns_or_is_refused_by_name(machine, state, reason):
    machine(**state)
    with pytest.warns(UserWarning, match=f"running on the CPU, because .*{reason}"):
        assert choose_device(None).type == "cpu"
    with pytest.raises(UnperturbError, match=reason):
        choose_device("cuda")
    with warnings.catch_warnings(action="error"):
        choose_device("cpu")


def test_mps_is_refused_where_there_is_none(machine):
    machine()
    with pytest.raises(UnperturbError, match="no device mps"):
        choose_device("mps")


def test_hardware_is_read_from_the_loaded_models(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    half, full, stated = nn.Linear(1, 1).bfloat16(), nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1))
    stated.precision = "int8"
    assert describe_hardware({"jpeg": nn.Identity(), "none": None}) == "cpu (2 threads), in float32"
    assert describe_hardware({"auto": stated, "jpeg": nn.Identity()}) == "cpu (2 threads), in int8"
    assert describe_hardware({"it": full}, "bfloat16") == "cpu (2 threads), in bfloat16"
    assert describe_hardware({"a": half, "b": half, "the model": full.to("meta")}) == (
        "cpu (2 threads) and meta, with a, b in bfloat16 and the model in float32"
    )
    assert describe_hardware(dict.fromkeys("abc", half) | {"d": full}).endswith(
        "with a and 2 others in bfloat16 and d in float32"
    )


def switches():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


class Watched(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, watch):
        ctx.watch = watch
        watch()
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.watch()
        return gradient, None


@pytest.fixture
def users_tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield ("tf32", "tf32")
    torch.backends.cuda.matmul.fp32_precision = "none"


def test_tf32_is_off_in_our_network_and_as_it_was_in_the_users_code(users_tf32):
    ours, theirs = [], []
    x = Watched.apply(torch.ones(2, requires_grad=True), lambda: theirs.append(switches()))
    output = call_without_tf32(lambda x: {"y": Watched.apply(x, lambda: ours.append(switches()))}, x)
    loss = Watched.apply(output["y"], lambda: theirs.append(switches())).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert (ours, theirs) == ([("ieee", "ieee")] * 3, [users_tf32] * 6)


def test_tf32_comes_back_after_a_failed_gradient(users_tf32):
    calls = iter([None])
    output = call_without_tf32(Watched.apply, torch.ones(1, requires_grad=True), lambda: [*calls].pop())
    with pytest.raises(IndexError):
        output.backward()
    del output
    gc.collect()
    assert switches() == users_tf32


def test_torchs_defaults_are_left_as_defaults():
    def followers():
        with torch.backends.flags(fp32_precision="ieee"):  # which reaches only the switches that were never set
            return switches()

    before = switches(), followers()
    with tf32_off():
        with tf32_off():
            pass
        assert switches() == ("ieee", "ieee")
    assert (switches(), followers()) == before
