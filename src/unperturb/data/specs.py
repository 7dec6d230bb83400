"""What the name of a data set points to. It imports no torch, so that a wrong path is reported at once."""

import os
import re

from unperturb._util.files import expand_home
from unperturb.errors import UnperturbError, explained

DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".npz", ".npy", ".pt", ".pth", ".tar", ".gz", ".tgz")
_NAMED_SET = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)")


def name_and_split(spec: str | os.PathLike[str]) -> tuple[str, str | None]:
    """A # starts the split, unless it is part of a file's name."""
    name = os.fspath(spec)
    if "#" not in name or os.path.exists(expand_home(name)):
        return name, None
    name, _, split = name.rpartition("#")
    return name, split


def named_set(name: str) -> re.Match[str] | None:
    """The owner and name of a set to download, or None for a file or folder."""
    if name and (os.path.isdir(path := expand_home(name)) or os.path.isfile(path)):
        return None
    if not (named := _NAMED_SET.fullmatch(name)) or name.endswith(DATA_SUFFIXES):
        raise UnperturbError(
            "there is no such file or folder, and it is neither torchvision/NAME nor a hub id (owner/name)"
        )
    return named


def check_data_spec(spec: str | os.PathLike[str]) -> None:
    with explained(f"read the data {os.fspath(spec)}"):
        named = named_set(name_and_split(spec)[0])
        if named and named["owner"] != "torchvision" and os.path.isdir(named["owner"]):
            raise UnperturbError(f"the folder {named['owner']} has no file or folder {named['name']}")
