"""Examines a model's inputs, gradient and labels before any attack. Its outputs are read in tasks/activations.py.

A model that is misread seems robust, so a run first tries it on a few of your images. It refuses a model that
ignores its image, or that tells pictures apart only on pixels from 0 to 255. With labels, it also refuses a model
that clearly does better with another usual normalisation or in BGR, and labels that fit far better when shifted by
one, or no better than chance. If a step along the gradient does not raise the loss, only attacks without gradients
run.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unperturb._util.tensors import sent_to
from unperturb.attacks.target import Target
from unperturb.defences.base import Defence
from unperturb.errors import UnperturbError, is_out_of_memory
from unperturb.evaluation.statistics import interval, paired_interval
from unperturb.keys import Key
from unperturb.models.classifier import NORMALISATIONS
from unperturb.tasks.activations import unlike
from unperturb.tasks.base import Task
from unperturb.tasks.labels import Labels

_KEY = Key(0).fold("examination")
_FEW = 4  # images on which a sound model shows that it is


class Convention(NamedTuple):
    """A common way to give a model its pixels, and the options that ask for it."""

    description: str
    options: str
    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool = False

    def around(self, model: Any, image: Tensor, task: Task) -> Defence:
        """One of ours exchanges its own normalisation for it. Any other is taken to have none."""
        if hasattr(model, "renormalised"):
            channels = model.network_input(image).shape[1]
            other = model.renormalised(self.mean[:channels], self.std[:channels], bgr=self.bgr)
            return Defence(other).adapted(image, task)

        def converted(x: Tensor) -> Any:
            mean, std = (sent_to(x, each[: x.shape[1]])[:, None, None] for each in (self.mean, self.std))
            return Defence(model)(((x.flip(1) if self.bgr else x) - mean) / std)

        return Defence(converted).adapted(image, task)

    def refusal(self, evidence: str) -> UnperturbError:
        return UnperturbError(
            f"it seems to expect {self.description}: {evidence}. Add the convention that it was trained with to "
            f"its name, as in NAME,{self.options}. A module or function must take RGB in [0, 1], "
            "and convert it itself"
        )


_ZERO, _ONE, _HALF, _LEVEL = ((value,) * 3 for value in (0.0, 1.0, 0.5, 1 / 255))
_IMAGENET, _CIFAR = (
    (NORMALISATIONS[name]["mean"], NORMALISATIONS[name]["std"]) for name in ("imagenet", "cifar10")
)
_CAFFE = "channels=bgr,mean=[0.408,0.458,0.485],std=1/255"
_TO_255 = (
    Convention("pixels from 0 to 255", "std=1/255", _ZERO, _LEVEL),
    Convention("pixels from 0 to 255, in the order BGR", "std=1/255,channels=bgr", _ZERO, _LEVEL, bgr=True),
    Convention(
        "pixels from 0 to 255 less their mean, in the order BGR", _CAFFE, (0.408, 0.458, 0.485), _LEVEL, True
    ),
)
_CONVENTIONS = (
    Convention("pixels in [0, 1] with no normalisation", "mean=0,std=1", _ZERO, _ONE),
    Convention("pixels in [-1, 1]", "mean=0.5,std=0.5", _HALF, _HALF),
    Convention("ImageNet's normalisation", "mean=imagenet", *_IMAGENET),
    Convention("CIFAR-10's normalisation", "mean=cifar10", *_CIFAR),
    Convention("channels in the order BGR", "mean=0,std=1,channels=bgr", _ZERO, _ONE, bgr=True),
    Convention(
        "BGR with ImageNet's normalisation",
        "mean=imagenet,channels=bgr",
        _IMAGENET[0][::-1],
        _IMAGENET[1][::-1],
        True,
    ),
    *_TO_255,
)


def _alternatives(
    conventions: Sequence[Convention], model: Any, batches: Sequence[Tensor], task: Task
) -> Iterator[tuple[Convention, Defence, list[Tensor]]]:
    for convention in conventions:
        with suppress(UnperturbError):  # a model that cannot run under it does not expect it
            other = convention.around(model, batches[0][:1], task)
            yield convention, other, _outputs(other, batches)


@torch.no_grad()
def _outputs(defence: Defence, batches: Sequence[Tensor]) -> list[Tensor]:
    return [defence(batch, _KEY) for batch in batches]


# Inputs, which need no labels.

# The share of the outputs' size that varies between images. On seven pretrained models it was 0.86 among photos,
# and 0.44 or more among copies of one with its opposites. On a 255th of their range it fell to at most 0.22 in
# logits, and to 0.43 in an embedding.
_DEAF, _DEAF_LOGITS, _HEARING = 0.44, 0.25, 0.7
_STILL, _UNTRAINED = 0.5, 0.15  # in logits
_EXPLODED = 30  # times their size, which a sound model's outputs pass on pixels from 0 to 255


def _variation(outputs: Tensor, task: Task) -> tuple[float, float]:
    """The root mean square of the outputs' differences between images, and that of the outputs themselves."""
    rows = outputs.flatten(1).float().cpu()
    rows = rows - rows.mean(1, keepdim=True) if task.takes_labels else rows  # a softmax ignores any common part
    return float((rows - rows.mean(0)).square().mean().sqrt()), float(rows.square().mean().sqrt())


def examine_inputs(model: Any, bare: Defence, task: Task, images: Tensor) -> bool:
    """Whether its outputs depend on the image. Refuses it if they clearly do so only on pixels from 0 to 255."""
    if isinstance(task, Labels):
        return len(torch.cat(_outputs(bare, [images, torch.cat(unlike(images[:1]))])).unique(dim=0)) > 1
    if not task.has_dense_outputs:
        return True
    batches = [images[:_FEW], *unlike(images[:1])[:3]]
    outputs: list[Tensor] = []
    for more in (batches[:1], batches[1:]):  # the user's images alone settle it, unless they are alike
        spread, size = _variation(torch.cat(outputs := outputs + _outputs(bare, more)), task)
        if spread > (min(_DEAF_LOGITS * size, _STILL) if task.has_logits else _DEAF * size):
            return True
    for convention, _, under in _alternatives(_TO_255[:1], model, batches, task):
        theirs, their_size = _variation(found := torch.cat(under), task)
        if task.has_logits and len(task.answers(found).unique(dim=0)) == 1:
            continue
        # An untrained model's logits are small in any range. Other outputs have no scale, so they need more images.
        is_clear = size > _UNTRAINED and theirs > _STILL if task.has_logits else len(images) > 1
        most = _EXPLODED * (max(size, 1) if task.has_logits else size / 4)
        if is_clear and theirs > _HEARING * their_size and their_size < most:
            raise convention.refusal("its outputs hardly depend on an image in [0, 1]")
    return spread > 1e-6 * size or bare.random


def refuse_nothing_found(model: Any, task: Task, images: Tensor) -> None:
    """For a detector that finds nothing in any clean image, which no attack could then take away."""
    evidence = "it finds nothing with confidence in any of the clean images"
    for convention, _, (found,) in _alternatives(_CONVENTIONS[1:], model, [images], task):
        if not task.is_empty(task.reference(found)).all():
            raise convention.refusal(f"{evidence}, and in that way it does")
    raise UnperturbError(f"{evidence}, so it would seem robust. Give it images of what it detects")


# The gradient.

_STEPS = (1 / 255, 8 / 255)


def own_answers(bare: Defence, task: Task, images: Tensor) -> tuple[Task, Tensor]:
    """The task as these images fit it, and the model's answers. One other picture gives a lone image a rival."""
    outputs = _outputs(bare, [images, *([1 - images] if len(images) == 1 else [])])
    task = task.fitted(outputs)
    return task, task.reference(outputs[0])


def gradient_fault(defence: Defence, task: Task, images: Tensor, reference: Tensor) -> str | None:
    """Why the gradient is of no use to an attack, as a clause, or None if it is."""
    moved = images
    # An embedding's loss is least at the clean image, and rises both ways. So the last try starts a step away.
    for x in (images[:_FEW], images, None):
        x = moved if x is None else x
        target = Target(defence, reference[: len(x)], False, len(x), task)
        if (gradient := _gradient(defence, target, x)) is None:
            return "it leaves torch, or a part of it cannot be differentiated"
        if not gradient.isfinite().all() or any(_leads_up(target, x, gradient, step) for step in _STEPS):
            return None  # an attack follows the finite part, and warns of the rest
        is_some, moved = bool(gradient.any()), (x + _STEPS[-1] * gradient.sign()).clamp(0, 1)
    effect = "a step along its gradient does no more than a random one" if is_some else "its gradient is zero"
    return f"{effect}, as happens behind quantising, round or detach"


def has_no_gradient(defence: Defence, task: Task, images: Tensor, reference: Tensor) -> bool:
    """For a purifier, whose long steps may stray from a gradient that is right."""
    x = images[:1]
    gradient = _gradient(defence, Target(defence, reference[:1], False, 1, task), x)
    return gradient is None or not gradient.any()


def _gradient(defence: Defence, target: Target, x: Tensor) -> Tensor | None:
    try:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            loss = target.task.loss("log-odds", defence.unmasked()(x, _KEY), target.reference)
            return torch.autograd.grad(loss.sum() + 0 * x.sum(), x)[0]
    except (UnperturbError, RuntimeError) as error:  # the same call has run without a gradient
        if is_out_of_memory(error):
            raise
        return None


def _leads_up(target: Target, x: Tensor, gradient: Tensor, step: float) -> bool:
    """Whether the deployed model's loss rises along it as its size predicts, or far more than by chance."""

    def rise(direction: Tensor) -> Tensor:
        up, down = (target.read((x + side * step * direction).clamp(0, 1), _KEY, "log-odds", 1) for side in (1, -1))
        return up.loss - down.loss

    found, by_chance = float(rise(gradient.sign()).mean()), float(rise(_KEY.normal(x).sign()).abs().mean())
    predicted = 2 * step * float(gradient.abs().flatten(1).sum(1).mean())
    return found > 3 * by_chance or (found > 0.5 * predicted > 0 and found >= 0.99 * by_chance)


# The labels.

_ABOVE_CHANCE, _WORKING = 0.15, 0.35  # of the way from chance to perfect
_BETTER_SHIFTED = 0.2
_FEWEST_TO_TELL = 5  # mistakes that another convention must put right, for the paired interval to show it
_ENOUGH_TO_REFUSE = 16
Images = Callable[[Sequence[int]], Sequence[Tensor]]  # batches of the labelled images at these places


def is_near_chance(accuracy: float, classes: int, share: float = _ABOVE_CHANCE) -> bool:
    return accuracy < 1 / classes + share * (1 - 1 / classes)


def examine_label_shift(labels: NDArray[Any], answers: NDArray[Any], first_label: int) -> None:
    """Data sets count their classes from 1 as often as from 0, and some models start with a background class."""
    fit = float(np.mean(labels == answers))
    for shift in (1, -1):
        shifted = labels - shift == answers
        if interval(shifted)[0] > fit + _BETTER_SHIFTED and len(set(answers[shifted].tolist())) > 1:
            raise UnperturbError(
                f"the labels seem to be shifted by one: {fit:.0%} match the model's answers, and "
                f"{shifted.mean():.0%} would if each were one {'lower' if shift > 0 else 'higher'}. "
                f"Pass --first-label={first_label + shift}"
            )


def examine_convention(
    model: Any, task: Task, read: Images, labels: NDArray[Any], right: NDArray[Any], classes: int
) -> None:
    """Refuses it if another convention gives clearly more right answers. Each is first tried on the mistakes."""
    wrong, tried = np.flatnonzero(~right), {}
    if len(wrong) < _FEWEST_TO_TELL or isinstance(task, Labels):  # a service is sent only real pixels
        return

    def right_under(outputs: Sequence[Tensor], rows: Any) -> NDArray[Any]:
        return torch.cat([task.answers(each) for each in outputs]).cpu().numpy() == labels[rows]

    some, everyone = wrong[: 2 * _FEWEST_TO_TELL], range(len(labels))
    mistakes = read(some.tolist())
    for convention, other, outputs in _alternatives(_CONVENTIONS, model, mistakes, task):
        if right_under(outputs, some).sum() >= math.ceil(0.3 * len(some)):
            with suppress(UnperturbError):
                tried[convention] = right_under(_outputs(other, read(everyone)), everyone)
    tried = {each: own for each, own in tried.items() if not is_near_chance(own.mean(), classes, 0.5)}
    best = max(tried, key=lambda each: tried[each].mean(), default=None)
    if best and paired_interval(tried[best].astype(float), right.astype(float))[0] > 0:
        raise best.refusal(
            f"{right.mean():.0%} of {len(labels)} clean images are answered rightly, "
            f"and {tried[best].mean():.0%} in that way"
        )


def examine_accuracy(right: NDArray[Any], classes: int) -> None:
    """Under attack, a model that only guesses keeps its accuracy."""
    is_guessing = is_near_chance(right.mean(), classes) and is_near_chance(interval(right)[1], classes, _WORKING)
    if is_guessing and len(right) >= _ENOUGH_TO_REFUSE:
        raise UnperturbError(
            f"only {right.mean():.0%} of its answers on {len(right):,} clean images match the labels, which is "
            f"near chance for {classes} classes. Give the data's class order with --classes, check the model's "
            "normalisation, or pass --ignore-labels"
        )
