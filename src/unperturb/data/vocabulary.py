"""Looking up classes by name, whatever the spelling, and what ImageNet calls its own."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

_WORDNET_ID = re.compile(r"n\d{8}(?!\d)", re.IGNORECASE)


class Vocabulary:
    """Each list names the same classes in the same order. A name may list synonyms: "tench, Tinca tinca"."""

    def __init__(self, *name_lists: Sequence[str]) -> None:
        self._main: dict[str, set[int]] = defaultdict(set)
        self._other: dict[str, set[int]] = defaultdict(set)
        for names in name_lists:
            for index, name in enumerate(names):
                main, other = _keys(name)
                for key in main:
                    self._main[key].add(index)
                for key in other:
                    self._other[key].add(index)

    def find(self, name: str) -> set[int]:
        """The classes that fit best: "missile" is the class "missile" before it is "projectile, missile"."""
        for key in chain(*_keys(name)):
            if found := self._main.get(key) or self._other.get(key):
                return found
        return set()

    def has_order_of(self, names: Sequence[str]) -> bool:
        """Most of `names` are known, and none belongs in another place."""
        found = [self.find(name) for name in names]
        in_place = sum(index in classes for index, classes in enumerate(found))
        return in_place == sum(map(bool, found)) > len(names) / 2


def _keys(name: str) -> tuple[list[str], list[str]]:
    """The WordNet id, the whole name and its first synonym; and its other synonyms."""
    identifier = wordnet_id(name) or ""
    text = unicodedata.normalize("NFKC", name[len(identifier) :]).casefold()
    first, *others = text.split(",")
    main = [identifier, _plain(text), _plain(first)]
    return [key for key in main if key], [key for key in map(_plain, others) if key]


def _plain(text: str) -> str:
    plain = " ".join(re.sub(r"[_,/]|-(?!\d)|(?<=\w)-", " ", text).split())
    return str(int(plain)) if is_numeral(plain) else plain


def is_numeral(name: str) -> bool:
    """One that could be a class's number. `int` raises on very long ones."""
    return name.isdecimal() and len(name) <= 100


def wordnet_id(name: str) -> str | None:
    """The id that a name such as "n01440764" or "n01440764_tench" starts with."""
    found = _WORDNET_ID.match(name)
    return found[0].lower() if found else None


def wordnet_name(name: str) -> str | None:
    """The words for a WordNet id that any version of ImageNet has."""
    try:
        return _imagenet("imagenet-1k").label_name_to_description(name)
    except KeyError:
        return None


def imagenet_names(count: int) -> list[str] | None:
    """Such as "n01440764 tench, Tinca tinca", in the usual order, if a version of ImageNet has this many."""
    if count < 1000:  # spares the import
        return None
    from timm.data import infer_imagenet_subset

    if count == 1001:  # as in models from TensorFlow
        return ["background", *(imagenet_names(1000) or [])]
    if (subset := infer_imagenet_subset({"num_classes": count})) is None:
        return None
    return [f"{name} {wordnet_name(name)}" for name in _imagenet(subset).label_names()]


@cache
def _imagenet(subset: str) -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo(subset)
