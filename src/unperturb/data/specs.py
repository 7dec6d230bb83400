"""What the name of a data set points to, and which of its splits to read.

It imports no torch, so that a wrong path is reported at once.
"""

import os
import re
from collections.abc import Collection, Iterable

from unperturb._util.files import expand_home
from unperturb.errors import UnperturbError, explained, warn

MAX_PIXELS = 200_000_000
DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".npz", ".npy", ".pt", ".pth", ".tar", ".gz", ".tgz")
_NAMED_SET = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>\w[\w.-]*)")
# In order of preference.
_SPELLINGS = {
    "test": ("test", "testing", "t10k"),
    "validation": ("validation", "valid", "val", "dev"),
    "train": ("train", "training"),
}
SPLIT_WORDS = {word: role for role, words in _SPELLINGS.items() for word in words}
# Not a name that a user could give: the training split if there are splits, and otherwise all the data.
FOR_TRAINING = "#"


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


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def role_of(name: str) -> str | None:
    """Whether a name such as "x_val" or "plain_text/test" speaks of test, validation or training data."""
    return next((SPLIT_WORDS[word] for word in reversed(words(name)) if word in SPLIT_WORDS), None)


def choose_split(names: Collection[str], wanted: str | None) -> str:
    """The one of `names` that the user asked for; by default the test, else the validation, split."""
    if wanted == FOR_TRAINING:
        found = _called("train", names) or list(names)
        if len(found) == 1 and role_of(found[0]) in ("test", "validation"):
            warn(f"the data has no training split, so {found[0]} is trained on")
    elif wanted is not None:
        found = _called(wanted, names)
        if not found:
            raise UnperturbError(f"it has no split {wanted!r}, only {examples(sorted(names), 10)}")
    else:
        found = next(filter(None, (_called(role, names) for role in ("test", "validation"))), list(names))
    if len(found) > 1:
        raise several(found)
    if wanted is None and role_of(found[0]) == "train":
        warn("the data has no test or validation split, so its training split is used")
    return found[0]


def _called(wanted: str, names: Collection[str]) -> list[str]:
    """The closest matches: for "test", a/test comes before a/test_blurred."""
    if wanted in names:
        return [wanted]
    meaning = SPLIT_WORDS.get(wanted.lower(), wanted)
    last_parts = {name: name.rpartition("/")[2] for name in names}
    whole = [name for name, last in last_parts.items() if SPLIT_WORDS.get(last.lower(), last) == meaning]
    return whole or [name for name in names if role_of(name) == meaning]


def several(names: Collection[str]) -> UnperturbError:
    return UnperturbError(f"it holds {examples(sorted(names), 10)}: add one to its name, as in #{min(names)}")


def refuse_split(wanted: str | None) -> None:
    if wanted not in (None, FOR_TRAINING):
        raise UnperturbError(f"it is not divided into splits: leave out #{wanted}")


def examples(names: Iterable[object], most: int = 5) -> str:
    """The first few, for a message."""
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
