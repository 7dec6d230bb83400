"""An object detector of the DETR family, with its output as one tensor."""

from typing import Any

import torch
from torch import Tensor

from unperturb._util.tensors import antialiased, at_least_float32
from unperturb.models.architectures.classifier import Classifier


def detections(logits: Tensor, boxes: Tensor, classes: int) -> Tensor:
    """(N, K, 6): x1, y1, x2 and y2 as shares of the image, the likeliest real class, and that class's log-odds.

    `boxes` holds each centre, width and height. With one more logit than `classes`, the last means "no object"
    and they compete in a softmax. Otherwise each logit is already its class's log-odds.
    """
    logits, (centres, sides) = at_least_float32(logits), at_least_float32(boxes).chunk(2, -1)
    log_odds, best = logits[..., :classes].max(-1, keepdim=True)
    if logits.shape[-1] > classes:
        log_odds = log_odds - logits.scatter(-1, best, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.cat([centres - sides / 2, centres + sides / 2, best.to(logits), log_odds], -1)


class Detector(Classifier):
    """A detector that keeps each image's proportions, with its longer side at most `longest` pixels.

    `resize` still gives squares, so that photos of different shapes can share a batch.
    """

    def __init__(self, *arguments: Any, longest: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.longest = longest

    def fingerprint_settings(self) -> dict[str, Any]:
        return super().fingerprint_settings() | {"longest": self.longest}

    def _at_network_size(self, images: Tensor) -> Tensor:
        sides = images.shape[2:]
        scale = min(min(self.preprocessing.size) / min(sides), self.longest / max(sides))
        size = tuple(max(1, int(side * scale + 1e-6)) for side in sides)
        if size == sides:
            return images
        mode = self.preprocessing.interpolation
        return antialiased(images, size, mode).clamp(0, 1)
