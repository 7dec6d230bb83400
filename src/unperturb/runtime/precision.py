"""The fast path: a network in the precision and memory layout that its hardware runs best."""

import itertools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from unperturb._util.tensors import dtype_name
from unperturb.errors import UnperturbError
from unperturb.identity import digest
from unperturb.runtime.hardware import check_precision
from unperturb.runtime.modules import like, with_parts

# The layers that are left out are float ones, which mark a network for quantising.
_QUANTISED_LAYER = re.compile(r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(?!reference|modules\.functional_modules)")
_QUANTISING = re.compile(r"\bquantized::|\bquantize_per_tensor|\baten::quantized_")
_RECURRENT = re.compile(r"\baten(::|\.)(lstm|gru|rnn_tanh|rnn_relu)\b")


def has_int8() -> bool:
    """Whether torch has fast int8 convolutions for this CPU."""
    return bool(torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2"))


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """For "auto", half precision only where the hardware multiplies in it: emulated, it is slower.

    For "int8" it is float32, from which that is made.
    """
    check_precision(precision)
    if precision == "int8":
        if device.type != "cpu":
            raise UnperturbError("int8 runs only on a CPU: choose the device cpu, or another precision")
        if not has_int8():
            raise UnperturbError("int8 needs an x86 CPU with AVX2: choose another precision")
        return torch.float32
    if device.type == "mps" and precision == "float64":
        raise UnperturbError("Apple's GPUs have no float64: choose the device cpu")
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else torch.float32
    if device.type != "cpu":
        return torch.float32
    features = torch.cpu.get_capabilities()
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    has_kernels = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native and has_kernels else torch.float32


class Twinned(nn.Module):
    """A network that may round to whole numbers, and so hide its gradient."""

    def float_twin(self) -> nn.Module:
        """The same without the rounding, or itself."""
        return self


class Frozen(Twinned):
    """Runs a trained network in `dtype`, taking and returning tensors in the caller's.

    It stays in evaluation mode, and gives gradients for its input alone. Half precision always runs
    channels-last; `channels_last` asks for that layout in any. Autocast lowers only float32 weights.
    """

    def __init__(
        self, network: nn.Module, dtype: torch.dtype, device: torch.device, *, channels_last: bool = False
    ) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)
        self.eval()
        # Empty, but `.to()` keeps its dtype and device in step with the weights'.
        self.register_buffer("_like", torch.empty(0), persistent=False)
        self._like: Tensor
        # A cast loses bits, so the weights are hashed first. They are hashed after it too, to notice later edits.
        before = None if _survives_cast(network, dtype) else self._digest()
        self.to(device, dtype)
        self._digest_before_cast = {} if before is None else {self._digest(): before}
        self._recurrent = is_recurrent(network)
        self._channels_last = channels_last or dtype.itemsize == 2
        if self._channels_last:
            for weight in network.parameters():
                if weight.ndim == 4:
                    weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    @property
    def precision(self) -> str:
        return dtype_name(self.dtype)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def fingerprint_weights(self) -> str:
        """The hash of the weights as they were given, whatever precision they were then cast to."""
        current = self._digest()
        return self._digest_before_cast.get(current, current)

    def _digest(self) -> str:
        return digest(self.network.state_dict().values(), widened=True)

    def forward(self, x: Tensor, *conditions: Any) -> Any:
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        entry, kind = x.view_as(x), self._like.device.type
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        lowered = autocast and self.dtype == torch.float32
        run = partial(call_exactly, self.network, recurrent=self._recurrent)
        # Norm layers refuse one half precision in their weights and the other in their input.
        with torch.autocast(kind, enabled=False) if autocast and not lowered else nullcontext():
            output = like(run(entry.to(self._like, memory_format=layout), *conditions), x)
        in_float16 = (torch.get_autocast_dtype(kind) if lowered else self.dtype) == torch.float16
        if in_float16 and isinstance(output, Tensor) and output.requires_grad:
            _rescale_gradient(entry, output)
        return output


def float_twin(module: nn.Module, kind: type[Twinned] = Twinned) -> Any:
    """`module` with its int8 networks in float32, on the same weights. Without any, it is `module` itself."""
    return with_parts(module, lambda part: part.float_twin() if isinstance(part, kind) else None)


QUANTISED_BY_TORCH = (
    "The model is quantised by torch, so it has no gradients. For gradient attacks, evaluate it before quantising, "
    "or export that to ONNX and quantise it with ONNX Runtime."
)


def is_quantised(module: nn.Module) -> bool:
    """Whether torch's quantisation made it round to whole numbers, as a module or as a saved program."""
    layers = any(_QUANTISED_LAYER.match(type(part).__module__) for part in module.modules())
    return layers or any(_QUANTISING.search(name) for name in _operators(module))


def is_recurrent(module: nn.Module) -> bool:
    layers = any(isinstance(part, nn.RNNBase) for part in module.modules())
    return layers or any(_RECURRENT.search(name) for name in _operators(module))


def _operators(module: nn.Module) -> Iterator[str]:
    """The lines of each TorchScript or exported graph in it."""
    if isinstance(module, torch.jit.ScriptModule):
        yield str(getattr(module, "inlined_graph", ""))
    elif isinstance(module, torch.fx.GraphModule):
        yield from (str(node.target) for node in module.graph.nodes if node.op == "call_function")
    else:
        yield from itertools.chain.from_iterable(map(_operators, module.children()))


def _survives_cast(network: nn.Module, dtype: torch.dtype) -> bool:
    """Whether each weight is in `dtype` already, or only widens from half precision to float32."""
    weights = (weight for weight in network.state_dict().values() if isinstance(weight, Tensor))
    kinds = {weight.dtype for weight in weights if weight.is_floating_point()}
    return all(kind == dtype or (kind.itemsize < 4 and dtype == torch.float32) for kind in kinds)


def input_dtype(module: object) -> torch.dtype | None:
    """What a user's module needs its input in: its weights' dtype. A `Frozen` network inside it takes any."""
    if not isinstance(module, nn.Module) or isinstance(module, Frozen):
        return None
    own = (weight.dtype for weight in module.parameters(recurse=False) if weight.is_floating_point())
    return next(filter(None, itertools.chain(own, map(input_dtype, module.children()))), None)


def _rescale_gradient(entry: Tensor, output: Tensor) -> None:
    """Backpropagate each image's gradient at unit size. Small ones vanish in float16, which blinds attacks."""
    scales = []

    def enlarge(gradient: Tensor) -> Tensor:
        scales.append(gradient.flatten(1).abs().amax(1).clamp_min(1e-30))
        return gradient / scales[-1].reshape(-1, *[1] * (gradient.ndim - 1))

    output.register_hook(enlarge)
    entry.register_hook(lambda gradient: gradient * scales.pop().reshape(-1, 1, 1, 1))


# Two of CUDA's defaults that do not suit an attacker's gradients. Torch's switches for them belong to the whole
# process, so they are turned only while one of our networks runs.


def _shared(turn: Callable[[ExitStack], None]) -> Callable[[], AbstractContextManager[None]]:
    """Any number of threads may be inside the context. The last to leave puts the user's settings back."""
    lock, restore, holders = threading.RLock(), ExitStack(), 0

    @contextmanager
    def context() -> Iterator[None]:
        nonlocal holders
        with lock:
            holders += 1
            if holders == 1:
                turn(restore)
        try:
            yield
        finally:
            with lock:
                holders -= 1
                if holders == 0:
                    restore.close()

    return context


@_shared
def tf32_off(restore: ExitStack) -> None:
    """TF32 has 10 bits of mantissa, and is torch's default for float32 in convolutions.

    Torch has an older and a newer set of switches, and reading the older raises while they disagree, as
    `torch.backends.cudnn.flags` then does. So the older are turned too, unless the user's already disagree.
    """
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    switches = [switch for switch in (cudnn.conv, cudnn.rnn, matmul) if switch.fp32_precision == "tf32"]
    for switch in switches:  # one that reads as its parent goes on following it afterwards
        restore.callback(setattr, switch, "fp32_precision", "none" if cudnn.fp32_precision == "tf32" else "tf32")
    with suppress(RuntimeError):
        if cudnn.allow_tf32:
            restore.callback(torch._C._set_cudnn_allow_tf32, True)
            torch._C._set_cudnn_allow_tf32(False)
    with suppress(RuntimeError):
        if (before := torch.get_float32_matmul_precision()) != "highest":
            restore.callback(
                setattr, backends.mkldnn.matmul, "fp32_precision", backends.mkldnn.matmul.fp32_precision
            )
            restore.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
    for switch in switches:
        switch.fp32_precision = "ieee"


@_shared
def cudnn_off(restore: ExitStack) -> None:
    """cuDNN refuses the backward pass of a recurrent layer in evaluation mode. Torch's own kernels do not."""
    restore.callback(torch._C._set_cudnn_enabled, torch.backends.cudnn.enabled)
    torch._C._set_cudnn_enabled(False)


def gradient_possible(x: Tensor, recurrent: bool) -> AbstractContextManager[None]:
    """The context in which to call a network on `x`."""
    return cudnn_off() if recurrent and x.is_cuda and x.requires_grad else nullcontext()


def call_exactly(network: Callable[..., Any], x: Tensor, *conditions: Any, recurrent: bool = False) -> Any:
    """`network(x, *conditions)`, without TF32 wherever that could be used, and so that a gradient can follow."""
    with gradient_possible(x, recurrent):
        if x.is_cuda and x.dtype == torch.float32:
            return call_without_tf32(network, x, *conditions)
        return network(x, *conditions)


def call_without_tf32(network: Callable[..., Any], x: Tensor, *conditions: Any) -> Any:
    """`network(x, *conditions)`, with TF32 off now and while the gradient passes back to `x`."""
    entry = x.view_as(x)
    with tf32_off():
        output = network(entry, *conditions)
    if entry.requires_grad:
        # If backpropagation fails half-way, the switches go back when the graph is freed, and this with it.
        backward = ExitStack()
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _gradient: backward.enter_context(tf32_off()))
        entry.register_hook(lambda _gradient: backward.close())
    return output
