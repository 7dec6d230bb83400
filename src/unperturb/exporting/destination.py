"""Whether the file can be written, found out before the slow work."""

from collections.abc import Iterable
from pathlib import Path

import onnx

from unperturb.errors import UnperturbError
from unperturb.exporting.description import local_path
from unperturb.exporting.tracing import DOMAIN
from unperturb.files import check_writable


def check_destination(out: Path, specs: Iterable[str | None], *, overwrite: bool) -> None:
    # The suffix also keeps it off the configs and weights in a model's folder, and off a factory's source.
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UnperturbError(f"--out must name a file that ends in .onnx, not {out}")
    if out.exists():
        if any(_holds(path, out) for spec in specs if spec and (path := local_path(spec))):
            raise UnperturbError(f"{out} is one of the inputs: choose another --out")
        if not (overwrite or _is_ours(out)):
            raise UnperturbError(f"{out} exists, and unperturb did not write it: add --overwrite to replace it")
    check_writable(out.parent)


def _holds(source: Path, file: Path) -> bool:
    """A folder's weights may be links to `file`. An earlier export kept beside them is no input."""
    inputs = [path for path in source.rglob("*") if path.suffix.lower() != ".onnx"] if source.is_dir() else [source]
    return any(path.is_file() and path.samefile(file) for path in inputs)


def _is_ours(path: Path) -> bool:
    try:
        return path.is_file() and onnx.ModelProto.FromString(path.read_bytes()).producer_name == DOMAIN
    except Exception:  # protobuf's own, on anything that is not a model
        return False
