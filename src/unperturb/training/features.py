"""How differently a classifier sees two images. It needs no labels, and nothing of the architecture."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional


class View(NamedTuple):
    logits: Tensor
    features: list[Tensor]


class Observer:
    """Runs a classifier, and keeps the last activation at each resolution: in a ResNet, each stage's output."""

    def __init__(self, classifier: nn.Module) -> None:
        self.classifier = classifier

    def __call__(self, images: Tensor) -> View:
        last: dict[tuple[int, ...], Tensor] = {}

        def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim in (3, 4) and len(output) == len(images):
                last[tuple(output.shape[2:] if output.ndim == 4 else output.shape[1:2])] = output

        hooks = [module.register_forward_hook(keep) for module in self.classifier.modules()]
        try:
            return View(self.classifier(images), list(last.values()))
        finally:
            for hook in hooks:
                hook.remove()


def feature_distance(view: View, clean: View) -> Tensor:
    """For each image, the squared error relative to the clean features' power, averaged over resolutions."""
    total = view.logits.new_zeros(len(view.logits))
    for ours, theirs in zip(view.features, clean.features, strict=True):
        axes = tuple(range(1, ours.ndim))
        error, power = ((each * each).mean(axes).float() for each in (ours - theirs, theirs))
        total = total + error / power.clamp_min(1e-8) / len(view.features)
    return total


def label_distance(view: View, clean: View) -> Tensor:
    """The Kullback–Leibler divergence from the clean prediction, both softened as in distillation."""
    ours, theirs = (functional.log_softmax(each.logits / 2, 1) for each in (view, clean))
    return 2 * (theirs.exp() * (theirs - ours)).sum(1)
