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

from unperturb.data.labels import LABEL_NAMES, plain_labels
from unperturb.data.source import NO_LABEL, Source, by_part, decode, examples, row_numbers
from unperturb.data.splits import choose_split
from unperturb.errors import UnperturbError, explained
from unperturb.notices import warn

_BATCH_ROWS = 32
_SHARD_NUMBER = re.compile(r"-\d+-of-(?P<total>\d+).*|(^|(?<=/)|[-_.])\d+$|\bpart-\d+[^/]*$")


def choose_shards(names: Iterable[str], split: str | None) -> list[str]:
    """Of these relative paths, the Parquet files of one split, in order."""
    splits = defaultdict(list)
    for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)):
        splits[_SHARD_NUMBER.sub("", name.removesuffix(".parquet")).rstrip("/")].append(name)
    shards = splits[choose_split(splits, split)]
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
                layouts.append(layout := _layout(file.schema_arrow))
                if layout != layouts[0]:
                    raise UnperturbError(f"its columns or class names differ from those of {paths[0].name}")
                self._sizes.append(file.metadata.num_rows)
                if layout.label is not None:
                    labels += file.read([layout.label]).column(0).to_pylist()
        self._column, _, self.class_names = layouts[0]
        self.ids = row_numbers(sum(self._sizes))
        if None in labels and any(isinstance(label, str) for label in labels):
            raise UnperturbError(f"row {labels.index(None)} has no label")
        self.labels = plain_labels(np.array([NO_LABEL if label is None else label for label in labels]))

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        for shard, rows in by_part(indices, self._sizes):
            path = self._paths[shard]
            for row, picture in zip(rows, self._pictures(path, rows), strict=True):
                if picture is None:
                    raise UnperturbError(f"cannot read row {row} of {path}: the picture is not stored in the file")
                yield decode(picture, f"row {row} of {path}")

    def _pictures(self, path: Path, rows: list[int]) -> Iterator[bytes | None]:
        with explained(f"read {path}"), _opened(path) as file:
            sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
            for group, wanted in by_part(rows, sizes):
                batches = file.iter_batches(_BATCH_ROWS, [group], [self._column], use_threads=False)
                end = 0
                for row in wanted:
                    while row >= end:
                        cells = next(batches).column(0)
                        end += len(cells)
                    cell = cells[row - end + len(cells)].as_py()
                    yield cell["bytes"] if isinstance(cell, dict) else cell


def _opened(path: Path) -> closing[Any]:
    # Without a buffer, Arrow reads a row group's whole column at once.
    return closing(ParquetFile(path, buffer_size=1 << 20, pre_buffer=False))


def _layout(schema: Any) -> _Layout:
    pictures = [field.name for field in schema if _holds_bytes(field.type)]
    pictures = [name for name in pictures if name.lower() in ("img", "image")] or pictures
    if len(pictures) != 1:
        raise UnperturbError(
            f"it needs one column of encoded pictures, named img or image, and has {examples(schema.names, 10)}"
        )
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    named = {
        name: [str(class_name) for class_name in feature["names"]]
        for name, feature in features.items()
        if name in schema.names and isinstance(feature, dict) and "names" in feature
    }
    columns = {name.lower(): name for name in schema.names}
    label = next((columns[name] for name in LABEL_NAMES if name in columns), None)
    if label is None and len(named) == 1:
        (label,) = named
    return _Layout(pictures[0], label, named.get(label))


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
