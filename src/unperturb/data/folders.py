"""Which pictures a folder holds, and where `purify` puts the result of each.

Results keep their place below the folder that the given paths have in common. Beside `cat.png`, `cat.jpg` becomes
`cat.jpg.png`, and names that still clash are numbered. Earlier results are known by their `Software` tag, and are
replaced. As a JPEG, a JPEG keeps its own compression settings, and as a WebP, a lossless WebP stays lossless. Other
lossy results get quality 90.
"""

import os
import stat
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from unperturb._util.files import real_path
from unperturb.data.decoding import (
    SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    Shape,
    check_shrunk_size,
    open_picture,
    starts_as_picture,
)
from unperturb.data.encoding import OUTPUT_SUFFIXES, is_our_output
from unperturb.errors import UnperturbError, summary

OutputFormat = Literal["png", "jpeg", "webp", "keep"]
OnFailure = Callable[[Path, str], None]
_DEEPEST, _MOST_ROUTES = 800, 16  # Python's own functions on paths recurse, up to 1,000 calls

# Skipped files that leave cat.png to cat.jpg. Names decide the seeded noise, so the others must go on claiming it.
_NAMELESS_SUFFIXES = UNSUPPORTED_SUFFIXES - {".arw", ".cr2", ".cr3", ".dng", ".jxl", ".nef", ".psd", ".raf"}


def is_picture_name(name: str) -> bool:
    """Photos that cannot be decoded count, so that they are reported and not silently left out."""
    suffix = os.path.splitext(name)[1].lower()
    return suffix in SUFFIXES or suffix in UNSUPPORTED_SUFFIXES


def children(folder: Path) -> list[Path]:
    """In the same order on every system, and without hidden files."""
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]


def is_picture(file: Path) -> bool:
    """By its name or, as an upload store names files by a hash, by its start. Raises `OSError` if neither tells."""
    if is_picture_name(file.name):
        return True
    if file.is_symlink() and not file.exists():
        raise OSError(f"it is a link to {os.readlink(file)}, which is not there")
    return stat.S_ISREG(file.stat().st_mode) and starts_as_picture(file)


def _refuse(folder: Path, reason: str) -> None:
    raise UnperturbError(f"{folder}: {reason}")


def files_below(
    folder: Path, entries: Callable[[Path], list[Path]] = children, failed: OnFailure = _refuse
) -> Iterator[Path]:
    """Links are followed, except those that lead back to a folder on the way here, or to one that holds it.

    `failed` is told of each folder that cannot be searched.
    """
    visits: Counter[tuple[int, int]] = Counter()
    route: list[tuple[Iterator[Path], frozenset[tuple[int, int]]]] = [(iter([folder]), frozenset())]
    while route:
        waiting, above = route[-1]
        if (child := next(waiting, None)) is None:
            route.pop()
        elif not os.path.isdir(child):
            yield child
        elif (identity := _identity(child)) not in above:
            visits[identity] += 1
            try:
                if len(route) > _DEEPEST:
                    raise OSError(f"it lies over {_DEEPEST} folders deep")
                if visits[identity] > _MOST_ROUTES:  # a few dozen links can make billions
                    raise OSError(f"links lead to it in over {_MOST_ROUTES} ways")
                holders = real_path(child).parents if child is folder or child.is_symlink() else ()
                route.append((iter(entries(child)), above.union([identity], map(_identity, holders))))
            except OSError as error:
                failed(child, summary(error))


def sorted_files(
    folder: Path, failed: OnFailure, entries: Callable[[Path], list[Path]] = children
) -> tuple[list[Path], list[Path]]:
    """The pictures below a folder, and its other files. `failed` is told of all that may hide a picture."""
    pictures: list[Path] = []
    others: list[Path] = []
    for file in files_below(folder, entries, failed):
        try:
            (pictures if is_picture(file) else others).append(file)
        except OSError as error:
            failed(file, summary(error))
    return pictures, others


def sorted_uploads(
    top: Path, failed: OnFailure, arranged: Callable[[Path, list[Path]], list[Path]] = lambda _, found: found
) -> tuple[list[Path], list[Path]]:
    """As `sorted_files`, with hidden pictures, since an uploader may choose a name that starts with a dot.

    Systems keep their own folders so, which count as other files. `arranged` may sort or drop a folder's entries.
    """
    hidden_folders: list[Path] = []

    def entries(folder: Path) -> list[Path]:
        hidden = arranged(folder, [folder / name for name in sorted(os.listdir(folder)) if name.startswith(".")])
        hidden_folders.extend(filter(os.path.isdir, hidden))
        readable = (file for file in hidden if os.path.isfile(file) and os.access(file, os.R_OK))
        return [*filter(starts_as_picture, readable), *arranged(folder, children(folder))]

    pictures, others = sorted_files(top, failed, entries)
    return pictures, others + hidden_folders


def holds_pictures(folder: Path) -> bool:
    return folder.is_dir() and any(is_picture_name(file.name) for file in files_below(folder))


@dataclass(frozen=True, slots=True)
class PlannedPicture:
    """`name` is the result's path inside the output folder, and `shape` is that after any shrinking."""

    source: Path
    name: str
    shape: Shape


@dataclass(frozen=True, slots=True)
class Failure:
    source: Path
    reason: str


@dataclass
class FolderPlan:
    pictures: list[PlannedPicture] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    replaced: int = 0


def make_plan(
    paths: Sequence[Path],
    out: Path,
    *,
    overwrite: bool = False,
    format: OutputFormat = "png",
    size: int | None = None,
) -> FolderPlan:
    """Decodes nothing, and writes nothing. Results keep their place below the paths' common folder."""
    if format not in get_args(OutputFormat):
        raise UnperturbError(f"--format must be png, jpeg, webp or keep, not {format!r}")
    check_shrunk_size(size)
    check_paths(paths, out)
    plan = FolderPlan()
    found = [file for path in paths for file in (_pictures_below(path, out, plan) if path.is_dir() else [path])]
    sources = {_absolute(file): file for file in found}
    if not sources and not plan.failures:
        raise UnperturbError(f"there are no pictures in {', '.join(map(str, paths))}")
    root = os.path.commonpath([_absolute(path if path.is_dir() else path.parent) for path in paths])
    shapes, suffixes = {}, {}
    for absolute, source in sources.items():
        stored = None
        try:
            with open_picture(source) as header:
                stored, shapes[source] = header.format, header.shape
        except UnperturbError as error:
            plan.failures.append(Failure(source, str(error)))
        if source in shapes or source.suffix.lower() not in _NAMELESS_SUFFIXES:
            suffixes[absolute.relative_to(root)] = _output_suffix(source, stored, format)
    inputs = {_identity(source) for source in sources.values() if os.path.exists(source)}
    for relative, name in _output_names(suffixes).items():
        if (source := sources[root / relative]) not in shapes:
            continue
        plan.pictures.append(PlannedPicture(source, name, shapes[source].shrunk(size)))
        if os.path.exists(out / name) and _identity(out / name) in inputs:
            raise UnperturbError(f"{out / name} is an input and would be overwritten: choose another --out")
        check_replaceable(out / name, overwrite=overwrite)
        plan.replaced += os.path.exists(out / name)
    return plan


def check_replaceable(path: Path, *, overwrite: bool) -> None:
    """An earlier result may be replaced; anything else of the user's only when they say so."""
    if os.path.exists(path) and not overwrite and not is_our_output(path):
        raise UnperturbError(
            f"{path} exists, and unperturb did not write it: choose another --out, or pass --overwrite"
        )


def check_paths(paths: Sequence[Path], out: Path) -> None:
    if not paths:
        raise UnperturbError("name at least one picture or folder")
    if out.exists() and not out.is_dir():
        raise UnperturbError(f"--out must be a folder, and {out} is a file")
    for path in paths:
        if not path.exists():
            raise UnperturbError(f"there is no file or folder {path}")
        if out.exists() and path.samefile(out):
            raise UnperturbError(f"{out} is the input folder: choose another --out")


def _pictures_below(top: Path, out: Path, plan: FolderPlan) -> list[Path]:
    """A folder's own pictures come before those of its subfolders. The output folder is left out."""

    def arranged(folder: Path, found: list[Path]) -> list[Path]:
        return [] if os.path.exists(out) and folder.samefile(out) else sorted(found, key=os.path.isdir)

    pictures, others = sorted_uploads(top, lambda *failure: plan.failures.append(Failure(*failure)), arranged)
    plan.strays += others
    return pictures


def _output_suffix(source: Path, stored: str | None, format: OutputFormat) -> str:
    """`stored` is the format that the source is in."""
    if format != "keep":
        return OUTPUT_SUFFIXES[format.upper()][0]
    suffixes = OUTPUT_SUFFIXES.get(stored or "PNG", OUTPUT_SUFFIXES["PNG"])
    return source.suffix if source.suffix.lower() in suffixes else suffixes[0]


def _output_names(suffixes: Mapping[Path, str]) -> dict[Path, str]:
    """cat.jpg gives cat.png. Beside cat.webp it gives cat.jpg.png; whatever still clashes is numbered."""
    claims = Counter(_folded(source.with_suffix(suffix)) for source, suffix in suffixes.items())
    taken = {_folded(folder) for source in suffixes for folder in source.parents}
    names = {}
    for source, suffix in suffixes.items():
        keeps_stem = source.suffix.lower() == suffix.lower() or claims[_folded(source.with_suffix(suffix))] == 1
        stem = source.stem if keeps_stem else source.name
        name, number = source.with_name(stem + suffix), 1
        while _folded(name) in taken:
            number += 1
            name = source.with_name(f"{stem}-{number}{suffix}")
        taken.add(_folded(name))
        names[source] = name.as_posix()
    return names


def _folded(path: Path) -> str:
    """Names that macOS or Windows would take for one are equal here."""
    return unicodedata.normalize("NFC", path.as_posix()).casefold()


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
