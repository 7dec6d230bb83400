"""The names of the bundled experiments. Listing them does not wait for torch."""

import re
from pathlib import Path

_FOLDER = Path(__file__).parent / "bundled"
# A name for several experiments, and the folders that they are in.
GROUPS = {
    "papers": ("purify++", "mani-pure"),
    **{name: (name,) for name in ("purify++", "mani-pure", "findings")},
}


def experiment_names() -> list[str]:
    """In natural order, with table-2 before table-10. The files in `setups` are parts of others."""
    paths = (path.relative_to(_FOLDER) for path in _FOLDER.glob("*/*.toml") if path.parent.name != "setups")
    names = [path.with_suffix("").as_posix() for path in paths]
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(3), name))


def experiment_path(name: str) -> Path:
    return _FOLDER / f"{name}.toml"
