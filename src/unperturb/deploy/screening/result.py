"""What `screen` finds."""

import base64
import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from unperturb._util.files import as_text, atomic_write
from unperturb._util.words import plural
from unperturb.deploy.screening.options import PAGE_NAME, TABLE_NAME
from unperturb.evaluation.reports.markup import render


@dataclass(frozen=True)
class Screening:
    """The findings, with one row an image.

    Attributes:
        score: How suspect each image is, as a multiple of the threshold.
        flagged: Whether its score is above 1.
        answer: The answer of the defence `gated`: the bare model's, unless the image is flagged. It is a class
            index, a mask of labels, rows of boxes or, for an embedding, the position of the nearest clean image.
        text: That answer in words.
        path: The image's path, or its position in a tensor.
        settings: The defence with these thresholds, for `load_defence(model=model, **settings)`.
        false_alarms: The guaranteed rate, or None if the thresholds were given.
        clean_count: How many clean images set them.
    """

    score: Tensor
    flagged: Tensor
    answer: Tensor = field(repr=False)
    text: list[str] = field(repr=False)
    path: list[str] = field(repr=False)
    settings: dict[str, Any]
    false_alarms: float | None
    clean_count: int

    @property
    def summary(self) -> str:
        """The findings in a sentence or two."""
        flagged = f"Flagged {int(self.flagged.sum()):,} of {plural(len(self.path), 'image')}"
        if self.false_alarms is None:
            return f"{flagged}, at the thresholds that were given."
        return (
            f"{flagged}. If all were honest, and like the {self.clean_count:,} clean ones, at most "
            f"{100 * self.false_alarms:g}% would be flagged on average: "
            f"{self.false_alarms * len(self.path):,.1f} of these."
        )


# The table of every image, and the page of the flagged ones.


_THUMBNAIL = 128


class Suspect(NamedTuple):
    """A flagged image on the page. Its two scores are multiples of their thresholds."""

    score: float
    path: str
    collapse: float
    correction: float
    bare_answer: str
    answer: str
    given: str
    purified: str


def thumbnail(image: Tensor) -> str:
    picture = to_pil_image((255 * image[:3].cpu().float().clamp(0, 1)).round().byte())
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(buffer := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def write_outputs(folder: Path, found: Screening, suspects: Sequence[Suspect]) -> None:
    """Programs read the table, so unlike a report's it has no byte-order mark before its first column's name."""
    writer = csv.writer(table := io.StringIO())
    writer.writerow(("path", "score", "flagged", "answer"))
    for path, score, flagged, text in zip(found.path, found.score.tolist(), found.flagged, found.text, strict=True):
        writer.writerow((as_text(path), f"{score:.8g}", "true" if flagged else "false", as_text(text)))
    contents = {"found": found, "flagged": int(found.flagged.sum()), "suspects": suspects}
    for name, text in ((TABLE_NAME, table.getvalue()), (PAGE_NAME, render(__package__ or "", PAGE_NAME, contents))):
        with atomic_write(folder / name) as file:
            file.write(text.encode(errors="backslashreplace"))
