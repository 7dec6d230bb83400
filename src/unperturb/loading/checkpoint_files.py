"""Reads a safetensors file, a PyTorch file or an EDM pickle as data. Nothing that a file names is run."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from unperturb.errors import UnperturbError, is_out_of_memory, summary
from unperturb.pickles import Ignored, unpickle

# A zip archive, and the pickled number that PyTorch's older format starts with.
_TORCH_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9")
_PICKLE_START = b"\x80"


class PickledModule:
    """Stands in for a module: the name of its class, and its attributes. The class's source is dropped."""

    kind = "ModuleDict"  # the only one that is not stored as a record
    attributes: dict[str, Any]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.attributes = state

    def tensors(self) -> dict[str, Tensor]:
        """What the module's `state_dict` would give."""
        found = {**self.attributes["_parameters"], **self.attributes["_buffers"]}
        for name, child in self.attributes["_modules"].items():
            if child is not None:
                found |= {f"{name}.{inner}": tensor for inner, tensor in child.tensors().items()}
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
            raise UnperturbError(f"{error}; expected {expected}") from None
        except Exception as error:
            if is_out_of_memory(error):
                raise UnperturbError("out of memory: it is too large, or is damaged and claims to be") from error
            raise UnperturbError(f"it is not a whole file; expected {expected} ({summary(error)})") from error
    raise UnperturbError(f"it is not a whole safetensors, PyTorch or pickle file; expected {expected}")


def state_dict_in(content: Any) -> dict[str, Tensor]:
    """The tensors of a state dict, bare or under `state_dict`, without the prefixes that wrappers add."""
    stored = content.get("state_dict", content) if isinstance(content, dict) else None
    return {
        str(name).removeprefix("module.").removeprefix("model."): value
        for name, value in (stored.items() if isinstance(stored, dict) else ())
        if isinstance(value, Tensor)
    }
