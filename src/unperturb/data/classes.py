"""From a data set's labels to a classifier's class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from unperturb._util.files import read_text
from unperturb.data.source import NO_LABEL, Source
from unperturb.data.specs import examples
from unperturb.errors import UnperturbError, explained, warn

_PASS_CLASSES = "pass --classes FILE, with the data's class names in the classifier's order, one a line"
# Each is the whole name of one ImageNet class, and also names another.
_NAMESAKES = ("crane", "maillot", "cardigan")


def match_classes(
    source: Source, names: Sequence[str] | None, count: int, mapping: Path | None = None, first: int = 0
) -> list[int]:
    """The classifier's class index for every image, or `NO_LABEL`.

    Args:
        names: What the classifier calls its classes, if it says.
        count: Its number of logits.
        mapping: A text file with a class name a line, which takes the place of `names`.
        first: The number that the data gives to the classifier's first class.
    """
    if not (used := [label for label in dict.fromkeys(source.labels or ()) if label != NO_LABEL]):
        return [NO_LABEL] * len(source)
    if mapping is not None:
        names = read_names(mapping, count)
    elif names is not None and _are_placeholders(names):
        names = None
    if names is not None and len(names) != count:
        raise UnperturbError(f"the classifier names {len(names)} classes but scores {count}: {_PASS_CLASSES}")

    classes = _Classes(names, count, is_users=mapping is not None)
    if first:
        if not _are_numerals([str(label) for label in used]):
            raise UnperturbError(f"--first-label is for labels that are numbers, not {examples(used)}")
        indices = classes.as_indices([int(label) - first for label in used])
    elif any(isinstance(label, str) for label in used):
        indices = classes.of_names([str(label) for label in used])
    elif source.class_names:
        indices = classes.of_named_numbers([int(label) for label in used], source.class_names)
    else:
        indices = classes.of_numbers([int(label) for label in used])
    index_of = dict(zip(used, indices, strict=True))
    return [index_of.get(label, NO_LABEL) for label in source.labels or ()]


def count_classes(source: Source, mapping: Path | None) -> int:
    """As many as the data needs, for a model that returns only labels and so does not show its own."""
    if mapping is not None or source.class_names:
        return len(read_names(mapping) if mapping else source.class_names or ())
    return max([2, *(int(label) + 1 for label in {*map(str, source.labels or ())} if _is_numeral(label))])


def read_names(path: Path, count: int | None = None) -> list[str]:
    with explained(f"read the classes in {path}"):
        names = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if count not in (None, len(names)):
        raise UnperturbError(f"{path} names {len(names)} classes, but the classifier has {count}: write one a line")
    return names


def prompt_names(names: Sequence[str] | None) -> list[str] | str | None:
    """Class names as a CLIP takes them: in words, or "imagenet" for those. None if they are only numbers."""
    if not names or len(names) < 2 or _are_placeholders(names):
        return None
    if len(names) == 1000 and _Vocabulary(_imagenet_names(1000) or []).has_order_of(names):
        return "imagenet"
    return [_in_words(name) for name in names]


def _in_words(name: str) -> str:
    identifier = _wordnet_id(name) or ""
    words = name[len(identifier) :].replace("_", " ").strip()
    return words or (identifier and _wordnet_name(identifier)) or name


def _are_placeholders(names: Sequence[str]) -> bool:
    return all(re.fullmatch(rf"(label_|class[_ ]?)?0*{index}", name.lower()) for index, name in enumerate(names))


def _are_numerals(names: Collection[str]) -> bool:
    return all(map(_is_numeral, names))


class _Classes:
    """The classifier's classes. `is_users` says that the user wrote their names for this data."""

    def __init__(self, names: Sequence[str] | None, count: int, *, is_users: bool) -> None:
        self._names, self._count, self._is_users = names, count, is_users
        self._imagenet = _imagenet_names(count)
        if self._imagenet and names and not _Vocabulary(self._imagenet).has_order_of(names):
            self._imagenet = None
        self._vocabulary = _Vocabulary(names or [], self._imagenet or [])

    def of_numbers(self, numbers: list[int]) -> list[int]:
        if self._names and _are_numerals(self._names) and not _are_placeholders(self._names):
            if max(numbers) >= self._count:
                return self._look_up([str(number) for number in numbers])
            warn(f"the labels are taken for class indices, not for the class names {examples(self._names)}")
        return self.as_indices(numbers)

    def of_names(self, labels: list[str]) -> list[int]:
        are_names = self._names and (_are_numerals(self._names) or all(map(self._vocabulary.find, labels)))
        if _are_numerals(labels) and not are_names:
            return self.as_indices([int(label) for label in labels])
        if self._names is None:
            if not (self._imagenet and all(map(self._vocabulary.find, labels))):
                raise UnperturbError(
                    f"the data has the classes {examples(labels)}, but the classifier does not name its own: "
                    + _PASS_CLASSES
                )
            warn("the classifier does not name its classes, so they are taken to be in ImageNet's order")
        return self._look_up(labels)

    def of_named_numbers(self, numbers: list[int], meanings: Sequence[str]) -> list[int]:
        if _are_placeholders(meanings) and not _are_numerals(meanings):
            return self.of_numbers(numbers)
        if unnamed := [number for number in numbers if not 0 <= number < len(meanings)]:
            raise UnperturbError(f"the data names {len(meanings)} classes, yet has the label {unnamed[0]}")
        if self._names is None and len(meanings) == self._count and not _are_numerals(meanings):
            warn(
                "the classifier does not name its classes, so they are taken to be in the data's order: "
                f"{examples(meanings)}. If they are not, pass --classes"
            )
            return numbers
        if self._names and list(meanings) == list(self._names):
            return numbers
        # Its place in the list tells the bird "crane" from the machine.
        if (imagenet := _imagenet_names(len(meanings))) and _Vocabulary(imagenet).has_order_of(meanings):
            meanings = imagenet
        elif len(meanings) == self._count and self._vocabulary.has_order_of(meanings):
            pairs = zip(meanings, self._names or (), strict=False)
            if unknown := [pair for pair in pairs if not self._vocabulary.find(pair[0])]:
                warn(f"as the other classes are in order, these are taken to be the same: {examples(unknown)}")
            return numbers
        return self.of_names([meanings[number] for number in numbers])

    def as_indices(self, numbers: list[int]) -> list[int]:
        low, high = min(numbers), max(numbers)
        if (low, high) == (1, self._count):
            raise UnperturbError(
                f"the data numbers its classes 1 to {high}, and the classifier 0 to {high - 1}: "
                f"pass --first-label 1, or {_PASS_CLASSES}"
            )
        if low < 0 or high >= self._count:
            shift = ", pass --first-label 1 if they count from 1" if low > 0 and high == self._count else ""
            raise UnperturbError(
                f"the data has the class {low if low < 0 else high}, but the classifier's are 0 to "
                f"{self._count - 1}: check that they belong together{shift}, or {_PASS_CLASSES}"
            )
        if low == 1 and 2 < high == len(set(numbers)):
            warn(f"the data has the classes 1 to {high} and no 0; they are taken to be counted from 0")
        return numbers

    def _look_up(self, labels: list[str]) -> list[int]:
        found = {label: self._candidates(label, labels) for label in labels}
        if unknown := sorted((label for label in labels if not found[label]), key=str.isdecimal):
            raise UnperturbError(
                f"the classifier has no class {examples(unknown)}. Its classes are {examples(self._names or [])}. "
                f"Rename the data's classes, or {_PASS_CLASSES}"
            )
        for label, indices in found.items():
            if len(indices) > 1:
                raise UnperturbError(
                    f"{label!r} could be class {' or '.join(map(str, sorted(indices)))} of the classifier: "
                    f"label the data by index or WordNet id, or {_PASS_CLASSES}"
                )
        listed: dict[int, str] = {}
        for label in (label for label in labels if "," in label):
            if _synonyms(other := listed.setdefault(min(found[label]), label)) != _synonyms(label):
                raise UnperturbError(
                    f"{other!r} and {label!r} would be one class of the classifier: {_PASS_CLASSES}"
                )
        return [min(found[label]) for label in labels]

    def _candidates(self, label: str, labels: Collection[str]) -> set[int]:
        identifier = _wordnet_id(label)
        if identifier and (found := self._vocabulary.find(identifier)):
            return found
        if identifier and (words := _wordnet_name(identifier)):
            # A match by words could be a namesake, and surely is in a version of ImageNet that lacks the id.
            return set() if self._imagenet or words in _NAMESAKES else self._vocabulary.find(words)
        found = self._vocabulary.find(label)
        if len(found) > 1 and self._names:
            # The exact spelling decides if it is meant to: the user wrote it, or the data has each rival too.
            rivals = {index: self._names[index] for index in found}
            if self._is_users or all(name in labels for name in rivals.values()):
                return {index for index, name in rivals.items() if name == label} or found
        return found


# Looking up classes by name, whatever the spelling, and what ImageNet calls its own.


class _Vocabulary:
    """Each list names the same classes in the same order. A name may list synonyms: "tench, Tinca tinca"."""

    def __init__(self, *name_lists: Sequence[str]) -> None:
        self._main: dict[str, set[int]] = defaultdict(set)
        self._other: dict[str, set[int]] = defaultdict(set)
        self._synonyms: dict[int, list[set[str]]] = defaultdict(list)
        for names in name_lists:
            for index, name in enumerate(names):
                self._synonyms[index].append(_synonyms(name))
                main, other = _keys(name)
                for key in main:
                    self._main[key].add(index)
                for key in other:
                    self._other[key].add(index)

    def find(self, name: str) -> set[int]:
        """The classes that fit best: "missile" is the class "missile" before it is "projectile, missile"."""
        for key in chain(*_keys(name)):
            found = self._main.get(key) or self._other.get(key) or ()
            if fitting := {index for index in found if key == _wordnet_id(name) or self._may_be(name, index)}:
                return fitting
        return set()

    def _may_be(self, name: str, index: int) -> bool:
        """One may list more synonyms than the other, but "crane, bird" is not "crane, machine"."""
        own = _synonyms(name)
        return any(
            own <= theirs or theirs <= own or len(own & theirs) > 1 or len(own) == 1
            for theirs in self._synonyms[index]
        )

    def has_order_of(self, names: Sequence[str]) -> bool:
        """Most of `names` are known, and none belongs in another place."""
        found = [self.find(name) for name in names]
        in_place = sum(index in classes for index, classes in enumerate(found))
        return in_place == sum(map(bool, found)) > len(names) / 2


def _keys(name: str) -> tuple[list[str], list[str]]:
    """The WordNet id, the whole name and its first synonym; and its other synonyms."""
    identifier = _wordnet_id(name) or ""
    text = unicodedata.normalize("NFKC", name[len(identifier) :]).casefold()
    first, *others = text.split(",")
    main = [identifier, _plain(text), _plain(first)]
    return [key for key in main if key], [key for key in map(_plain, others) if key]


def _synonyms(name: str) -> set[str]:
    return {*map(_plain, unicodedata.normalize("NFKC", name[len(_wordnet_id(name) or "") :]).casefold().split(","))}


def _plain(text: str) -> str:
    plain = " ".join(re.sub(r"[_,/]|-(?!\d)|(?<=\w)-", " ", text).split())
    return str(int(plain)) if _is_numeral(plain) else plain


def _is_numeral(name: str) -> bool:
    """One that could be a class's number. `int` raises on very long ones."""
    return name.isdecimal() and len(name) <= 100


def _wordnet_id(name: str) -> str | None:
    """The id that a name such as "n01440764" or "n01440764_tench" starts with."""
    found = re.match(r"n\d{8}(?!\d)", name, re.IGNORECASE)
    return found[0].lower() if found else None


def _wordnet_name(name: str) -> str | None:
    """The words for a WordNet id that any version of ImageNet has."""
    try:
        return _imagenet("imagenet-1k").label_name_to_description(name)
    except KeyError:
        return None


def _imagenet_names(count: int) -> list[str] | None:
    """Such as "n01440764 tench, Tinca tinca", in the usual order, if a version of ImageNet has this many."""
    if count < 1000:  # spares the import
        return None
    from timm.data import infer_imagenet_subset

    if count == 1001:  # as in models from TensorFlow
        return ["background", *(_imagenet_names(1000) or [])]
    if (subset := infer_imagenet_subset({"num_classes": count})) is None:
        return None
    return [f"{name} {_wordnet_name(name)}" for name in _imagenet(subset).label_names()]


@cache
def _imagenet(subset: str) -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo(subset)
