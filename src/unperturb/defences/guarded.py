"""A robust network decides, with a bounded bonus for the class of an accurate one (after Bai et al. 2024)."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from unperturb._util.tensors import at_least_float32, check_images, device_of
from unperturb.data.classes import prompt_names
from unperturb.data.in_python import as_source
from unperturb.data.loading import open_data
from unperturb.data.source import Source, readable
from unperturb.defences.adapter import as_module, is_random
from unperturb.defences.base import Decision, Defence, Defended, Timer, adapted_model
from unperturb.errors import UnperturbError, explained, warn
from unperturb.keys import Key
from unperturb.models.classifier import Classifier, class_names
from unperturb.models.clip import ZeroShotClassifier
from unperturb.models.loading import load_classifier
from unperturb.purify.preprocessor import Preprocessor, with_identity_gradient
from unperturb.tasks.activations import Activation, find_activation
from unperturb.tasks.base import Task
from unperturb.tasks.classify import Classify
from unperturb.tasks.labels import Labels
from unperturb.tasks.registry import TASKS

BUNDLED_GUARD = "cifar10-guard@1"
_OWN_GUARD = "`unperturb train guard` trains one for your model, and the setting guard names its folder"
_NAME_CLASSES = "a CLIP needs the names of the model's classes, so give them with --classes or the setting classes"
_SHARPNESS = 4  # on the model's logits over their spread, so neither network's scale matters
_USUAL_BONUS = 0.5
MOST_CLEAN = 5000
_PIXELS_AT_ONCE = 4 * 224**2
_ROUNDING = 1e-9


class _Unchanged(Preprocessor):
    @property
    def calls(self) -> int:
        return 0

    def forward(self, images: Tensor, key: Key | None = None) -> Tensor:
        return images


class Guarded(Defended):
    """The guard's logits, with `bonus` added to the class that the model prefers.

    Where the guard's best class leads by more than the bonus, the model cannot change the answer. The guard sees
    the images as they are, and only the model sees them purified.

    Args:
        only_its_size: Whether to refuse images that the guard would have to shrink.
    """

    tailored_attacks = ("guard-margin",)
    unprotected_part = "guard"
    _guard_activation: Activation | None = None  # until the guard's first output shows it

    def __init__(
        self,
        purifier: Preprocessor | None,
        classifier: Callable[..., Any],
        guard: Callable[..., Any],
        bonus: float,
        *,
        only_its_size: bool = False,
    ) -> None:
        super().__init__(_Unchanged() if purifier is None else purifier, classifier)
        self.guard, self.bonus = guard, bonus
        self._has_purifier, self._only_its_size = purifier is not None, only_its_size
        self._is_clip = isinstance(guard, ZeroShotClassifier)  # which is meant for images of any size
        self._size = guard.preprocessing.size if isinstance(guard, Classifier) and not self._is_clip else None

    def fingerprint_settings(self) -> dict[str, float]:
        return {"bonus": float(self.bonus)}

    @property
    def preprocessor(self) -> Preprocessor | None:
        return super().preprocessor if self._has_purifier else None

    def decide(self, images: Tensor, key: Key | None = None) -> Decision:
        check_images(images)
        if not torch.compiler.is_exporting():
            self._check_size(images)
            if len(images) == 0:
                return super().decide(images, key)
        seen = self.model_input(images, key)
        returned = self.model_logits(seen, key)
        model = at_least_float32(Classify().read(returned, images.shape[0]))
        guard = self._guard_logits(images, key).to(model)
        if guard.shape[1] != model.shape[1]:
            advice = _NAME_CLASSES if self._is_clip else _OWN_GUARD
            raise UnperturbError(
                f"the guard has {guard.shape[1]} classes and the model has {model.shape[1]}: {advice}"
            )
        return Decision(Classify().written(returned, guard + self.bonus * _vote(model)), seen)

    def _guard_logits(self, images: Tensor, key: Key | None) -> Tensor:
        """Even of a guard that gives probabilities, so that a bonus means here what it meant in an evaluation."""
        call = partial(Defence(self.guard).model_output, key=key)
        if self._guard_activation is None and not torch.compiler.is_exporting():
            with torch.no_grad():
                self._guard_activation = find_activation(call, images[:1], Classify(), call(images[:1]))
        activation = self._guard_activation or Activation()
        logits = at_least_float32(Classify().read(activation.logits(call, images), images.shape[0]))
        return logits.log_softmax(1) if activation.name == "softmax" else logits  # as a trace must find them

    def bonuses_needed(self, images: Tensor, key: Key) -> Tensor:
        """Each image's least bonus that keeps the bare answer, or infinity if purifying changes that answer."""
        self._check_size(images)
        answers = _logits(self.classifier, images, key).argmax(1)
        guard = self._guard_logits(images, key)
        best, own = guard.amax(1), guard.gather(1, answers[:, None])[:, 0]
        past_a_tie = (4 * torch.finfo(guard.dtype).eps * best.abs().maximum(own.abs())).clamp_min(1e-30)
        needed = torch.where(guard.argmax(1) == answers, 0, best - own + past_a_tie)
        if not self._has_purifier:
            return needed
        votes = _logits(self.classifier, self.model_input(images, key), key).argmax(1)
        return torch.where(votes == answers, needed, torch.inf)

    def _check_size(self, images: Tensor) -> None:
        if self._size is None or (size := tuple(images.shape[2:])) == self._size:
            return
        if self._only_its_size or min(size) < min(self._size):
            raise UnperturbError(
                f"the guard is for images of {self._size[0]}×{self._size[1]} pixels, and these have "
                f"{size[0]}×{size[1]}: {_OWN_GUARD}"
            )

    def floor(self) -> Defence:
        """The same guard with the worst possible model behind it."""
        return Floor(self.guard, self.bonus)

    def judged_under(self, attack: str) -> Defence:
        return self.floor() if attack in self.tailored_attacks else self

    def adapted(self, image: Tensor, task: Task) -> "Guarded":
        _check_task(type(task))
        guard = adapted_model(self.guard, image, Classify())
        whole = self._with_adapted_parts(image, task)._with(guard=guard, _guard_activation=Activation())
        with torch.no_grad():
            whole(image, Key(0))  # to refuse now a guard that does not fit
        return whole

    def bpda(self) -> Defence:
        return super().bpda() if self._has_purifier else self

    def around(self, model: Defence, *, same_classes: bool) -> Defence:
        if same_classes:
            return self._with(classifier=model.classifier)
        return super().around(model, same_classes=False)

    @property
    def random(self) -> bool:
        return super().random or is_random(self.guard)

    def calls(self, shape: Sequence[int]) -> tuple[int, int]:
        calls, with_gradient = super().calls(shape)
        return calls + 1, with_gradient + 1

    def seconds(self, timed: Timer, gradient: bool) -> float:
        return self._plain().seconds(timed, gradient) + timed(self.floor(), gradient)


class Floor(Defence):
    """The guard's logits and one more, which is the largest wherever some model could change the guard's answer.

    That last class is never right, so an image is right here only if it is right behind every model.
    """

    def __init__(self, guard: Callable[..., Any], bonus: float) -> None:
        super().__init__(guard)
        self._bonus = bonus

    def decide(self, images: Tensor, key: Key | None = None) -> Decision:
        logits = _logits(self.classifier, images, key)
        return Decision(torch.cat([logits, logits.topk(2).values[:, 1:] + self._bonus], 1), images)


def _logits(guard: Callable[..., Any], images: Tensor, key: Key | None) -> Tensor:
    return at_least_float32(Classify().read(Defence(guard).model_output(images, key), images.shape[0]))


def _vote(logits: Tensor) -> Tensor:
    """1 for the best class and 0 for the others, with the gradient of a softmax that no confidence saturates.

    The true gradient is zero, which would hide from an attacker that the vote is easy to turn.
    """
    classes = torch.arange(logits.shape[1], device=logits.device)
    vote = (classes == logits.argmax(1, keepdim=True)).to(logits)
    if not logits.requires_grad:
        return vote
    spread = (logits.amax(1, keepdim=True) - logits.amin(1, keepdim=True)).detach().clamp_min(1e-6)
    return with_identity_gradient(vote, (_SHARPNESS * logits / spread).softmax(1))


# The bonus from clean images. A new image is equally likely to take any of the n + 1 ranks among n clean ones, so
# it needs more than their k-th largest bonus with a chance of at most k / (n + 1).


def images_needed(max_loss: Any) -> int:
    """The fewest that leave `max_loss` a rank."""
    if not isinstance(max_loss, float) or not 1 / MOST_CLEAN <= max_loss < 1:
        raise UnperturbError(
            f"max_loss must be a share from {1 / MOST_CLEAN} to under 1, such as 0.03, not {max_loss!r}"
        )
    return math.ceil(1 / max_loss - _ROUNDING) - 1


def open_clean(clean: Any) -> Source:
    if isinstance(clean, Source):
        return clean
    with explained("use the setting clean"):
        return open_data(clean) if isinstance(clean, str | os.PathLike) else as_source(clean)


@torch.no_grad()
def _least_bonus(defence: Guarded, clean: Source, max_loss: float) -> float:
    _check_enough(len(clean), max_loss)
    key, found, adapted = Key(0).fold("bonus"), [], None
    for ids, images in _batches(clean):
        images = images.to(device_of(defence))
        adapted = adapted or defence.adapted(images[:1], Classify())
        found.append(adapted.bonuses_needed(images, key.with_ids(ids)).cpu())
    needed = torch.cat(found)
    _check_enough(len(needed), max_loss)
    rank = min(len(needed), math.floor(max_loss * (len(needed) + 1) + _ROUNDING))
    if math.isinf(bonus := float(needed.topk(rank).values[-1])):
        changed = int(needed.isinf().sum())
        raise UnperturbError(
            f"the purifier alone changes {changed} of {len(needed)} answers, so no bonus is sure to meet "
            f"max_loss={max_loss:g}: allow more, or leave the purifier out"
        )
    return _rounded_up(bonus)


def _check_enough(count: int, max_loss: float) -> None:
    if count < (needed := images_needed(max_loss)):
        raise UnperturbError(
            f"max_loss={max_loss:g} needs at least {needed} clean images, and there are {count}: "
            "give more, allow a larger loss, or set bonus"
        )


def _batches(clean: Source) -> Iterator[tuple[list[str], Tensor]]:
    """Each has images of one shape, with their ids."""
    chosen = sorted(np.random.default_rng(0).permutation(len(clean))[:MOST_CLEAN].tolist())
    for shape, alike in itertools.groupby(readable(clean, chosen), key=lambda pair: pair[1].shape):
        while batch := list(itertools.islice(alike, max(1, min(64, _PIXELS_AT_ONCE // shape[1:].numel())))):
            yield [clean.ids[index] for index, _ in batch], torch.stack([image for _, image in batch])


def _rounded_up(bonus: float) -> float:
    """To three digits, which a person can type and another machine is likely to find too."""
    if bonus == 0:
        return 0.0
    exponent = math.floor(math.log10(bonus)) - 2
    return float(f"{math.ceil(bonus / 10.0**exponent)}e{exponent}")


def _check_task(task: type[Task]) -> None:
    if issubclass(task, Labels):
        raise UnperturbError("guarded needs the model's logits, and it returns only labels")
    if not task.takes_labels:
        raise UnperturbError(f"guarded is for a model that gives one class an image, not for the task {task.name}")


def _check_names(guard: list[str] | None, model: list[str] | None) -> None:
    """A guard that took its labels from a model without names has only their indices."""
    if not guard or not model or len(model) == 1 or prompt_names(guard) == prompt_names(model) is not None:
        return
    if len(guard) != len(model):
        raise UnperturbError(f"the guard has {len(guard)} classes and the model has {len(model)}: {_OWN_GUARD}")
    pairs = [(a.casefold(), b.casefold()) for a, b in zip(guard, model, strict=True)]
    others = [(a, b) for a, b in pairs if a != b and not (a.isdecimal() or b.isdecimal())]
    if not others:
        return
    example = f"the guard has {others[0][0]!r} where the model has {others[0][1]!r}"
    if {a for a, _ in others} & {b for _, b in others}:
        raise UnperturbError(f"the classes are in another order: {example}. {_OWN_GUARD}")
    warn(f"check that the guard's classes are the model's: {example}")


def _check_bonus_settings(bonus: float | None, max_loss: float | None, clean: Any) -> None:
    if max_loss is None and clean is not None:
        raise UnperturbError("the setting clean is for max_loss, so add one such as max_loss=0.03")
    if max_loss is not None and bonus is not None:
        raise UnperturbError("max_loss sets the bonus, so give only one of them")
    if max_loss is not None and clean is None:
        raise UnperturbError(
            f"max_loss needs at least {images_needed(max_loss)} clean images: name them with the setting clean, "
            "or use the settings file from `unperturb tune`, which holds the bonus"
        )


def guarded(
    classifier: Any,
    purifier: Preprocessor | None,
    *,
    guard: Callable[..., Any] | None = None,
    bonus: Annotated[float, Field(ge=0, le=1e30, strict=True)] | None = None,
    max_loss: float | None = None,
    clean: Any = None,
    classes: Any = None,
    templates: Any = None,
) -> Guarded:
    """A robust network decides, with a bonus for the class that your model prefers.

    Args:
        guard: The robust network, as any classifier's spec. By default it is the bundled one, for CIFAR-10.
            A CLIP, such as `fare4-vit-b-32`, needs no training, since it takes the names of your classes.
        bonus: What the model's class gains, in the guard's logits. More of it keeps more clean answers, and
            fewer attacked ones. It is 0.5 unless `max_loss` sets it.
        max_loss: The share of the model's answers on clean images that may change, such as 0.03. The bonus is
            then the smallest that keeps to it on new images, on average, whatever the scale of the guard's logits.
            It takes at least 1 / max_loss - 1 clean images, and no labels.
        clean: The images for `max_loss`: a data set's path or name, or in Python anything that `evaluate` takes
            as data. Up to 5,000 are used. Without it, a command that has `--data` takes up to 500 from there.
        classes: For a CLIP, the names of the model's classes, in its order, as a list, a text file or
            "imagenet". By default they are those of `--classes`, the model or the data, whichever comes first.
        templates: For a CLIP, a list or a text file of prompts with `{}` for the name, or "imagenet" for
            OpenAI's 80.
    """
    _check_bonus_settings(bonus, max_loss, clean)
    model = as_module(classifier)
    if isinstance(stated := getattr(model, "task", None), str) and stated in TASKS:
        _check_task(TASKS[stated].load())
    chosen = (
        load_classifier(BUNDLED_GUARD, precision="float32", device=device_of(model)) if guard is None else guard
    )
    if (classes or templates) and not isinstance(chosen, ZeroShotClassifier):
        raise UnperturbError("classes and templates are for a guard that is a CLIP")
    names = class_names(model)
    if not classes and (prompt_names(names) or not isinstance(chosen, ZeroShotClassifier)):
        _check_names(class_names(as_module(chosen)), names)
    defence = Guarded(
        purifier, classifier, chosen, _USUAL_BONUS if bonus is None else bonus, only_its_size=guard is None
    )
    if max_loss is not None:
        defence.bonus = _least_bonus(defence, open_clean(clean), max_loss)
    return defence
