"""Reads the TOML files that users write: settings, recipes, experiments and options."""

import tomllib
from pathlib import Path
from typing import Any

from unperturb._util.errors import UnperturbError, foreign_code
from unperturb._util.files import read_text

_LARGEST_FILE = 50_000_000


def read_table(path: Path, newest: int) -> tuple[dict[str, Any], int]:
    """The file's table, and its `format_version`. A file that states none is of version 1."""
    if path.stat().st_size > _LARGEST_FILE or not path.is_file():
        raise UnperturbError(f"it is not a text file of under {_LARGEST_FILE // 10**6} MB")
    text = read_text(path)
    with foreign_code():
        parsed = tomllib.loads(text)
    table = {name.replace("-", "_"): value for name, value in parsed.items()}
    version = table.pop("format_version", 1)
    if version not in range(1, newest + 1):
        raise UnperturbError(f"its format_version is {version!r}, and this unperturb reads numbers up to {newest}")
    return table, int(version)
