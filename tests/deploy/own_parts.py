"""Models and methods as users write them. Each class serves as an `own_parts:Name` factory."""

import torch
from torch import nn


def level(images):
    """Positive for a light image."""
    return 40 * (images.mean((1, 2, 3))[:, None] - 0.5)


def pair(images):
    return torch.cat([-level(images), level(images)], 1)


class Named(nn.Module):
    labels = ("dark", "light")


class OneLogit(Named):
    def forward(self, images):
        return level(images)


class OneName(OneLogit):
    labels = ("light",)


class InDict(Named):
    def forward(self, images):
        return {"features": images.flatten(1), "logits": pair(images)}


class InTuple(Named):
    def forward(self, images):
        return pair(images), images


class Half(Named):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 2, bias=False, dtype=torch.float16)
        nn.init.eye_(self.head.weight)

    def forward(self, images):
        return self.head(pair(images))


class InPlace(Named):
    def forward(self, images):
        return pair(images.sub_(1) + 1)


CLASSIFIERS = ["OneLogit", "OneName", "InDict", "InTuple", "Half", "InPlace"]


class Multilabel(nn.Module):
    task, labels = "multilabel", ("dark", "light", "picture")

    def forward(self, images):
        return torch.cat([pair(images), images.new_ones(len(images), 1)], 1)


class Detector(Named):
    def forward(self, images):
        boxes, scores = torch.tensor([[0.0, 0, 1, 1], [2, 2, 3, 3]]), torch.tensor([0.9, 0.8])
        return [{"boxes": boxes, "labels": (each > 0).long().repeat(2), "scores": scores} for each in level(images)]


class Embedder(nn.Module):
    def forward(self, images):
        return {"embeddings": pair(images)}


class Negative(nn.Module):
    """A method that takes no key, and changes its input."""

    def forward(self, images):
        return images.neg_().add_(1)


class Noisy(nn.Module):
    def forward(self, images):
        return images + torch.randn_like(images)


class Brightening(nn.Module):
    def forward(self, images):
        return images / images.amax((1, 2, 3), keepdim=True)


class Cropping(nn.Module):
    def forward(self, images):
        return images[..., 1:]
