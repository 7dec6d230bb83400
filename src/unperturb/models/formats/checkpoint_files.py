"""Reads a safetensors file, a PyTorch file or an EDM pickle as data. Nothing that a file names is run."""

import io
import itertools
import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from unperturb._util.pickles import Ignored, unpickle
from unperturb.errors import UnperturbError, is_out_of_memory, summary
from unperturb.models.formats import signatures

# A zip archive, and the pickled number that PyTorch's older format starts with.
_TORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9")
_PICKLE_START = b"\x80"
# Where training scripts put the weights, in order of preference.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "net", "network", "module", "model_state", "weights")
# torch.compile adds its prefix at whatever depth it was applied.
_WRAPPERS = re.compile(r"^(?:(?:module|model|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_DEEPEST = 32  # a pickle can hold itself
_WHOLE_MODULE = (
    "it is a whole pickled module, from torch.save(model), and code in a file is never run. Save its weights with "
    "torch.save(model.state_dict(), path) instead, or give a factory (package.module:function) that loads it"
)


class PickledModule:
    """Stands in for a module: the name of its class, and its attributes. The class's source is dropped."""

    kind = "ModuleDict"  # the only one that is not stored as a record
    attributes: Any = None

    def __setstate__(self, state: Any) -> None:
        self.attributes = state

    def settings(self) -> dict[str, Any]:
        """Its attributes, checked to be a module's: a damaged file can put anything there."""
        found = self.attributes
        groups = ("_parameters", "_buffers", "_modules")
        if not (isinstance(found, dict) and all(isinstance(found.get(group), dict) for group in groups)):
            raise UnperturbError("it is damaged: a module in it lacks its tensors or its layers")
        return found

    def tensors(self, above: tuple["PickledModule", ...] = ()) -> dict[str, Tensor]:
        """What the module's `state_dict` would give. `above` holds the modules that contain it."""
        if self in above or len(above) > _DEEPEST:
            raise UnperturbError("it is damaged: a module in it contains itself")
        settings = self.settings()
        found = {**settings["_parameters"], **settings["_buffers"]}
        for name, child in settings["_modules"].items():
            if isinstance(child, PickledModule):
                found |= {f"{name}.{inner}": tensor for inner, tensor in child.tensors((*above, self)).items()}
        return {name: tensor for name, tensor in found.items() if isinstance(tensor, Tensor)}


def _module(record: dict[str, Any]) -> PickledModule:
    module = PickledModule()
    module.kind, module.attributes = record["class_name"], record["state"]
    return module


def _storage(content: bytes) -> Tensor:
    """The bytes are a pickle of their own, which torch's function for them would load with no restriction."""
    storage = _load_torch(io.BytesIO(content))
    return torch.empty(0, dtype=storage.dtype, device="cpu").set_(storage)


def _tensor(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Tensor:
    return storage.as_strided(shape, strides, offset)


def _parameter(tensor: Tensor, *_: Any) -> Tensor:
    return tensor


# Training leaves NumPy numbers beside the weights, such as a learning rate. None is needed.
_NUMPY = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar", "numpy.dtype")
_STAND_INS = {
    "torch_utils.persistence._reconstruct_persistent_obj": _module,
    "torch.nn.modules.container.ModuleDict": PickledModule,
    "torch.storage._load_from_bytes": _storage,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "collections.OrderedDict": OrderedDict,
    "dnnlib.util.EasyDict": OrderedDict,
    "builtins.set": set,
    **dict.fromkeys(_NUMPY, Ignored),
}


def _load_torch(stream: IO[bytes]) -> Any:
    try:
        with torch.serialization.safe_globals([(Ignored, name) for name in _NUMPY]):
            return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # whose text advises turning the restriction off
        raise UnperturbError("it is not a file of plain tensors, and code in a file is never run") from None


def read_checkpoint(path: Path, expected: str) -> Any:
    """The file's content, with its tensors on the CPU. `expected` names the right files, for messages."""
    if signatures.is_torchscript(path) or signatures.is_exported_program(path) or signatures.is_onnx(path):
        raise UnperturbError(f"it is a TorchScript, .pt2 or ONNX file; expected {expected}")
    with path.open("rb") as file:
        start = file.read(9)
        file.seek(0)
        try:
            if start.startswith(_TORCH_STARTS):
                return _load_torch(file)
            if start[8:] == b"{":  # the header's length, then JSON
                return safetensors.torch.load_file(path)
            if start.startswith(_PICKLE_START):
                return unpickle(file, lambda module, name: _STAND_INS.get(f"{module}.{name}"))
        except UnperturbError as error:
            if signatures.is_pickled_module(path) and start.startswith(_TORCH_STARTS):
                raise UnperturbError(_WHOLE_MODULE) from None
            raise UnperturbError(f"{error}; expected {expected}") from None
        except Exception as error:  # each of these parsers raises errors of every kind
            if is_out_of_memory(error):
                raise UnperturbError("out of memory: it is too large, or is damaged and claims to be") from error
            raise UnperturbError(f"it is not a whole file; expected {expected} ({summary(error)})") from error
    raise UnperturbError(f"it is not a whole safetensors, PyTorch or pickle file; expected {expected}")


def state_dict_in(content: Any) -> dict[str, Tensor]:
    """The tensors of a state dict, bare or inside a training checkpoint, without the prefixes that wrappers add."""
    stored = {_WRAPPERS.sub("", name): tensor for name, tensor in _weights_in(content).items()}
    levels = zip(*(name.split(".")[:-1] for name in stored), strict=False)
    shared = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)))
    if shared and all(name.split(".")[shared].isdigit() for name in stored):
        shared -= 1  # a list of layers keeps its name
    return {name.split(".", shared)[-1]: tensor for name, tensor in stored.items()}


def _weights_in(content: Any, depth: int = 3) -> dict[str, Tensor]:
    if not isinstance(content, dict) or depth < 0:
        return {}
    for key in _WEIGHT_KEYS:
        if found := _weights_in(content.get(key), depth - 1):
            return found
    if own := {str(name): value for name, value in content.items() if isinstance(value, Tensor)}:
        return own
    # Under a key of any other name, the weights are taken only if there is no doubt which they are.
    others = (_weights_in(value, 0) for value in content.values())
    candidates = [found for found in others if found]
    return candidates[0] if len(candidates) == 1 else {}
