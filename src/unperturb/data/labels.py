"""From a stored array of labels to plain indices or names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unperturb.data.source import NO_LABEL
from unperturb.errors import UnperturbError

# What the column or array of labels is called, in order of preference.
LABEL_NAMES = ("label", "labels", "fine_label", "fine_labels", "y", "y_true", "class", "cls", "target", "targets")


def plain_labels(values: NDArray[Any]) -> Sequence[int | str] | None:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and values.dtype.kind in "biuf":
        if not (((values == 0) | (values == 1)).all() and (values.sum(1) == 1).all()):
            raise UnperturbError("its labels have several columns but are not one-hot: save one index an image")
        values = values.argmax(1)
    if values.ndim != 1:
        raise UnperturbError(f"its labels have the shape {values.shape}: save one index or name an image")
    if values.dtype.kind in "US":
        return plain_text(values)
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all() or (values % 1).any():
        raise UnperturbError("its labels are neither whole numbers nor names")
    return None if (values == NO_LABEL).all() else [int(value) for value in values.tolist()]


def plain_text(values: NDArray[Any]) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values.ravel().tolist()]
