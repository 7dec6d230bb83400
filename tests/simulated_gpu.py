"""A pytest plugin that adds a second device, which the CPU computes for, and makes it the one that is chosen.

It refuses what a GPU refuses: a CPU tensor among its own, `.numpy()`, and float64, as Apple's does. It knows
nothing of a GPU's kernels, rounding or memory. Torch cannot forget a device, so it needs a process of its own.
"""

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from unperturb.runtime import devices

NAME = "simulated"
aten = torch.ops.aten
# These take CPU tensors on any device: as a source, or as indices.
_MAY_MIX = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FACTORIES = """arange arange.start arange.start_step empty.memory_format empty_strided eye eye.m full linspace ones
    rand randn randint randint.low randperm scalar_tensor zeros fft_fftfreq fft_rfftfreq"""


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)

    def synchronize(self, *_):
        pass

    def device(self, *_):
        return torch.device("cpu")


backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE = torch.device(NAME, 0)


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"this device has no {held.dtype}")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __format__(self, spec):
        return format(self.held, spec)

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        options = options or {}
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        strangers = [each for each in tensors if not isinstance(each, OnDevice) and each.ndim]
        if strangers and (
            operator.overloadpacket not in _MAY_MIX or (arguments[0].is_cpu and "index" in str(operator))
        ):
            raise RuntimeError(f"{operator} got tensors on two devices")
        if operator is aten._conj.default:  # the CPU's lazy conjugate would be overlooked below here
            return OnDevice(arguments[0].held.conj_physical())
        result = _on_cpu(operator, *arguments, **options)
        if (options.get("device") or DEVICE).type != NAME:
            return result
        result = tree_map_only(Tensor, OnDevice, result)
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            changed = "out" in options or operator._schema.arguments[0].is_write
            return options.get("out", arguments[0]) if changed and isinstance(result, Tensor) else result
        return return_and_correct_aliasing(operator, arguments, options, result)


def _on_cpu(operator, *arguments, **options):
    def moved(leaf):
        if isinstance(leaf, torch.device) and leaf.type == NAME:
            return torch.device("cpu")
        return leaf.held if isinstance(leaf, OnDevice) else leaf

    arguments, options = tree_map(moved, (arguments, options))
    return operator(*arguments, **options)


def _factory(name):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")
    return lambda *arguments, **options: OnDevice(_on_cpu(operator, *arguments, **options))


def _copy(source, target, _non_blocking=False):
    _on_cpu(Tensor.copy_, target, source)
    return target


_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy, "PrivateUse1")
for _name in _FACTORIES.split():
    _library.impl(_name, _factory(_name), "PrivateUse1")

_check_device = devices.check_device
devices.check_device = lambda device: str(device).startswith(NAME) or _check_device(device)
devices._best_device = lambda: DEVICE
