"""Finding the picture that a listing names."""

import os
import posixpath
import unicodedata
from pathlib import Path

from unperturb.data.pictures.suffixes import SUFFIXES


def normalised(written: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", written).replace("\\", "/"))


class Finder:
    """Looks beside the listing, and then in the folders where competitions keep their pictures."""

    def __init__(self, listing: Path) -> None:
        self.folder = listing.parent
        names = dict.fromkeys(["images", listing.stem, f"{listing.stem}_images"])
        self._places = [self.folder, *(self.folder / name for name in names if os.path.isdir(self.folder / name))]
        self._stems: dict[Path, dict[str, list[Path]]] = {}

    def find(self, written: str) -> list[Path]:
        """There are several if an id without a suffix fits several pictures."""
        return self.by_name(written) or self.by_stem(written)

    def by_name(self, written: str) -> list[Path]:
        paths = (place / name for place in self._places for name in _spellings(written))
        return next(([path] for path in paths if os.path.isfile(path)), [])

    def by_stem(self, written: str) -> list[Path]:
        for place in self._places:
            for name in _spellings(written):
                folder, stem = posixpath.split(name)
                if found := self._pictures_in(place / folder).get(stem):
                    return found
        return []

    def _pictures_in(self, folder: Path) -> dict[str, list[Path]]:
        """By name without the suffix. Each folder is listed once, as it may hold a million pictures."""
        if folder not in self._stems:
            stems = self._stems[folder] = {}
            for name in sorted(os.listdir(folder)) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
                stem, suffix = os.path.splitext(name)
                if suffix.lower() in SUFFIXES:
                    stems.setdefault(stem, []).append(folder / name)
        return self._stems[folder]


def _spellings(written: str) -> tuple[str, ...]:
    """macOS stores accents as separate characters, and spreadsheets do not."""
    composed = normalised(written)
    return written, composed, unicodedata.normalize("NFD", composed)
