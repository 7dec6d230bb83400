"""The images to screen, from pictures, folders, data sets or a tensor."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unperturb._util.files import expand_home
from unperturb.data.folders import files_below, is_picture_name
from unperturb.data.in_memory import InMemory
from unperturb.data.source import PictureFiles, Source, UnreadableImageError
from unperturb.data.sources import open_data
from unperturb.evaluation.runner.sample import image_fingerprint
from unperturb.models.formats.specs import Spec

OnFailure = Callable[[str], None]


class Images(NamedTuple):
    """A source, the ascending indices to take from it, and what goes before an id to make an image's path."""

    source: Source
    indices: Sequence[int]
    prefix: str = ""


class Item(NamedTuple):
    path: str
    image: Tensor
    fingerprint: str


def open_images(given: Spec | Tensor) -> Images:
    """A folder means every picture below it, whatever splits or listings it holds."""
    if isinstance(given, Tensor):
        return Images(InMemory(given, None), range(len(given)))
    path = expand_home(given)
    files = files_below(path) if path.is_dir() else [path] if path.is_file() else []
    if pictures := [file for file in files if is_picture_name(file.name)]:
        return Images(PictureFiles(pictures, [*map(str, pictures)], None), range(len(pictures)))
    source = open_data(given)
    return Images(source, range(len(source)), f"{os.fspath(given)}:")


def read_items(images: Images, failed: OnFailure) -> Iterator[Item]:
    """A damaged picture ends a source's reading, which then starts again after it."""
    position = 0
    while position < len(images.indices):
        try:
            for image in images.source.read(images.indices[position:]):
                yield Item(
                    images.prefix + images.source.ids[images.indices[position]], image, image_fingerprint(image)
                )
                position += 1
            return
        except UnreadableImageError as error:
            position += 1
            failed(str(error))


def stacked(items: Sequence[Item]) -> Tensor:
    return torch.stack([item.image for item in items])
