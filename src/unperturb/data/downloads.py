"""Data sets by name, from torchvision or the Hugging Face hub."""

from functools import partial
from pathlib import Path

import huggingface_hub as hub
import numpy as np
import torch

from unperturb.data.arrays import ImageArray
from unperturb.data.folders import files_below
from unperturb.data.labels import plain_labels
from unperturb.data.parquet import ParquetShards, choose_shards
from unperturb.data.source import Source
from unperturb.data.splits import choose_split, labelled_validation
from unperturb.errors import UnperturbError, foreign_code, summary

# The sets that torchvision holds as one array, and whether it takes `train=` or `split=` for them.
_TAKE_TRAIN = ("CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST", "USPS")
_TAKE_SPLIT = {"SVHN": ("test", "train", "extra"), "STL10": ("test", "train", "unlabeled")}
# On the second, the hub keeps Parquet copies of sets that were uploaded in other formats.
_BRANCHES = ("main", "refs/convert/parquet")
_HUB_SECONDS = 10


def open_torchvision(wanted: str, split: str | None) -> Source:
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
    source = ImageArray(f"torchvision/{name}", np.asarray(data.data), labels)
    if name != "MNIST":  # its classes are called "0 - zero" and so on
        source.class_names = getattr(data, "classes", None)
    return source


def open_hub(repository: str, split: str | None) -> Source:
    branch, files = _parquet_files(repository)
    shards = choose_shards(files, split)
    # One shard shows whether the split has labels, before the rest are downloaded for nothing.
    if split is None and len(shards) > 1 and _downloaded(repository, branch, shards[:1]).labels is None:
        other = labelled_validation(partial(open_hub, repository))
        if other is not None:
            return other
    return _downloaded(repository, branch, shards)


def _downloaded(repository: str, branch: str, shards: list[str]) -> Source:
    with foreign_code():
        paths = [hub.hf_hub_download(repository, shard, repo_type="dataset", revision=branch) for shard in shards]
    return ParquetShards([Path(path) for path in paths])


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
