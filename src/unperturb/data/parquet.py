"""Parquet files as on the Hugging Face hub: a column of encoded pictures, and one of labels."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile
from torch import Tensor

from unperturb.data.source import LABEL_NAMES, NO_LABEL, Source, by_part, decode, plain_labels, row_numbers
from unperturb.data.specs import choose_split, examples
from unperturb.errors import UnperturbError, explained, foreign_code, warn

_BATCH_ROWS = 32
_SHARD_NUMBER = re.compile(r"-\d+-of-(?P<total>\d+).*|(^|(?<=/)|[-_.])\d+$|\bpart-\d+[^/]*$")
# The hub converts only the start of a large split, into partial-NAME/, and spreads many files over NAME-partN/.
_PARTIAL = re.compile(r"(^|(?<=/))partial-(?=[^/]+$)")
_FOLDER_NUMBER = re.compile(r"-part\d+$")


def choose_shards(names: Iterable[str], split: str | None) -> list[str]:
    """Of these relative paths, the Parquet files of one split, in order."""
    splits = defaultdict(list)
    for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)):
        stem = _SHARD_NUMBER.sub("", name.removesuffix(".parquet")).rstrip("/")
        splits[_FOLDER_NUMBER.sub("", stem)].append(name)
    # A whole split is preferred to a part of the same one, unless the part is asked for.
    by_name = {_PARTIAL.sub("", name): name for name in sorted(splits, key=lambda name: not _PARTIAL.search(name))}
    chosen = choose_split(splits, split) if _PARTIAL.search(split or "") else by_name[choose_split(by_name, split)]
    if _PARTIAL.search(chosen):
        warn(f"{chosen} is only the start of its split, which may lack some classes: the hub converted no more")
    shards = splits[chosen]
    numbering = _SHARD_NUMBER.search(shards[0])
    if numbering and numbering["total"] and (total := int(numbering["total"])) != len(shards):
        warn(f"the split has {total} Parquet files, of which {len(shards)} are here")
    return shards


class _Layout(NamedTuple):
    image: str
    label: str | None
    class_names: list[str] | None


class ParquetShards(Source):
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._sizes: list[int] = []
        layouts = []
        labels: list[Any] = []
        for path in paths:
            with explained(f"read {path}"), _opened(path) as file:
                with foreign_code():
                    schema, size = file.schema_arrow, file.metadata.num_rows
                    columns = {field.name: field.type for field in schema}
                layouts.append(layout := _layout(columns, schema.metadata or {}))
                if layout != layouts[0]:
                    raise UnperturbError(f"its columns or class names differ from those of {paths[0].name}")
                self._sizes.append(size)
                if layout.label is not None:
                    with foreign_code():
                        labels += file.read([layout.label]).column(0).to_pylist()
                groups, lacks_labels = _group_sizes(file), layout.label and len(labels) != sum(self._sizes)
                if sum(groups) != size or min(groups, default=0) < 0 or lacks_labels:
                    raise UnperturbError("it is damaged: its counts of rows disagree")
        self._column, _, self.class_names = layouts[0]
        self.ids = row_numbers(sum(self._sizes))
        self.labels = _plain(labels)

    def encoded(self, indices: Sequence[int]) -> Iterator[bytes]:
        return (picture for picture, _ in self._named(indices))

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        return (decode(*pair) for pair in self._named(indices))

    def _named(self, indices: Sequence[int]) -> Iterator[tuple[bytes, str]]:
        for shard, rows in by_part(indices, self._sizes):
            path = self._paths[shard]
            for row, picture in zip(rows, self._pictures(path, rows), strict=True):
                if not isinstance(picture, bytes):
                    raise UnperturbError(f"cannot read row {row} of {path}: the picture is not stored in the file")
                yield picture, f"row {row} of {path}"

    def _pictures(self, path: Path, rows: list[int]) -> Iterator[bytes | None]:
        with explained(f"read {path}"), _opened(path) as file, foreign_code():
            for group, wanted in by_part(rows, _group_sizes(file)):
                batches, end = file.iter_batches(_BATCH_ROWS, [group], [self._column], use_threads=False), 0
                for row in wanted:
                    while row >= end:
                        cells = next(batches).column(0)
                        end += len(cells)
                    cell = cells[row - end + len(cells)].as_py()
                    yield cell.get("bytes") if isinstance(cell, dict) else cell


def _opened(path: Path) -> closing[Any]:
    with foreign_code():
        # Without a buffer, Arrow reads a row group's whole column at once.
        return closing(ParquetFile(path, buffer_size=1 << 20, pre_buffer=False))


def _group_sizes(file: Any) -> list[int]:
    with foreign_code():
        return [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]


def _plain(labels: list[Any]) -> Sequence[int | str] | None:
    """A null is an image without a label, whether the others have indices, names or one-hot lists."""
    try:
        values = np.array([label for label in labels if label is not None])
    except ValueError:
        raise UnperturbError("its labels are lists of several lengths: save one index or name an image") from None
    if (given := plain_labels(values)) is None:
        return None
    remaining = iter(given)
    return [NO_LABEL if label is None else next(remaining) for label in labels]


def _layout(types: dict[str, Any], metadata: dict[bytes, bytes]) -> _Layout:
    pictures = [name for name, kind in types.items() if _holds_bytes(kind)]
    pictures = [name for name in pictures if name.lower() in ("img", "image")] or pictures
    if len(pictures) != 1:
        raise UnperturbError(
            f"it needs one column of encoded pictures, named img or image, and has {examples(types, 10)}"
        )
    named = {name: names for name, names in _class_names(metadata).items() if name in types}
    columns = {name.lower(): name for name in types}
    label = next((columns[name] for name in LABEL_NAMES if name in columns), None)
    if label is None and len(named) == 1:
        (label,) = named
    return _Layout(pictures[0], label, None if label is None else named.get(label))


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """For each column that has them, as the hub stores them."""
    try:
        stored = json.loads(metadata.get(b"huggingface", b"{}"))
    except (ValueError, RecursionError):
        raise UnperturbError("it is damaged: the description of its columns is not JSON") from None
    match stored:
        case {"info": {"features": dict(features)}}:
            return {
                column: [str(name) for name in feature["names"]]
                for column, feature in features.items()
                if isinstance(feature, dict) and isinstance(feature.get("names"), list)
            }
    return {}


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
