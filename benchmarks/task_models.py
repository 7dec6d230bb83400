"""A binary and a multi-label model of real photos, made by grouping the classes of an ImageNet ResNet-18.

Give them to `evaluate` as `--classifier benchmarks.task_models:animal` and `benchmarks.task_models:groups`.
"""

import torch
from torch import Tensor, nn

import unperturb

# Runs of ImageNet's classes. They overlap, so a dog has two labels.
GROUPS = {"animal": (0, 398), "fish": (0, 7), "dog": (151, 269), "insect": (300, 327), "food": (924, 970)}


class GroupOdds(nn.Module):
    """For each group, the log-odds that the photo's class is in it."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.classifier, self.labels = unperturb.load_classifier("timm/resnet18.a1_in1k"), names

    def forward(self, images: Tensor) -> Tensor:
        logits, odds = self.classifier(images), []
        for start, stop in (GROUPS[name] for name in self.labels):
            outside = torch.cat([logits[:, :start], logits[:, stop:]], 1)
            odds.append(logits[:, start:stop].logsumexp(1) - outside.logsumexp(1))
        return torch.stack(odds, 1)


def animal() -> nn.Module:
    return GroupOdds(["animal"])


def groups() -> nn.Module:
    return GroupOdds(list(GROUPS))
