"""What `screen` finds."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from unperturb._util.words import plural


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
