"""Reads pickles of plain values and arrays of bytes. Nothing that a file names is ever imported or called."""

from typing import IO, Any

from unperturb._util.pickles import Ignored, unpickle


class PickledArray:
    """Stands in for NumPy's array, whose own unpickling trusts the file with raw memory."""

    # A damaged file may set none of these.
    data: Any = None
    shape: Any = None
    is_fortran: Any = False

    def __init__(self, *arguments: Any) -> None:
        # Protocol 5 passes these as arguments; earlier ones as a state.
        if len(arguments) == 4:
            self.data, _, self.shape, order = arguments
            self.is_fortran = order == "F"

    def __setstate__(self, state: Any) -> None:
        _, self.shape, _, self.is_fortran, self.data = state


def _as_bytes(text: str, encoding: str) -> bytes:
    """How Python 3 writes bytes in protocol 2."""
    return text.encode("latin-1")


_STAND_INS = {
    ("numpy.core.multiarray", "_reconstruct"): PickledArray,
    ("numpy.core.numeric", "_frombuffer"): PickledArray,
    ("numpy", "ndarray"): Ignored,
    ("numpy", "dtype"): Ignored,
    ("_codecs", "encode"): _as_bytes,
}


def _stand_in_for(module: str, name: str) -> Any:
    return _STAND_INS.get((module.replace("numpy._core", "numpy.core"), name))


def load_plain(stream: IO[bytes]) -> Any:
    """Python 2's strings come as bytes."""
    return unpickle(stream, _stand_in_for, encoding="bytes")
