"""What a guard learns: a model's classes, under the one-step attack N-FGSM (de Jorge et al. 2022)."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from unperturb.data.classes import match_classes
from unperturb.data.source import NO_LABEL, Source
from unperturb.data.survey import readable
from unperturb.errors import UnperturbError, warn
from unperturb.keys import Key
from unperturb.models.architectures.classifier import Classifier, class_names
from unperturb.tasks.losses import log_odds
from unperturb.training.classifying import Classes, ClassifierObjective
from unperturb.training.guidance import GuidingClassifier
from unperturb.training.networks import training_attack
from unperturb.training.subset import Subset

_START_NOISE = 2  # budgets, either way: it is what keeps one-step training from collapsing
_SCORED_STEPS, _MOST_ATTACKED = 10, 256
_COLLAPSE_POINTS = 25
_LABELLED_AT_ONCE = 1 << 18  # pixels


class GuardObjective(ClassifierObjective):
    """With a classifier, it takes that one's classes in their order, and its answers where labels are missing."""

    def _labelled(self, source: Source) -> tuple[Source, Classes]:
        if not self._data.classifiers:
            if source.labels is None:
                raise UnperturbError("the data has no labels: give the --classifier whose answers the guard learns")
            return super()._labelled(source)
        (name,), device = self._data.classifiers, self._group.device
        _, first = next(readable(source, range(len(source))))
        teacher = GuidingClassifier(
            self._inputs, name, "float32", first[None].to(device), resize=True, guides=False
        )
        self.frozen_models = {name: teacher.identity}
        if isinstance(teacher.model, Classifier):  # images are brought to its size before the guard sees them
            self._largest_size = min(self._largest_size, *teacher.model.preprocessing.size)
        names = class_names(teacher.model)
        labels = match_classes(source, names, teacher.classes)
        missing = [index for index, label in enumerate(labels) if label == NO_LABEL]
        for indices, images in _batches(source, missing):
            with torch.no_grad():
                answers = teacher.logits(images.to(device), Key(0)).argmax(1).tolist()
            for index, answer in zip(indices, answers, strict=True):
                labels[index] = answer
        kept = [index for index, label in enumerate(labels) if label != NO_LABEL]
        named = tuple(names) if names and len(names) == teacher.classes else None
        return Subset(source, kept, labels), Classes(torch.tensor(labels)[kept], teacher.classes, named)

    def _attacked(self, images: Tensor, labels: Tensor, key: Key) -> Tensor:
        if self._settings.attack_steps > 1:
            return super()._attacked(images, labels, key)
        return self._one_step(self._classifier, images, labels, key, _START_NOISE)

    def _one_step(self, model: nn.Module, images: Tensor, labels: Tensor, key: Key, noise: float) -> Tensor:
        """A step of the whole budget from a random point, with no projection back."""
        threat = self._data.threat
        x = (images + noise * (threat.random_point(images, key) - images)).clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(log_odds(model(x), labels).sum(), x)
        return (x.detach() + threat.per_pixel(images[0].numel()) * threat.direction(gradient)).clamp(0, 1)

    def score(self, network: nn.Module) -> dict[str, float]:
        """A collapsed network resists the one-step attack and no other, so both are scored."""
        model, device, key = self._wrapped(network), self._group.device, Key(0)
        images = self._held_out[:_MOST_ATTACKED].to(device)
        labels = self._labels[self._held_out_indices[:_MOST_ATTACKED]].to(device)
        attacks = (
            self._one_step(model, images, labels, key, 0),
            training_attack(lambda x: log_odds(model(x), labels), images, self._data.threat, _SCORED_STEPS, key),
        )
        with torch.no_grad():
            one_step, iterated = (100 * float((model(x).argmax(1) == labels).float().mean()) for x in attacks)
        if one_step - iterated > _COLLAPSE_POINTS:
            warn(
                f"the guard has collapsed: it keeps {one_step:.0f}% under one step of attack, and {iterated:.0f}% "
                f"under {_SCORED_STEPS}. Train again with --attack-steps 3 or a smaller --eps, and another --out"
            )
        return super().score(network) | {
            f"Accuracy under FGSM, on the first {len(images)}, %": one_step,
            f"Accuracy under PGD-{_SCORED_STEPS}, on the first {len(images)}, %": iterated,
        }


def _batches(source: Source, indices: Sequence[int]) -> Iterator[tuple[list[int], Tensor]]:
    """Neighbours of one shape go together."""
    for shape, alike in itertools.groupby(readable(source, indices), lambda pair: pair[1].shape):
        while part := dict(itertools.islice(alike, max(1, _LABELLED_AT_ONCE // shape[1:].numel()))):
            yield list(part), torch.stack(list(part.values()))
