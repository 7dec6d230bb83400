"""The other model, which an attacker who lacks the user's weights attacks in their place."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from unperturb._util.tensors import at_least_float32
from unperturb.defences.base import Defence
from unperturb.keys import Key
from unperturb.purify.tiling import is_photo
from unperturb.tasks.base import Task
from unperturb.tasks.embed import EmbedWithin

PUBLIC = "a public model"  # in place of a spec: one that suits the images
FEATURES = EmbedWithin(0.5)
_DEPTHS = (0.5, 0.7, 1)  # as shares of the layers


def public_models(shape: Sequence[int]) -> tuple[str, str]:
    """For images of this shape. The second is for a user whose own model is the first."""
    if is_photo(*shape[1:]):
        return "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
    return ("mnist-wrn@1", "mnist-lenet@1") if shape[0] == 1 else ("cifar10-wrn@1", "cifar10-airbench@1")


class Features(nn.Module):
    """For a model whose classes are not the user's: what a few of its layers are given, or else its output.

    The last layer says most about a model for like pictures, and the middle ones about any other.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, images: Tensor) -> Any:
        seen: list[Tensor] = []
        layers = (part for part in self.model.modules() if isinstance(part, nn.Conv2d | nn.Linear))
        hooks = [layer.register_forward_pre_hook(lambda _, given: seen.extend(given[:1])) for layer in layers]
        try:
            returned = self.model(images)
        finally:
            for hook in hooks:
                hook.remove()
        if not (seen := [each for each in seen if each.ndim > 1 and len(each) == len(images)]):
            return returned
        rows = (at_least_float32(seen[round(depth * (len(seen) - 1))]).flatten(1) for depth in _DEPTHS)
        return torch.cat([functional.normalize(row - row.mean(1, keepdim=True)) for row in rows], 1)


def gives_features(defence: Defence) -> bool:
    return isinstance(inspect.unwrap(defence.classifier), Features)


@torch.no_grad()
def aim(defence: Defence, task: Task, images: Tensor, reference: Tensor) -> tuple[Task, Tensor]:
    """What an attack on it works against: the run's right answers, or the clean images' features."""
    if not gives_features(defence):
        return task, reference
    return FEATURES, FEATURES.reference(defence.bare()(images, Key(0)))
