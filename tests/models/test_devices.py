"""What can be known of GPUs without one: torch's answers are stood in for, and its switches are real."""

import gc
import subprocess
import sys
import warnings

import pytest
import torch
from model_kinds import Rows
from torch import nn

from unperturb import UnperturbError, load_classifier
from unperturb.runtime import devices
from unperturb.runtime.devices import choose_device, describe_hardware
from unperturb.runtime.precision import call_without_tf32

KERNELS = "sm_75 sm_80 sm_90a sm_120 compute_120"


@pytest.fixture
def machine(monkeypatch):
    def pretend(
        *, available=False, count=0, capability=(8, 0), built="13.0", nvidia=False, mps=False, kernels=KERNELS
    ):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: kernels.split())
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
        ({"available": True, "count": 1, "capability": (8, 9)}, "cuda"),
        ({"available": True, "count": 1, "capability": (9, 0)}, "cuda"),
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
        (
            {"available": True, "count": 1, "capability": (12, 0), "kernels": "sm_80 sm_90"},
            r"12\.0, .* only for 8\.0, 9\.0",
        ),
        ({"available": True, "count": 1, "capability": (10, 0), "kernels": "sm_90 compute_90a"}, "only for"),
        ({"available": True, "count": 1, "capability": (10, 0)}, "only for"),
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


HOSTS = """
import contextlib, torch
from unperturb.runtime.precision import tf32_off
backends = torch.backends
switches = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul

def state():
    found = {switch: switch.fp32_precision for switch in switches}
    older = torch._C._get_cudnn_allow_tf32, torch._C._get_cublas_allow_tf32
    for read in (torch.get_float32_matmul_precision, *older):
        with contextlib.suppress(RuntimeError):
            found[read] = read()
    return found

for setting in (
    "pass",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.allow_tf32 = False; torch.set_float32_matmul_precision('highest')",
    "backends.cudnn.conv.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'tf32'",
):
    exec(setting)
    before = state()
    with tf32_off():
        with tf32_off():
            pass
        assert "tf32" not in [switch.fp32_precision for switch in switches[:3]], setting
        assert before.keys() <= state().keys(), setting
        if torch._C._get_cudnn_allow_tf32 in before:
            with backends.cudnn.flags(enabled=True, allow_tf32=False):
                pass
    assert state() == before, (setting, before, state())
"""


def test_the_hosts_switches_can_be_used_meanwhile_and_come_back():
    """Torch cannot forget a setting, so they are tried in a process of their own."""
    subprocess.run([sys.executable, "-c", HOSTS], check=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["TorchScript", "pt2", "onnx", "factory", "convolution"])
def test_a_recurrent_model_keeps_away_from_cudnn_only_for_a_gradient(kind, tmp_path, monkeypatch):
    """cuDNN would refuse its backward pass in evaluation mode."""
    images, spec, seen = torch.rand(2, 3, 4, 4), str(tmp_path / "model.dat"), []
    if kind in ("TorchScript", "convolution"):
        torch.jit.trace(Rows() if kind == "TorchScript" else nn.Conv2d(3, 3, 1), images).save(spec)
    elif kind == "pt2":
        with open(spec, "wb") as file:
            torch.export.save(torch.export.export(Rows(), (images,)), file)
    elif kind == "onnx":
        torch.onnx.export(Rows(), (images,), spec, dynamo=False)
    else:
        spec = "model_kinds:Rows"
        monkeypatch.setattr("unperturb.models.loading.choose_device", torch.device)
        monkeypatch.setattr(Rows, "to", lambda self, _: self)
    model = load_classifier(spec, trust_code=True, device="cuda" if kind == "factory" else "cpu")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    real = torch._C._set_cudnn_enabled
    monkeypatch.setattr(torch._C, "_set_cudnn_enabled", lambda on: (seen.append(on), real(on)))
    model(images)
    assert seen == []
    model(images.requires_grad_()).sum().backward()
    assert seen == ([] if kind == "convolution" else [False, True])
    assert images.grad.any()
