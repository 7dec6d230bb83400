"""From what the user names to the reader for its format."""

import os
from functools import partial
from pathlib import Path

from unperturb._util.files import expand_home
from unperturb.data import arrays, cifar, folders, idx
from unperturb.data.downloads import open_hub, open_torchvision
from unperturb.data.listing import open_listing
from unperturb.data.parquet import ParquetShards, choose_shards
from unperturb.data.source import Source, examples
from unperturb.data.specs import DATA_SUFFIXES, name_and_split, named_set
from unperturb.data.splits import (
    FOR_TRAINING,
    SPLIT_WORDS,
    choose_split,
    labelled_validation,
    refuse_split,
    role_of,
)
from unperturb.errors import UnperturbError, explained, foreign_code
from unperturb.models.specs import Spec

LISTING_NAME = "images.csv"

_LISTING_SUFFIXES = (".csv", ".tsv", ".txt")
_MOST_STRAY_PICTURES = 3
_TAR_MAGICS = (b"ustar\0", b"ustar  \0")
_OLD_TORCH_MAGIC = b"\x80\x02\x8a\x0a"


def open_data(spec: Spec, *, for_training: bool = False) -> Source:
    """A file, a folder, `torchvision/NAME` or a hub id, `owner/name`. `SPEC#train` picks a split."""
    name, split = name_and_split(spec)
    if split is None and for_training:
        split = FOR_TRAINING
    with explained(f"read the data {os.fspath(spec)}"):
        source = _open(name, split)
        if not len(source):
            raise UnperturbError("it holds no images")
        if split is None and source.labels is None:
            return labelled_validation(partial(_open, name)) or source
    return source


def _open(name: str, split: str | None) -> Source:
    if (named := named_set(name)) is None:
        path = expand_home(name).absolute()
        return _open_folder(path, split) if path.is_dir() else _open_file(path, split)
    return open_torchvision(named["name"], split) if named["owner"] == "torchvision" else open_hub(name, split)


def _open_file(path: Path, split: str | None) -> Source:
    with foreign_code(), idx.unzipped(path) as stream:
        start = stream.read(512)
    if start.startswith(_TAR_MAGICS, 257) or cifar.BATCH_NAME.fullmatch(path.name):
        return cifar.CifarBatches(path, split)
    if start.startswith(b"PK\x03\x04"):
        if path.suffix.lower() in (".xlsx", ".ods"):
            raise UnperturbError("it is a spreadsheet: save it as CSV (UTF-8)")
        return arrays.open_zip(path, split)
    if start.startswith(_OLD_TORCH_MAGIC):
        return arrays.open_tensors(path, split)
    refuse_split(split)
    if start.startswith(b"PAR1"):
        return ParquetShards([path])
    if start.startswith(b"\x93NUMPY"):
        return arrays.open_npy(path)
    if start.startswith(idx.UNSIGNED_BYTES):
        return idx.open_idx(path)
    if not start:
        raise UnperturbError("it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise UnperturbError("it is a Git LFS pointer: run git lfs pull")
    if folders.is_picture_name(path.name):
        raise UnperturbError("it is one picture: pass a folder of them, or a CSV file that lists them")
    if path.suffix.lower() in _LISTING_SUFFIXES or not (b"\0" in start or path.name.endswith(DATA_SUFFIXES)):
        return open_listing(path)
    raise UnperturbError("it is damaged, or is not a CSV, Parquet, IDX, CIFAR, NumPy or PyTorch file")


def _open_folder(top: Path, split: str | None) -> Source:
    if (top / LISTING_NAME).is_file():
        return _open_file(top / LISTING_NAME, split)
    entries = folders.children(top)
    with_pictures = [entry.name for entry in entries if folders.holds_pictures(entry)]
    splits = [entry.name for entry in entries if entry.name.lower() in SPLIT_WORDS and entry.is_dir()]
    if len({role_of(name) for name in with_pictures} - {None}) == len(with_pictures) > 1:
        splits = with_pictures  # as in seg_train/ and seg_test/
    # Beside bus/ and car/, train/ is a class.
    if set(splits) & set(with_pictures) and (len(splits) > 1 or with_pictures == splits):
        chosen = choose_split({*splits, *with_pictures}, split)
        return _open_contents(top / chosen, split=None)
    return _open_contents(top, split)


def _open_contents(top: Path, split: str | None) -> Source:
    """Class folders outrank stray data files, and data files outrank a few stray pictures."""
    if (top / LISTING_NAME).is_file():
        return _open_file(top / LISTING_NAME, split)
    if sum(map(folders.holds_pictures, folders.children(top))) < 2:
        files = list(folders.files_below(top))
        pictures = sum(folders.is_picture_name(file.name) for file in files)
        if pictures <= _MOST_STRAY_PICTURES and (source := _open_published(top, files, split)) is not None:
            return source
        if not pictures:
            return _open_lone_file(top, files, split)
    refuse_split(split)
    return folders.open_pictures(top)


def _open_published(top: Path, files: list[Path], split: str | None) -> Source | None:
    """The formats that come as several files."""
    # Beside pictures, the hub keeps a table of captions by this name.
    tables = [file for file in files if file.suffix == ".parquet" and file.stem != "metadata"]
    if tables:
        shards = choose_shards((file.relative_to(top).as_posix() for file in tables), split)
        return ParquetShards([top / shard for shard in shards])
    images = [file for file in files if idx.IMAGES_NAME.fullmatch(file.name)]
    batches = [file for file in files if cifar.BATCH_NAME.fullmatch(file.name)]
    places = {file.parent for file in images + batches}
    if not places:
        return None
    if len(places) > 1 and top not in places:
        raise UnperturbError(f"it holds several data sets: pass one of {examples(sorted(map(str, places)))}")
    place = min(places)
    if images := [file for file in images if file.parent == place]:
        chosen = idx.choose_images(images, split)
        with explained(f"read {chosen.name}"):
            return idx.open_idx(chosen)
    return cifar.CifarBatches(place, split)


def _open_lone_file(top: Path, files: list[Path], split: str | None) -> Source:
    names = [file.relative_to(top).as_posix() for file in files if file.name.endswith(DATA_SUFFIXES)]
    if not names:
        raise UnperturbError("it holds no pictures and no data files")
    if len(names) > 1:
        names, split = [choose_split(names, split)], None
    with explained(f"read {names[0]}"):
        return _open_file(top / names[0], split)
