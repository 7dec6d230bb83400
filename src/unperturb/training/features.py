"""How differently a classifier sees two images. It needs no labels, and nothing of the architecture."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Activations(NamedTuple):
    logits: Tensor
    features: list[Tensor]


class FeatureExtractor:
    """Runs a classifier, and keeps the last activation at each resolution: in a ResNet, each stage's output.

    Args:
        model: Whose layers are watched. Those of a TorchScript model cannot be, so it gives no features.
        logits: Calls the model and reads its logits, if calling the model itself is not enough.
    """

    def __init__(self, model: nn.Module, logits: Callable[..., Tensor] | None = None) -> None:
        self._layers = [layer for layer in model.modules() if not isinstance(layer, torch.jit.ScriptModule)]
        self._logits = model if logits is None else logits

    def __call__(self, images: Tensor, *arguments: Any) -> Activations:
        last: dict[tuple[int, ...], Tensor] = {}

        def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim in (3, 4) and len(output) == len(images):
                last[tuple(output.shape[2:] if output.ndim == 4 else output.shape[1:2])] = output

        hooks = [layer.register_forward_hook(keep) for layer in self._layers]
        try:
            return Activations(self._logits(images, *arguments), list(last.values()))
        finally:
            for hook in hooks:
                hook.remove()


def feature_distance(found: Activations, clean: Activations) -> Tensor:
    """For each image, the squared error relative to the clean features' power, averaged over resolutions."""
    total = found.logits.new_zeros(len(found.logits))
    for ours, theirs in zip(found.features, clean.features, strict=True):
        axes = tuple(range(1, ours.ndim))
        # The gradient of `mean` would leave the channels-last layout, and slow every layer before it.
        squares = (each * each for each in (ours - theirs, theirs))
        error, power = (each.sum(axes, dtype=torch.float32) / each.shape[1:].numel() for each in squares)
        total = total + (error / power.clamp_min(1e-8) / len(found.features)).to(total.device)
    return total


def label_distance(logits: Tensor, clean: Tensor) -> Tensor:
    """The Kullback–Leibler divergence from the clean prediction, both softened as in distillation."""
    ours, theirs = (functional.log_softmax(each / 2, 1) for each in (logits, clean))
    return 2 * (theirs.exp() * (theirs - ours)).sum(1)
