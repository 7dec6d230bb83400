"""PyTorch's own files. Weights are read as data, and nothing that such a file names is run.

TorchScript and .pt2 files can run code, so `specs.resolve` lets them through only if the user trusts them.
"""

import hashlib
import io
import itertools
import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from unperturb._util.pickles import Ignored, unpickle
from unperturb.errors import UnperturbError, explained, foreign_code, is_out_of_memory, summary
from unperturb.models.classifier import GraphInput, graph_classifier
from unperturb.models.specs import ZIP_START, file_format
from unperturb.runtime.modules import in_batches, like
from unperturb.runtime.precision import call_exactly, is_quantised, is_recurrent

# A zip archive, and the pickled number that PyTorch's older format starts with.
_TORCH_STARTS = (ZIP_START, b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9")
# Both formats start with their pickle, uncompressed, and a module's attributes come before its children.
_HEAD, _MODULE_ATTRIBUTES = 1 << 20, (b"_parameters", b"_buffers", b"_forward_hooks")
_WHOLE_MODULE = (
    "it is a whole pickled module, from torch.save(model), and code in a file is never run. Save its weights with "
    "torch.save(model.state_dict(), path) instead, or give a factory (package.module:function) that loads it"
)
# Where training scripts put the weights, in order of preference.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "net", "network", "module", "model_state", "weights")
# torch.compile adds its prefix at whatever depth it was applied.
_WRAPPERS = re.compile(r"^(?:(?:module|model|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_DEEPEST = 32  # a pickle can hold itself
_BATCH_COUNT = "num_batches_tracked"  # only training reads it, and older files lack it


def read_checkpoint(path: Path, expected: str) -> Any:
    """What a safetensors, PyTorch or EDM file holds, on the CPU. `expected` names the right files, for messages."""
    if file_format(path) != "weights":
        raise UnperturbError(f"it is a TorchScript, .pt2 or ONNX file; expected {expected}")
    with path.open("rb") as file:
        head = file.read(_HEAD)
        file.seek(0)
        try:
            if head.startswith(_TORCH_STARTS):
                return _load_torch(file)
            if head[8:9] == b"{":  # the header's length, then JSON
                return safetensors.torch.load_file(path)
            if head.startswith(pickle.PROTO):
                return unpickle(file, lambda module, name: _STAND_INS.get(f"{module}.{name}"))
        except UnperturbError as error:
            is_module = head.startswith(_TORCH_STARTS) and all(name in head for name in _MODULE_ATTRIBUTES)
            raise UnperturbError(_WHOLE_MODULE if is_module else f"{error}; expected {expected}") from None
        except Exception as error:  # each of these parsers raises errors of every kind
            if is_out_of_memory(error):
                raise UnperturbError("out of memory: it is too large, or is damaged and claims to be") from error
            raise UnperturbError(f"it is not a whole file; expected {expected} ({summary(error)})") from error
    raise UnperturbError(f"it is not a whole safetensors, PyTorch or pickle file; expected {expected}")


def _load_torch(stream: IO[bytes]) -> Any:
    try:
        with torch.serialization.safe_globals([(Ignored, name) for name in _NUMPY]):
            return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # whose text advises turning the restriction off
        raise UnperturbError("it is not a file of plain tensors, and code in a file is never run") from None


# What stands in for the classes and functions that an EDM pickle names.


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


# Training leaves NumPy numbers beside the weights, such as a learning rate. None is needed.
_NUMPY = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar", "numpy.dtype")
_STAND_INS: dict[str, Any] = {
    "torch_utils.persistence._reconstruct_persistent_obj": _module,
    "torch.nn.modules.container.ModuleDict": PickledModule,
    "torch.storage._load_from_bytes": _storage,
    "torch._utils._rebuild_tensor_v2": lambda storage, at, shape, steps, *_: storage.as_strided(shape, steps, at),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "collections.OrderedDict": OrderedDict,
    "dnnlib.util.EasyDict": OrderedDict,
    "builtins.set": set,
    **dict.fromkeys(_NUMPY, Ignored),
}

# State dicts.


def read_state_dict(path: Path) -> dict[str, Tensor]:
    stored = state_dict_in(read_checkpoint(path, "a state dict, or an ONNX, TorchScript or .pt2 file"))
    if not stored:
        raise UnperturbError("it holds no state dict. Save one with torch.save(model.state_dict(), path)")
    return stored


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


class StoredTensors:
    """Moves a file's tensors into a network, so that one missing, misshapen or left over is an error.

    The error says that they were `expected` to be of a certain network, and ends with any `advice`.
    Build the network on the meta device: then only what the file holds takes memory.
    """

    def __init__(self, tensors: Mapping[str, Tensor], expected: str, advice: str = "") -> None:
        self._left = {name: tensor for name, tensor in tensors.items() if not name.endswith(_BATCH_COUNT)}
        self._expected, self._advice = expected, advice and f". {advice}"

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def error(self, problem: str) -> UnperturbError:
        return UnperturbError(f"expected {self._expected}, but {problem}{self._advice}")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._left:
            raise self.error(f"it lacks the tensor {name}")
        return tuple(self._left[name].shape)

    def lengths(self, name: str, axes: int) -> tuple[int, ...]:
        """The shape of a tensor that the network's dimensions are read from."""
        if len(found := self.shape(name)) != axes or 0 in found:
            raise self.error(f"its {name} has shape {found}")
        return found

    def count(self, pattern: str) -> int:
        """How many tensors are named `pattern` with 0, 1, 2 and so on for its braces."""
        return next(index for index in range(len(self._left) + 1) if pattern.format(index) not in self._left)

    def take(self, name: str, *shape: int, floats: bool = True) -> Tensor:
        if (found := self.shape(name)) != shape:
            raise self.error(f"its {name} has shape {found}, not {shape}")
        tensor = self._left.pop(name)
        if tensor.layout != torch.strided or (floats and not tensor.is_floating_point()):
            raise self.error(f"its {name} is not a plain tensor of floats")
        return tensor

    def drop(self, prefix: str) -> None:
        self._left = {name: tensor for name, tensor in self._left.items() if not name.startswith(prefix)}

    def fill(self, module: nn.Module, prefix: str = "") -> None:
        """For a module whose tensors are stored as they are, under their own names after `prefix`."""
        found = {
            name: torch.tensor(0)
            if name.endswith(_BATCH_COUNT)
            else self.take(prefix + name, *wanted.shape, floats=wanted.is_floating_point())
            for name, wanted in module.state_dict().items()
        }
        module.load_state_dict(found, assign=True)

    def require_all_taken(self) -> None:
        if self._left:
            raise self.error(f"it has tensors left over, such as {min(self._left)} ({len(self._left)} in all)")


# TorchScript and .pt2 files.


def load_program(kind: str, path: Path, options: Mapping[str, Any], device: torch.device) -> nn.Module:
    network = SavedProgram(kind, path.read_bytes(), device)
    return graph_classifier(network, getattr(network.program, "labels", None), options)


class SavedProgram(nn.Module):
    """Runs the program in a file's `content`. It keeps the content, since such programs cannot be pickled."""

    def __init__(self, kind: str, content: bytes, device: torch.device) -> None:
        super().__init__()
        self._kind, self._content, self.training = kind, content, False
        read = _read_torchscript if kind == "torchscript" else _read_exported_program
        self.program, self.input, dtype = read(content, device)
        self._recurrent = is_recurrent(self.program)
        self.precision = "int8" if is_quantised(self.program) else None
        for weight in self.program.parameters():
            weight.requires_grad_(False)
        # Empty, but `.to()` keeps its dtype and device in step with the weights'.
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device=device), persistent=False)
        self._like: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedProgram, (self._kind, self._content, self._like.device)

    def train(self, mode: bool = True) -> Self:
        return self  # an exported program refuses to change its mode

    def fingerprint_weights(self) -> str:
        return hashlib.sha256(self._content).hexdigest()

    def forward(self, x: Tensor) -> Any:
        return like(in_batches(self._run, self.input.arranged(x.to(self._like)), self.input.batch), x)

    def _run(self, x: Tensor) -> Any:
        task = f"run the model on a batch of shape {tuple(x.shape)}; if it takes another size, add ,size=N"
        with explained(task), foreign_code():
            return call_exactly(self.program, x, recurrent=self._recurrent)


def _read_torchscript(content: bytes, device: torch.device) -> tuple[nn.Module, GraphInput, torch.dtype]:
    with foreign_code():
        program = torch.jit.load(io.BytesIO(content), map_location=device).eval()
    weights = [weight for weight in program.parameters() if weight.is_floating_point()]
    # The file does not record its input, so the first convolution tells grey from colour.
    grey = next((weight.shape[1] == 1 for weight in weights if weight.ndim == 4), False)
    return program, GraphInput(channels=1 if grey else 3), weights[0].dtype if weights else torch.float32


def _read_exported_program(content: bytes, device: torch.device) -> tuple[nn.Module, GraphInput, torch.dtype]:
    from torch.export.passes import move_to_device_pass

    with foreign_code():
        exported = move_to_device_pass(torch.export.load(io.BytesIO(content)), device)
        program = exported.module()
    names = exported.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder") if node.name in names]
    if len(names) != 1 or not inputs or not isinstance(inputs[0], Tensor) or not inputs[0].is_floating_point():
        raise UnperturbError("it must take one input, a float tensor of images")
    return program, GraphInput.of_shape(inputs[0].shape), inputs[0].dtype
