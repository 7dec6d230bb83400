"""A quicker start and end for a command."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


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
