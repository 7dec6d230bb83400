"""A CSV file that lists pictures and their labels, as people and spreadsheets save it."""

import csv
import io
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from unperturb._util.files import read_text
from unperturb.data.decoding import SUFFIXES
from unperturb.data.folders import is_picture_name
from unperturb.data.source import BLANK_LABELS, NO_LABEL, PictureFiles, Source, unless_unlabelled
from unperturb.data.specs import examples, words
from unperturb.errors import UnperturbError, warn

# Headings, in order of preference, without case, spaces or underscores.
_PATH_HEADINGS = (
    "path",
    "filepath",
    "imagepath",
    "imgpath",
    "file",
    "filename",
    "image",
    "img",
    "imagename",
    "imageid",
)
_LABEL_HEADINGS = ("label", "labels", "truelabel", "class", "classname", "classid", "category", "target", "y")
# The listing of the NIPS 2017 competition, whose classes count from 1 because 0 is TensorFlow's "background".
_NIPS_PATH, _NIPS_LABEL = "imageid", "truelabel"
_DELIMITERS = ",;\t| "
_ROWS_TO_SNIFF = 50
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?(e[+-]?\d{1,2})?", re.IGNORECASE)
_SPOILT_NUMBER = re.compile(r"nan|-?inf|n/?a|null|none|[-?]|#.*|.*\d.*", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class _Finder:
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
    composed = _normalised(written)
    return written, composed, unicodedata.normalize("NFD", composed)


def _normalised(written: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", written).replace("\\", "/"))


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def error(self, cause: str) -> UnperturbError:
        return UnperturbError(f"line {self.line}: {cause}")


class _Columns(NamedTuple):
    path: int
    label: int | None
    id: int | None


def open_listing(path: Path) -> Source:
    text, finder = read_text(path), _Finder(path)
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(text, delimiter, finder))
    header, rows = _find_table(list(_rows(text, delimiter)), finder)
    columns = _find_columns(header, rows, finder)
    width = _width(header, rows)
    paths = []
    lines: dict[str, int] = {}
    for row in rows:
        if len(row.cells) > width:
            raise row.error(f"it has {len(row.cells)} values, not {width}: quote values that hold {delimiter!r}")
        written = row.cell(columns.path)
        if not (found := finder.find(written)):
            raise row.error(f"there is no picture {written!r} (paths start from the folder {finder.folder})")
        if len(found) > 1:
            raise row.error(f"{written!r} could be {examples(file.name for file in found)}: add its suffix")
        paths.append(found[0])
        name = _normalised(written) if columns.id is None else row.cell(columns.id)
        if not name:
            raise row.error("its id is empty")
        if lines.setdefault(name, row.line) != row.line:
            raise row.error(f"{name!r} is already listed on line {lines[name]}")
    labels = None if columns.label is None else _labels(rows, columns.label)
    if labels and header and _NIPS_PATH in _headings(header) and columns.label == _column(header, [_NIPS_LABEL]):
        labels = [_from_zero(row, label) for row, label in zip(rows, labels, strict=True)]
    return PictureFiles(paths, list(lines), labels)


def _rows(text: str, delimiter: str, *, strict: bool = True) -> Iterator[_Row]:
    """Blank rows, comments and empty cells at the end of a row are left out."""
    lines = (line.rstrip(" \n") + "\n" for line in io.StringIO(text.rstrip("\x1a")))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            is_comment = len(cells) == 1 and cells[0].startswith("#") and not is_picture_name(cells[0])
            if cells and not is_comment:
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UnperturbError(f"line {line}: its quotation marks do not pair up ({error})") from None


def _fit(text: str, delimiter: str, finder: _Finder) -> tuple[int, ...]:
    """The right delimiter yields files that exist. `csv.Sniffer` is misled by titles and by commas in names."""
    cells = [cell for row in islice(_rows(text, delimiter, strict=False), _ROWS_TO_SNIFF) for cell in row.cells]
    return tuple(
        sum(bool(test(cell)) for cell in cells) for test in (finder.by_name, finder.by_stem, _names_picture)
    )


def _names_picture(cell: str) -> bool:
    """A web address only says where a picture came from."""
    return is_picture_name(cell) and "://" not in cell


def _picture_columns(row: _Row, finder: _Finder) -> list[int]:
    """Whole names come first, since beside 0.png the label 0 would pass for an id."""
    named = [column for column, cell in enumerate(row.cells) if _names_picture(cell) or finder.by_name(cell)]
    return named or [column for column, cell in enumerate(row.cells) if finder.by_stem(cell)]


def _headings(row: _Row) -> list[str]:
    return ["".join(words(cell)) for cell in row.cells]


def _find_table(rows: list[_Row], finder: _Finder) -> tuple[_Row | None, list[_Row]]:
    """The header, if any, and the rows below it. Titles above it and repeats of it are left out."""
    first = next((n for n, row in enumerate(rows) if any(map(_names_picture, row.cells))), None)
    if first is None:
        first = next((n for n, row in enumerate(rows) if _picture_columns(row, finder)), None)
    if first is None:
        raise UnperturbError("no line of it names a picture: it needs rows such as cats/1.jpg,cat")
    known = {*_PATH_HEADINGS, *_LABEL_HEADINGS, "id"}
    above = max(range(first), key=lambda n: (len(known.intersection(_headings(rows[n]))), n), default=None)
    if above is None:
        return None, rows
    header = rows[above]
    if set(_PATH_HEADINGS).isdisjoint(_headings(header)) and len(header.cells) < len(rows[first].cells):
        return None, rows[first:]
    return header, [row for row in rows[above + 1 :] if row.cells != header.cells]


def _width(header: _Row | None, rows: list[_Row]) -> int:
    """Without a header, a lone path says nothing about the width, as its label may be blank."""
    return len(header.cells) if header else mode([len(row.cells) for row in rows if len(row.cells) > 1] or [1])


def _find_columns(header: _Row | None, rows: list[_Row], finder: _Finder) -> _Columns:
    path, label, id_ = (_column(header, names) for names in (_PATH_HEADINGS, _LABEL_HEADINGS, ["id"]))
    first = next((row for row in rows if _picture_columns(row, finder)), None)
    if first is None:
        raise UnperturbError("no line below its header names a picture")
    with_pictures = _picture_columns(first, finder)
    if path is None or not (path in with_pictures or finder.find(first.cell(path))):
        with_pictures = [column for column in with_pictures if column != label] or with_pictures
        if len(with_pictures) > 1:
            raise first.error("it names several pictures: head the column to read with 'path'")
        path = with_pictures[0]
    if label is None:
        label = _only_other_column(header, rows, taken={path, id_})
    return _Columns(path, label, None if id_ == path else id_)


def _column(header: _Row | None, names: Sequence[str]) -> int | None:
    if header is None:
        return None
    headings = _headings(header)
    name = next((name for name in names if name in headings), None)
    if name is not None and headings.count(name) > 1:
        raise header.error(f"several columns are headed {name!r}: rename all but one")
    return None if name is None else headings.index(name)


def _only_other_column(header: _Row | None, rows: list[_Row], taken: set[int | None]) -> int | None:
    others = [
        column
        for column in range(_width(header, rows))
        if column not in taken
        and any(row.cell(column) for row in rows)
        and (header is None or header.cells[column])  # pandas writes its row numbers under an empty heading
    ]
    if len(others) > 1:
        raise (header or rows[0]).error("it is unclear which column holds the labels: head that one with 'label'")
    if others and header:
        warn(f"the column {header.cells[others[0]]!r} is taken to hold the labels")
    return others[0] if others else None


def _labels(rows: list[_Row], column: int) -> Sequence[int | str] | None:
    cells = [row.cell(column) for row in rows if row.cell(column) not in BLANK_LABELS]
    # Digits can be names too, as beside the letters of an alphabet, but not beside NaN or #N/A.
    others = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
    are_indices = len(others) < len(cells) / 2 and all(map(_SPOILT_NUMBER.fullmatch, others))

    def label(row: _Row) -> int | str:
        if row.cell(column) in BLANK_LABELS:
            return NO_LABEL
        return _index(row, column) if are_indices else row.cell(column)

    return unless_unlabelled([label(row) for row in rows])


def _from_zero(row: _Row, label: int | str) -> int | str:
    if label == 0:
        raise row.error("TrueLabel counts from 1, and is 0 here: if these count from 0, head them with 'label'")
    return label - 1 if isinstance(label, int) and label > 0 else label


def _index(row: _Row, column: int) -> int:
    cell = row.cell(column)
    if _NUMBER.fullmatch(cell) and not _THOUSANDS.fullmatch(cell):
        value = float(cell.replace(",", "."))
        if value.is_integer():
            return int(value)
    raise row.error(f"the label {cell!r} is not a plain whole number: write a class index, such as 3")
