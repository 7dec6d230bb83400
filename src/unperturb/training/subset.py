"""Some of a data set's images, as a data set."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from unperturb.data.labels import unless_unlabelled
from unperturb.data.source import Source


class Subset(Source):
    """`indices` ascend. `labels`, if there are any, has one for each image of the whole set."""

    def __init__(self, source: Source, indices: Sequence[int], labels: Sequence[int | str] | None) -> None:
        self._source, self._indices = source, indices
        self.ids = [source.ids[index] for index in indices]
        self.labels = labels and unless_unlabelled([labels[index] for index in indices])

    def read(self, indices: Sequence[int]) -> Iterator[Tensor]:
        return self._source.read([self._indices[index] for index in indices])
