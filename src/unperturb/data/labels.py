"""From a stored array of labels to plain indices or names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unperturb.data.source import NO_LABEL
from unperturb.errors import UnperturbError

# What the column or array of labels is called, in order of preference.
LABEL_NAMES = ("label", "labels", "fine_label", "fine_labels", "y", "y_true", "class", "cls", "target", "targets")
# How text says that an image has no label.
BLANK_LABELS = ("", str(NO_LABEL))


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
        return unless_unlabelled([NO_LABEL if name in BLANK_LABELS else name for name in plain_text(values)])
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all() or (values % 1).any():
        raise UnperturbError("its labels are neither whole numbers nor names")
    return unless_unlabelled([int(value) for value in values.tolist()])


def unless_unlabelled(labels: Sequence[int | str]) -> Sequence[int | str] | None:
    return None if all(label == NO_LABEL for label in labels) else labels


def plain_text(values: NDArray[Any]) -> list[str]:
    if values.dtype.kind not in "USbiuf":
        raise UnperturbError(f"its names or ids are of type {values.dtype}: save text or numbers")
    flat = values.ravel()
    if flat.dtype.kind == "U" and (np.frombuffer(flat.tobytes(), f"{flat.dtype.byteorder}u4") > 0x10FFFF).any():
        raise UnperturbError("it is damaged: its names or ids are not text")
    return list(map(as_text, flat.tolist()))


def as_text(value: object) -> str:
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        raise UnperturbError("a name in it is not UTF-8 text") from None
