"""NumPy's .npz and .npy files, and files of PyTorch tensors."""

import pickle
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from unperturb._util.errors import UnperturbError, foreign_code
from unperturb.data.image_array import Array, ImageArray
from unperturb.data.labels import LABEL_NAMES, plain_labels, plain_text
from unperturb.data.source import Source, examples
from unperturb.data.splits import FOR_TRAINING, SPLIT_WORDS, choose_split, role_of, several, words
from unperturb.data.stored_array import StoredArray, stored_npy


def open_npy(path: Path) -> Source:
    return ImageArray(str(path), stored_npy(lambda: path.open("rb"), path.stat().st_size), None)


def open_zip(path: Path, split: str | None) -> Source:
    """Both NumPy and PyTorch save zip files."""
    with foreign_code(), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("/data.pkl") for member in members):
        return open_tensors(path, split)
    arrays = {
        member.filename.removesuffix(".npy"): stored_npy(partial(_member, path, member), member.file_size)
        for member in members
        if member.filename.endswith(".npy")
    }
    if not arrays:
        raise UnperturbError("it is a zip file without arrays: unpack it, and pass the folder")
    return _from_arrays(path, arrays, split)


def open_tensors(path: Path, split: str | None) -> Source:
    with foreign_code():
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError:
            raise UnperturbError("it is not a file of plain tensors, and code in a file is never run") from None
    if not isinstance(stored, dict):
        values = stored if isinstance(stored, tuple | list) else [stored]
        stored = {f"arr_{position}": value for position, value in enumerate(values)}
    arrays = {str(name): _as_array(value) for name, value in stored.items() if isinstance(value, Tensor)}
    return _from_arrays(path, arrays, split)


@contextmanager
def _member(path: Path, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        with foreign_code():
            stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(path)).open(member))
        yield stream


def _as_array(tensor: Tensor) -> NDArray[Any]:
    with foreign_code():  # NumPy has nothing for sparse or quantised tensors
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def _whole(array: Array) -> NDArray[Any]:
    return array.whole() if isinstance(array, StoredArray) else array


def _from_arrays(path: Path, arrays: Mapping[str, Array], split: str | None) -> Source:
    stacks = [name for name, array in arrays.items() if len(array.shape) >= 3]
    if not stacks:
        shapes = examples(f"{name} {array.shape}" for name, array in arrays.items()) or "no arrays"
        raise UnperturbError(
            f"it needs an array of shape (N, C, H, W), (N, H, W, C) or (N, H, W), and has {shapes}"
        )
    chosen = _choose_images(stacks, split)
    labels = _companion(arrays, chosen, LABEL_NAMES)
    if labels is None and chosen == "arr_0" and "arr_1" not in stacks:
        labels = arrays.get("arr_1")
    source = ImageArray(str(path), arrays[chosen], None if labels is None else plain_labels(_whole(labels)))
    if (ids := _companion(arrays, chosen, ["ids"])) is not None:
        source.ids = plain_text(_whole(ids))
        if len(source.ids) != arrays[chosen].shape[0]:
            raise UnperturbError(f"it has {arrays[chosen].shape[0]:,} images but {len(source.ids):,} ids")
        if repeated := [name for name, times in Counter(source.ids).items() if times > 1]:
            raise UnperturbError(f"its ids must be unique, and it repeats {examples(repeated)}")
    if (classes := arrays.get("classes", arrays.get("class_names"))) is not None:
        source.class_names = plain_text(_whole(classes))
    return source


def _choose_images(stacks: Sequence[str], split: str | None) -> str:
    unnamed = split in (None, FOR_TRAINING)
    if unnamed and "images" in stacks:
        return "images"
    # Beside x_adv, x_test is not the obvious choice that it is beside x_train.
    if unnamed and len(stacks) > 1 and not all(map(role_of, stacks)):
        raise several(stacks)
    return choose_split(stacks, split)


def _companion(arrays: Mapping[str, Array], images: str, names: Sequence[str]) -> Array | None:
    """The array with one of these names that belongs to the images: y_test to x_test, and never y_train."""
    found = {
        (role_of(key), "_".join(word for word in words(key) if word not in SPLIT_WORDS)): array
        for key, array in arrays.items()
    }
    image_roles = {role_of(key) for key, array in arrays.items() if len(array.shape) >= 3}
    roles = [role_of(images), None] if len(image_roles) == 1 else [role_of(images)]
    if role_of(images) is None and "adv" in words(images):
        roles.append("test")
    return next((found[role, name] for role in roles for name in names if (role, name) in found), None)
