"""A report as one HTML file that needs nothing else."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unperturb.files import atomic_write
from unperturb.reports.figures import png, progress_figure, threat_text
from unperturb.reports.tables import UPPER_BOUND, duration, percent, subject

_THUMBNAIL = 112


class Cell(NamedTuple):
    given: str
    seen: str | None
    prediction: str
    right: bool


@dataclass
class Gallery:
    """The same few images under each method and attack."""

    labels: Sequence[int]
    class_names: Sequence[str] | None
    rows: dict[str, dict[str, list[Cell]]] = field(default_factory=dict)

    def name(self, label: int) -> str:
        known = self.class_names is not None and label < len(self.class_names)
        return str(self.class_names[label]).split(",")[0] if self.class_names and known else str(label)

    def add(
        self, method: str, attack: str, given: NDArray[Any], seen: NDArray[Any], predictions: Sequence[int]
    ) -> None:
        cells = self.rows.setdefault(method, {}).setdefault(attack, [])
        for before, after, prediction in zip(given, seen, predictions, strict=True):
            changed = after.ndim == 3 and len(after) in (1, 3) and not np.array_equal(before, after)
            right = prediction == self.labels[len(cells)]
            cells.append(
                Cell(_thumbnail(before), _thumbnail(after) if changed else None, self.name(prediction), right)
            )


def write_page(path: Path, report: Mapping[str, Any], gallery: Gallery, seconds: float) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("unperturb.reports", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "subject": subject}
    traced = dict.fromkeys(curve["attack"] for curve in report["progress"])
    page = environment.get_template("report.html.jinja").render(
        report=report,
        threat=threat_text(report),
        upper_bound=UPPER_BOUND,
        charts={attack: data_url(png(progress_figure(report, attack))) for attack in traced},
        gallery=gallery,
        time=duration(seconds),
    )
    with atomic_write(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _thumbnail(image: NDArray[Any]) -> str:
    levels = np.rint(255 * image.clip(0, 1)).astype(np.uint8)
    picture = Image.fromarray(levels[0] if len(levels) == 1 else levels[:3].transpose(1, 2, 0))
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return data_url(buffer.getvalue())


def data_url(content: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(content).decode()
