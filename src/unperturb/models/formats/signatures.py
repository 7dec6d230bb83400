"""Tells a model file's format from its first bytes or its list of members, without loading it."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path

from unperturb.errors import UnperturbError, foreign_code

# A protobuf message whose first field is a small version number, followed by another field of an ONNX model.
_ONNX_START = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
_ZIP_START = b"PK\x03\x04"
_PICKLE_HEAD = 1 << 20  # a module's attributes come before its children, so they are near the start


def is_onnx(path: Path) -> bool:
    start = _start(path, 9)
    if start.startswith((_ZIP_START, b"\x80")) or start[8:] == b"{":  # PyTorch's formats, and safetensors
        return False
    return bool(_ONNX_START.match(start)) or path.suffix.lower() == ".onnx"


def is_torchscript(path: Path) -> bool:
    return "constants.pkl" in _members(path)


def is_exported_program(path: Path) -> bool:
    return bool({"archive_format", "serialized_exported_program.json"} & _members(path).keys())


def is_pickled_module(path: Path) -> bool:
    """Whether a PyTorch file holds a whole module, as `torch.save(model)` writes."""
    pickled = _start(path, _PICKLE_HEAD)
    if member := _members(path).get("data.pkl"):
        with suppress(UnperturbError), foreign_code(), zipfile.ZipFile(path) as zipped, zipped.open(member) as file:
            pickled = file.read(_PICKLE_HEAD)
    return all(attribute in pickled for attribute in (b"_parameters", b"_buffers", b"_forward_hooks"))


def _start(path: Path, length: int) -> bytes:
    with path.open("rb") as file:
        return file.read(length)


def _members(path: Path) -> dict[str, str]:
    """A PyTorch archive's members by their names inside its one folder. A damaged archive has none."""
    names = []
    if _start(path, 4) == _ZIP_START:
        with suppress(UnperturbError), foreign_code(), zipfile.ZipFile(path) as zipped:
            names = zipped.namelist()
    return {name.split("/", 1)[-1]: name for name in names}
