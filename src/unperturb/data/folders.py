"""Pictures in a folder for each class, or unlabelled in one folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from unperturb.data.labels import unless_unlabelled
from unperturb.data.pictures.suffixes import SUFFIXES, UNSUPPORTED_SUFFIXES
from unperturb.data.source import NO_LABEL, PictureFiles, Source, examples
from unperturb.errors import UnperturbError, warn


def is_picture_name(name: str) -> bool:
    """Photos that cannot be decoded count, so that they are reported and not silently left out."""
    suffix = os.path.splitext(name)[1].lower()
    return suffix in SUFFIXES or suffix in UNSUPPORTED_SUFFIXES


def children(folder: Path) -> list[Path]:
    """In the same order on every system, and without hidden files."""
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]


def files_below(folder: Path, route: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, except those that lead back to a folder on the way here."""
    route = (*route, folder.resolve())
    for child in children(folder):
        if not child.is_dir():
            yield child
        elif not any(step.is_relative_to(child.resolve()) for step in route):
            yield from files_below(child, route)


def holds_pictures(folder: Path) -> bool:
    return folder.is_dir() and any(is_picture_name(file.name) for file in files_below(folder))


def open_pictures(top: Path) -> Source:
    found = [file.relative_to(top) for file in files_below(top) if is_picture_name(file.name)]
    paths = [path for path in found if path.suffix.lower() not in UNSUPPORTED_SUFFIXES]
    if skipped := [path.as_posix() for path in found if path.suffix.lower() in UNSUPPORTED_SUFFIXES]:
        cause = f"raw camera files, JPEG XL and PSD cannot be read, so these are skipped: {examples(skipped)}"
        if not paths:
            raise UnperturbError(f"{cause}. Convert them to PNG or JPEG first")
        warn(f"in {top}, {cause}")
    labels = unless_unlabelled([path.parts[0] if len(path.parts) > 1 else NO_LABEL for path in paths])
    return PictureFiles([top / path for path in paths], [path.as_posix() for path in paths], labels)
