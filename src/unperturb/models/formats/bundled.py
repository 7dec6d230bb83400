"""The names of the models in the package. `NAME@N` never changes, and `NAME` means its latest version."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unperturb.migrate import FIRST_NAMES

FOLDER = Path(__file__).parents[1] / "weights"
ONE_STEP, SEVERAL_STEPS = "default", "diffusion"

# The version that each name meant at some time. Stored files keep theirs, and so give what they gave.
Versions = Mapping[str, str]

_FOLDERS = sorted((path.name for path in FOLDER.glob("*@*")), key=lambda name: (len(name), name))
LATEST: Versions = dict(sorted({name.partition("@")[0]: name for name in _FOLDERS}.items()))


def is_reserved(spec: object) -> bool:
    """Whether it means a bundled model even beside a folder of that name, as the first names always did."""
    return isinstance(spec, str) and spec in (*_FOLDERS, *FIRST_NAMES)


def is_bundled(spec: object) -> bool:
    return is_reserved(spec) or (isinstance(spec, str) and spec in LATEST and not os.path.exists(spec))


def pinned(spec: Any, versions: Versions = LATEST) -> Any:
    """A bundled model's name with its version. Any other spec stays as it is."""
    if not is_bundled(spec) or "@" in spec:
        return spec
    own = versions.get(spec, "")
    return own if own.startswith(f"{spec}@") else LATEST[spec]
