"""From what the user names, whether a file, a folder or a set to download, to the reader for its format."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import huggingface_hub as hub
import numpy as np
import torch

from unperturb._util.files import expand_home
from unperturb.data import arrays, cifar
from unperturb.data.decoding import UNSUPPORTED_SUFFIXES
from unperturb.data.folders import children, files_below, holds_pictures, is_picture_name, sorted_files
from unperturb.data.listing import open_listing
from unperturb.data.parquet import ParquetShards, choose_shards
from unperturb.data.source import NO_LABEL, PictureFiles, Source, plain_labels, unless_unlabelled
from unperturb.data.specs import (
    DATA_SUFFIXES,
    FOR_TRAINING,
    SPLIT_WORDS,
    choose_split,
    examples,
    name_and_split,
    named_set,
    refuse_split,
    role_of,
)
from unperturb.errors import UnperturbError, collecting, explained, foreign_code, summary, warn
from unperturb.models.specs import Spec

LISTING_NAME = "images.csv"

MOST_STRAY_PICTURES = 3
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
            return _labelled_validation(partial(_open, name)) or source
    return source


def _open(name: str, split: str | None) -> Source:
    if (named := named_set(name)) is None:
        path = expand_home(name).absolute()
        return _open_folder(path, split) if path.is_dir() else _open_file(path, split)
    return _open_torchvision(named["name"], split) if named["owner"] == "torchvision" else _open_hub(name, split)


def _labelled_validation(open_split: Callable[[str], Source]) -> Source | None:
    """The validation split, if it has labels. It stands in for a test split without any, such as ImageNet's."""
    try:
        with collecting() as messages:
            source = open_split("validation")
    except UnperturbError:  # it has none, or none that can be read
        return None
    if source.labels is None:
        return None
    for message in messages:
        warn(message)
    warn("the test split has no labels, so the validation split is used. To keep the test split, add #test")
    return source


def _open_file(path: Path, split: str | None) -> Source:
    with foreign_code(), arrays.unzipped(path) as stream:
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
    if start.startswith(arrays.IDX_MAGIC):
        return arrays.open_idx(path)
    if not start:
        raise UnperturbError("it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise UnperturbError("it is a Git LFS pointer: run git lfs pull")
    if is_picture_name(path.name):
        raise UnperturbError("it is one picture: pass a folder of them, or a CSV file that lists them")
    if path.suffix.lower() in (".csv", ".tsv", ".txt") or not (b"\0" in start or path.name.endswith(DATA_SUFFIXES)):
        return open_listing(path)
    raise UnperturbError("it is damaged, or is not a CSV, Parquet, IDX, CIFAR, NumPy or PyTorch file")


def _open_folder(top: Path, split: str | None) -> Source:
    if (top / LISTING_NAME).is_file():
        return _open_file(top / LISTING_NAME, split)
    entries = children(top)
    with_pictures = [entry.name for entry in entries if holds_pictures(entry)]
    splits = [entry.name for entry in entries if entry.name.lower() in SPLIT_WORDS and entry.is_dir()]
    if len({role_of(name) for name in with_pictures} - {None}) == len(with_pictures) > 1:
        splits = with_pictures  # as in seg_train/ and seg_test/
    # Beside bus/ and car/, train/ is a class.
    if set(splits) & set(with_pictures) and (len(splits) > 1 or with_pictures == splits):
        return _open_contents(top / choose_split({*splits, *with_pictures}, split), split=None)
    return _open_contents(top, split)


def _open_contents(top: Path, split: str | None) -> Source:
    """Class folders outrank stray data files, and data files outrank a few stray pictures."""
    if (top / LISTING_NAME).is_file():
        return _open_file(top / LISTING_NAME, split)
    if sum(map(holds_pictures, children(top))) < 2:
        files = list(files_below(top))
        pictures = sum(is_picture_name(file.name) for file in files)
        if pictures <= MOST_STRAY_PICTURES and (source := _open_published(top, files, split)) is not None:
            return source
        has_data = any(file.name.endswith(DATA_SUFFIXES) for file in files)
        if not pictures and (has_data or not sorted_files(top, lambda *_: None)[0]):
            return _open_lone_file(top, files, split)
    refuse_split(split)
    return _open_pictures(top)


def _open_pictures(top: Path) -> Source:
    def left_out(file: Path, reason: str) -> None:
        if os.path.isdir(file):
            raise UnperturbError(f"{file}: {reason}")
        warn(f"{file} is left out: {reason}")

    pictures, others = sorted_files(top, left_out)
    found = [file.relative_to(top) for file in pictures]
    tables = [file.name for file in others if file.suffix == ".parquet" and file.stem != "metadata"]
    if tables and all(len(path.parts) == 1 for path in found):  # beside class folders, they are surely strays
        warn(f"in {top}, only the picture files are read, and not {examples(tables)}")
    paths = [path for path in found if path.suffix.lower() not in UNSUPPORTED_SUFFIXES]
    if skipped := [path.as_posix() for path in found if path.suffix.lower() in UNSUPPORTED_SUFFIXES]:
        cause = f"raw camera files, JPEG XL and PSD cannot be read, so these are skipped: {examples(skipped)}"
        if not paths:
            raise UnperturbError(f"{cause}. Convert them to PNG or JPEG first")
        warn(f"in {top}, {cause}")
    labels = unless_unlabelled([path.parts[0] if len(path.parts) > 1 else NO_LABEL for path in paths])
    return PictureFiles([top / path for path in paths], [path.as_posix() for path in paths], labels)


def _open_published(top: Path, files: list[Path], split: str | None) -> Source | None:
    """The formats that come as several files."""
    # Beside pictures, the hub keeps a table of captions by this name.
    tables = [file for file in files if file.suffix == ".parquet" and file.stem != "metadata"]
    if tables:
        shards = choose_shards((file.relative_to(top).as_posix() for file in tables), split)
        return ParquetShards([top / shard for shard in shards])
    images = {file: found["split"] for file in files if (found := arrays.IDX_NAME.fullmatch(file.name))}
    batches = [file for file in files if cifar.BATCH_NAME.fullmatch(file.name)]
    places = {file.parent for file in (*images, *batches)}
    if not places:
        return None
    if len(places) > 1 and top not in places:
        raise UnperturbError(f"it holds several data sets: pass one of {examples(sorted(map(str, places)))}")
    place = min(places)
    # Where a file lies there both gzipped and not, the plain one is read.
    if splits := {name: file for file, name in reversed(images.items()) if file.parent == place}:
        chosen = splits[choose_split(splits, split)]
        with explained(f"read {chosen.name}"):
            return arrays.open_idx(chosen)
    return cifar.CifarBatches(place, split)


def _open_lone_file(top: Path, files: list[Path], split: str | None) -> Source:
    names = [file.relative_to(top).as_posix() for file in files if file.name.endswith(DATA_SUFFIXES)]
    if not names:
        raise UnperturbError("it holds no pictures and no data files")
    if len(names) > 1:
        names, split = [choose_split(names, split)], None
    with explained(f"read {names[0]}"):
        return _open_file(top / names[0], split)


# Downloading.

# The sets that torchvision holds as one array, and whether it takes `train=` or `split=` for them.
_TAKE_TRAIN = ("CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST", "USPS")
_TAKE_SPLIT = {"SVHN": ("test", "train", "extra"), "STL10": ("test", "train", "unlabeled")}
# On the second, the hub keeps Parquet copies of sets that were uploaded in other formats.
_BRANCHES = ("main", "refs/convert/parquet")
_HUB_SECONDS = 10


def _open_torchvision(wanted: str, split: str | None) -> Source:
    from torchvision import datasets

    known = [*_TAKE_TRAIN, *_TAKE_SPLIT]
    name = next((name for name in known if name.lower() == wanted.lower().replace("-", "")), None)
    if name is None:
        raise UnperturbError(f"the torchvision sets that can be read are {', '.join(known)}")
    split = choose_split(_TAKE_SPLIT.get(name, ("test", "train")), split)
    choice = {"split": split} if name in _TAKE_SPLIT else {"train": split == "train"}
    cache = Path(torch.hub.get_dir()).parent / "datasets"
    with foreign_code():
        data = getattr(datasets, name)(cache, download=True, **choice)
    labels = plain_labels(np.asarray(data.labels if name in _TAKE_SPLIT else data.targets))
    source = arrays.ImageArray(f"torchvision/{name}", np.asarray(data.data), labels)
    if name != "MNIST":  # its classes are called "0 - zero" and so on
        source.class_names = getattr(data, "classes", None)
    return source


def _open_hub(repository: str, split: str | None) -> Source:
    branch, files = _parquet_files(repository)

    def downloaded(shards: list[str]) -> Source:
        with foreign_code():
            paths = [hub.hf_hub_download(repository, name, repo_type="dataset", revision=branch) for name in shards]
        return ParquetShards([*map(Path, paths)])

    shards = choose_shards(files, split)
    # One shard shows whether the split has labels, before the rest are downloaded for nothing.
    if split is None and len(shards) > 1 and downloaded(shards[:1]).labels is None:
        return _labelled_validation(partial(_open_hub, repository)) or downloaded(shards)
    return downloaded(shards)


def _parquet_files(repository: str) -> tuple[str, list[str]]:
    failure = None
    for branch in _BRANCHES:
        try:
            files = _listed_files(repository, branch)
        except UnperturbError as error:
            failure, files = error, _cached_files(repository, branch)
        if parquet := [name for name in files if name.endswith(".parquet")]:
            return branch, parquet
    if failure:
        raise UnperturbError(f"there is no such file or folder here, and the hub says: {summary(failure)}")
    raise UnperturbError("the hub has no Parquet files of it: download it, and pass its folder")


def _listed_files(repository: str, branch: str) -> list[str]:
    with foreign_code():  # each version of the client has its own errors for being offline
        try:
            # This fails at once without a network, where the listing would retry for over 20 seconds.
            hub.dataset_info(repository, revision=branch, timeout=_HUB_SECONDS)
            return hub.list_repo_files(repository, repo_type="dataset", revision=branch)
        except hub.errors.RevisionNotFoundError:
            return []


def _cached_files(repository: str, branch: str) -> list[str]:
    try:
        # Asking for no files finds the folder even if only one split was downloaded.
        found = hub.snapshot_download(
            repository, repo_type="dataset", revision=branch, local_files_only=True, ignore_patterns="*"
        )
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HFValidationError):
        return []
    return [file.relative_to(found).as_posix() for file in files_below(Path(found))]
