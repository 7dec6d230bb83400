"""A robust network decides, with a bounded bonus for the class of an accurate one (after Bai et al. 2024)."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from unperturb._util.tensors import at_least_float32, check_images, device_of
from unperturb.defences.adapter import as_module, is_random
from unperturb.defences.base import Decision, Defence, Defended, Timer, adapted_model
from unperturb.errors import UnperturbError, warn
from unperturb.keys import Key
from unperturb.models.classifier import Classifier, class_names
from unperturb.models.loading import load_classifier
from unperturb.purify.preprocessor import Preprocessor, with_identity_gradient
from unperturb.tasks.base import Task
from unperturb.tasks.classify import Classify
from unperturb.tasks.labels import Labels
from unperturb.tasks.registry import TASKS

BUNDLED_GUARD = "cifar10-guard@1"
_OWN_GUARD = "`unperturb train guard` trains one for your model, and the setting guard names its folder"
_SHARPNESS = 4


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
        self._size = guard.preprocessing.size if isinstance(guard, Classifier) else None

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
        guard = _logits(self.guard, images, key).to(model)
        if guard.shape[1] != model.shape[1]:
            raise UnperturbError(
                f"the guard has {guard.shape[1]} classes and the model has {model.shape[1]}: {_OWN_GUARD}"
            )
        return Decision(Classify().written(returned, guard + self.bonus * _vote(model)), seen)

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

    def adapted(self, image: Tensor, task: Task) -> Defence:
        _check_task(type(task))
        whole = self._with_adapted_parts(image, task)._with(guard=adapted_model(self.guard, image, Classify()))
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


def _check_task(task: type[Task]) -> None:
    if issubclass(task, Labels):
        raise UnperturbError("guarded needs the model's logits, and it returns only labels")
    if not task.takes_labels:
        raise UnperturbError(f"guarded is for a model that gives one class an image, not for the task {task.name}")


def _check_names(guard: list[str] | None, model: list[str] | None) -> None:
    """A guard that took its labels from a model without names has only their indices."""
    if not guard or not model or len(model) == 1:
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


def guarded(
    classifier: Any,
    purifier: Preprocessor | None,
    *,
    guard: Callable[..., Any] | None = None,
    bonus: Annotated[float, Field(ge=0, le=1000, strict=True)] = 0.5,
) -> Guarded:
    model = as_module(classifier)
    if isinstance(stated := getattr(model, "task", None), str) and stated in TASKS:
        _check_task(TASKS[stated].load())
    chosen = (
        load_classifier(BUNDLED_GUARD, precision="float32", device=device_of(model)) if guard is None else guard
    )
    _check_names(class_names(as_module(chosen)), class_names(model))
    return Guarded(purifier, classifier, chosen, bonus, only_its_size=guard is None)
