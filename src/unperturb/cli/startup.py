"""Settings of the whole process that make a command faster."""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """glibc gives a batch's activations back to the system, and the next batch then faults in each page again.

    It is for many batches of one size. Among the strips of a large photo, it would only raise the peak.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Its objects last as long as the process, so searching them for garbage, now and at exit, only wastes time."""
    if "torch" in sys.modules or not gc.isenabled():  # the command runs inside another program
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
