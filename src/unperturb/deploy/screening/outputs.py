"""The table of every image, and the page of the flagged ones."""

import base64
import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from unperturb._util.files import atomic_write
from unperturb._util.spreadsheets import as_text
from unperturb.config.screen import PAGE_NAME, TABLE_NAME
from unperturb.deploy.screening.result import Screening
from unperturb.evaluation.reports.markup import render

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
