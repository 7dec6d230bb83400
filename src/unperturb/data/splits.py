"""Which of a data set's splits to read."""

import re
from collections.abc import Callable, Collection

from unperturb.data.source import Source, examples
from unperturb.errors import UnperturbError, collecting, warn

# In order of preference.
_SPELLINGS = {
    "test": ("test", "testing", "t10k"),
    "validation": ("validation", "valid", "val", "dev"),
    "train": ("train", "training"),
}
SPLIT_WORDS = {word: role for role, words in _SPELLINGS.items() for word in words}
# Not a name that a user could give: the training split if there are splits, and otherwise all the data.
FOR_TRAINING = "#"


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


def labelled_validation(open_split: Callable[[str], Source]) -> Source | None:
    """The validation split, if it has labels. It stands in for a test split without any, such as ImageNet's."""
    try:
        with collecting() as messages:
            source = open_split("validation")
    except UnperturbError:  # it has none, or none that can be read
        return None
    if source.labels is None:
        return None
    for message in (
        *messages,
        "the test split has no labels, so the validation split is used. To keep the test split, add #test",
    ):
        warn(message)
    return source


def several(names: Collection[str]) -> UnperturbError:
    return UnperturbError(f"it holds {examples(sorted(names), 10)}: add one to its name, as in #{min(names)}")


def refuse_split(wanted: str | None) -> None:
    if wanted not in (None, FOR_TRAINING):
        raise UnperturbError(f"it is not divided into splits: leave out #{wanted}")


def _called(wanted: str, names: Collection[str]) -> list[str]:
    """The closest matches: for "test", a/test comes before a/test_blurred."""
    if wanted in names:
        return [wanted]
    meaning = SPLIT_WORDS.get(wanted.lower(), wanted)
    last_parts = {name: name.rpartition("/")[2] for name in names}
    whole = [name for name, last in last_parts.items() if SPLIT_WORDS.get(last.lower(), last) == meaning]
    return whole or [name for name in names if role_of(name) == meaning]
